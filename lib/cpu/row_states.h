// The state of each row of a sweep's batch, and what one step does to it apart from the products:
// the cell, the inputs that are added to it, and the results that are written. handlers.cc has the
// formulas.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/sweep_context.h"

namespace jaxrnn::cpu {

// Different threads may step different rows at the same time.
template <typename T>
class RowStates {
 public:
  explicit RowStates(const SweepContext<T>& context)
      : context_(context),
        sweep_(context.sweep),
        group_(context.group),
        n_(context.n),
        cell_(context.kernels.cells[static_cast<int>(sweep_.cell)]),
        h_(n_.batch, n_.hidden),
        c_(n_.batch, context.traits.has_c ? n_.hidden : 0),
        curvature_(n_.batch, sweep_.cotangents[kH] ? 2 * n_.hidden + n_.saved : 0),
        zeros_(1, sweep_.kind == Kind::kForward ? 0 : n_.hidden) {
    Clear(zeros_[0], n_.hidden);
  }

  // Returns the carried h of every row, or its tangent or cotangent.
  const ScratchRows<T>& h() const { return h_; }

  // Reads the states from which the sweep starts.
  void Start() const {
    for (int64_t b = 0; b < n_.batch; ++b) {
      const RowPosition at = group_.At(0, b);
      Assign(h_[b], group_.inputs(context_.is_adjoint ? kHLast : kH0, at), n_.hidden);
      Assign(c_[b], group_.inputs(context_.is_adjoint ? kCLast : kC0, at), n_.hidden);
      for (Name name : {kH0, kC0}) Clear(group_.residual_cotangents(name, at), n_.hidden);
    }
  }

  // Writes the states at which it ends.
  void Finish() const {
    for (int64_t b = 0; b < n_.batch; ++b) {
      const RowPosition at = group_.At(0, b);
      Assign(group_.results(context_.is_adjoint ? kH0 : kHLast, at), h_[b], n_.hidden);
      Assign(group_.results(context_.is_adjoint ? kC0 : kCLast, at), c_[b], n_.hidden);
    }
  }

  void ApplyResets(const StepRows& rows) const {
    if (!sweep_.flags) return;
    context_.ForLive(rows, [&](const RowStep& step) {
      if (group_.Flags(step.at) != kReset) return;
      Clear(h_[step.b], n_.hidden);
      Clear(c_[step.b], n_.hidden);
    });
  }

  // Runs the cell of a forward or tangent sweep, once the row's sums are complete.
  void StepOnward(const RowStep& step) const {
    const Row<T> row = RowAt(step);
    if (sweep_.kind == Kind::kForward) return cell_.forward(row, n_.hidden);
    FetchAhead(step);
    if (sweep_.cotangents[kH]) WriteCurvature(step, row);
    cell_.tangent(row, n_.hidden);
  }

  // Completes that step, by writing its results.
  void WriteOnward(const RowStep& step) const {
    AddInputsAndWriteState(step);
    WriteSums(step);
  }

  // Runs the adjoint of the cell, which gives the cotangents of the row's sums.
  void StepAdjoint(const RowStep& step) const {
    const Row<T> row = RowAt(step);
    FetchAhead(step);
    AddInputsAndWriteState(step);
    cell_.adjoint(row, n_.hidden);
    if (sweep_.inputs[kGates]) cell_.pull_gates(row, group_.inputs(kGates, step.at), n_.hidden);
    context_.AddInput(row.z, kZ, step.at);
    context_.AddInput(row.q, kQ, step.at);
    WriteSums(step);
    Assign(context_.h_prev[step.buffered], row.h_prev, n_.hidden);
  }

  // Takes a skipped step of any sweep. The state passes through it, and all other results are zero.
  void Skip(const RowStep& step) const {
    if (sweep_.kind != Kind::kForward) FetchAhead(step);
    AddInputsAndWriteState(step);
    for (Name name : {kZ, kQ, kGates}) Clear(group_.results(name, step.at), n_.Width(name));
    if (!sweep_.cotangents[kH]) return;
    for (Name name : {kGates, kH, kC})
      Clear(group_.residual_cotangents(name, step.at), n_.Width(name));
  }

 private:
  // Returns the row of a state at the step that the forward sweep took before this one.
  template <typename Number>
  Number* Previous(const GroupBuffers<Number>& buffers, Name sequence, Name boundary,
                   const RowStep& step) const {
    if (context_.IsFirst(step.t)) return buffers(boundary, step.at);
    return buffers(sequence, group_.At(step.t + (sweep_.reverse ? 1 : -1), step.b));
  }

  __attribute__((always_inline)) Row<T> RowAt(const RowStep& step) const {
    T *const z = context_.sums[step.buffered], *const q = z + context_.q_offset;
    Row<T> row{z, q, h_[step.b], c_[step.b], group_.results(kGates, step.at), {}, {}, {}, {}, {}};
    if (sweep_.kind == Kind::kForward) return row;
    const bool is_reset = group_.Flags(step.at);
    row.gates = group_.residuals(kGates, step.at);
    row.h_now = group_.residuals(kH, step.at);
    row.c_now = group_.residuals(kC, step.at);
    row.h_prev = is_reset ? zeros_[0] : Previous(group_.residuals, kH, kH0, step);
    row.c_prev = is_reset ? zeros_[0] : Previous(group_.residuals, kC, kC0, step);
    return row;
  }

  // The next step's rows lie a whole batch away, often backwards, where no prefetcher looks. If
  // that step is skipped, it reads only its inputs to the state.
  // GCC deletes a call of a function that only prefetches, unless it is inlined.
  __attribute__((always_inline)) void FetchAhead(const RowStep& step) const {
    const int64_t t = step.t + (context_.descends ? -1 : 1);
    if (t < 0 || t >= n_.steps) return;
    const RowPosition at = group_.At(t, step.b);
    if (group_.Skips(at)) {
      for (Name name : {kH, kC}) Fetch(group_.inputs(name, at), n_.hidden);
      return;
    }
    for (Name name : {kGates, kH, kC}) {
      Fetch(group_.residuals(name, at), n_.Width(name));
      Fetch(group_.inputs(name, at), n_.Width(name));
      Fetch(group_.cotangents(name, at), n_.Width(name));
    }
  }

  __attribute__((always_inline)) static void Fetch(const T* row, int64_t width) {
    for (int64_t j = 0; row && j < width; j += kCacheLine / sizeof(T)) {
      __builtin_prefetch(row + j, /*write=*/0, /*locality=*/2);
    }
  }

  // Puts the earlier adjoint's sums in their buffer. Unless they are given, they are found again
  // from its states, which is faster than reading them from memory.
  void BufferEarlierSums(const RowStep& step, Row<T> row) const {
    const auto bar = [&](Name name) { return group_.cotangents(name, step.at); };
    row.z = context_.earlier_sums[step.buffered];
    row.q = row.z + context_.q_offset;
    if (bar(kZ)) {
      Assign(row.z, bar(kZ), n_.columns);
      return Assign(context_.q_offset ? row.q : nullptr, bar(kQ), n_.columns);
    }
    row.h = curvature_[step.b];
    row.c = row.h + n_.hidden;
    Assign(row.h, bar(kH), n_.hidden);
    Assign(row.c, bar(kC), n_.hidden);
    cell_.adjoint(row, n_.hidden);
  }

  // Writes what a tangent step adds to a second derivative. It must precede the tangent's cell.
  void WriteCurvature(const RowStep& step, const Row<T>& row) const {
    const auto [state, boundary] =
        context_.traits.reads_c ? std::pair(kC, kC0) : std::pair(kH, kH0);
    const bool is_reset = group_.Flags(step.at);
    T* const gates = group_.residual_cotangents(kGates, step.at);
    T* const now = group_.residual_cotangents(state, step.at);
    T* const spare = curvature_[step.b];
    Assign(context_.h_prev[step.buffered], is_reset ? nullptr : row.h, n_.hidden);
    BufferEarlierSums(step, row);
    const Curvature<T> out{group_.cotangents(kH, step.at), group_.cotangents(kC, step.at),
                           gates ? gates : spare + 2 * n_.hidden, now ? now : spare + n_.hidden,
                           spare};
    cell_.curvature(row, out, n_.hidden);
    T* const previous = Previous(group_.residual_cotangents, state, boundary, step);
    if (previous && !is_reset) context_.kernels.add(out.state_prev, previous, n_.hidden);
  }

  void AddInputsAndWriteState(const RowStep& step) const {
    context_.AddInput(h_[step.b], kH, step.at);
    context_.AddInput(c_[step.b], kC, step.at);
    Assign(group_.results(kH, step.at), h_[step.b], n_.hidden);
    Assign(group_.results(kC, step.at), c_[step.b], n_.hidden);
  }

  void WriteSums(const RowStep& step) const {
    const T* const z = context_.sums[step.buffered];
    Assign(group_.results(kZ, step.at), z, n_.columns);
    Assign(group_.results(kQ, step.at), z + context_.q_offset, n_.columns);
  }

  const SweepContext<T>& context_;
  const Sweep<T>& sweep_;
  const Group<T>& group_;
  const Sizes n_;
  const CellKernels<T>& cell_;
  const ScratchRows<T> h_;
  const ScratchRows<T> c_;
  const ScratchRows<T> curvature_;  // the results of `Curvature` that have no better place
  const ScratchRows<T> zeros_;
};

}  // namespace jaxrnn::cpu
