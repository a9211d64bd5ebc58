// Copies a matrix into contiguous strips. Only for kernels.cc.
#pragma once

#include <utility>

#include "cpu/kernels.h"
#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

// Swaps the off-diagonal quarters of every square of side 2 * kHalf, and then of each smaller one.
template <typename T, int kHalf = kLanes<T> / 2, int... kLane>
JAXRNN_INLINE void Transpose(Vector<T>* rows, std::integer_sequence<int, kLane...> lanes) {
  JAXRNN_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kHalf) continue;
    const Vector<T> upper = rows[i], lower = rows[i + kHalf];
    rows[i] = Vector<T>{(kLane & kHalf ? lower : upper)[kLane & ~kHalf]...};
    rows[i + kHalf] = Vector<T>{(kLane & kHalf ? lower : upper)[kLane | kHalf]...};
  }
  if constexpr (kHalf > 1) Transpose<T, kHalf / 2>(rows, lanes);
}

// One strip, from `columns` contiguous columns that lie `stride` apart.
template <typename T>
void PackTransposed(const T* from, int64_t stride, int64_t rows, int64_t columns, T* strip) {
  constexpr int lanes = kLanes<T>;
  Elementwise<T>(rows, [&](auto at) {
    Vector<T> square[lanes];
    JAXRNN_UNROLL for (int j = 0; j < lanes; ++j) {
      square[j] = j < columns ? at[from + j * stride].parts[0] : Vector<T>{};
    }
    Transpose<T>(square, std::make_integer_sequence<int, lanes>());
    JAXRNN_UNROLL for (int i = 0; i < lanes; ++i) {
      if (at.offset + i < rows) Store(strip + (at.offset + i) * lanes, square[i]);
    }
  });
}

template <typename T>
void Pack(Matrix<T> source, int64_t rows, int64_t columns, T* strips, int64_t strip_stride) {
  constexpr int64_t lanes = kLanes<T>;
  if (source.column_stride != 1) {
    for (int64_t j = 0; j < columns; j += lanes, strips += strip_stride) {
      PackTransposed(source.data + j * source.column_stride, source.column_stride, rows,
                     columns - j, strips);
    }
    return;
  }
  for (int64_t i = 0; i < rows; ++i) {
    const T* from = source.data + i * source.row_stride;
    T* to = strips + i * lanes;
    int64_t j = 0;
    for (; j + lanes <= columns; j += lanes, to += strip_stride) Store(to, Load(from + j));
    if (j < columns) Store(to, LoadFirst(from + j, columns - j));
  }
}

}  // namespace
}  // namespace jaxrnn::cpu
