// What the stages of one sweep over some rows of one group have in common: its sizes, its chunks,
// and the buffers through which the stages pass a chunk to each other.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/group.h"
#include "cpu/live_rows.h"
#include "cpu/products.h"
#include "cpu/schedule.h"
#include "cpu/sweeps.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu {

// Copies `count` numbers. A null source stands for zeros, and a null destination is not wanted.
template <typename T>
inline __attribute__((always_inline)) void Assign(T* to, const T* from, int64_t count) {
  if (to) from ? std::copy_n(from, count, to) : std::fill_n(to, count, T(0));
}

template <typename T>
void Clear(T* to, int64_t count) {
  if (to) std::fill_n(to, count, T(0));
}

// One row of the batch at one step.
struct RowStep {
  int64_t t;
  int64_t b;
  RowPosition at;
  int64_t buffered;  // its row in the buffers of `SweepContext`, if it is live
};

// Some adjacent rows of the batch at one step.
struct StepRows {
  int64_t t;
  Range rows;
  Range buffered;             // where the live ones lie in the buffers of `SweepContext`
  const int64_t* batch_rows;  // which ones are live, or null if all are

  // Returns the row of the batch that is the i-th live one.
  int64_t LiveRow(int64_t i) const { return batch_rows ? batch_rows[i] : rows.begin + i; }
};

template <typename T>
struct SweepContext {
  SweepContext(const Sweep<T>& sweep, const Group<T>& group, const Kernels<T>& kernels)
      : sweep(sweep),
        group(group),
        kernels(kernels),
        n(sweep.sizes.WithBatch(group.rows())),
        traits(TraitsOf(sweep.cell)),
        is_adjoint(sweep.kind == Kind::kAdjoint),
        descends(sweep.reverse != is_adjoint),
        has_skips(group.HasSkips()),
        full_chunk_steps(Chunks::UsualLength(n.steps, n.batch)),
        capacity(full_chunk_steps * n.batch),
        chunks(has_skips ? ChunksOfLiveRows(group, n.steps, capacity, descends)
                         : Chunks(n.steps, full_chunk_steps, descends)),
        q_offset(traits.has_q ? n.columns : 0),
        sums(BufferedRows(), q_offset + n.columns),
        h_prev(BufferedRows(), Wants(kWhh) ? n.hidden : 0),
        earlier_sums(BufferedRows(), sweep.cotangents[kH] ? q_offset + n.columns : 0),
        live_rows_{{{n.batch, capacity, has_skips},
                    {n.batch, capacity, has_skips},
                    {n.batch, capacity, has_skips}}} {}

  // The live rows of a chunk must be found before any stage takes it. The last three are kept.
  void FindLiveRows(int64_t chunk) { live_rows_[chunk % 3].Find(group, chunks.Times(chunk)); }
  const LiveRows& Live(int64_t chunk) const { return live_rows_[chunk % 3]; }

  // Returns the row of the buffers at which a chunk's slots start.
  int64_t FirstBuffered(int64_t chunk) const { return chunk % 2 * capacity; }

  __attribute__((always_inline)) StepRows RowsAt(int64_t chunk, int64_t t, Range rows) const {
    const LiveRows& live = Live(chunk);
    const Range slots = live.Slots(t, rows);
    const int64_t first = FirstBuffered(chunk), *const table = live.batch_rows();
    return {
        t, rows, {first + slots.begin, first + slots.end}, table ? table + slots.begin : nullptr};
  }

  // Calls body(RowStep) for each live row.
  template <typename Body>
  __attribute__((always_inline)) void ForLive(const StepRows& step, const Body& body) const {
    for (int64_t i = 0; i < step.buffered.size(); ++i) {
      const int64_t b = step.LiveRow(i);
      body(RowStep{step.t, b, group.At(step.t, b), step.buffered.begin + i});
    }
  }

  // Calls body(RowStep) for each skipped row.
  template <typename Body>
  __attribute__((always_inline)) void ForSkipped(const StepRows& step, const Body& body) const {
    if (step.buffered.size() == step.rows.size()) return;
    for (int64_t b = step.rows.begin; b < step.rows.end; ++b) {
      const RowPosition at = group.At(step.t, b);
      if (group.Skips(at)) body(RowStep{step.t, b, at, -1});
    }
  }

  // Calls body(rows) on each member of the team, with parts of the batch that have equal work.
  template <typename Body>
  void ShareBatch(int64_t chunk, Team& team, const Body& body) const {
    const int64_t parts = std::min(team.size(), n.batch);
    team.ForEach(parts, [&](int64_t part) { body(Live(chunk).Part(1, parts, part)); });
  }

  // Returns whether the sweep gives a gradient of that weight or bias.
  bool Wants(Name name) const { return sweep.results[name] || sweep.residual_cotangents[name]; }
  // Returns whether the state is known to be zero before the first step.
  bool StartsAtZero() const { return sweep.kind == Kind::kTangent && !sweep.inputs[kH0]; }
  // Returns whether the forward sweep took this step first.
  bool IsFirst(int64_t t) const { return t == (sweep.reverse ? n.steps - 1 : 0); }

  WeightUse UseOf(Name name) const {
    const bool is_narrow = sweep.narrow[name];
    return {n.Rows(name), n.columns, sizeof(T), n.steps, n.batch, is_adjoint, is_narrow};
  }

  // Returns w_ih or w_hh as this sweep multiplies by it, which for an adjoint is transposed.
  Weights<T> Prepare(Name name, bool pack, Team& team) const {
    const int64_t rows = n.Rows(name);
    const T* const data = group.residuals[name];
    if (is_adjoint) return {kernels, team, {data, 1, n.columns}, n.columns, rows, pack};
    return {kernels, team, {data, n.columns, 1}, rows, n.columns, pack, group.narrow[name]};
  }

  // Adds a row of an input to `sum`, if the sweep has that input.
  void AddInput(T* sum, Name name, const RowPosition& at) const {
    if (sweep.inputs[name]) kernels.add(group.inputs(name, at), sum, n.Width(name));
  }

  // A forward or tangent sweep's sum has an offset besides its product: a bias, a linear input or
  // both. This returns whether the product can add it, which needs evenly spaced rows. The rows
  // span that many steps, and `has_gaps` says whether any among them are skipped.
  bool ProductCanAddOffset(Name bias, Name input, int64_t steps, bool has_gaps) const {
    if (!sweep.inputs[input]) return !group.inputs.VariesByMember(bias);
    return !sweep.inputs[bias] && !has_gaps && group.IsDense(input, steps);
  }

  // Makes a product add the offset, given the position of its first row.
  void AddOffset(Product<T>& p, Name bias, Name input, const RowPosition& at) const {
    sweep.inputs[bias] ? p.Add(group.inputs[bias], 0) : p.Add(group.inputs(input, at), n.columns);
  }

  // Writes one row's offset where its sum will be. The product then adds to that, with equal bits.
  void WriteOffset(T* sum, Name bias, Name input, const RowPosition& at) const {
    Assign(sum, group.inputs(sweep.inputs[input] ? input : bias, at), n.columns);
    if (sweep.inputs[input]) AddInput(sum, bias, at);
  }

  const Sweep<T>& sweep;
  const Group<T>& group;
  const Kernels<T>& kernels;
  const Sizes n;
  const CellTraits traits;
  const bool is_adjoint;
  const bool descends;  // whether it takes the last step first
  const bool has_skips;
  const int64_t full_chunk_steps;  // the length of a chunk without skips
  const int64_t capacity;          // the most live rows in a chunk
  const Chunks chunks;
  const int64_t q_offset;  // where q starts in a row of sums, or 0 if z and q are one sum

  // Each of these holds the live rows of two chunks.
  const ScratchRows<T> sums;          // z and q, or their tangents or cotangents
  const ScratchRows<T> h_prev;        // the left factor of the gradient of w_hh
  const ScratchRows<T> earlier_sums;  // in a second derivative, the earlier adjoint's sums

 private:
  int64_t BufferedRows() const { return std::min<int64_t>(2, chunks.count()) * capacity; }

  std::array<LiveRows, 3> live_rows_;
};

}  // namespace jaxrnn::cpu
