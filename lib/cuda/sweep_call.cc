#include "cuda/sweep_call.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "cuda/planner.h"
#include "ffi/buffers.h"

namespace jaxrnn::cuda {
namespace {

using buffers::Parse, buffers::Shape;

// This limit leaves room to count a few steps ahead in 32 bits. Offsets have 64.
constexpr int64_t kMaxSteps = (int64_t{1} << 31) - 16;

// The leading axes of a buffer, with `*G` the group axes and `*B` the batch axes. All buffers but
// the flags end in one more axis, of parts * H.
enum Axes {
  kMatrix,    // *G, H
  kBias,      // *G
  kSequence,  // *G, T, *B
  kEdge,      // *G, *B
};

enum Use { kRequired, kOptional, kResult };

// Describes one buffer that the call may have, and where its address goes in the kernel's
// arguments.
struct Field {
  std::string name;
  Use use;
  void** pointer;
  ffi::DataType type;
  Axes axes;
  int parts;
  buffers::Slot slot = {};
};

// Returns the type of w_hh, which must agree with `TypesOf` in kernels/numbers.h.
ffi::DataType ValueType(Format format) {
  return format == Format::kBf16 ? ffi::BF16 : format == Format::kF16 ? ffi::F16 : ffi::F32;
}

// Returns every buffer that this variant takes. w_hh comes first, and then a sequence that is
// always there.
std::vector<Field> FieldsOf(const Variant& v, Arguments& a) {
  const CellTraits cell = TraitsOf(v.cell);
  const bool is_forward = v.kind == SweepKind::kForward, is_adjoint = v.kind == SweepKind::kAdjoint;
  const int gates = cell.gates;
  const ffi::DataType value = ValueType(v.format), gate = value == ffi::F32 ? ffi::F32 : ffi::F16;
  const ffi::DataType term = value == ffi::F16 && !is_forward ? ffi::F32 : value;
  const std::string d = is_forward ? "" : "d", state = cell.reads_c ? "c" : "h";

  std::vector<Field> fields = {{"w_hh", kRequired, &a.w_hh, value, kMatrix, gates}};
  const auto add_if = [&](bool has, Field field) {
    if (has) fields.push_back(std::move(field));
  };
  add_if(is_forward, {"z", kRequired, &a.in.z, term, kSequence, gates});
  add_if(!is_forward, {state, kRequired, &a.states, cell.reads_c ? ffi::F32 : value, kSequence, 1});
  add_if(!is_forward && cell.saved, {state + "0", kRequired, &a.first_state, ffi::F32, kEdge, 1});
  add_if(!is_forward && cell.saved, {"gates", kRequired, &a.gates, gate, kSequence, cell.saved});
  add_if(is_forward && cell.saved, {"gates", kResult, &a.out.gates, gate, kSequence, cell.saved});
  add_if(true, {"flags", kOptional, &a.flags, ffi::S32, kSequence, 0});
  for (Use use : {kOptional, kResult}) {
    Buffers& side = use == kResult ? a.out : a.in;
    const bool has_states = !is_forward || use == kResult;
    const bool has_biases = use == kResult ? is_adjoint : is_forward;
    const Axes bias = use == kResult ? kEdge : kBias;
    const std::string edge = (use == kResult) == is_adjoint ? "0" : "_last";
    add_if(!is_forward, {"dz", use, &side.z, term, kSequence, gates});
    add_if(!is_forward && cell.has_q, {"dq", use, &side.q, term, kSequence, gates});
    add_if(has_states, {d + "h", use, &side.h, term, kSequence, 1});
    add_if(has_states && cell.has_c, {d + "c", use, &side.c, ffi::F32, kSequence, 1});
    add_if(true, {d + "h" + edge, use, &side.h_edge, ffi::F32, kEdge, 1});
    add_if(cell.has_c, {d + "c" + edge, use, &side.c_edge, ffi::F32, kEdge, 1});
    add_if(has_biases, {d + "b_z", use, &side.b_z, ffi::F32, bias, gates});
    add_if(has_biases && cell.has_q, {d + "b_q", use, &side.b_q, ffi::F32, bias, gates});
  }
  return fields;
}

Index Product(const Shape& shape) {
  Index product = 1;
  for (int64_t size : shape) product *= size;
  return product;
}

// Returns how the groups share a parameter of the `given` shape. It sets to 1 those first and last
// axes of `groups` along which the parameter is shared.
Entries Share(const Shape& given, Shape& groups) {
  Entries entries{1, 1};
  size_t first = 0, end = groups.size();
  const auto is_shared = [&](size_t axis) { return axis < given.size() && given[axis] == 1; };
  for (; first < end && is_shared(first); ++first) groups[first] = 1;
  for (; first < end && is_shared(end - 1); --end) entries.run *= std::exchange(groups[end - 1], 1);
  entries.count = Product(groups);
  return entries;
}

}  // namespace

ffi::Error ParseVariant(std::string_view cell, std::string_view format, Variant& variant) {
  if (!Parse(kCellNames, cell, variant.cell)) return Invalid("cell ", cell, " is unknown");
  if (Parse(kFormatNames, format, variant.format)) return ffi::Error::Success();
  return Invalid("format ", format, " is unknown");
}

ffi::Error ReadSweepCall(ffi::RemainingArgs args, ffi::RemainingRets rets,
                         std::string_view operands, std::string_view results, Variant& variant,
                         Arguments& arguments) {
  std::vector<Field> fields = FieldsOf(variant, arguments);
  const auto find = [&](bool is_result, std::string_view name) -> buffers::Slot* {
    for (Field& field : fields) {
      if ((field.use == kResult) == is_result && field.name == name) return &field.slot;
    }
    return nullptr;
  };
  JAXRNN_TRY(buffers::FillSlots(args, rets, operands, results, find));
  for (const Field& field : fields) {
    if (field.use == kRequired && !field.slot) return Invalid(field.name, " is missing");
  }

  const Shape w_hh = buffers::ShapeOf(*fields[0].slot),
              sequence = buffers::ShapeOf(*fields[1].slot);
  if (w_hh.size() < 2) return Invalid("w_hh must have at least two axes");
  if (sequence.size() < w_hh.size()) {
    return Invalid(fields[1].name, " must have at least as many axes as w_hh");
  }
  const Shape groups(sequence.begin(), sequence.begin() + w_hh.size() - 2);
  const Shape batch(sequence.begin() + groups.size() + 1, sequence.end() - 1);
  const int64_t hidden = w_hh[groups.size()], steps = sequence[groups.size()];
  if (hidden < 1 || hidden > kMaxHidden) {
    return Invalid("w_hh must have 1 to ", kMaxHidden, " rows, got ", hidden);
  }
  if (hidden % 2 == 1 && ValueType(variant.format) != ffi::F32) {
    return Invalid("w_hh must have an even number of rows in a 16-bit format");
  }
  if (steps < 1 || steps > kMaxSteps) {
    return Invalid(fields[1].name, " must have 1 to ", kMaxSteps, " steps, got ", steps);
  }
  variant.hidden = static_cast<int>(hidden);
  arguments.steps = static_cast<int>(steps);
  arguments.groups = Product(groups), arguments.batch = Product(batch);
  arguments.b_z_entries = arguments.b_q_entries = {1, 1};  // where they are absent

  for (const Field& field : fields) {
    if (!field.slot) continue;
    Shape shape = groups;
    if (field.axes < kSequence) {
      Entries& entries = field.axes == kMatrix                ? arguments.w_hh_entries
                         : field.pointer == &arguments.in.b_z ? arguments.b_z_entries
                                                              : arguments.b_q_entries;
      entries = Share(buffers::ShapeOf(*field.slot), shape);
    }
    if (field.axes == kMatrix) shape.push_back(hidden);
    if (field.axes == kSequence) shape.push_back(steps);
    if (field.axes >= kSequence) shape.insert(shape.end(), batch.begin(), batch.end());
    if (field.parts > 0) shape.push_back(field.parts * hidden);
    JAXRNN_TRY(buffers::Check(field.name, *field.slot, field.type, shape));
    *field.pointer = field.slot->untyped_data();
    const size_t access = ffi::ByteWidth(field.type) * (field.parts > 0 && hidden % 2 == 0 ? 2 : 1);
    if (reinterpret_cast<uintptr_t>(*field.pointer) % access != 0) {
      return Invalid(field.name, " must be aligned to ", access, " bytes");
    }
  }
  // By name, not by address, so that every stage of a call finds the same variant.
  ForEachOptional(arguments, [&](int bit, void*& buffer) {
    const auto is_it = [&](const Field& field) { return field.slot && field.pointer == &buffer; };
    variant.absent |= std::none_of(fields.begin(), fields.end(), is_it) << bit;
  });
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cuda
