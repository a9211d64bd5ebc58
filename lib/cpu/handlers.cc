// The sweeps as XLA custom calls: the binding, and the check of every buffer.
//
// Most buffers are optional, so the attributes `operands` and `results` name those present, in
// order and separated by spaces. The names are those of jaxrnn/_sweeps/ports.py, with a "d" before
// a tangent or a cotangent that has no other prefix.
#include "cpu/handlers.h"

#include <algorithm>
#include <new>
#include <string>
#include <string_view>

#include "cpu/instruction_sets.h"
#include "cpu/step_handlers.h"
#include "cpu/sweeps.h"
#include "ffi/buffers.h"
#include "runtime/scratch.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn::cpu {
namespace {

namespace ffi = xla::ffi;
using buffers::Check, buffers::FillSlots;
using buffers::Shape, buffers::ShapeOf, buffers::Slot;
using NameSet = uint32_t;

// In the order of `Name`.
constexpr std::string_view kNames[kNameCount] = {
    "w_ih", "w_hh", "b_z", "b_q", "x", "z", "q", "gates", "h", "c", "h0", "c0", "h_last", "c_last"};

template <typename... Names>
constexpr NameSet Set(Names... names) {
  return ((NameSet{1} << names) | ...);
}

// What a buffer is to the sweep; the first three are operands.
enum Role { kValue, kPort, kBar, kResult, kMoved, kRoleCount };

constexpr std::string_view PrefixOf(Kind kind, int role) {
  constexpr std::string_view kPrefixes[kRoleCount] = {"", "d", "bar_", "d", "moved_"};
  return kind == Kind::kForward ? "" : kPrefixes[role];
}

// The names that a target allows in each role.
using Signature = std::array<NameSet, kRoleCount>;

constexpr Signature SignatureOf(Cell cell, Kind kind) {
  const NameSet lstm_only = Set(kC, kC0, kCLast), gru_only = Set(kQ, kBq);
  const NameSet has = ~(cell == Cell::kLstm  ? gru_only
                        : cell == Cell::kGru ? lstm_only
                                             : lstm_only | gru_only | Set(kGates));
  const NameSet weights = Set(kWih, kWhh), biases = has & Set(kBz, kBq), gates = has & Set(kGates);
  const NameSet inputs = has & Set(kX, kH0, kC0), finals = has & Set(kHLast, kCLast);
  const NameSet saved = has & Set(kGates, kH, kC), per_step = has & Set(kZ, kQ, kH, kC);
  const NameSet values = weights | inputs | saved;
  const NameSet movable = weights | gates | (cell == Cell::kLstm ? Set(kC, kC0) : Set(kH, kH0));
  if (kind == Kind::kForward) return {weights | inputs | biases, 0, 0, saved | finals, 0};
  if (kind == Kind::kTangent)
    return {values, inputs | per_step, per_step, per_step | finals, movable};
  return {values, per_step | finals | gates, 0, per_step | inputs | weights | biases, 0};
}

struct Buffers {
  Slot named[kRoleCount][kNameCount];
  Slot flags;
};

std::string Word(Kind kind, int role, int name) {
  return std::string(PrefixOf(kind, role)).append(kNames[name]);
}

Slot* FindSlot(Cell cell, Kind kind, bool is_result, std::string_view word, Buffers& buffers) {
  if (word == "flags" && !is_result) return &buffers.flags;
  const Signature allowed = SignatureOf(cell, kind);
  for (int role = is_result ? kResult : 0; role < (is_result ? kRoleCount : kResult); ++role) {
    const std::string_view prefix = PrefixOf(kind, role);
    if (word.substr(0, prefix.size()) != prefix) continue;
    for (int name = 0; name < kNameCount; ++name) {
      if ((allowed[role] & Set(name)) && word.substr(prefix.size()) == kNames[name]) {
        return &buffers.named[role][name];
      }
    }
  }
  return nullptr;
}

ffi::Error CheckNothingIsMissing(Cell cell, Kind kind, const Buffers& buffers) {
  const Signature allowed = SignatureOf(cell, kind);
  Signature required = {allowed[kValue] & ~Set(kBz, kBq)};
  for (int name = 0; name < kNameCount; ++name) {
    const bool is_bar = buffers.named[kBar][name].has_value();
    if (is_bar || buffers.named[kMoved][name]) required[kBar] |= allowed[kBar] & Set(kH, kC);
    if (is_bar && (Set(name) & Set(kZ, kQ))) required[kBar] = allowed[kBar];
  }
  if (buffers.named[kMoved][kWih]) required[kPort] = Set(kX);
  for (int role = 0; role < kRoleCount; ++role) {
    for (int name = 0; name < kNameCount; ++name) {
      if ((required[role] & Set(name)) && !buffers.named[role][name]) {
        return Invalid(Word(kind, role, name), " is missing");
      }
    }
  }
  return ffi::Error::Success();
}

// Reads the sizes off w_hh [*G, H, N] and x [*G, T, *B, I], and holds every buffer to them.
ffi::Error CheckShapes(Cell cell, Kind kind, const Buffers& buffers, Sizes& n) {
  const ffi::DataType type = buffers.named[kValue][kWhh]->element_type();
  const Shape w_hh = ShapeOf(*buffers.named[kValue][kWhh]), x = ShapeOf(*buffers.named[kValue][kX]);
  if (type != ffi::F32 && type != ffi::F64) return Invalid("w_hh must be float32 or float64");
  if (w_hh.size() < 2) return Invalid("w_hh must have at least two axes");
  if (x.size() < w_hh.size()) return Invalid("x must have at least as many axes as w_hh");
  const Shape groups(w_hh.begin(), w_hh.end() - 2);
  const Shape batch(x.begin() + groups.size() + 1, x.end() - 1);
  const int64_t hidden = w_hh[groups.size()];
  n = {1,
       x[groups.size()],
       1,
       x.back(),
       hidden,
       GateCount(cell) * hidden,
       TraitsOf(cell).saved * hidden};
  for (int64_t size : groups) n.groups *= size;
  for (int64_t size : batch) n.batch *= size;
  if (n.hidden == 0) return Invalid("w_hh must have at least one row");
  if (n.steps == 0 || n.inputs == 0) return Invalid("x must have a step and a feature");

  Shape shape;  // reused: allocations are much of a small call's time
  const auto shape_of = [&](Name name) -> const Shape& {
    shape = groups;
    if (name <= kWhh) shape.push_back(n.Rows(name));
    if (name >= kX && name < kH0) shape.push_back(n.steps);
    if (name >= kX) shape.insert(shape.end(), batch.begin(), batch.end());
    shape.push_back(n.Width(name));
    return shape;
  };
  for (int role = 0; role < kRoleCount; ++role) {
    for (int name = 0; name < kNameCount; ++name) {
      const Slot& slot = buffers.named[role][name];
      if (!slot) continue;
      ffi::Error error =
          Check(Word(kind, role, name), *slot, type, "have the type of w_hh", shape_of(Name(name)));
      if (error.failure()) return error;
    }
  }
  if (!buffers.flags) return ffi::Error::Success();
  return Check("flags", *buffers.flags, ffi::S8, "be int8", Shape(x.begin(), x.end() - 1));
}

template <typename T>
void RunTyped(Cell cell, Kind kind, bool reverse, const Sizes& n, const Buffers& buffers,
              const Kernels<T>& kernels, ffi::ThreadPool& pool) {
  Sweep<T> sweep{kind, cell, reverse, n, nullptr, {}, {}, {}, {}, {}};
  if (buffers.flags) sweep.flags = buffers.flags->typed_data<int8_t>();
  for (int name = 0; name < kNameCount; ++name) {
    const auto data = [&](Role role) -> T* {
      const Slot& slot = buffers.named[role][name];
      if (!slot) return nullptr;
      if (role >= kResult) PreferHugePages(slot->untyped_data(), slot->size_bytes());
      // With no rows, a weight gradient is an empty sum.
      if (role >= kResult && n.batch == 0)
        std::fill_n(slot->typed_data<T>(), slot->element_count(), T(0));
      return slot->typed_data<T>();
    };
    sweep.values[name] = data(kValue);
    sweep.ports[name] = data(kind == Kind::kForward ? kValue : kPort);
    sweep.bars[name] = data(kBar);
    sweep.results[name] = data(kResult);
    sweep.moved[name] = data(kMoved);
  }
  if (n.batch == 0) return;
  Run(sweep, kernels, std::min(pool.num_threads(), UsableProcessors()),
      [&](std::function<void()> helper) { pool.Schedule(std::move(helper)); });
}

template <Cell cell, Kind kind>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  std::string_view operands, std::string_view results, bool reverse) try {
  const InstructionSet& chosen = ChosenInstructionSet();
  if (!chosen.kernels) return ffi::Error(ffi::ErrorCode::kFailedPrecondition, chosen.unavailable);
  Buffers buffers;
  Sizes sizes;
  ffi::Error error = FillSlots(args, rets, operands, results, [&](bool is_result, auto word) {
    return FindSlot(cell, kind, is_result, word, buffers);
  });
  if (error.success()) error = CheckNothingIsMissing(cell, kind, buffers);
  if (error.success()) error = CheckShapes(cell, kind, buffers, sizes);
  if (error.failure()) return error;
  if (buffers.named[kValue][kWhh]->element_type() == ffi::F32) {
    RunTyped(cell, kind, reverse, sizes, buffers, chosen.kernels->f32, pool);
  } else {
    RunTyped(cell, kind, reverse, sizes, buffers, chosen.kernels->f64, pool);
  }
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxrnn: no memory for a kernel's scratch");
}

template <Cell cell, Kind kind>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attr<std::string_view>("operands")
                                   .Attr<std::string_view>("results")
                                   .Attr<bool>("reverse")
                                   .To(&Handle<cell, kind>)
                                   .release();
  return handler->Call(frame);
}

template <Cell cell>
void AddCell(Registrations& all) {
  const std::string name = kCellNames[static_cast<int>(cell)];
  all.push_back({"jaxrnn_" + name + "_forward_v1", Entry<cell, Kind::kForward>});
  all.push_back({"jaxrnn_" + name + "_tangent_v1", Entry<cell, Kind::kTangent>});
  all.push_back({"jaxrnn_" + name + "_adjoint_v1", Entry<cell, Kind::kAdjoint>});
}

}  // namespace

Registrations Handlers() {
  Registrations all = StepHandlers();
  AddCell<Cell::kLstm>(all);
  AddCell<Cell::kGru>(all);
  AddCell<Cell::kTanh>(all);
  AddCell<Cell::kRelu>(all);
  return all;
}

}  // namespace jaxrnn::cpu
