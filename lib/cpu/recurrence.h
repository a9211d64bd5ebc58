// The serial part of a sweep: at each step, one product with w_hh, and the cell of each live row.
#pragma once

#include <cstdint>

#include "cpu/row_states.h"
#include "cpu/schedule.h"
#include "cpu/sweep_context.h"

namespace jaxrnn::cpu {

template <typename T>
class Recurrence {
 public:
  Recurrence(const SweepContext<T>& context, Team& team)
      : context_(context),
        packs_w_hh_(context.UseOf(kWhh).PacksForSteps()),
        w_hh_(context.Prepare(kWhh, packs_w_hh_, team)),
        sharing_(context.kernels),
        states_(context),
        gathered_h_(context.n.batch, context.has_skips ? context.n.hidden : 0) {
    sharing_.AddWeights(context.UseOf(kWhh).bytes(), packs_w_hh_);
  }

  const StepSharing<T>& sharing() const { return sharing_; }
  const RowStates<T>& states() const { return states_; }

  // Takes a slice of the batch through a chunk. A team of several gets the whole batch, and shares
  // each step.
  void Run(int64_t chunk, Slice slice, Team& team) const {
    const Range rows = context_.Live(chunk).Part(kRowUnit, slice.count, slice.index);
    context_.chunks.ForEachStep(chunk, [&](int64_t t) {
      const StepRows step = context_.RowsAt(chunk, t, rows);
      context_.is_adjoint ? StepAdjoint(chunk, step, team) : StepOnward(chunk, step, team);
    });
  }

 private:
  // Takes one step of a forward or tangent sweep.
  void StepOnward(int64_t chunk, const StepRows& step, Team& team) const {
    states_.ApplyResets(step);
    MultiplyState(step, team);
    ShareRows(chunk, step, team, [&](const StepRows& part) {
      context_.ForLive(part, [&](const RowStep& row) { states_.StepOnward(row); });
      // The results are written in a second loop, or each row would wait for its own stores.
      context_.ForLive(part, [&](const RowStep& row) { states_.WriteOnward(row); });
      context_.ForSkipped(part, [&](const RowStep& row) { states_.Skip(row); });
    });
  }

  void StepAdjoint(int64_t chunk, const StepRows& step, Team& team) const {
    ShareRows(chunk, step, team, [&](const StepRows& part) {
      context_.ForLive(part, [&](const RowStep& row) { states_.StepAdjoint(row); });
      context_.ForSkipped(part, [&](const RowStep& row) { states_.Skip(row); });
    });
    if (context_.sweep.results[kH0] || !context_.IsFirst(step.t)) MultiplyState(step, team);
    states_.ApplyResets(step);
  }

  // Has each member of the team call body(StepRows) for its part of a step.
  template <typename Body>
  void ShareRows(int64_t chunk, const StepRows& step, Team& team, const Body& body) const {
    if (team.size() == 1) return body(step);
    context_.ShareBatch(chunk, team,
                        [&](Range part) { body(context_.RowsAt(chunk, step.t, part)); });
  }

  // Adds h w_hh to the q of each live row or, in an adjoint, q w_hh' to its h.
  void MultiplyState(const StepRows& step, Team& team) const {
    const int64_t t = step.t, count = step.buffered.size();
    if (count == 0) return;

    // The live rows' sums are adjacent. Where their states are not, the product uses a copy.
    const ScratchRows<T>& states = states_.h();
    const int64_t hidden = context_.n.hidden;
    const bool has_gaps = step.LiveRow(count - 1) - step.LiveRow(0) >= count;
    for (int64_t i = 0; has_gaps && i < count; ++i) {
      Assign(gathered_h_[step.rows.begin + i], states[step.LiveRow(i)], hidden);
    }
    T* const h = has_gaps ? gathered_h_[step.rows.begin] : states[step.LiveRow(0)];
    T* const q = context_.sums[step.buffered.begin] + context_.q_offset;
    const int64_t h_stride = states.stride(), q_stride = context_.sums.stride();
    Product<T> p = context_.is_adjoint ? w_hh_.Times(q, q_stride, count, h, h_stride)
                                       : w_hh_.Times(h, h_stride, count, q, q_stride);

    // A q that is kept apart from z starts from its own offset, and not from the projection.
    const bool has_offset = context_.q_offset && !context_.is_adjoint;
    const bool is_zero = context_.StartsAtZero() && context_.IsFirst(t);
    if (has_offset && !is_zero && context_.ProductCanAddOffset(kBq, kQ, 1, has_gaps)) {
      context_.AddOffset(p, kBq, kQ, context_.group.At(t, step.LiveRow(0)));
    } else {
      for (int64_t i = 0; has_offset && i < count; ++i) {
        context_.WriteOffset(q + i * q_stride, kBq, kQ, context_.group.At(t, step.LiveRow(i)));
      }
      p.Add(p.out, p.out_stride);
    }
    if (!is_zero) sharing_.Multiply(p, t, team);
    for (int64_t i = 0; has_gaps && context_.is_adjoint && i < count; ++i) {
      Assign(states[step.LiveRow(i)], gathered_h_[step.rows.begin + i], hidden);
    }
  }

  const SweepContext<T>& context_;
  const bool packs_w_hh_;
  const Weights<T> w_hh_;
  StepSharing<T> sharing_;
  const RowStates<T> states_;
  const ScratchRows<T> gathered_h_;  // each slice uses the rows that start at its own first one
};

}  // namespace jaxrnn::cpu
