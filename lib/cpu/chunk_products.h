// The large products of a sweep, each of which takes all the live rows of a chunk at once: the
// input projection ahead of the steps, and the gradients of x, the weights and the biases behind.
#pragma once

#include <cstdint>

#include "cpu/products.h"
#include "cpu/sweep_context.h"

namespace jaxrnn::cpu {

template <typename T>
class ChunkProducts {
 public:
  ChunkProducts(const SweepContext<T>& context, Team& team)
      : context_(context),
        sweep_(context.sweep),
        group_(context.group),
        n_(context.n),
        team_(team),
        is_x_dense_(group_.IsDense(kX, context.full_chunk_steps)),
        w_ih_(context.Prepare(kWih, PacksWeights(), team)),
        x_ahead_(context.capacity, RoomForX(!context.is_adjoint && sweep_.inputs[kX])),
        x_behind_(context.capacity, RoomForX(context.Wants(kWih))),
        dx_(context.capacity, RoomForX(sweep_.results[kX])) {}

  // Adds the product that gives a chunk's z, in a forward or tangent sweep.
  void AddProjection(int64_t chunk, ProductTasks<T>& products) const {
    const LiveRows& live = context_.Live(chunk);
    if (live.count() == 0) return;
    const ScratchRows<T>& sums = context_.sums;
    const bool adds_offset =
        sweep_.inputs[kX] &&
        context_.ProductCanAddOffset(kBz, kZ, live.times().size(), !live.is_full());
    if (!adds_offset) {
      ForLiveRows(chunk, [&](const RowStep& row) {
        context_.WriteOffset(sums[row.buffered], kBz, kZ, row.at);
      });
    }
    if (!sweep_.inputs[kX]) return;
    const Matrix<T> x = RowsOfX(group_.inputs, chunk, x_ahead_);
    T* const z = sums[context_.FirstBuffered(chunk)];
    Product<T> p = w_ih_.Times(x.data, x.row_stride, live.count(), z, sums.stride());
    adds_offset ? context_.AddOffset(p, kBz, kZ, Start(chunk)) : p.Add(p.out, p.out_stride);
    products.Add(p);
  }

  // Adds the products that give a chunk's dx, and its terms of the gradients that sum over rows.
  void AddGradients(int64_t chunk, ProductTasks<T>& products) {
    const ScratchRows<T>& cotangents = context_.is_adjoint ? context_.sums : context_.earlier_sums;
    const int64_t first = context_.FirstBuffered(chunk), rows = context_.Live(chunk).count();
    if (rows == 0) return;
    const Matrix<T> z{cotangents[first], cotangents.stride(), 1};
    const Matrix<T> q{z.data + context_.q_offset, z.row_stride, 1};
    if (sweep_.results[kX]) {
      const bool in_place = IsXInPlace(chunk);
      T* const dx = in_place ? group_.results(kX, Start(chunk)) : dx_[0];
      products.Add(
          w_ih_.Times(z.data, z.row_stride, rows, dx, in_place ? n_.inputs : dx_.stride()));
    }
    const auto accumulate = [&](Name name, Matrix<T> left, Matrix<T> right) {
      T* const out = Gradient(name);
      if (!out) return;
      const T* const initial = has_accumulated_ ? out : nullptr;
      const int64_t columns = n_.columns;
      products.Add({out, columns, initial, columns, left, right, {}, n_.Rows(name), columns, rows});
    };
    if (context_.StartsAtZero() && n_.steps == 1) {
      Clear(Gradient(kWhh), n_.hidden * n_.columns);
    } else {
      accumulate(kWhh, {context_.h_prev[first], 1, context_.h_prev.stride()}, q);
    }
    if (Gradient(kWih)) {
      const auto& source = context_.is_adjoint ? group_.residuals : group_.inputs;
      const Matrix<T> x = RowsOfX(source, chunk, x_behind_);
      accumulate(kWih, {x.data, 1, x.row_stride}, z);
    }
    static constexpr T kOne = 1;
    accumulate(kBz, {&kOne, 1, 0}, z);
    accumulate(kBq, {&kOne, 1, 0}, q);
    has_accumulated_ = true;
  }

  // Moves a chunk's dx to the result, once its product is done and before the next one starts.
  void ScatterDx(int64_t chunk) const {
    if (!sweep_.results[kX] || IsXInPlace(chunk)) return;
    const int64_t first = context_.FirstBuffered(chunk);
    const auto clear = [&](const RowStep& row) { Clear(group_.results(kX, row.at), n_.inputs); };
    const auto copy = [&](const RowStep& row) {
      Assign(group_.results(kX, row.at), dx_[row.buffered - first], n_.inputs);
    };
    if (context_.Live(chunk).is_full()) return ForLiveRows(chunk, copy);
    ForSteps(chunk, [&](const StepRows& rows) {
      context_.ForLive(rows, copy);
      context_.ForSkipped(rows, clear);
    });
  }

  // Completes the results after the last turn.
  void Finish() const {
    ScatterDx(context_.chunks.count() - 1);
    if (has_accumulated_) return;
    // Every step was skipped, so each gradient is an empty sum.
    for (Name name : {kWih, kWhh, kBz, kBq}) Clear(Gradient(name), n_.Rows(name) * n_.columns);
  }

 private:
  bool PacksWeights() const {
    const bool multiplies = context_.is_adjoint ? sweep_.results[kX] : sweep_.inputs[kX];
    return multiplies && context_.UseOf(kWih).PacksForChunks(context_.chunks);
  }

  // Returns the width of a buffer for x or dx, which is 0 if no chunk will pass through it.
  int64_t RoomForX(bool is_used) const {
    return is_used && (!is_x_dense_ || context_.has_skips) ? n_.inputs : 0;
  }

  // Returns whether a product can use a chunk of x or dx where it lies.
  bool IsXInPlace(int64_t chunk) const { return is_x_dense_ && context_.Live(chunk).is_full(); }

  RowPosition Start(int64_t chunk) const {
    return group_.At(context_.Live(chunk).times().begin, 0);
  }

  T* Gradient(Name name) const {
    return (context_.is_adjoint ? group_.results : group_.residual_cotangents)[name];
  }

  // Returns the live rows of a chunk of x: where they lie, or else gathered in `room`.
  Matrix<T> RowsOfX(const GroupBuffers<const T>& from, int64_t chunk,
                    const ScratchRows<T>& room) const {
    if (IsXInPlace(chunk)) return {from(kX, Start(chunk)), n_.inputs, 1};
    const int64_t first = context_.FirstBuffered(chunk);
    ForLiveRows(chunk, [&](const RowStep& row) {
      Assign(room[row.buffered - first], from(kX, row.at), n_.inputs);
    });
    return {room[0], room.stride(), 1};
  }

  // Has each member of the team call body(StepRows) at every step, for its part of the batch.
  template <typename Body>
  void ForSteps(int64_t chunk, const Body& body) const {
    const Range times = context_.Live(chunk).times();
    context_.ShareBatch(chunk, team_, [&](Range part) {
      for (int64_t t = times.begin; t < times.end; ++t) body(context_.RowsAt(chunk, t, part));
    });
  }

  // Has the team call body(RowStep) for every live row of a chunk.
  template <typename Body>
  void ForLiveRows(int64_t chunk, const Body& body) const {
    const LiveRows& live = context_.Live(chunk);
    if (!live.is_full()) {
      return ForSteps(chunk, [&](const StepRows& rows) { context_.ForLive(rows, body); });
    }
    // A full chunk comes here mostly when x is batch-major, and this order follows its memory.
    const Range times = live.times();
    const int64_t first = context_.FirstBuffered(chunk);
    context_.ShareBatch(chunk, team_, [&](Range part) {
      for (int64_t b = part.begin; b < part.end; ++b) {
        for (int64_t t = times.begin; t < times.end; ++t)
          body(RowStep{t, b, group_.At(t, b), first + (t - times.begin) * n_.batch + b});
      }
    });
  }

  const SweepContext<T>& context_;
  const Sweep<T>& sweep_;
  const Group<T>& group_;
  const Sizes& n_;
  Team& team_;
  const bool is_x_dense_;  // whether the rows of a chunk without skips are adjacent in x
  const Weights<T> w_ih_;
  const ScratchRows<T> x_ahead_;   // for the projection
  const ScratchRows<T> x_behind_;  // for the gradient of w_ih
  const ScratchRows<T> dx_;
  bool has_accumulated_ = false;
};

}  // namespace jaxrnn::cpu
