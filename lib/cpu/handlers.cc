// The sweeps and the single steps as XLA custom calls: the binding, the check of every buffer, and
// the dispatch on their type.
#include "cpu/handlers.h"

#include <algorithm>
#include <new>
#include <string_view>

#include "cpu/instruction_sets.h"
#include "cpu/loop/run.h"
#include "cpu/steps.h"
#include "cpu/sweeps.h"
#include "ffi/named_buffers.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu {
namespace {

// A call's buffers are those of `Name`, and then the flags, whose type and axes are their own.
constexpr int kFlags = kNameCount;
using Buffers = NamedBuffers<kNameCount + 1>;
constexpr Buffers::Names kNames = {"w_ih", "w_hh", "b_z",    "b_q",    "x",
                                   "z",    "q",    "gates",  "h",      "c",
                                   "h0",   "c0",   "h_last", "c_last", "flags"};

// What the buffers mean. With *G the group axes, *B the batch axes and N = gates * H:
//
//   w_ih [*G, I, N]   w_hh [*G, H, N]   b_z, b_q [*G, N]   h0, c0, h_last, c_last [*G, *B, H]
//   x [*G, T, *B, I]   z, q [.., N]   gates [.., saved * H]   h, c [.., H]   flags [*G, T, *B]
//
// Any operand but h0 may have size 1 along a group axis, and those groups then share it. With the
// attribute `batch_major` = n, the first n batch axes come before T in x, z and h, in every role.
// A float32 forward sweep may have either matrix in bfloat16.
//
// FORWARD. With s = (h, c), s(0) = (h0, c0) and F the cell, each step takes
//
//   z(t) = x(t) w_ih + b_z      q(t) = h(t-1) w_hh + b_q
//   s(t), gates(t) = F(z(t), q(t), s(t-1))
//
// A cell without `has_q` has z and q in one sum, called z. A reset reads s(t-1) as zero. A skip
// overrides it: s(t) = s(t-1), and z, q and gates are zero. The same holds for all that follows.
// An operand z is added to b_z, as a bias for each step and row.
//
// TANGENT. The Jacobian J(t) of s(t) depends only on gates(t) and on one part of s(t) and s(t-1): c
// if the cell `reads_c`, or else h. So the weights and the forward results are the residuals r,
// which fix the linear map. It maps the linear inputs u, the operands that start with "d", to
//
//   dz(t) = u.x(t) w_ih + u.z(t)                dq(t) = dh(t-1) w_hh + u.q(t)
//   ds(t) = J(t) (dz(t), dq(t), ds(t-1)) + u.s(t)      ds(0) = (u.h0, u.c0)
//
// A tangent of a weight or bias adds a known term to a sum, such as x dw_ih, so Python passes it in
// u.z or u.q. For all steps at once, with d = (dz, dq, ds), this is d = A(r) d + E(r) u.
//
// ADJOINT. The transpose maps cotangents v of d to those of u. It solves b = A' b + v, where the
// prime transposes, from the last step to the first:
//
//   b.s(t) = [J(t+1)' b.s(t+1)].s + (b.q(t+1) w_hh', 0) + v.s(t)       plus v.s_last at t = T
//   b.z(t) = [J(t)' b.s(t)].z + v.z(t) + [K(t)' v.gates(t)].z          and the same for q
//
// K(t) is the Jacobian of gates(t) in the sums. The results are b, b.s(0) as dh0 and dc0, and
//
//   dx(t) = b.z(t) w_ih'     dw_ih = sum x(t)' b.z(t)       db_z = sum b.z(t)
//                            dw_hh = sum h(t-1)' b.q(t)     db_q = sum b.q(t)
//
// SECOND ORDER. Let a loss depend on an adjoint's result E' b, with cotangent u. To first order it
// is <u, E' b> = <v, d>, where d solves the tangent equation for that u. Its gradient in v is d: a
// tangent sweep. A change of the residuals moves d by (1 - A)^-1 (dA d + dE u), and so moves <v, d>
// by <b, dA d + dE u>. The gradient in r is therefore that of <b, A(r) d + E(r) u> with b, d and u
// held fixed, in which no step depends on another. The same tangent sweep finds it on its way. It
// takes b as "bar_" operands, and gives the residuals' cotangents as "moved_" results:
//
//   moved_w_ih = sum u.x(t)' b.z(t)      moved_w_hh = sum dh(t-1)' b.q(t)
//   moved_gates, moved_c or moved_h: the gradient of sum <b.s(t), J(t) (dz(t), dq(t), ds(t-1))>
//
// One term of the last sum is a cell's `Curve`. Its part in s(t-1) goes to the step before, or to
// moved_c0 or moved_h0. bar_z and bar_q may be left out if they are just J(t)' b.s(t). In the end
// these cotangents pass back through the forward sweep, which is why its adjoint takes v.gates.
//
// So a target allows these names in each `Role`.
constexpr Signature SignatureOf(CellTraits cell, Kind kind) {
  const NameSet has = ~((cell.has_c ? 0 : SetOf(kC, kC0, kCLast)) |
                        (cell.has_q ? 0 : SetOf(kQ, kBq)) | (cell.saved ? 0 : SetOf(kGates)));
  const NameSet weights = SetOf(kWih, kWhh), biases = has & SetOf(kBz, kBq);
  const NameSet inputs = has & SetOf(kX, kH0, kC0), finals = has & SetOf(kHLast, kCLast);
  const NameSet gates = has & SetOf(kGates), saved = has & SetOf(kGates, kH, kC);
  const NameSet per_step = has & SetOf(kZ, kQ, kH, kC), given = weights | inputs | SetOf(kFlags);
  const NameSet read = weights | gates | (cell.reads_c ? SetOf(kC, kC0) : SetOf(kH, kH0));
  if (kind == Kind::kForward) return {given | biases | SetOf(kZ), 0, 0, saved | finals, 0};
  if (kind == Kind::kTangent) {
    return {given | saved, inputs | per_step, per_step, per_step | finals, read};
  }
  return {given | saved, per_step | finals | gates, 0, per_step | inputs | weights | biases, 0};
}

constexpr Role InputRole(Kind kind) { return kind == Kind::kForward ? kResidual : kLinearInput; }

// Returns the names that a call needs, given those that it has.
Signature Required(const Signature& allowed, const Buffers& named) {
  Signature required = {allowed[kResidual] & ~SetOf(kBz, kBq, kZ, kFlags)};
  const NameSet earlier = named.Present(kEarlierCotangent),
                wanted = named.Present(kResidualCotangent);
  if (earlier || wanted) required[kEarlierCotangent] = allowed[kEarlierCotangent] & SetOf(kH, kC);
  if (earlier & SetOf(kZ, kQ)) required[kEarlierCotangent] = allowed[kEarlierCotangent];
  if (wanted & SetOf(kWih)) required[kLinearInput] = SetOf(kX);
  return required;
}

constexpr size_t kMostAxes = 32;  // an `AxisSet` has no more bits

// All that a call's shapes and attributes say.
struct Geometry {
  ffi::DataType type;
  Sizes sizes;
  Sharing sharing;
  int64_t ahead_of_time = 1;
};

// Reads the sizes off w_hh [*G, H, N], h0 [*G, *B, H] and x, and holds every buffer to them.
ffi::Error CheckShapes(CellTraits cell, Kind kind, const Buffers& named, int64_t batch_major,
                       Geometry& found) {
  const auto w_hh = named(kResidual, kWhh)->dimensions(), x = named(kResidual, kX)->dimensions(),
             h0 = named(kResidual, kH0)->dimensions();
  const auto is_narrow = [&](int name) {
    return kind == Kind::kForward && named(kResidual, name)->element_type() == ffi::BF16;
  };
  const ffi::DataType type = is_narrow(kWhh) ? ffi::F32 : named(kResidual, kWhh)->element_type();
  if (type != ffi::F32 && type != ffi::F64) return Invalid("w_hh must be float32 or float64");
  if (w_hh.size() < 2) return Invalid("w_hh must have at least two axes");
  if (x.size() > kMostAxes) return Invalid("x must have at most ", kMostAxes, " axes");
  if (x.size() < w_hh.size()) return Invalid("x must have at least as many axes as w_hh");
  if (h0.size() + 1 != x.size()) return Invalid("h0 must have one axis fewer than x");
  const int64_t rank = w_hh.size() - 2, batch_rank = x.size() - w_hh.size();
  if (batch_major < 0 || batch_major > batch_rank) {
    return Invalid("batch_major must be 0 to ", batch_rank, ", got ", batch_major);
  }
  const auto batch = [&](int64_t axis) { return x[rank + axis + (axis >= batch_major)]; };
  const int64_t hidden = w_hh[rank], last = x.size() - 1;
  Sizes& n = found.sizes;
  n = {1, x[rank + batch_major], 1, x[last], hidden, cell.gates * hidden, cell.saved * hidden};
  for (int64_t axis = 0; axis < rank; ++axis) n.groups *= h0[axis];
  for (int64_t axis = 0; axis < batch_rank; ++axis) n.batch *= batch(axis);
  for (int64_t axis = 0; axis < batch_major; ++axis) found.ahead_of_time *= batch(axis);
  if (n.hidden == 0) return Invalid("w_hh must have at least one row");
  if (n.steps == 0 || n.inputs == 0) return Invalid("x must have a step and a feature");
  found.type = type;
  Sharing& sharing = found.sharing;
  sharing.shape = h0.begin(), sharing.rank = rank;

  int64_t shape[kMostAxes];
  return named.ForEach([&](int role, int name) {
    const auto given = named(role, name)->dimensions();
    int64_t* end = shape;
    AxisSet shared = 0;
    for (int64_t axis = 0; axis < rank; ++axis) {
      const bool is_shared = role < kResult && size_t(axis) < given.size() && given[axis] == 1;
      *end++ = is_shared ? 1 : h0[axis];
      shared |= AxisSet{is_shared && h0[axis] != 1} << axis;
    }
    if (name <= kWhh) *end++ = n.Rows(Name(name));
    const bool has_time = (name >= kX && name < kH0) || name == kFlags;
    const int64_t time = IsInGivenOrder(Name(name)) ? batch_major : 0;
    for (int64_t axis = 0; name >= kX && axis <= batch_rank; ++axis) {
      if (has_time && axis == time) *end++ = n.steps;
      if (axis < batch_rank) *end++ = batch(axis);
    }
    if (name == kFlags) {
      sharing.flags = shared;
      return named.Check(role, name, ffi::S8, shape, end - shape, "");
    }
    *end++ = n.Width(Name(name));
    if (role == kResidual) sharing.residuals[name] = shared;
    if (role == InputRole(kind)) sharing.inputs[name] = shared;
    if (role == kEarlierCotangent) sharing.cotangents[name] = shared;
    const bool may_differ = name <= kWhh && type == ffi::F32 && is_narrow(name);
    return named.Check(role, name, may_differ ? ffi::BF16 : type, shape, end - shape, "w_hh");
  });
}

template <typename T>
void RunSweep(Cell cell, Kind kind, bool reverse, const Geometry& geometry, const Buffers& named,
              const Kernels<T>& kernels, int64_t threads, const Scheduler& schedule) {
  const Sizes& n = geometry.sizes;
  Sweep<T> sweep{kind,
                 cell,
                 reverse,
                 n,
                 named.Data<int8_t>(kResidual, kFlags),
                 {},
                 {},
                 {},
                 {},
                 {},
                 geometry.sharing,
                 geometry.ahead_of_time};
  named.ForEach([&](int role, int name) {
    const ffi::AnyBuffer& buffer = *named(role, name);
    T* const data = named.Data<T>(role, name);
    if (role >= kResult) {
      PreferHugePages(data, buffer.size_bytes());
      // With no rows, a weight gradient is an empty sum.
      if (n.batch == 0) std::fill_n(data, buffer.element_count(), T(0));
      (role == kResult ? sweep.results : sweep.residual_cotangents)[name] = data;
    } else if (buffer.element_type() == ffi::BF16) {
      sweep.narrow[name] = named.Data<uint16_t>(role, name);
    } else if (name != kFlags) {
      if (role == kResidual) sweep.residuals[name] = data;
      if (role == InputRole(kind)) sweep.inputs[name] = data;
      if (role == kEarlierCotangent) sweep.cotangents[name] = data;
    }
    return ffi::Error::Success();
  });
  if (n.groups == 0 || n.batch == 0) return;
  Run(sweep, kernels, threads, schedule);
}

// Calls `work` with the kernels, the number of threads and a scheduler, and turns a lack of memory
// into an error.
template <typename Work>
ffi::Error WithKernels(ffi::ThreadPool& pool, Work work) try {
  const InstructionSet& chosen = ChosenInstructionSet();
  if (!chosen.kernels) return {ffi::ErrorCode::kFailedPrecondition, chosen.unavailable};
  work(*chosen.kernels, pool.num_threads(),
       [&](std::function<void()> helper) { pool.Schedule(std::move(helper)); });
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "jaxrnn: no memory for a kernel's scratch"};
}

template <typename Value>
ffi::Error ReadAttribute(const ffi::Dictionary& attributes, std::string_view name, Value& value) {
  const auto found = attributes.get<Value>(name);
  if (found.has_error()) return Invalid(name, " is missing, or has the wrong type");
  value = *found;
  return ffi::Error::Success();
}

template <Cell cell, Kind kind>
ffi::Error SweepHandler(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                        ffi::Dictionary attributes) {
  std::string_view operands, results;
  bool reverse = false;
  int64_t batch_major = 0;  // optional
  JAXRNN_TRY(ReadAttribute(attributes, "operands", operands));
  JAXRNN_TRY(ReadAttribute(attributes, "results", results));
  JAXRNN_TRY(ReadAttribute(attributes, "reverse", reverse));
  if (attributes.size() > 3) JAXRNN_TRY(ReadAttribute(attributes, "batch_major", batch_major));
  if (attributes.size() > 4) return Invalid("a sweep has no more than four attributes");

  static constexpr Signature kAllowed = SignatureOf(TraitsOf(cell), kind);
  Buffers named(kNames, /*linear=*/kind != Kind::kForward);
  Geometry geometry;
  JAXRNN_TRY(named.Fill(kAllowed, args, rets, operands, results));
  JAXRNN_TRY(named.Require(Required(kAllowed, named)));
  JAXRNN_TRY(CheckShapes(TraitsOf(cell), kind, named, batch_major, geometry));
  return WithKernels(
      pool, [&](const KernelTable& table, int64_t threads, const Scheduler& schedule) {
        if (geometry.type == ffi::F32) {
          RunSweep(cell, kind, reverse, geometry, named, table.f32, threads, schedule);
        } else {
          RunSweep(cell, kind, reverse, geometry, named, table.f64, threads, schedule);
        }
      });
}

template <Cell cell, bool linear>
ffi::Error StepHandler(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                       std::string_view operands, std::string_view results) {
  const auto step = ReadStepBuffers(cell, linear, args, rets, operands, results);
  if (step.has_error()) return step.error();
  return WithKernels(pool,
                     [&](const KernelTable& table, int64_t threads, const Scheduler& schedule) {
                       RunStep(*step, table, threads, schedule);
                     });
}

template <int version>
ffi::Error LoopHandler(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                       ffi::Span<const int64_t> words) {
  loop::Program program;
  JAXRNN_TRY(loop::Read(version, words, args, rets, program));
  return WithKernels(pool, [&](const KernelTable&, int64_t threads, const Scheduler& schedule) {
    loop::Run(program, ChosenInstructionSet(), threads, schedule);
  });
}

template <int version>
XLA_FFI_Handler* BindLoop() {
  XLA_FFI_DEFINE_HANDLER(handler, LoopHandler<version>,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<ffi::Span<const int64_t>>("program"));
  return handler;
}

template <Cell cell, Kind kind>
XLA_FFI_Handler* BindSweep() {
  XLA_FFI_DEFINE_HANDLER(
      handler, (SweepHandler<cell, kind>),
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  return handler;
}

template <Cell cell, bool linear>
XLA_FFI_Handler* BindStep() {
  XLA_FFI_DEFINE_HANDLER(handler, (StepHandler<cell, linear>), BindNamedBuffers<ffi::ThreadPool>());
  return handler;
}

}  // namespace

Registrations Handlers() {
  // Only programs that were exported before version 0.2 call the first.
  Registrations all{{"jaxrnn_loop_v1", BindLoop<1>()}, {"jaxrnn_loop_v2", BindLoop<2>()}};
  ForEachCell([&](auto constant) {
    constexpr Cell cell = decltype(constant)::value;
    const auto add = [&](const char* kind, XLA_FFI_Handler* handler) {
      all.push_back({Concat("jaxrnn_", TraitsOf(cell).name, "_", kind, "_v1"), handler});
    };
    add("forward", BindSweep<cell, Kind::kForward>());
    add("tangent", BindSweep<cell, Kind::kTangent>());
    add("adjoint", BindSweep<cell, Kind::kAdjoint>());
    if constexpr (TraitsOf(cell).has_steps) {
      add("step_forward", BindStep<cell, false>());
      add("step_linear", BindStep<cell, true>());
    }
  });
  return all;
}

}  // namespace jaxrnn::cpu
