// A product of few rows, with weights that are read where they lie. Only kernels.cc may include
// this.
//
// A tile that ran down the whole depth would touch a new page in every row of the weights. This
// takes a band of a few rows from left to right, as prefetchers like it, and parks the partial sums
// in between. They are added in a tile's order, so the two give the same bits.
#pragma once

#include "cpu/conversions.h"
#include "cpu/kernels.h"
#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

// Every product sums this many terms from zero, and then adds them to what it has.
constexpr int64_t kDepthBlock = JAXRNN_VECTOR_BYTES > 32 ? 128 : 256;

// The rows of weights in a band. They often share one set of the first-level cache, which has eight
// ways on Zen 3, where the value for AVX2 was tuned.
constexpr int64_t kBandDepth = JAXRNN_VECTOR_BYTES == 32 ? 8 : 16;
constexpr int64_t kBandBytes = 4096;             // how much of each of those rows a band takes
constexpr int kBandRows = JAXRNN_REGISTERS / 4;  // the rows of `left` that pass over it together

// The arguments of one pass over a band.
template <typename T, typename Source>
struct Band {
  const T* left;  // [depth, kBandRows]
  const Source* right;
  int64_t right_stride;
  const T* parked;  // null at the start of a depth block
  int64_t parked_stride;
  const T* initial;  // null unless the band ends a depth block
  int64_t initial_stride;
  T* out;
  int64_t out_stride;
  int64_t depth;
  int64_t columns;
};

template <int kRows, typename T, typename Source>
__attribute__((noinline)) JAXRNN_FLATTEN void BandOfHeight(const Band<T, Source>& band) {
  constexpr int strips = kRows > kBandRows / 2 ? 2 : 4;
  Elementwise<T, strips>(band.columns, [b = band](auto at) {
    decltype(at[b.parked]) sums[kRows];
    JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) sums[i] = T(0);
    if (b.parked) {
      JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) sums[i] = at[b.parked + i * b.parked_stride];
    }
    const Source* right = b.right;
    for (const T* left = b.left; left < b.left + b.depth * kBandRows; left += kBandRows) {
      const auto weights = Read(at, right);
      JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) sums[i].AddProduct(weights, left[i]);
      right += b.right_stride;
    }
    if (b.initial) {
      JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
        sums[i] = sums[i] + at[b.initial + i * b.initial_stride];
      }
    }
    JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) at.Set(b.out + i * b.out_stride, sums[i]);
  });
}

template <int kRows = kBandRows, typename T, typename Source>
JAXRNN_INLINE void RunBand(const Band<T, Source>& band, int64_t rows) {
  if (rows == kRows) {
    BandOfHeight<kRows>(band);
  } else if constexpr (kRows > 1) {
    RunBand<kRows - 1>(band, rows);
  }
}

constexpr int64_t kMostStreamedRows = 16;

// Computes a product of at most kMostStreamedRows rows. `right` holds T or bfloat16.
template <typename T, typename Source>
void Stream(const Product<T>& p, const Source* right) {
  constexpr int64_t width = kBandBytes / sizeof(Source);
  static_assert(kMostStreamedRows * (width * sizeof(T) + 64) <= kProductRoom);
  T* const parked = static_cast<T*>(ProductRoom());
  T left[kBandDepth * kBandRows];
  Band<T, Source> band;
  band.left = left;
  band.right_stride = p.right.row_stride;
  band.parked_stride = width + 64 / sizeof(T);

  const int64_t blocks = (p.columns + width - 1) / width;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t column = width * (p.order == Order::kDescending ? blocks - 1 - block : block);
    band.columns = Min(width, p.columns - column);
    for (int64_t k = 0; k < p.depth; k += kBandDepth) {
      band.depth = Min(kBandDepth, p.depth - k);
      band.right = right + k * band.right_stride + column;
      const bool ends_block = k + band.depth == p.depth || (k + band.depth) % kDepthBlock == 0;
      const T* const initial = !ends_block ? nullptr : k < kDepthBlock ? p.initial : p.out;
      band.initial_stride = k < kDepthBlock ? p.initial_stride : p.out_stride;
      band.out_stride = ends_block ? p.out_stride : band.parked_stride;
      for (int64_t row = 0; row < p.rows; row += kBandRows) {
        const int64_t rows = Min(kBandRows, p.rows - row);
        for (int64_t i = 0; i < rows; ++i) {
          const T* from = p.left.data + (row + i) * p.left.row_stride + k * p.left.column_stride;
          for (int64_t j = 0; j < band.depth; ++j) {
            left[j * kBandRows + i] = from[j * p.left.column_stride];
          }
        }
        band.parked = k % kDepthBlock ? parked + row * band.parked_stride : nullptr;
        band.initial = initial ? initial + row * band.initial_stride + column : nullptr;
        band.out = (ends_block ? p.out + column : parked) + row * band.out_stride;
        RunBand(band, rows);
      }
    }
  }
}

}  // namespace
}  // namespace jaxrnn::cpu
