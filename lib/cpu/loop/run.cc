// Runs a program's stages in the pipeline of cpu/schedule.h. What passes between stages lies in
// rings of a few chunks.
#include "cpu/loop/run.h"

#include <algorithm>
#include <deque>
#include <map>
#include <tuple>

#include "cpu/loop/independent_rows.h"
#include "cpu/products.h"
#include "cpu/schedule.h"
#include "runtime/caches.h"
#include "runtime/flush_subnormals.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu::loop {
namespace {

// Returns the time that one row takes at one step, in multiply-adds.
double WorkOf(const Instruction& instruction) {
  const bool multiplies = IsProduct(instruction.code) || instruction.code == Code::accumulate;
  return (multiplies ? instruction.count : 4.0 * instruction.count + 64) * instruction.depth;
}

double WorkOf(const std::vector<Instruction>& instructions) {
  double work = 0;
  for (const Instruction& instruction : instructions) work += WorkOf(instruction);
  return work;
}

// One group's loop.
template <typename T>
class LoopStages {
 public:
  LoopStages(const Program& program, int64_t group, const Kernels<T>& kernels,
             Interpreter<T> interpreter, Team& team)
      : program_(program),
        kernels_(kernels),
        interpret_(interpreter),
        team_(team),
        rows_(program.rows),
        chunks_(program.steps, Chunks::UsualLength(program.steps, rows_), program.reverse),
        sharing_(kernels) {
    for (const Buffer& buffer : program.buffers) {
      const bool waits =
          buffer.storage != Storage::kOperand && Uses(kBehind, buffer) && Uses(kTotals, buffer);
      if (waits) lags_[kTotals] = 2;
      if (buffer.storage == Storage::kBlock) block_width_ += CeilDiv(buffer.width, kLine) * kLine;
    }
    // A block of rows may fill half of the first-level cache.
    block_rows_ = std::clamp<int64_t>(Caches().level1 / 2 / sizeof(T) / (block_width_ + 1), 1, 8);
    for (const Buffer& buffer : program.buffers) views_.push_back(ViewOf(buffer, group));
    for (int stage = 0; stage < kStageCount; ++stage) {
      for (size_t n = 0; n < views_.size(); ++n) {
        if (Uses(stage, program_.buffers[n]) && program_.buffers[n].storage != Storage::kBlock)
          used_[stage].push_back(n);
      }
    }
    PrepareWeights();
    AddWorkspace();
  }

  void Run() {
    for (const Instruction& total : program_.stages[kTotals]) {
      std::fill_n(views_[total.at[0].buffer].data + total.at[0].offset, total.depth * total.count,
                  T(0));
    }
    const int64_t t = chunks_.Times(0).begin;
    Execute(kOpening, 0, t, {0, rows_}, workspaces_[0]);
    RunPipeline(*this, chunks_, {-lags_[kAhead], lags_[kTotals]}, sharing_, team_);
    Execute(kClosing, 0, t, {0, rows_}, workspaces_[0]);
  }

  // The next four functions are those that `RunPipeline` calls.
  int64_t PlanTurn(int64_t /*turn*/, int64_t threads) {
    if (threads != planned_threads_) PlanTasks(threads);
    return tasks_.size();
  }

  void RunTask(int64_t turn, int64_t number) {
    const Task& task = tasks_[number];
    const int64_t chunk = turn - lags_[task.stage];
    if (!chunks_.Exists(chunk)) return;
    if (task.stage == kTotals) return Accumulate(task, chunk);
    const std::vector<int64_t>& used = used_[task.stage];
    const bool continuous =
        std::all_of(used.begin(), used.end(), [&](int64_t n) { return IsContinuous(n); });
    const Range span = Share(chunks_.Times(chunk).size() * rows_, 8, task.parts, task.part);
    ForSteps(chunk, span, continuous,
             [&](int64_t t, Range rows) { Execute(task.stage, chunk, t, rows, *task.workspace); });
  }

  int64_t RowsPerStep(int64_t /*chunk*/) const { return rows_; }

  void Recur(int64_t chunk, Slice slice, Team& team) {
    const Range rows = slice.Of(rows_);
    Workspace& workspace = workspaces_[slice.index];
    chunks_.ForEachStep(chunk,
                        [&](int64_t t) { Execute(kStep, chunk, t, rows, workspace, &team); });
  }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(T);

  // A buffer's memory for this group.
  struct View {
    T* data;
    int64_t step_stride;
    int64_t row_stride;
    int64_t ring = 0;  // the chunks that it holds, or 0 if it holds all steps
  };

  // A thread's own: its `kBlock` scratch, and where every buffer's rows now start.
  struct Workspace {
    Workspace(int64_t rows, int64_t width) : block(rows, width) {}
    ScratchRows<T> block;
    std::vector<Rows<T>> buffers;
  };

  // One of `parts` of a stage's rows, or of a total's columns.
  struct Task {
    Stage stage;
    int64_t part;
    int64_t parts;
    Workspace* workspace;
    const Instruction* total;
  };

  static bool Uses(int stage, const Buffer& buffer) { return buffer.stages >> stage & 1; }

  View ViewOf(const Buffer& buffer, int64_t group) {
    if (buffer.storage == Storage::kBlock) return {nullptr, 0, 0};
    if (buffer.storage == Storage::kRow) {
      const ScratchRows<T>& rows = scratch_.emplace_back(rows_, buffer.width);
      return {rows[0], 0, rows.stride()};
    }
    if (buffer.storage == Storage::kChunk) {
      int64_t first = lags_[kTotals], last = lags_[kAhead];
      for (int stage = kAhead; stage <= kTotals; ++stage) {
        if (Uses(stage, buffer)) first = std::min(first, lags_[stage]), last = lags_[stage];
      }
      const int64_t ring = std::clamp<int64_t>(last - first + 1, 1, chunks_.count());
      const ScratchRows<T>& rows =
          scratch_.emplace_back(ring * chunks_.longest() * rows_, buffer.width);
      return {rows[0], rows_ * rows.stride(), rows.stride(), ring};
    }
    // With one row, the next row is that of the next step.
    return {static_cast<T*>(buffer.data) + program_.GroupOffset(buffer, group), buffer.step_stride,
            rows_ == 1 ? buffer.step_stride : buffer.row_stride};
  }

  void PrepareWeights() {
    for (int stage = 0; stage < kStageCount; ++stage) {
      for (const auto& [code, count, depth, at] : program_.stages[stage]) {
        if (!IsProduct(code)) continue;
        const bool transposed = code == Code::product_transposed;
        const T* const data = views_[at[2].buffer].data + at[2].offset;
        const WeightUse use{depth, count, sizeof(T), program_.steps, rows_, transposed};
        const bool pack = stage == kStep ? use.PacksForSteps() : use.PacksForChunks(chunks_);
        const Matrix<T> matrix = transposed ? Matrix<T>{data, 1, depth} : Matrix<T>{data, count, 1};
        const auto [found, is_new] = packed_.try_emplace({data, transposed, depth, count}, kernels_,
                                                         team_, matrix, depth, count, pack);
        weights_[stage].push_back(&found->second);
        if (is_new && stage == kStep) sharing_.AddWeights(use.bytes(), pack);
      }
    }
  }

  void AddWorkspace() {
    Workspace& workspace = workspaces_.emplace_back(block_rows_, block_width_);
    int64_t offset = 0;
    for (const Buffer& buffer : program_.buffers) {
      const int64_t stride = views_[workspace.buffers.size()].row_stride;
      if (buffer.storage == Storage::kBlock) {
        workspace.buffers.push_back(
            {workspace.block[0] + offset, workspace.block.stride(), 0, buffer.width});
        offset += CeilDiv(buffer.width, kLine) * kLine;
      } else {
        workspace.buffers.push_back({nullptr, stride, stride, buffer.width});
      }
    }
  }

  // Cuts the stages other than the steps into tasks, and finds a workspace for each slice and task.
  void PlanTasks(int64_t threads) {
    planned_threads_ = threads;
    tasks_.clear();
    size_t taken = std::clamp<int64_t>(rows_ / kRowUnit, 1, threads);  // by the slices
    while (workspaces_.size() < taken) AddWorkspace();
    const auto next_workspace = [&] {
      if (workspaces_.size() == taken) AddWorkspace();
      return &workspaces_[taken++];
    };
    const int64_t chunk_rows = chunks_.longest() * rows_;
    const auto add = [&](Stage stage, double work, int64_t units, const Instruction* total) {
      const int64_t parts = TaskCount(work * chunk_rows, units, threads);
      for (int64_t part = 0; part < parts; ++part)
        tasks_.push_back({stage, part, parts, total ? nullptr : next_workspace(), total});
    };
    for (const Instruction& total : program_.stages[kTotals]) {
      add(kTotals, WorkOf(total), CeilDiv(total.count, TaskColumns(kernels_.lanes)), &total);
    }
    for (Stage stage : {kAhead, kBehind}) {
      const double work = WorkOf(program_.stages[stage]);
      if (work > 0) add(stage, work, CeilDiv(chunk_rows, 32), nullptr);
    }
  }

  T* RowAt(int64_t buffer, int64_t chunk, int64_t t, int64_t row) const {
    const View& view = views_[buffer];
    if (view.ring) t += chunk % view.ring * chunks_.longest() - chunks_.Times(chunk).begin;
    return view.data + t * view.step_stride + row * view.row_stride;
  }

  // Whether a step's last row is followed by the next step's first.
  bool IsContinuous(int64_t buffer) const {
    return views_[buffer].step_stride == rows_ * views_[buffer].row_stride;
  }

  // Calls body(t, rows) over some of a chunk's rows. If `continuous`, they run on into later steps.
  template <typename Body>
  void ForSteps(int64_t chunk, Range span, bool continuous, Body body) const {
    for (int64_t at = span.begin, count; at < span.end; at += count) {
      const int64_t row = at % rows_;
      count = continuous ? span.end - at : std::min(span.end - at, rows_ - row);
      body(chunks_.Times(chunk).begin + at / rows_, Range{row, row + count});
    }
  }

  // Runs a stage on some rows. `step_team` shares the products of `kStep`, and is null otherwise.
  void Execute(Stage stage, int64_t chunk, int64_t t, Range rows, Workspace& workspace,
               Team* step_team = nullptr) {
    Rows<T>* const buffers = workspace.buffers.data();
    for (int64_t n : used_[stage]) buffers[n].data = RowAt(n, chunk, t, rows.begin);
    const auto start = [&](const Place& place) {
      return buffers[place.buffer].data + place.offset;
    };
    const auto stride = [&](const Place& place) { return buffers[place.buffer].stride; };
    const Instruction *next = program_.stages[stage].data(), *const end =
                                                                 next +
                                                                 program_.stages[stage].size();
    for (auto weights = weights_[stage].begin(); next != end; ++next, ++weights) {
      const Instruction* const first = next;
      while (next != end && !IsProduct(next->code)) ++next;
      interpret_(first, next, buffers, rows.size(), block_rows_);
      if (next == end) break;
      const auto& [out, left, matrix, initial] = next->at;
      Product<T> product =
          (*weights)->Times(start(left), stride(left), rows.size(), start(out), stride(out));
      if (initial.buffer >= 0) product.Add(start(initial), stride(initial));
      step_team ? sharing_.Multiply(product, t, *step_team) : kernels_.multiply(product);
    }
  }

  void Accumulate(const Task& task, int64_t chunk) const {
    const Instruction& total = *task.total;
    const Place &out = total.at[0], &left = total.at[1], &right = total.at[2];
    const Range columns = Share(total.count, TaskColumns(kernels_.lanes), task.parts, task.part);
    T* const sums = views_[out.buffer].data + out.offset;
    const bool continuous = IsContinuous(left.buffer) && IsContinuous(right.buffer);
    ForSteps(chunk, {0, chunks_.Times(chunk).size() * rows_}, continuous,
             [&](int64_t t, Range rows) {
               const Matrix<T> a{RowAt(left.buffer, chunk, t, 0) + left.offset, 1,
                                 views_[left.buffer].row_stride};
               const Matrix<T> b{RowAt(right.buffer, chunk, t, 0) + right.offset,
                                 views_[right.buffer].row_stride, 1};
               const Product<T> product{sums, total.count, sums,        total.count, a,
                                        b,    {},          total.depth, total.count, rows.size()};
               kernels_.multiply(ColumnsOf(product, columns, kernels_.lanes));
             });
  }

  const Program& program_;
  const Kernels<T>& kernels_;
  const Interpreter<T> interpret_;
  Team& team_;
  const int64_t rows_;
  const Chunks chunks_;
  StepSharing<T> sharing_;
  int64_t block_rows_;
  int64_t block_width_ = 0;
  int64_t planned_threads_ = 0;  // the number for which `tasks_` were cut
  std::array<int64_t, kStageCount> lags_ = {0, -1, 0, 1, 1, 0};  // in chunks, behind the steps
  std::deque<ScratchRows<T>> scratch_;
  std::vector<View> views_;
  std::array<std::vector<int64_t>, kStageCount> used_;
  std::map<std::tuple<const T*, bool, int64_t, int64_t>, Weights<T>> packed_;
  std::array<std::vector<const Weights<T>*>, kStageCount> weights_;  // of each product, in order
  std::deque<Workspace> workspaces_;  // those of the slices, and then those of the tasks
  std::vector<Task> tasks_;
};

template <typename T>
void RunGroups(const Program& program, const Kernels<T>& kernels, Interpreter<T> interpreter,
               int64_t threads, const Scheduler& schedule) {
  const int64_t groups = program.GroupCount();
  double work = 0;
  for (int stage = kAhead; stage <= kTotals; ++stage) work += WorkOf(program.stages[stage]);
  work *= double(groups) * program.steps * program.rows;

  const FlushSubnormals flush;
  if (HasIndependentRows(program)) {
    const IndependentRows<T> rows(program, interpreter);
    Team team(ThreadsWorthWaking(work, std::min(threads, rows.MostThreads())), schedule);
    return rows.Run(team);
  }
  Team team(ThreadsWorthWaking(work, threads), schedule);
  RunIndependentLoops(groups, program.steps == 1, team, [&](Range some, Team& workers) {
    for (int64_t group = some.begin; group < some.end; ++group)
      LoopStages<T>(program, group, kernels, interpreter, workers).Run();
  });
}

}  // namespace

void Run(const Program& program, const InstructionSet& set, int64_t threads,
         const Scheduler& schedule) {
  for (const Buffer& buffer : program.buffers) {
    if (buffer.storage != Storage::kResult) continue;
    int64_t bytes = ffi::ByteWidth(program.type);
    for (size_t axis = 0; axis < program.groups.size() + 3; ++axis) bytes *= buffer.shape[axis];
    PreferHugePages(buffer.data, bytes);
  }
  if (program.type == ffi::F32) {
    RunGroups(program, set.kernels->f32, set.interpreters->f32, threads, schedule);
  } else {
    RunGroups(program, set.kernels->f64, set.interpreters->f64, threads, schedule);
  }
}

}  // namespace jaxrnn::cpu::loop
