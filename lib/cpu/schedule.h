// The schedule that the sweeps and the general kernel share.
//
// A loop takes time in chunks of a few steps. Only the recurrence is serial, so in each turn the
// team runs it on one chunk while it also does the large products of the neighbouring chunks: those
// of the inputs ahead of it, and those of the gradients behind it. What passes between these stages
// lives in buffers of a few chunks, and never travels to main memory.
//
// Nothing in this file changes the order of a sum, so it may all depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#include "cpu/chunks.h"
#include "cpu/products.h"
#include "runtime/caches.h"
#include "runtime/team.h"

namespace jaxrnn::cpu {

// The fewest rows that a thread should take through a step. With fewer, a tile of the product
// spends its time waiting for weights.
inline constexpr int64_t kRowUnit = 4;

inline bool OutgrowsCache(int64_t bytes) { return bytes > Caches().level2; }

// Returns how many of `most` threads a call of that many multiply-adds should use.
inline int64_t ThreadsWorthWaking(double work, int64_t most) {
  constexpr double kWorkForEachThread = 1 << 21;  // repays the time that a thread takes to wake
  return static_cast<int64_t>(
      std::clamp<double>(work / kWorkForEachThread, 1, std::max<int64_t>(most, 1)));
}

// A matrix of weights `[depth, columns]`, and the loop that multiplies by it.
struct WeightUse {
  int64_t depth;
  int64_t columns;
  int64_t element_bytes;
  int64_t steps;
  int64_t batch;
  bool is_transposed;      // in memory, so that no product can read it where it lies
  bool is_narrow = false;  // it lies in memory as bfloat16

  int64_t bytes() const { return depth * columns * element_bytes; }

  // A large copy is worth its memory only if more rows use it than it has itself.
  bool IsWorthCopying() const { return bytes() <= 4 << 20 || steps * batch >= depth; }

  // Returns whether to pack the matrix once for the call, if every step multiplies by it.
  bool PacksForSteps() const {
    if (is_transposed) return steps > 1;
    // One tile of rows reads the weights almost as fast where they lie, and faster if they are half
    // the size there.
    const bool is_one_tile = batch <= 8;
    if (is_one_tile && is_narrow && OutgrowsCache(bytes())) return false;
    // More rows than stream.h serves would pack every block again at each step.
    const bool would_repack_often = batch > 16 && steps > (bytes() > 32 << 20 ? 16 : 4);
    return steps > (is_one_tile ? 12 : 1) && (IsWorthCopying() || would_repack_often);
  }

  // Returns the same for a matrix that multiplies a whole chunk at a time.
  bool PacksForChunks(const Chunks& chunks) const {
    return is_transposed ? chunks.count() > 1 : chunks.count() > 8 && IsWorthCopying();
  }
};

// Decides how threads share the steps of a recurrence, from the weights that each step reads.
template <typename T>
class StepSharing {
 public:
  explicit StepSharing(const Kernels<T>& kernels) : kernels_(kernels) {}

  void AddWeights(int64_t bytes, bool are_packed) {
    bytes_ += bytes;
    are_packed_ = are_packed_ && are_packed;
    outgrow_cache_ = OutgrowsCache(bytes_);
  }

  // A thread with rows of its own never waits within a chunk, but reads all the weights at every
  // step. Where those outgrow its cache and few rows share the reading, the threads instead split
  // the columns of each product. Wider vectors finish a row sooner, and so need more rows.
  bool SplitsColumns(int64_t rows, int64_t threads) const {
    const bool has_few_rows = rows < std::max<int64_t>(8, kernels_.lanes) * threads;
    return threads > 1 && outgrow_cache_ && (has_few_rows || !are_packed_);
  }

  // Does a product of step `t`, with `team` splitting its columns. Weights that outgrow the cache
  // are read in alternating order, so that each step starts with what is still there.
  void Multiply(Product<T>& product, int64_t t, Team& team) const {
    if (outgrow_cache_) product.order = t % 2 ? Order::kDescending : Order::kAscending;
    const int64_t parts = team.size();
    if (parts == 1) return kernels_.multiply(product);
    team.ForEach(parts, [&](int64_t part) {
      const Range columns = Share(product.columns, kernels_.lanes, parts, part);
      if (columns.size()) kernels_.multiply(ColumnsOf(product, columns, kernels_.lanes));
    });
  }

 private:
  const Kernels<T>& kernels_;
  int64_t bytes_ = 0;
  bool are_packed_ = true;
  bool outgrow_cache_ = false;
};

// One of `count` parts of the batch, which one thread takes through the steps of a chunk.
struct Slice {
  int64_t index;
  int64_t count;

  Range Of(int64_t rows) const { return Share(rows, kRowUnit, count, index); }
};

// How many chunks the earliest stage of a pipeline runs ahead of the steps, and the latest behind.
struct Overlap {
  int64_t ahead;
  int64_t behind;
};

// Runs a loop's chunks. Turn n takes the steps of chunk n, if that exists. `stages` has:
//
//   PlanTurn(turn, threads)     prepares the turn, and returns how many tasks it has besides steps
//   RunTask(turn, task)         does one of those tasks, on any thread
//   RowsPerStep(chunk)          returns how many rows a step of that chunk multiplies
//   Recur(chunk, slice, team)   takes a slice through a chunk, with `team` sharing each step
//
// A turn has at most `threads` slices. That number can differ from turn to turn, as the team's size
// does. Of these functions, only PlanTurn may throw.
template <typename T, typename Stages>
void RunPipeline(Stages& stages, const Chunks& chunks, Overlap overlap,
                 const StepSharing<T>& sharing, Team& team) {
  for (int64_t turn = -overlap.ahead; turn < chunks.count() + overlap.behind; ++turn) {
    const int64_t threads = team.size(), tasks = stages.PlanTurn(turn, threads);
    int64_t slices = 0;
    if (chunks.Exists(turn)) {
      const int64_t rows = stages.RowsPerStep(turn);
      if (sharing.SplitsColumns(rows, threads)) {
        stages.Recur(turn, Slice{0, 1}, team);
      } else {
        slices = std::clamp<int64_t>(rows / kRowUnit, 1, threads);
      }
    }
    // The slices come first, because they cannot be cut any smaller.
    team.ForEach(slices + tasks, [&](int64_t task) {
      if (task >= slices) return stages.RunTask(turn, task - slices);
      Team alone;
      stages.Recur(turn, Slice{task, slices}, alone);
    });
  }
}

// Runs `count` independent loops, such as those of groups with their own weights, by calling
// run(Range loops, Team& team). If there are enough, each thread takes whole loops. Otherwise the
// team shares one after another. Throws the std::bad_alloc of any thread.
template <typename Run>
void RunIndependentLoops(int64_t count, bool are_single_steps, Team& team, const Run& run) {
  constexpr int64_t kTasksToBalanceAThread = 8;
  const int64_t threads = team.size();
  if (count < threads || threads == 1) return run(Range{0, count}, team);
  // In a loop of single steps, a thread that keeps to the same groups finds them in its cache.
  const int64_t tasks =
      are_single_steps ? threads : std::min(count, kTasksToBalanceAThread * threads);
  std::atomic<bool> out_of_memory{false};
  team.ForEach(tasks, [&](int64_t task) {
    try {
      Team alone;
      run(Share(count, 1, tasks, task), alone);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace jaxrnn::cpu
