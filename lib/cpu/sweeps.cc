// Divides a sweep among its groups and threads, and runs each part in the pipeline of schedule.h.
#include "cpu/sweeps.h"

#include <algorithm>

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

// A large batch on small weights goes through all steps in blocks of rows, which stay in a cache.
// Returns the number of blocks.
int64_t RowBlocks(const Sizes& n, int64_t element_bytes, int64_t threads) {
  constexpr int64_t kRowsInABlock = 128;
  const int64_t blocks = CeilDiv(n.batch, kRowsInABlock);
  const bool is_small = !OutgrowsCache((n.inputs + n.hidden) * n.columns * element_bytes);
  return is_small && blocks >= 2 * threads ? CeilDiv(blocks, threads) * threads : 1;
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
  const auto run = [&](Range some, Team& workers) {
    Group<T> group(sweep, groups);
    for (int64_t pass = some.begin; pass < some.end; ++pass) {
      const int64_t number = blocks > 1 ? pass / blocks : pass;
      group.MoveTo(number, Share(n.batch, 8, blocks, pass - number * blocks));
      SweepStages<T>(sweep, group, kernels, workers).Run();
    }
  };
  RunIndependentLoops(passes, n.steps == 1 && blocks == 1, team, run);
}

template void Run(const Sweep<float>&, const Kernels<float>&, int64_t, const Scheduler&);
template void Run(const Sweep<double>&, const Kernels<double>&, int64_t, const Scheduler&);

}  // namespace jaxrnn::cpu
