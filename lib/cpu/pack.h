// Copies a matrix into contiguous strips. Only kernels.cc may include this.
#pragma once

#include <utility>

#include "cpu/conversions.h"
#include "cpu/kernels.h"
#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

// Transposes a square of vectors in registers. It swaps the off-diagonal quarters of every square
// of side 2 * kHalf, and then of each smaller one.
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

// Packs one strip, from `columns` contiguous columns that lie `stride` apart.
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

// Packs all the strips of a matrix whose rows are contiguous.
template <typename T, typename Source>
void PackRows(Matrix<Source> source, int64_t rows, int64_t columns, T* strips,
              int64_t strip_stride) {
  for (int64_t i = 0; i < rows; ++i) {
    const Source* from = source.data + i * source.row_stride;
    T* to = strips + i * kLanes<T>;
    Elementwise<T>(columns, [&](auto at) {
      Store(to, Read(at, from).parts[0]);
      to += strip_stride;
    });
  }
}

template <typename T>
void Pack(Matrix<T> source, int64_t rows, int64_t columns, T* strips, int64_t strip_stride) {
  if (source.column_stride == 1) return PackRows(source, rows, columns, strips, strip_stride);
  for (int64_t j = 0; j < columns; j += kLanes<T>, strips += strip_stride) {
    PackTransposed(source.data + j * source.column_stride, source.column_stride, rows, columns - j,
                   strips);
  }
}

}  // namespace
}  // namespace jaxrnn::cpu
