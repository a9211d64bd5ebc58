// How one group's sweep is divided into chunks, and among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/products.h"
#include "cpu/sweeps.h"

namespace jaxrnn::cpu {

// Fewer rows leave a tile waiting for its weights.
inline constexpr int64_t kRowUnit = 4;

inline bool OutgrowsCache(const Sizes& n, int64_t element_bytes) {
  return n.hidden * n.columns * element_bytes > 512 << 10;
}

inline int64_t ThreadsWorthWaking(const Sizes& n, int64_t element_bytes, int64_t most) {
  constexpr double kWorkForEach = 1 << 21;  // multiply-adds
  const double rows = std::max(n.batch, OutgrowsCache(n, element_bytes) ? kRowUnit : 1);
  const double work = rows * n.groups * n.steps * (n.inputs + n.hidden) * n.columns;
  return static_cast<int64_t>(std::min<double>(most, work / kWorkForEach));
}

struct Plan {
  Plan(const Sizes& n, bool adjoint, int64_t element_bytes, int64_t threads) {
    // Enough rows for an efficient product, yet enough chunks to overlap. The thread count stays
    // out of it, because the chunks set the order of the weight gradients' sums.
    const int64_t chunk_rows = std::clamp<int64_t>(n.steps * n.batch / 8, 32, 128);
    chunk_steps = std::clamp<int64_t>(chunk_rows / n.batch, 1, n.steps);
    chunks = CeilDiv(n.steps, chunk_steps);

    // A thread with rows of its own never waits within a chunk, but reads all of w_hh at every
    // step. Where that outgrows its cache and few rows share the reading, the columns are split.
    constexpr int64_t kRowsToHideMemory = 8;
    outgrows_cache = OutgrowsCache(n, element_bytes);
    const bool few_rows = n.batch < kRowsToHideMemory * threads;
    // One tile of rows reads the weights almost as fast where they lie, unless it must transpose.
    packs_w_hh = n.steps > (adjoint || n.batch > 8 ? 1 : 12);
    split_columns = threads > 1 && outgrows_cache && (few_rows || !packs_w_hh);
    row_slices = std::clamp<int64_t>(n.batch / kRowUnit, 1, threads);
  }

  int64_t chunk_steps;
  int64_t chunks;
  bool outgrows_cache;
  bool packs_w_hh;
  bool split_columns;
  int64_t row_slices;
};

}  // namespace jaxrnn::cpu
