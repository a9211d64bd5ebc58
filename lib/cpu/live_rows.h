// Leaves skipped steps out of a sweep's products.
//
// A row of the batch is live at a step unless its flag says to skip that step. The buffers of a
// chunk hold only its live rows, side by side, in the order of time and then of the batch. So every
// product has full tiles and no padding, whatever the mask is, and nothing needs to be sorted.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/chunks.h"
#include "cpu/group.h"
#include "cpu/ranges.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu {

// Returns chunks that each hold as many steps as have at most `capacity` live rows between them. A
// step with none counts as one, which bounds the steps in a chunk too.
template <typename T>
Chunks ChunksOfLiveRows(const Group<T>& group, int64_t steps, int64_t capacity, bool descends) {
  std::vector<int64_t> ends;
  for (int64_t n = 0, held = 0; n < steps; ++n) {
    const int64_t rows = std::max<int64_t>(1, group.CountLiveRows(descends ? steps - 1 - n : n));
    if (held + rows > capacity) ends.push_back(n), held = 0;
    held += rows;
  }
  ends.push_back(steps);
  return {std::move(ends), descends};
}

// The live rows of one chunk. A row's slot is its position among them.
class LiveRows {
 public:
  // Only a sweep that `has_skips` needs any tables.
  LiveRows(int64_t batch, int64_t capacity, bool has_skips)
      : batch_(batch), tables_(3, has_skips ? capacity + 1 : 0) {}

  // Finds the live rows of the chunk that covers those times.
  template <typename T>
  void Find(const Group<T>& group, Range times) {
    times_ = times;
    count_ = times.size() * batch_;
    int64_t *const rows = tables_[kBatchRows], *const first = tables_[kFirstSlots];
    int64_t* const costs = tables_[kCostsBefore];
    if (!rows) return;
    count_ = 0;
    std::fill_n(costs, batch_ + 1, 0);
    for (int64_t t = times.begin; t < times.end; ++t) {
      first[t - times.begin] = count_;
      // There is no branch here for a random mask to mispredict, at the price of one spare entry.
      for (int64_t b = 0; b < batch_; ++b) {
        const bool is_live = !group.Skips(group.At(t, b));
        rows[count_] = b;
        count_ += is_live;
        costs[b + 1] += is_live ? kCostOfLiveRow : 1;
      }
    }
    first[times.size()] = count_;
    for (int64_t b = 0; b < batch_; ++b) costs[b + 1] += costs[b];
    is_full_ = count_ == times.size() * batch_;
  }

  Range times() const { return times_; }
  int64_t count() const { return count_; }
  bool is_full() const { return is_full_; }  // whether every row is live at every step

  // Returns the live rows in an average step.
  int64_t PerStep() const { return is_full_ ? batch_ : CeilDiv(count_, times_.size()); }

  // Returns the slots of those among `rows` of the batch that are live at step `t`.
  __attribute__((always_inline)) Range Slots(int64_t t, Range rows) const {
    const int64_t step = t - times_.begin;
    if (is_full_) return {step * batch_ + rows.begin, step * batch_ + rows.end};
    const int64_t* const first = tables_[kFirstSlots] + step;
    if (rows.size() == batch_) return {first[0], first[1]};
    const int64_t* const table = tables_[kBatchRows];
    const auto slot = [&](int64_t b) {
      return std::lower_bound(table + first[0], table + first[1], b) - table;
    };
    return {slot(rows.begin), slot(rows.end)};
  }

  // Returns the row of the batch that fills each slot, or null if the chunk is full.
  const int64_t* batch_rows() const { return is_full_ ? nullptr : tables_[kBatchRows]; }

  // Cuts the batch into parts of nearly equal work, and returns part `index`. A full chunk is cut
  // at multiples of `unit`.
  Range Part(int64_t unit, int64_t parts, int64_t index) const {
    if (is_full_ || parts == 1) return Share(batch_, unit, parts, index);
    return {Boundary(parts, index), Boundary(parts, index + 1)};
  }

 private:
  enum Table {
    kBatchRows,    // for each slot, its row of the batch
    kFirstSlots,   // for each step and for the end, the slots before it
    kCostsBefore,  // for each row of the batch and for the end, the work of the rows before it
  };

  // The time of a live row's step over that of a skipped one, which only copies its state. This is
  // an estimate, not a measurement, and it affects only the balance among threads.
  static constexpr int64_t kCostOfLiveRow = 16;

  // Returns the row before which the cost is nearest to index / parts of the whole.
  int64_t Boundary(int64_t parts, int64_t index) const {
    const int64_t* const costs = tables_[kCostsBefore];
    return NearestTo(costs[batch_] * index / parts, costs, batch_);
  }

  const int64_t batch_;
  Range times_ = {};
  int64_t count_ = 0;
  bool is_full_ = true;
  const ScratchRows<int64_t> tables_;
};

}  // namespace jaxrnn::cpu
