// Matrix products, computed in tiles whose sums stay in registers. Only kernels.cc may include
// this.
#pragma once

#include "cpu/kernels.h"
#include "cpu/pack.h"
#include "cpu/stream.h"
#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

// A panel is a few adjacent strips of `right`. One depth block of it stays in L1 while a block of
// rows of `left` passes over it, tile by tile, and a block of strips stays in L2.
constexpr int64_t kRowBlock = 32;
constexpr int64_t kStripBlock = 24;
constexpr int kWidestPanel = 8;
template <typename T>
constexpr int64_t kStripRoom = kDepthBlock * kLanes<T> + 64 / sizeof(T);

// These two were measured on Zen 3 for AVX2, and otherwise on Ice Lake. The first says whether
// tiles prefetch the next block of weights, which Zen 3 does better in hardware. The second is the
// longest row of weights, in bytes, that tiles read in place as fast as a packed copy.
constexpr bool kFetchesAhead = JAXRNN_VECTOR_BYTES != 32;
constexpr int64_t kWidestInPlace = JAXRNN_VECTOR_BYTES == 32 ? 1024 : 2048;

template <typename T>
constexpr bool kMayBeNarrow = sizeof(T) == sizeof(float);

// Returns the most rows whose sums fit in registers beside the operands.
constexpr int MostRows(int strips) { return Min(8, JAXRNN_REGISTERS * 3 / 4 / strips); }

// Writes a tile whose last strip is cut short.
template <typename T>
__attribute__((noinline)) void StorePartialTile(const Product<T>& p, const Vector<T>* sums,
                                                int64_t first_row, int rows) {
  for (int64_t i = first_row; i < first_row + rows; ++i) {
    Elementwise<T>(p.columns, [&](auto at) {
      Bundle<T, 1> sum;
      sum.parts[0] = *sums++;
      at.Set(p.out + i * p.out_stride,
             p.initial ? sum + at[p.initial + i * p.initial_stride] : sum);
    });
  }
}

// Computes kRows rows of a product that is one packed panel wide.
template <typename T, int kRows, int kStrips, bool kLeftTransposed, bool kFetches = false>
__attribute__((noinline)) void Tile(const Product<T>& p, int64_t first_row) {
  constexpr int lanes = kLanes<T>;
  const int64_t row_stride = kLeftTransposed ? 1 : p.left.row_stride;
  const int64_t depth_stride = kLeftTransposed ? p.left.column_stride : 1;
  const int64_t strip_stride = p.packed.strip_stride, right_stride = p.packed.row_stride;
  const int64_t depth = p.depth;
  const T* left = p.left.data + first_row * row_stride;
  const T* right = p.packed.data;
  const T* initial = p.initial ? p.initial + first_row * p.initial_stride : nullptr;

  // `initial` often comes from another core, so it is fetched now and added last.
  if (initial) {
    JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
      JAXRNN_UNROLL for (int j = 0; j < kStrips * lanes; j += 64 / sizeof(T)) {
        __builtin_prefetch(initial + i * p.initial_stride + j);
      }
      __builtin_prefetch(initial + i * p.initial_stride + kStrips * lanes - 1);
    }
  }

  Vector<T> sums[kRows][kStrips];
  JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    JAXRNN_UNROLL for (int j = 0; j < kStrips; ++j) sums[i][j] = Vector<T>{};
  }
  // Each tile of a panel fetches its share of the next block, so that memory is never idle.
  const int32_t pace = kFetches ? JAXRNN_VECTOR_BYTES * kRows / int32_t(p.rows) : 0;
  uintptr_t next = reinterpret_cast<uintptr_t>(p.packed.next);
  if (kFetches) next += int32_t(JAXRNN_VECTOR_BYTES * depth * first_row) / int32_t(p.rows);
#ifdef __aarch64__
#pragma GCC unroll 1  // or Clang loads so far ahead that it spills the sums
#else
#pragma GCC unroll 4
#endif
  for (int64_t k = 0; k < depth; ++k, left += depth_stride, right += right_stride, next += pace) {
    JAXRNN_UNROLL for (int j = 0; j < kStrips * kFetches; ++j) {
      __builtin_prefetch(reinterpret_cast<const T*>(next) + j * strip_stride, 0, /*locality=*/2);
    }
    // Whichever operand is narrower waits in registers while the other passes through one.
    if constexpr (kRows >= kStrips) {
      Vector<T> held[kStrips];
      JAXRNN_UNROLL for (int j = 0; j < kStrips; ++j) held[j] = Load(right + j * strip_stride);
      JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vector<T> passing = Splat(left[i * row_stride]);
        JAXRNN_UNROLL for (int j = 0; j < kStrips; ++j) {
          sums[i][j] = MultiplyAdd(passing, held[j], sums[i][j]);
        }
      }
    } else {
      Vector<T> held[kRows];
      JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) held[i] = Splat(left[i * row_stride]);
      JAXRNN_UNROLL for (int j = 0; j < kStrips; ++j) {
        const Vector<T> passing = Load(right + j * strip_stride);
        JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
          sums[i][j] = MultiplyAdd(held[i], passing, sums[i][j]);
        }
      }
    }
  }

  if (p.columns < kStrips * lanes) {
    Vector<T> spilled[kRows * kStrips];
    JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
      JAXRNN_UNROLL for (int j = 0; j < kStrips; ++j) spilled[i * kStrips + j] = sums[i][j];
    }
    return StorePartialTile(p, spilled, first_row, kRows);
  }
  const int64_t out_stride = p.out_stride, initial_stride = p.initial_stride;
  T* const out = p.out + first_row * out_stride;
  JAXRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    JAXRNN_UNROLL for (int j = 0; j < kStrips; ++j) {
      if (initial) sums[i][j] += Load(initial + i * initial_stride + j * lanes);
      Store(out + i * out_stride + j * lanes, sums[i][j]);
    }
  }
}

// Calls the tile that was compiled for that many rows.
template <typename T, int kStrips, bool kLeftTransposed, int kRows = MostRows(kStrips)>
JAXRNN_INLINE void TileOfHeight(const Product<T>& p, int64_t first_row, int64_t rows) {
  if (rows == kRows) {
    if constexpr (kFetchesAhead && kStrips == 3 && !kLeftTransposed && 2 * kRows > MostRows(3)) {
      if (p.packed.next) return Tile<T, kRows, kStrips, false, true>(p, first_row);
    }
    Tile<T, kRows, kStrips, kLeftTransposed>(p, first_row);
  } else if constexpr (kRows > 1) {
    TileOfHeight<T, kStrips, kLeftTransposed, kRows - 1>(p, first_row, rows);
  }
}

// Computes all the rows of one panel.
template <typename T, int kStrips, bool kLeftTransposed>
void PanelOfWidth(const Product<T>& p) {
  constexpr int64_t most = MostRows(kStrips);
  for (int64_t row = 0, rows; row < p.rows; row += rows) {
    // The last two tiles share their rows evenly: a thin tile has too few sums to hide latency.
    const int64_t left = p.rows - row;
    rows = left <= most ? left : Min(most, (left + 1) / 2);
    TileOfHeight<T, kStrips, kLeftTransposed>(p, row, rows);
  }
}

template <typename T, bool kLeftTransposed>
void Panel(const Product<T>& p, int64_t strips) {
  switch (strips) {
    case 1:
      return PanelOfWidth<T, 1, kLeftTransposed>(p);
    case 2:
      return PanelOfWidth<T, 2, kLeftTransposed>(p);
    case 3:
      return PanelOfWidth<T, 3, kLeftTransposed>(p);
    case 4:
      return PanelOfWidth<T, 4, kLeftTransposed>(p);
    default:
      return PanelOfWidth<T, kWidestPanel, kLeftTransposed>(p);
  }
}

// Returns the width of the next panel. Few rows take a wide one, to have enough sums in flight.
constexpr int64_t PanelStrips(int64_t rows, int64_t strips_left) {
  if (rows <= MostRows(kWidestPanel) && strips_left >= kWidestPanel) return kWidestPanel;
  return Min(strips_left, rows <= MostRows(4) || strips_left == 4 ? 4 : 3);
}

// Copies field by field. A wide load of fields that were just stored one at a time would wait for
// every earlier store to reach the cache, among them a step's results on their way to memory.
template <typename T>
JAXRNN_INLINE Product<T> Copy(const volatile Product<T>& p) {
  return {p.out,
          p.out_stride,
          p.initial,
          p.initial_stride,
          {p.left.data, p.left.row_stride, p.left.column_stride},
          {p.right.data, p.right.row_stride, p.right.column_stride},
          {p.packed.data, p.packed.strip_stride, p.packed.row_stride, p.packed.next},
          p.rows,
          p.columns,
          p.depth,
          p.order,
          p.narrow};
}

// Computes a product that fits the caches: it has at most one block in each direction, and `right`
// is packed.
template <typename T>
void Block(const Product<T>& block) {
  constexpr int64_t lanes = kLanes<T>;
  Product<T> p = Copy(block);
  for (int64_t column = 0; column < block.columns; column += p.columns) {
    const int64_t strips = PanelStrips(block.rows, (block.columns - column + lanes - 1) / lanes);
    p.columns = Min(strips * lanes, block.columns - column);
    p.out = block.out + column;
    p.initial = block.initial ? block.initial + column : nullptr;
    p.packed.data = block.packed.data + column / lanes * block.packed.strip_stride;
    p.left.column_stride == 1 ? Panel<T, false>(p, strips) : Panel<T, true>(p, strips);
  }
}

// Returns whether rows this many elements apart spread over all the sets of a cache, as scratch
// rows do, yet over few enough pages for the TLB.
template <typename T>
constexpr bool SpreadsOverCache(int64_t stride) {
  return stride * sizeof(T) % 128 == 64 && stride * sizeof(T) < 2560;
}

// Returns whether tiles can read `right` where it lies as fast as a packed copy.
template <typename T>
bool SuitsTiles(const Product<T>& p) {
  if (p.narrow || p.right.column_stride != 1 || p.columns % kLanes<T>) return false;
  const bool is_read_once =
      p.rows <= MostRows(3) && p.right.row_stride * sizeof(T) <= kWidestInPlace;
  return is_read_once || SpreadsOverCache<T>(p.right.row_stride);
}

// Returns whether a product has few enough rows for stream.h, and no better way to read `right`.
template <typename T>
bool SuitsBands(const Product<T>& p) {
  const int64_t most = p.order == Order::kAny ? kMostStreamedRows / 2 : kMostStreamedRows;
  return !p.packed.data && p.right.column_stride == 1 && p.rows <= most && !SuitsTiles(p);
}

// Packs the block of `right` that starts at an offset.
template <typename T>
Strips<T> Packed(const Product<T>& p, int64_t offset, T* room) {
  const int64_t row_stride = p.right.row_stride;
  if (!p.narrow) {
    const Matrix<T> block{p.right.data + offset, row_stride, p.right.column_stride};
    Pack(block, p.depth, p.columns, room, kStripRoom<T>);
  } else if constexpr (kMayBeNarrow<T>) {
    const Matrix<uint16_t> block{p.narrow + offset, row_stride, 1};
    PackRows(block, p.depth, p.columns, room, kStripRoom<T>);
  }
  return {room, kStripRoom<T>, kLanes<T>};
}

// Copies a block of a transposed `left` together if its columns would crowd into a few cache sets.
template <typename T>
Matrix<T> Gathered(Matrix<T> left, int64_t rows, int64_t depth, T* room) {
  if (left.column_stride <= kRowBlock || SpreadsOverCache<T>(left.column_stride)) return left;
  for (int64_t k = 0; k < depth; ++k) {
    const T* from = left.data + k * left.column_stride;
    Elementwise<T>(rows, [&](auto at) { at.Set(room + k * kRowBlock, at[from]); });
  }
  return {room, 1, kRowBlock};
}

// Computes any product, a block of columns, depth and rows at a time.
template <typename T>
void Multiply(const Product<T>& whole) {
  constexpr int64_t lanes = kLanes<T>;
  if (SuitsBands(whole)) {
    if constexpr (kMayBeNarrow<T>) {
      if (whole.narrow) return Stream(whole, whole.narrow);
    }
    return Stream(whole, whole.right.data);
  }
  static_assert((kStripBlock * kStripRoom<T> + kDepthBlock * kRowBlock) * sizeof(T) <=
                kProductRoom);
  T* const own_right = static_cast<T*>(ProductRoom());
  T* const own_left = own_right + kStripBlock * kStripRoom<T>;

  Product<T> p = Copy(whole);
  const bool in_place = !whole.packed.data && SuitsTiles(whole);
  const bool by_panels =
      (whole.packed.data || in_place) && whole.order != Order::kAny && whole.rows <= kRowBlock;
  const int64_t width = lanes * (by_panels ? PanelStrips(whole.rows, kStripBlock) : kStripBlock);
  const int64_t blocks = whole.columns <= width ? 1 : (whole.columns + width - 1) / width;
  const auto column_of = [&](int64_t block) {
    return width * (whole.order == Order::kDescending ? blocks - 1 - block : block);
  };
  const auto packed_at = [&](int64_t column, int64_t k) {
    return whole.packed.data + column / lanes * whole.packed.strip_stride + k * lanes;
  };
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t column = column_of(block);
    p.columns = Min(width, whole.columns - column);
    for (int64_t k = 0; k < whole.depth; k += p.depth) {
      p.depth = Min(kDepthBlock, whole.depth - k);
      if (whole.packed.data) {
        p.packed.data = packed_at(column, k);
        if (kFetchesAhead && by_panels && whole.rows > MostRows(3)) {
          p.packed.next = k + p.depth < whole.depth ? packed_at(column, k + p.depth)
                          : block + 1 < blocks      ? packed_at(column_of(block + 1), 0)
                                                    : nullptr;
        }
      } else {
        const int64_t offset = k * p.right.row_stride + column * p.right.column_stride;
        p.packed = in_place ? Strips<T>{p.right.data + offset, lanes, p.right.row_stride}
                            : Packed(p, offset, own_right);
      }
      for (int64_t row = 0; row < whole.rows; row += p.rows) {
        p.rows = Min(kRowBlock, whole.rows - row);
        p.out = whole.out + row * p.out_stride + column;
        p.initial = k ? p.out : nullptr;
        p.initial_stride = k ? p.out_stride : whole.initial_stride;
        if (!k && whole.initial) p.initial = whole.initial + row * p.initial_stride + column;
        const Matrix<T> left = Copy(whole).left;
        p.left = Gathered<T>({left.data + row * left.row_stride + k * left.column_stride,
                              left.row_stride, left.column_stride},
                             p.rows, p.depth, own_left);
        Block(p);
      }
    }
  }
}

}  // namespace
}  // namespace jaxrnn::cpu
