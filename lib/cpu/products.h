// Weights packed for a call, and products cut into tasks for a team.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/ranges.h"
#include "runtime/scratch.h"
#include "runtime/team.h"

namespace jaxrnn::cpu {

// A matrix of weights `[depth, columns]`. Unless it is packed here, each product packs it again or
// reads it where it lies. `narrow` holds the weights instead of `matrix.data` if they are bfloat16.
template <typename T>
class Weights {
 public:
  Weights(const Kernels<T>& kernels, Team& team, Matrix<T> matrix, int64_t depth, int64_t columns,
          bool pack, const uint16_t* narrow = nullptr)
      : matrix_(matrix),
        narrow_(narrow),
        depth_(depth),
        columns_(columns),
        lanes_(kernels.lanes),
        strips_(pack ? CeilDiv(columns, kernels.lanes) : 0, pack ? depth * kernels.lanes : 0) {
    if (!pack) return;
    const int64_t strips_per_task = 16, block = strips_per_task * kernels.lanes;
    team.ForEach(CeilDiv(columns, block), [&](int64_t task) {
      const int64_t first = task * block, count = std::min(block, columns - first);
      T* const to = strips_[task * strips_per_task];
      if (narrow) {
        return kernels.pack_narrow({narrow + first, matrix.row_stride, 1}, depth, count, to,
                                   strips_.stride());
      }
      Matrix<T> part = matrix;
      part.data += first * matrix.column_stride;
      kernels.pack(part, depth, count, to, strips_.stride());
    });
  }

  // Returns the product out = left @ this, for a kernel to do.
  Product<T> Times(const T* left, int64_t left_stride, int64_t rows, T* out,
                   int64_t out_stride) const {
    return {out,
            out_stride,
            nullptr,
            0,
            {left, left_stride, 1},
            matrix_,
            {strips_[0], strips_.stride(), lanes_},
            rows,
            columns_,
            depth_,
            Order::kAny,
            narrow_};
  }

 private:
  Matrix<T> matrix_;
  const uint16_t* narrow_;
  int64_t depth_;
  int64_t columns_;
  int64_t lanes_;
  ScratchRows<T> strips_;
};

// Returns the part of a product that gives those rows.
template <typename T>
Product<T> RowsOf(Product<T> p, Range rows) {
  p.out += rows.begin * p.out_stride;
  if (p.initial) p.initial += rows.begin * p.initial_stride;
  p.left.data += rows.begin * p.left.row_stride;
  p.rows = rows.size();
  return p;
}

// Returns the part of a product that gives those columns. They start at a multiple of `lanes`.
template <typename T>
Product<T> ColumnsOf(Product<T> p, Range columns, int64_t lanes) {
  p.out += columns.begin;
  if (p.initial) p.initial += columns.begin;
  if (p.right.data) p.right.data += columns.begin * p.right.column_stride;
  if (p.narrow) p.narrow += columns.begin;
  if (p.packed.data) p.packed.data += columns.begin / lanes * p.packed.strip_stride;
  p.columns = columns.size();
  return p;
}

// Returns into how many tasks to cut `work` multiply-adds that come in `units` indivisible pieces.
inline int64_t TaskCount(double work, int64_t units, int64_t threads) {
  constexpr double kLeastWork = 1 << 18;  // repays the cost of handing a task over
  constexpr int64_t kTasksPerThread = 4;  // enough to even out the threads' shares
  if (threads == 1) return 1;
  return std::clamp<double>(work / kLeastWork, 1, std::min(units, kTasksPerThread * threads));
}

// A product's columns are cut into tasks at multiples of this, which keeps its panels whole.
constexpr int64_t TaskColumns(int64_t lanes) { return 6 * lanes; }

// Cuts a few independent products into one numbered list of tasks.
template <typename T>
class ProductTasks {
 public:
  explicit ProductTasks(const Kernels<T>& kernels) : kernels_(kernels) {}

  // Empties the list. The next products will be cut for that many threads.
  void Reset(int64_t threads) {
    threads_ = threads;
    entry_count_ = count_ = 0;
  }

  void Add(const Product<T>& product) {
    Entry& entry = entries_[entry_count_++];
    entry.product = product;
    // Cutting the rows would make every task pack the same matrix again.
    entry.by_rows = product.packed.data && product.rows > product.columns;
    const auto units = [&] {
      return entry.by_rows ? CeilDiv(product.rows, kTaskRows)
                           : CeilDiv(product.columns, ColumnUnit());
    };
    const double work = double(product.rows) * product.columns * product.depth;
    entry.tasks = threads_ == 1 ? 1 : TaskCount(work, units(), threads_);
    count_ += entry.tasks;
  }

  int64_t count() const { return count_; }

  void Run(int64_t task) const {
    const Entry* entry = entries_.data();
    for (; task >= entry->tasks; ++entry) task -= entry->tasks;
    const Product<T>& p = entry->product;
    if (entry->tasks == 1) return kernels_.multiply(p);
    kernels_.multiply(
        entry->by_rows
            ? RowsOf(p, Share(p.rows, kTaskRows, entry->tasks, task))
            : ColumnsOf(p, Share(p.columns, ColumnUnit(), entry->tasks, task), kernels_.lanes));
  }

 private:
  static constexpr int64_t kTaskRows = 24;  // a multiple of every tile's height

  struct Entry {
    Product<T> product;
    bool by_rows;
    int64_t tasks;
  };

  int64_t ColumnUnit() const { return TaskColumns(kernels_.lanes); }

  const Kernels<T>& kernels_;
  int64_t threads_ = 1;
  std::array<Entry, 5> entries_;  // enough for the gradients of x, two weights and two biases
  int entry_count_ = 0;
  int64_t count_ = 0;
};

}  // namespace jaxrnn::cpu
