// Divides a sweep among its groups and threads, and runs each part in the pipeline of schedule.h.
#include "cpu/sweeps.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/chunk_products.h"
#include "cpu/group.h"
#include "cpu/recurrence.h"
#include "cpu/schedule.h"
#include "cpu/sweep_context.h"
#include "runtime/flush_subnormals.h"

namespace jaxrnn::cpu {
namespace {

// One sweep over some rows of one group.
template <typename T>
class SweepStages {
 public:
  SweepStages(const Sweep<T>& sweep, const Group<T>& group, const Kernels<T>& kernels, Team& team)
      : team_(team),
        context_(sweep, group, kernels),
        chunk_products_(context_, team),
        recurrence_(context_, team),
        tasks_(kernels),
        overlap_{!context_.is_adjoint, context_.is_adjoint || sweep.cotangents[kH]} {}

  void Run() {
    recurrence_.states().Start();
    RunPipeline(*this, context_.chunks, overlap_, recurrence_.sharing(), team_);
    chunk_products_.Finish();
    recurrence_.states().Finish();
  }

  // The next four functions are those that `RunPipeline` calls.
  int64_t PlanTurn(int64_t turn, int64_t threads) {
    const Chunks& chunks = context_.chunks;
    if (chunks.Exists(turn - 2)) chunk_products_.ScatterDx(turn - 2);
    if (chunks.Exists(turn + overlap_.ahead)) context_.FindLiveRows(turn + overlap_.ahead);
    tasks_.Reset(threads);
    if (overlap_.ahead && chunks.Exists(turn + 1)) chunk_products_.AddProjection(turn + 1, tasks_);
    if (overlap_.behind && chunks.Exists(turn - 1)) chunk_products_.AddGradients(turn - 1, tasks_);
    return tasks_.count();
  }

  void RunTask(int64_t /*turn*/, int64_t task) const { tasks_.Run(task); }
  int64_t RowsPerStep(int64_t chunk) const { return context_.Live(chunk).PerStep(); }
  void Recur(int64_t chunk, Slice slice, Team& team) const { recurrence_.Run(chunk, slice, team); }

 private:
  Team& team_;
  SweepContext<T> context_;
  ChunkProducts<T> chunk_products_;
  const Recurrence<T> recurrence_;
  ProductTasks<T> tasks_;
  const Overlap overlap_;
};

// Returns the time that a sweep takes, in multiply-adds.
double WorkOf(const Sizes& n, int64_t element_bytes) {
  // A weight that comes from beyond the cache takes as long as this many rows' use of it.
  constexpr int64_t kRowsForMemory = 16;
  const double weights = double(n.groups) * (n.inputs + n.hidden) * n.columns;
  const bool waits_for_w_hh = OutgrowsCache(n.hidden * n.columns * element_bytes);
  const double rows = std::max(n.batch, waits_for_w_hh ? kRowUnit : 1) * n.steps;
  const bool come_from_memory = weights * element_bytes > 2 * Caches().level2;
  return std::max<double>(rows, come_from_memory ? kRowsForMemory : 1) * weights;
}

// Returns into how many blocks of rows to cut the batch. One thread takes a block through all its
// steps and products, so nothing passes between the threads' caches, and none waits for another.
int64_t RowBlocks(const Sizes& n, int64_t element_bytes, int64_t threads) {
  // A large batch on small weights has many blocks, each of which stays in a cache.
  constexpr int64_t kRowsInABlock = 128;
  const int64_t bytes = (n.inputs + n.hidden) * n.columns * element_bytes;
  const int64_t blocks = CeilDiv(n.batch, kRowsInABlock);
  if (!OutgrowsCache(bytes) && blocks >= 2 * threads) return CeilDiv(blocks, threads) * threads;
  // Otherwise each thread gets one, if that repays its own packed copy of the weights. The
  // workloads long, policy and tagger set these limits.
  constexpr int64_t kRowsToRepayPacking = 256;
  const int64_t rows = n.batch / threads / kRowUnit * kRowUnit;
  const bool is_even = n.groups == 1 && 8 * rows * threads >= 7 * n.batch;
  return is_even && !OutgrowsCache(bytes / 2) && rows * n.steps >= kRowsToRepayPacking ? threads
                                                                                       : 1;
}

// Returns where each of `blocks` blocks of one group's rows ends, so that they have about the same
// number of live steps.
template <typename T>
std::vector<int64_t> EndsOfEqualWork(const Group<T>& whole, int64_t steps, int64_t blocks) {
  std::vector<int64_t> live_before(whole.rows() + 1), ends;
  for (int64_t t = 0; t < steps; ++t) {
    for (int64_t b = 0; b < whole.rows(); ++b) live_before[b + 1] += !whole.Skips(whole.At(t, b));
  }
  std::partial_sum(live_before.begin(), live_before.end(), live_before.begin());
  for (int64_t block = 1; block < blocks; ++block) {
    ends.push_back(
        NearestTo(live_before.back() * block / blocks, live_before.data(), whole.rows()));
  }
  ends.push_back(whole.rows());
  return ends;
}

}  // namespace

template <typename T>
void Run(const Sweep<T>& sweep, const Kernels<T>& kernels, int64_t threads,
         const Scheduler& schedule) {
  const Groups<T> groups(sweep);
  const Sizes n = groups.sizes();
  const FlushSubnormals flush;
  Team team(ThreadsWorthWaking(WorkOf(n, sizeof(T)), threads), schedule);
  const int64_t blocks = groups.SumsOverRows() ? 1 : RowBlocks(n, sizeof(T), team.size());
  const int64_t passes = n.groups * blocks;
  std::vector<int64_t> ends;
  if (sweep.flags && blocks > 1 && passes == team.size() && n.groups == 1) {
    Group<T> whole(sweep, groups);
    whole.MoveTo(0, {0, n.batch});
    if (whole.HasSkips()) ends = EndsOfEqualWork(whole, n.steps, blocks);
  }
  const auto rows_of = [&](int64_t block) {
    if (ends.empty()) return Share(n.batch, kRowUnit, blocks, block);
    return Range{block ? ends[block - 1] : 0, ends[block]};
  };
  const auto run = [&](Range some, Team& workers) {
    Group<T> group(sweep, groups);
    for (int64_t pass = some.begin; pass < some.end; ++pass) {
      const int64_t number = blocks > 1 ? pass / blocks : pass;
      const Range rows = rows_of(pass - number * blocks);
      if (rows.size() == 0) continue;
      group.MoveTo(number, rows);
      SweepStages<T>(sweep, group, kernels, workers).Run();
    }
  };
  RunIndependentLoops(passes, n.steps == 1 && blocks == 1, team, run);
}

template void Run(const Sweep<float>&, const Kernels<float>&, int64_t, const Scheduler&);
template void Run(const Sweep<double>&, const Kernels<double>&, int64_t, const Scheduler&);

}  // namespace jaxrnn::cpu
