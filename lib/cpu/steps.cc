// The units of a step are independent, so the batch is cut into blocks of units, across rows. To
// the cell code a block is one short row, and all its intermediates stay in the first-level cache.
#include "cpu/steps.h"

#include <algorithm>
#include <cstring>

#include "runtime/flush_subnormals.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu {
namespace {

// The greatest width of any cell's z, q or gates, in multiples of the hidden size.
constexpr int kWidest = [] {
  int widest = 0;
  for (const CellTraits& cell : kCellTraits) widest = std::max({widest, cell.gates, cell.saved});
  return widest;
}();

// Takes one block of units through a step, in buffers of its own.
template <typename T>
class UnitBlock {
 public:
  static constexpr int64_t kUnits = 1024 / sizeof(T);

  // `narrow` is the buffers' type, or null if that is T.
  UnitBlock(const StepBuffers& step, const Kernels<T>& kernels, const Conversion* narrow)
      : s_(step),
        cell_(kernels.cells[static_cast<int>(step.cell)]),
        add_(kernels.add),
        narrow_(narrow),
        traits_(TraitsOf(step.cell)) {}

  // Runs the block that starts at that unit. Every operand is read before any result is written, so
  // that they may share memory.
  void Run(int64_t first) {
    first_ = first;
    n_ = std::min(kUnits, s_.rows * s_.hidden - first);
    Row<T> row{};
    row.z = z_;
    row.q = q_;
    row.h = h_;
    row.c = c_;
    Read(s_.residuals, StepBuffers::kZ, z_);
    if (traits_.has_q) Read(s_.residuals, StepBuffers::kQ, q_);
    Read(s_.residuals, StepBuffers::kPrev, Carried(row));
    if (s_.linear) return RunLinear(row);
    cell_.forward(row, n_);
    Write(StepBuffers::kH, h_);
    Write(StepBuffers::kC, c_);
  }

 private:
  using Operands = std::array<const void*, StepBuffers::kNameCount>;

  // Returns the state that a step reads besides its sums.
  T* Carried(const Row<T>& row) const { return traits_.reads_c ? row.c : row.h; }

  template <typename Buffers>
  static bool HasInput(const Buffers& buffers) {
    return buffers[StepBuffers::kZ] || buffers[StepBuffers::kQ] || buffers[StepBuffers::kPrev];
  }

  template <typename Buffers>
  static bool HasOutput(const Buffers& buffers) {
    return buffers[StepBuffers::kH] || buffers[StepBuffers::kC];
  }

  // Repeats the forward step, and then takes tangents forward through it and cotangents back.
  void RunLinear(Row<T> row) {
    std::copy_n(Carried(row), n_, prev_);
    row.gates = row.gates_out = gates_;
    row.squashed = squashed_;
    cell_.forward(row, n_);
    row.h_prev = row.c_prev = prev_;
    row.h_now = h_;
    row.c_now = c_;
    // From here on z_ and q_ hold tangents, and then cotangents.
    row.h = dh_;
    row.c = dc_;

    const bool pulls_back = HasInput(s_.results), pushes_forward = HasOutput(s_.results);
    const bool has_curvature = pulls_back && HasInput(s_.inputs) && HasOutput(s_.cotangents);
    if (pushes_forward || has_curvature) {
      Read(s_.inputs, StepBuffers::kZ, z_);
      if (traits_.has_q) Read(s_.inputs, StepBuffers::kQ, q_);
      Read(s_.inputs, StepBuffers::kPrev, Carried(row));
    }
    if (has_curvature) {
      ReadStates(s_.cotangents, cotangent_h_, cotangent_c_);
      cell_.curvature(row, {cotangent_h_, cotangent_c_, curved_gates_, curved_now_, curved_prev_},
                      n_);
    }
    if (pushes_forward) cell_.tangent(row, n_);
    if (pulls_back) PullBack(row, has_curvature);
    Write(StepBuffers::kH, dh_);
    Write(StepBuffers::kC, dc_);
  }

  // Takes the given cotangents, and the curvature's, back to the step's inputs.
  void PullBack(Row<T> row, bool has_curvature) {
    row.h = cotangent_h_;
    row.c = cotangent_c_;
    ReadStates(s_.inputs, row.h, row.c);
    if (has_curvature) add_(curved_now_, Carried(row), n_);
    cell_.adjoint(row, n_);
    if (has_curvature) {
      if (traits_.saved) cell_.pull_gates(row, curved_gates_, n_);
      add_(curved_prev_, Carried(row), n_);
    }
    Write(StepBuffers::kZ, z_);
    Write(StepBuffers::kQ, q_);
    Write(StepBuffers::kPrev, Carried(row));
  }

  // Calls copy(offset in the buffer, offset in the block, count) for each contiguous run.
  template <typename Copy>
  void ForEachRun(int name, Copy copy) const {
    const int64_t parts = s_.Parts(name), hidden = s_.hidden;
    if (parts == 1) return copy(first_, 0, n_);
    for (int64_t done = 0, row = first_ / hidden, unit = first_ % hidden; done < n_; ++row) {
      const int64_t count = std::min(hidden - unit, n_ - done);
      for (int64_t part = 0; part < parts; ++part) {
        copy((row * parts + part) * hidden + unit, part * n_ + done, count);
      }
      done += count;
      unit = 0;
    }
  }

  void Read(const Operands& operands, int name, T* to) const {
    const void* const from = operands[name];
    if (!from) return void(std::fill_n(to, s_.Parts(name) * n_, T(0)));
    ForEachRun(name, [&](int64_t there, int64_t here, int64_t count) {
      if constexpr (sizeof(T) == 4) {
        if (narrow_)
          return narrow_->widen(static_cast<const uint16_t*>(from) + there, to + here, count);
      }
      std::memcpy(to + here, static_cast<const T*>(from) + there, count * sizeof(T));
    });
  }

  void ReadStates(const Operands& operands, T* h, T* c) const {
    Read(operands, StepBuffers::kH, h);
    if (traits_.has_c) Read(operands, StepBuffers::kC, c);
  }

  void Write(int name, const T* from) const {
    void* const to = s_.results[name];
    if (!to) return;
    ForEachRun(name, [&](int64_t there, int64_t here, int64_t count) {
      if constexpr (sizeof(T) == 4) {
        if (narrow_) return narrow_->round(from + here, static_cast<uint16_t*>(to) + there, count);
      }
      std::memcpy(static_cast<T*>(to) + there, from + here, count * sizeof(T));
    });
  }

  const StepBuffers& s_;
  const CellKernels<T>& cell_;
  void (*const add_)(const T* term, T* sum, int64_t count);
  const Conversion* const narrow_;
  const CellTraits traits_;
  int64_t first_ = 0;
  int64_t n_ = 0;

  alignas(kCacheLine) T z_[kWidest * kUnits];
  T q_[kWidest * kUnits], h_[kUnits], c_[kUnits];
  T prev_[kUnits], gates_[kWidest * kUnits], squashed_[kUnits];
  T dh_[kUnits], dc_[kUnits], cotangent_h_[kUnits], cotangent_c_[kUnits];
  T curved_gates_[kWidest * kUnits], curved_now_[kUnits], curved_prev_[kUnits];
};

template <typename T>
void RunBlocks(const StepBuffers& step, const Kernels<T>& kernels, const Conversion* narrow,
               int64_t threads, const Scheduler& schedule) {
  constexpr int64_t kUnitsInATask = 16 * UnitBlock<T>::kUnits, kTasksWorthAThread = 4;
  const int64_t units = step.rows * step.hidden;
  const int64_t tasks = (units + kUnitsInATask - 1) / kUnitsInATask;
  for (int name = 0; name < StepBuffers::kNameCount; ++name) {
    const size_t bytes = units * step.Parts(name) * (narrow ? sizeof(uint16_t) : sizeof(T));
    if (step.results[name]) PreferHugePages(step.results[name], bytes);
  }
  const FlushSubnormals flush;
  Team team(std::min(threads, tasks / kTasksWorthAThread), schedule);
  team.ForEach(tasks, [&](int64_t task) {
    UnitBlock<T> block(step, kernels, narrow);
    const int64_t end = std::min(units, (task + 1) * kUnitsInATask);
    for (int64_t first = task * kUnitsInATask; first < end; first += block.kUnits) block.Run(first);
  });
}

}  // namespace

void RunStep(const StepBuffers& step, const KernelTable& kernels, int64_t threads,
             const Scheduler& schedule) {
  if (step.type == ffi::F64) return RunBlocks(step, kernels.f64, nullptr, threads, schedule);
  const Conversion* const narrow = step.type == ffi::BF16  ? &kernels.bf16
                                   : step.type == ffi::F16 ? &kernels.f16
                                                           : nullptr;
  RunBlocks(step, kernels.f32, narrow, threads, schedule);
}

}  // namespace jaxrnn::cpu
