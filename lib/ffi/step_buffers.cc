#include "ffi/step_buffers.h"

#include <string>

#include "ffi/buffers.h"

namespace jaxrnn {
namespace {

using namespace buffers;

enum Role { kValue, kBar, kPort, kResult, kRoleCount };
constexpr int kNameCount = StepBuffers::kNameCount;
using Slots = Slot[kRoleCount][kNameCount];

// A buffer's name in the attributes. Empty if the target has no such buffer.
std::string Word(const StepBuffers& step, int role, int name) {
  constexpr std::string_view kLstm[kNameCount] = {"z", "", "c_prev", "h", "c"};
  constexpr std::string_view kGru[kNameCount] = {"z", "q", "h_prev", "h", ""};
  const std::string stem((step.cell == Cell::kLstm ? kLstm : kGru)[name]);
  const bool is_new_state = name >= StepBuffers::kH;
  if (stem.empty()) return "";
  if (role == kValue) return is_new_state ? "" : stem;
  if (!step.linear) return role == kResult && is_new_state ? stem : "";
  if (role == kBar) return is_new_state ? "bar_" + stem : "";
  return "d" + stem;
}

Slot* FindSlot(const StepBuffers& step, bool is_result, std::string_view word, Slots& slots) {
  if (word.empty()) return nullptr;
  for (int role = is_result ? kResult : 0; role < (is_result ? kRoleCount : kResult); ++role) {
    for (int name = 0; name < kNameCount; ++name) {
      if (Word(step, role, name) == word) return &slots[role][name];
    }
  }
  return nullptr;
}

// Reads the type and sizes off the previous state, and holds every buffer to them.
ffi::Error CheckShapes(const Slots& slots, StepBuffers& step) {
  for (int name = 0; name < kNameCount; ++name) {
    const std::string word = Word(step, kValue, name);
    if (!word.empty() && !slots[kValue][name]) return Invalid(word, " is missing");
  }
  const std::string previous = Word(step, kValue, StepBuffers::kPrev);
  const ffi::DataType type = step.type = slots[kValue][StepBuffers::kPrev]->element_type();
  if (type != ffi::F32 && type != ffi::BF16 && type != ffi::F16 && type != ffi::F64) {
    return Invalid(previous, " must be float32, bfloat16, float16 or float64");
  }
  Shape shape = ShapeOf(*slots[kValue][StepBuffers::kPrev]);
  if (shape.empty()) return Invalid(previous, " must have at least one axis");
  step.hidden = shape.back();
  step.rows = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) step.rows *= shape[axis];

  const std::string type_rule = "have the type of " + previous;
  for (int role = 0; role < kRoleCount; ++role) {
    for (int name = 0; name < kNameCount; ++name) {
      if (!slots[role][name]) continue;
      shape.back() = step.Parts(name) * step.hidden;
      ffi::Error error = Check(Word(step, role, name), *slots[role][name], type, type_rule, shape);
      if (error.failure()) return error;
    }
  }
  return ffi::Error::Success();
}

}  // namespace

ffi::ErrorOr<StepBuffers> ReadStepBuffers(Cell cell, bool linear, ffi::RemainingArgs args,
                                          ffi::RemainingRets rets, std::string_view operands,
                                          std::string_view results) {
  StepBuffers step{};
  step.cell = cell;
  step.linear = linear;
  Slots slots;
  ffi::Error error = FillSlots(args, rets, operands, results, [&](bool is_result, auto word) {
    return FindSlot(step, is_result, word, slots);
  });
  if (error.success()) error = CheckShapes(slots, step);
  if (error.failure()) return ffi::Unexpected(error);
  for (int name = 0; name < kNameCount; ++name) {
    const auto data = [&](Role role) {
      return slots[role][name] ? slots[role][name]->untyped_data() : nullptr;
    };
    step.values[name] = data(kValue);
    step.bars[name] = data(kBar);
    step.ports[name] = data(kPort);
    step.results[name] = data(kResult);
  }
  return step;
}

}  // namespace jaxrnn
