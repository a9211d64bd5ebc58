// A sweep takes time in chunks of a few steps. Only the recurrence is serial, so the team runs it
// on one chunk while it also does the neighbouring chunk's large products: the input projection
// ahead of a forward or tangent sweep, and any gradients of x and the weights behind it.
// The sums then live in two small buffers and never travel to main memory.
#include "cpu/sweeps.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

#include "cpu/plan.h"
#include "cpu/products.h"
#include "runtime/flush_subnormals.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu {
namespace {

// One sweep of one group.
template <typename T>
class Pass {
 public:
  Pass(const Sweep<T>& sweep, const Kernels<T>& kernels, Team& team)
      : s_(sweep),
        n_(sweep.sizes),
        traits_(TraitsOf(sweep.cell)),
        kernels_(kernels),
        team_(team),
        adjoint_(s_.kind == Kind::kAdjoint),
        plan_(n_, adjoint_, sizeof(T), team.size()),
        q_offset_(traits_.has_q ? n_.columns : 0),
        chunk_rows_(plan_.chunk_steps * n_.batch),
        buffered_rows_(std::min<int64_t>(2, plan_.chunks) * chunk_rows_),
        w_ih_(Prepare(kWih, (adjoint_ ? s_.results[kX] : s_.inputs[kX]) &&
                                plan_.chunks > (adjoint_ ? 1 : 8))),
        w_hh_(Prepare(kWhh, plan_.packs_w_hh)),
        sums_(buffered_rows_, q_offset_ + n_.columns),
        h_prev_(buffered_rows_, s_.results[kWhh] || s_.residual_cotangents[kWhh] ? n_.hidden : 0),
        curvature_(n_.batch, s_.cotangents[kH] ? 2 * n_.hidden + n_.saved : 0),
        earlier_sums_(buffered_rows_, s_.cotangents[kH] ? q_offset_ + n_.columns : 0),
        h_(n_.batch, n_.hidden),
        c_(n_.batch, traits_.has_c ? n_.hidden : 0),
        zeros_(1, n_.hidden) {
    std::fill_n(zeros_[0], n_.hidden, T(0));
  }

  void Run() {
    for (int64_t b = 0; b < n_.batch; ++b) {
      Assign(h_[b], Input(adjoint_ ? kHLast : kH0, b), n_.hidden);
      Assign(c_[b], Input(adjoint_ ? kCLast : kC0, b), n_.hidden);
      for (Name name : {kH0, kC0})
        Assign(RowOf(s_.residual_cotangents[name], name, b), nullptr, n_.hidden);
    }
    for (int64_t chunk = -1; chunk <= plan_.chunks; ++chunk) {
      ProductTasks<T> products(kernels_, team_.size());
      if (Exists(chunk + 1) && !adjoint_) AddProjection(chunk + 1, products);
      if (Exists(chunk - 1)) AddGradients(chunk - 1, products);
      const int64_t slices = Exists(chunk) && !plan_.split_columns ? plan_.row_slices : 0;
      if (Exists(chunk) && plan_.split_columns) Recur(chunk, {0, n_.batch}, team_);
      team_.ForEach(slices + products.count(), [&](int64_t task) {
        if (task >= slices) return products.Run(task - slices);
        Team alone;
        Recur(chunk, Share(n_.batch, kRowUnit, slices, task), alone);
      });
    }
    for (int64_t b = 0; b < n_.batch; ++b) {
      Assign(Result(adjoint_ ? kH0 : kHLast, b), h_[b], n_.hidden);
      Assign(Result(adjoint_ ? kC0 : kCLast, b), c_[b], n_.hidden);
    }
  }

 private:
  // A step `t` of a chunk: where its batch starts in the sequences, and in the chunk buffers.
  struct Step {
    int64_t t;
    int64_t row;
    int64_t buffered;
  };

  Weights<T> Prepare(Name name, bool pack) const {
    const int64_t rows = n_.Rows(name);
    if (adjoint_)
      return {kernels_, team_, {s_.residuals[name], 1, n_.columns}, n_.columns, rows, pack};
    return {kernels_, team_, {s_.residuals[name], n_.columns, 1}, rows, n_.columns, pack};
  }

  template <typename Pointer>
  Pointer RowOf(Pointer buffer, Name name, int64_t row) const {
    return buffer ? buffer + row * n_.Width(name) : nullptr;
  }
  const T* Residual(Name name, int64_t row) const { return RowOf(s_.residuals[name], name, row); }
  const T* Input(Name name, int64_t row) const { return RowOf(s_.inputs[name], name, row); }
  T* Result(Name name, int64_t row) const { return RowOf(s_.results[name], name, row); }

  // Copies, where a null source is zeros and a null destination is unwanted.
  static void Assign(T* to, const T* from, int64_t count) {
    if (to) from ? std::copy_n(from, count, to) : std::fill_n(to, count, T(0));
  }

  void Inject(T* sum, Name name, int64_t row) const {
    if (s_.inputs[name]) kernels_.add(Input(name, row), sum, n_.Width(name));
  }

  int8_t Flags(int64_t row) const { return s_.flags ? s_.flags[row] : 0; }
  bool Exists(int64_t chunk) const { return 0 <= chunk && chunk < plan_.chunks; }
  bool Descends() const { return s_.reverse != adjoint_; }

  // Chunks are numbered in the order of their turn; the steps within one lie in time order.
  Range Times(int64_t chunk) const {
    const int64_t begin = chunk * plan_.chunk_steps;
    const int64_t end = std::min(n_.steps, begin + plan_.chunk_steps);
    return Descends() ? Range{n_.steps - end, n_.steps - begin} : Range{begin, end};
  }

  Step StepOf(int64_t chunk, int64_t t) const {
    return {t, t * n_.batch, chunk % 2 * chunk_rows_ + (t - Times(chunk).begin) * n_.batch};
  }

  // What a forward or tangent sweep adds to a sum besides its product: a bias, or a linear input.
  Product<T> PlusOffset(const Product<T>& product, Name bias, Name input, int64_t row) const {
    if (s_.inputs[bias]) return Plus(product, s_.inputs[bias], 0);
    return Plus(product, Input(input, row), n_.columns);
  }

  void AddProjection(int64_t chunk, ProductTasks<T>& products) const {
    const Step first = StepOf(chunk, Times(chunk).begin);
    const int64_t rows = Times(chunk).size() * n_.batch;
    if (s_.inputs[kX]) {
      const Product<T> product =
          w_ih_.Times(Input(kX, first.row), n_.inputs, rows, sums_[first.buffered], sums_.stride());
      return products.Add(PlusOffset(product, kBz, kZ, first.row));
    }
    for (int64_t i = 0; i < rows; ++i) {
      Assign(sums_[first.buffered + i], Input(kZ, first.row + i), n_.columns);
    }
  }

  void AddGradients(int64_t chunk, ProductTasks<T>& products) const {
    const Step first = StepOf(chunk, Times(chunk).begin);
    const int64_t rows = Times(chunk).size() * n_.batch;
    const auto accumulate = [&](T* out, Name name, Matrix<T> left, Matrix<T> right) {
      if (!out) return;
      products.Add({out,
                    n_.columns,
                    chunk ? out : nullptr,
                    n_.columns,
                    left,
                    right,
                    {},
                    n_.Rows(name),
                    n_.columns,
                    rows});
    };
    const Matrix<T> h_prev{h_prev_[first.buffered], 1, h_prev_.stride()};
    const ScratchRows<T>& cotangents = adjoint_ ? sums_ : earlier_sums_;
    if (!cotangents[0]) return;
    const Matrix<T> z{cotangents[first.buffered], cotangents.stride(), 1};
    const Matrix<T> q{z.data + q_offset_, z.row_stride, 1};
    accumulate(s_.residual_cotangents[kWhh], kWhh, h_prev, q);
    accumulate(s_.residual_cotangents[kWih], kWih, {Input(kX, first.row), 1, n_.inputs}, z);
    static constexpr T kOne = 1;
    if (s_.results[kX]) {
      products.Add(w_ih_.Times(z.data, z.row_stride, rows, Result(kX, first.row), n_.inputs));
    }
    accumulate(s_.results[kWhh], kWhh, h_prev, q);
    accumulate(s_.results[kWih], kWih, {Residual(kX, first.row), 1, n_.inputs}, z);
    accumulate(s_.results[kBz], kBz, {&kOne, 1, 0}, z);
    accumulate(s_.results[kBq], kBq, {&kOne, 1, 0}, q);
  }

  // Takes some rows of the batch through a chunk, with `team` sharing each step.
  void Recur(int64_t chunk, Range rows, Team& team) const {
    const Range times = Times(chunk);
    for (int64_t i = 0; i < times.size(); ++i) {
      const Step step = StepOf(chunk, Descends() ? times.end - 1 - i : times.begin + i);
      if (adjoint_) {
        ForRows(rows, team, [&](int64_t b) { AdjointCell(step, b); });
        if (s_.results[kH0] || !IsFirst(step)) MultiplyState(step, rows, team);
        ApplyResets(step, rows);
      } else {
        ApplyResets(step, rows);
        MultiplyState(step, rows, team);
        ForRows(rows, team, [&](int64_t b) { OnwardCell(step, b); });
      }
    }
  }

  template <typename Body>
  static void ForRows(Range rows, Team& team, const Body& body) {
    const int64_t tasks = std::min(team.size(), rows.size());
    team.ForEach(tasks, [&](int64_t task) {
      const Range share = Share(rows.size(), 1, tasks, task);
      for (int64_t b = share.begin; b < share.end; ++b) body(rows.begin + b);
    });
  }

  void ApplyResets(Step step, Range rows) const {
    for (int64_t b = rows.begin; s_.flags && b < rows.end; ++b) {
      if (Flags(step.row + b) == kReset) {
        Assign(h_[b], nullptr, n_.hidden);
        Assign(c_[b], nullptr, n_.hidden);
      }
    }
  }

  void MultiplyState(Step step, Range rows, Team& team) const {
    T *const h = h_[rows.begin], *const q = sums_[step.buffered + rows.begin] + q_offset_;
    Product<T> p = adjoint_ ? w_hh_.Times(q, sums_.stride(), rows.size(), h, h_.stride())
                            : w_hh_.Times(h, h_.stride(), rows.size(), q, sums_.stride());
    p = q_offset_ && !adjoint_ ? PlusOffset(p, kBq, kQ, step.row + rows.begin)
                               : Plus<T>(p, p.out, p.out_stride);
    if (plan_.outgrows_cache) p.order = step.t % 2 ? Order::kDescending : Order::kAscending;
    team.ForEach(team.size(), [&](int64_t task) {
      const Range columns = Share(p.columns, kernels_.lanes, team.size(), task);
      if (columns.size()) kernels_.multiply(ColumnsOf(p, columns, kernels_.lanes));
    });
  }

  bool IsFirst(Step step) const { return step.t == (s_.reverse ? n_.steps - 1 : 0); }

  // The row of a state at the step that the forward sweep took before this one.
  template <typename Pointer>
  Pointer Previous(const std::array<Pointer, kNameCount>& buffers, Name sequence, Name boundary,
                   Step step, int64_t b) const {
    if (IsFirst(step)) return RowOf(buffers[boundary], boundary, b);
    return RowOf(buffers[sequence], sequence, step.row + b + (s_.reverse ? n_.batch : -n_.batch));
  }

  Row<T> RowAt(Step step, int64_t b) const {
    const int64_t at = step.row + b;
    T* const z = sums_[step.buffered + b];
    return {z,
            z + q_offset_,
            h_[b],
            c_[b],
            Result(kGates, at),
            Residual(kGates, at),
            Residual(kH, at),
            Residual(kC, at),
            Flags(at) ? zeros_[0] : Previous(s_.residuals, kH, kH0, step, b),
            Flags(at) ? zeros_[0] : Previous(s_.residuals, kC, kC0, step, b)};
  }

  // The next step's rows lie a whole batch away, often backwards, where no prefetcher looks.
  // GCC deletes a call of a function that only prefetches, unless it is inlined.
  __attribute__((always_inline)) void FetchAhead(Step step, int64_t b) const {
    const int64_t t = step.t + (Descends() ? -1 : 1);
    if (t < 0 || t >= n_.steps) return;
    for (Name name : {kGates, kH, kC}) {
      for (const T* buffer : {s_.residuals[name], s_.inputs[name], s_.cotangents[name]}) {
        const T* const row = RowOf(buffer, name, t * n_.batch + b);
        for (int64_t j = 0; row && j < n_.Width(name); j += kCacheLine / sizeof(T)) {
          __builtin_prefetch(row + j, /*write=*/0, /*locality=*/2);
        }
      }
    }
  }

  const CellKernels<T>& cell() const { return kernels_.cells[static_cast<int>(s_.cell)]; }

  void OnwardCell(Step step, int64_t b) const {
    const int64_t at = step.row + b;
    const Row<T> row = RowAt(step, b);
    if (s_.kind == Kind::kTangent) FetchAhead(step, b);
    if (s_.cotangents[kH]) WriteCurvature(step, b, row);
    if (Flags(at) & kSkip) {
      Assign(row.z, nullptr, q_offset_ + n_.columns);
      Assign(row.gates_out, nullptr, n_.Width(kGates));
    } else {
      (s_.kind == Kind::kForward ? cell().forward : cell().tangent)(row, n_.hidden);
    }
    InjectAndWriteState(row, at);
    WriteSums(row, at);
  }

  // The earlier adjoint's sums: given, or found again from its states, which is faster than memory.
  void BufferEarlierSums(Step step, int64_t b, Row<T> row) const {
    const int64_t at = step.row + b;
    const auto bar = [&](Name name) { return RowOf(s_.cotangents[name], name, at); };
    row.z = earlier_sums_[step.buffered + b];
    row.q = row.z + q_offset_;
    if (Flags(at) & kSkip) return Assign(row.z, nullptr, q_offset_ + n_.columns);
    if (bar(kZ)) {
      Assign(row.z, bar(kZ), n_.columns);
      return Assign(q_offset_ ? row.q : nullptr, bar(kQ), n_.columns);
    }
    row.h = curvature_[b];
    row.c = row.h + n_.hidden;
    Assign(row.h, bar(kH), n_.hidden);
    Assign(row.c, bar(kC), n_.hidden);
    cell().adjoint(row, n_.hidden);
  }

  void WriteCurvature(Step step, int64_t b, const Row<T>& row) const {
    const int64_t at = step.row + b;
    const auto [state, boundary] = traits_.reads_c ? std::pair(kC, kC0) : std::pair(kH, kH0);
    T *const gates = RowOf(s_.residual_cotangents[kGates], kGates, at), *const spare =
                                                                            curvature_[b];
    T* const now = RowOf(s_.residual_cotangents[state], state, at);
    Assign(h_prev_[step.buffered + b], Flags(at) ? nullptr : row.h, n_.hidden);
    BufferEarlierSums(step, b, row);
    if (Flags(at) & kSkip) {
      Assign(gates, nullptr, n_.Width(kGates));
      return Assign(now, nullptr, n_.hidden);
    }
    const Curvature<T> out{RowOf(s_.cotangents[kH], kH, at), RowOf(s_.cotangents[kC], kC, at),
                           gates ? gates : spare + 2 * n_.hidden, now ? now : spare + n_.hidden,
                           spare};
    cell().curvature(row, out, n_.hidden);
    T* const previous = Previous(s_.residual_cotangents, state, boundary, step, b);
    if (previous && !Flags(at)) kernels_.add(out.state_prev, previous, n_.hidden);
  }

  void AdjointCell(Step step, int64_t b) const {
    const int64_t at = step.row + b;
    const Row<T> row = RowAt(step, b);
    FetchAhead(step, b);
    InjectAndWriteState(row, at);
    if (Flags(at) & kSkip) {
      Assign(row.z, nullptr, q_offset_ + n_.columns);
    } else {
      cell().adjoint(row, n_.hidden);
      if (s_.inputs[kGates]) cell().pull_gates(row, Input(kGates, at), n_.hidden);
      Inject(row.z, kZ, at);
      Inject(row.q, kQ, at);
    }
    WriteSums(row, at);
    Assign(h_prev_[step.buffered + b], row.h_prev, n_.hidden);
  }

  void InjectAndWriteState(const Row<T>& row, int64_t at) const {
    Inject(row.h, kH, at);
    Inject(row.c, kC, at);
    Assign(Result(kH, at), row.h, n_.hidden);
    Assign(Result(kC, at), row.c, n_.hidden);
  }

  void WriteSums(const Row<T>& row, int64_t at) const {
    Assign(Result(kZ, at), row.z, n_.columns);
    Assign(Result(kQ, at), row.q, n_.columns);
  }

  const Sweep<T>& s_;
  const Sizes n_;
  const CellTraits traits_;
  const Kernels<T>& kernels_;
  Team& team_;
  const bool adjoint_;
  const Plan plan_;
  const int64_t q_offset_;  // within a row of sums_; 0 where z and q are one sum
  const int64_t chunk_rows_;
  const int64_t buffered_rows_;
  const Weights<T> w_ih_;
  const Weights<T> w_hh_;
  const ScratchRows<T> sums_;          // two chunks
  const ScratchRows<T> h_prev_;        // two chunks, for the gradient of w_hh
  const ScratchRows<T> curvature_;     // the results of `Curvature` that have no better place
  const ScratchRows<T> earlier_sums_;  // two chunks
  const ScratchRows<T> h_;
  const ScratchRows<T> c_;
  const ScratchRows<T> zeros_;
};

template <typename T>
void RunGroup(Sweep<T> sweep, int64_t group, const Kernels<T>& kernels, Team& team) {
  const Sizes& n = sweep.sizes;
  if (sweep.flags) sweep.flags += group * n.steps * n.batch;
  for (int i = 0; i < kNameCount; ++i) {
    const int64_t offset = group * n.Rows(Name(i)) * n.Width(Name(i));
    if (sweep.residuals[i]) sweep.residuals[i] += offset;
    if (sweep.inputs[i]) sweep.inputs[i] += offset;
    if (sweep.results[i]) sweep.results[i] += offset;
    if (sweep.cotangents[i]) sweep.cotangents[i] += offset;
    if (sweep.residual_cotangents[i]) sweep.residual_cotangents[i] += offset;
  }
  Pass<T>(sweep, kernels, team).Run();
}

}  // namespace

template <typename T>
void Run(const Sweep<T>& sweep, const Kernels<T>& kernels, int64_t threads,
         const Scheduler& schedule) {
  const Sizes& n = sweep.sizes;
  const FlushSubnormals flush;
  Team team(ThreadsWorthWaking(n, sizeof(T), threads), schedule);
  if (n.groups < team.size()) {
    for (int64_t group = 0; group < n.groups; ++group) RunGroup(sweep, group, kernels, team);
    return;
  }
  std::atomic<bool> out_of_memory{false};
  team.ForEach(n.groups, [&](int64_t group) {
    try {
      Team alone;
      RunGroup(sweep, group, kernels, alone);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

template void Run(const Sweep<float>&, const Kernels<float>&, int64_t, const Scheduler&);
template void Run(const Sweep<double>&, const Kernels<double>&, int64_t, const Scheduler&);

}  // namespace jaxrnn::cpu
