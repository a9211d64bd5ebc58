// A sweep takes time in chunks of a few steps. Only the recurrence is serial, so the team runs it
// on one chunk while it also does the neighbouring chunk's large products: the input projection
// ahead of a forward or tangent sweep, and any gradients of x and the weights behind it.
// The sums then live in two small buffers and never travel to main memory.
#include "cpu/sweeps.h"

#include <algorithm>
#include <utility>

#include "cpu/group.h"
#include "cpu/products.h"
#include "cpu/schedule.h"
#include "runtime/flush_subnormals.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu {
namespace {

// One sweep over some rows of one group.
template <typename T>
class Pass {
 public:
  Pass(const Sweep<T>& sweep, const Group<T>& group, const Kernels<T>& kernels, Team& team)
      : s_(sweep),
        g_(group),
        n_(WithBatch(sweep.sizes, group.rows())),
        traits_(TraitsOf(sweep.cell)),
        kernels_(kernels),
        team_(team),
        adjoint_(s_.kind == Kind::kAdjoint),
        chunks_(n_.steps, Chunks::UsualLength(n_.steps, n_.batch), Descends()),
        sharing_(kernels),
        products_(kernels),
        q_offset_(traits_.has_q ? n_.columns : 0),
        chunk_rows_(chunks_.longest() * n_.batch),
        buffered_rows_(std::min<int64_t>(2, chunks_.count()) * chunk_rows_),
        is_dense_(g_.IsDense(kX, chunks_.longest())),
        w_ih_(Prepare(kWih, (adjoint_ ? s_.results[kX] : s_.inputs[kX]) &&
                                UseOf(kWih).PacksForChunks(chunks_))),
        w_hh_(Prepare(kWhh, UseOf(kWhh).PacksForSteps())),
        sums_(buffered_rows_, q_offset_ + n_.columns),
        h_prev_(buffered_rows_, s_.results[kWhh] || s_.residual_cotangents[kWhh] ? n_.hidden : 0),
        curvature_(n_.batch, s_.cotangents[kH] ? 2 * n_.hidden + n_.saved : 0),
        earlier_sums_(buffered_rows_, s_.cotangents[kH] ? q_offset_ + n_.columns : 0),
        x_ahead_(chunk_rows_, !is_dense_ && !adjoint_ && s_.inputs[kX] ? n_.inputs : 0),
        x_behind_(chunk_rows_,
                  !is_dense_ && (s_.results[kWih] || s_.residual_cotangents[kWih]) ? n_.inputs : 0),
        dx_(chunk_rows_, !is_dense_ && s_.results[kX] ? n_.inputs : 0),
        h_(n_.batch, n_.hidden),
        c_(n_.batch, traits_.has_c ? n_.hidden : 0),
        zeros_(1, s_.kind == Kind::kForward ? 0 : n_.hidden) {
    Assign(zeros_[0], nullptr, n_.hidden);
    sharing_.AddWeights(UseOf(kWhh).bytes(), UseOf(kWhh).PacksForSteps());
  }

  void Run() {
    for (int64_t b = 0; b < n_.batch; ++b) {
      const Place at = g_.At(0, b);
      Assign(h_[b], g_.inputs(adjoint_ ? kHLast : kH0, at), n_.hidden);
      Assign(c_[b], g_.inputs(adjoint_ ? kCLast : kC0, at), n_.hidden);
      for (Name name : {kH0, kC0}) Assign(g_.residual_cotangents(name, at), nullptr, n_.hidden);
    }
    RunPipeline(*this, chunks_, {!adjoint_, adjoint_ || earlier_sums_[0]}, sharing_, team_);
    ScatterDx(chunks_.count() - 1);
    for (int64_t b = 0; b < n_.batch; ++b) {
      const Place at = g_.At(0, b);
      Assign(g_.results(adjoint_ ? kH0 : kHLast, at), h_[b], n_.hidden);
      Assign(g_.results(adjoint_ ? kC0 : kCLast, at), c_[b], n_.hidden);
    }
  }

  int64_t PlanTurn(int64_t turn, int64_t threads) {
    ScatterDx(turn - 2);
    products_.Reset(threads);
    if (chunks_.Exists(turn + 1) && !adjoint_) AddProjection(turn + 1, products_);
    if (chunks_.Exists(turn - 1)) AddGradients(turn - 1, products_);
    return products_.count();
  }

  void RunTask(int64_t, int64_t task) const { products_.Run(task); }
  int64_t RowsPerStep(int64_t) const { return n_.batch; }
  void Recur(int64_t chunk, Slice slice, Team& team) const {
    Recur(chunk, slice.Of(n_.batch), team);
  }

 private:
  void ScatterDx(int64_t chunk) const {
    if (!chunks_.Exists(chunk) || !dx_[0]) return;
    ForChunk(chunk,
             [&](int64_t i, const Place& at) { Assign(g_.results(kX, at), dx_[i], n_.inputs); });
  }

  WeightUse UseOf(Name name) const {
    return {n_.Rows(name),
            n_.columns,
            sizeof(T),
            n_.steps,
            n_.batch,
            adjoint_,
            s_.narrow[name] != nullptr};
  }

  // A step `t` of a chunk, and where its batch starts in the chunk buffers.
  struct Step {
    int64_t t;
    int64_t buffered;
  };

  static Sizes WithBatch(Sizes n, int64_t batch) {
    n.batch = batch;
    return n;
  }

  Weights<T> Prepare(Name name, bool pack) const {
    const int64_t rows = n_.Rows(name);
    const T* const data = g_.residuals[name];
    if (adjoint_) return {kernels_, team_, {data, 1, n_.columns}, n_.columns, rows, pack};
    return {kernels_, team_, {data, n_.columns, 1}, rows, n_.columns, pack, g_.narrow[name]};
  }

  // Copies, where a null source is zeros and a null destination is unwanted.
  static void Assign(T* to, const T* from, int64_t count) {
    if (to) from ? std::copy_n(from, count, to) : std::fill_n(to, count, T(0));
  }

  void Inject(T* sum, Name name, const Place& at) const {
    if (s_.inputs[name]) kernels_.add(g_.inputs(name, at), sum, n_.Width(name));
  }

  bool StartsAtZero() const { return s_.kind == Kind::kTangent && !s_.inputs[kH0]; }
  bool Descends() const { return s_.reverse != adjoint_; }

  Range Times(int64_t chunk) const { return chunks_.Times(chunk); }

  Step StepOf(int64_t chunk, int64_t t) const {
    return {t, chunk % 2 * chunk_rows_ + (t - Times(chunk).begin) * n_.batch};
  }

  // Calls body(i, at) for each row of a chunk.
  template <typename Body>
  void ForChunk(int64_t chunk, const Body& body) const {
    const Range times = Times(chunk);
    ForRows({0, n_.batch}, team_, [&](int64_t b) {
      for (int64_t i = 0; i < times.size(); ++i) body(i * n_.batch + b, g_.At(times.begin + i, b));
    });
  }

  // A chunk of x as a product can read it: where it lies, or else gathered in `room`.
  Matrix<T> ChunkOfX(const GroupBuffers<const T>& from, int64_t chunk,
                     const ScratchRows<T>& room) const {
    if (is_dense_) return {from(kX, g_.At(Times(chunk).begin, 0)), n_.inputs, 1};
    ForChunk(chunk, [&](int64_t i, const Place& at) { Assign(room[i], from(kX, at), n_.inputs); });
    return {room[0], room.stride(), 1};
  }

  // A forward or tangent sweep's sum has an offset besides its product: a bias, a linear input or
  // both. A product can add one of them, if its rows are evenly spaced.
  bool CanAddOffset(Name bias, Name input, int64_t steps) const {
    if (!s_.inputs[input]) return !g_.inputs.VariesByMember(bias);
    return !s_.inputs[bias] && g_.IsDense(input, steps);
  }

  void AddOffset(Product<T>& p, Name bias, Name input, const Place& at) const {
    s_.inputs[bias] ? p.Add(g_.inputs[bias], 0) : p.Add(g_.inputs(input, at), n_.columns);
  }

  // Otherwise this writes them where the sum will be.
  void WriteOffset(T* sum, Name bias, Name input, const Place& at) const {
    Assign(sum, g_.inputs(s_.inputs[input] ? input : bias, at), n_.columns);
    if (s_.inputs[input]) Inject(sum, bias, at);
  }

  void AddProjection(int64_t chunk, ProductTasks<T>& products) const {
    const Range times = Times(chunk);
    const int64_t first = StepOf(chunk, times.begin).buffered;
    const bool adds_offset = s_.inputs[kX] && CanAddOffset(kBz, kZ, times.size());
    if (!adds_offset) {
      ForChunk(chunk,
               [&](int64_t i, const Place& at) { WriteOffset(sums_[first + i], kBz, kZ, at); });
    }
    if (!s_.inputs[kX]) return;
    const Matrix<T> x = ChunkOfX(g_.inputs, chunk, x_ahead_);
    Product<T> p =
        w_ih_.Times(x.data, x.row_stride, times.size() * n_.batch, sums_[first], sums_.stride());
    adds_offset ? AddOffset(p, kBz, kZ, g_.At(times.begin, 0)) : p.Add(p.out, p.out_stride);
    products.Add(p);
  }

  void AddGradients(int64_t chunk, ProductTasks<T>& products) const {
    const ScratchRows<T>& cotangents = adjoint_ ? sums_ : earlier_sums_;
    if (!cotangents[0]) return;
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
    const Matrix<T> z{cotangents[first.buffered], cotangents.stride(), 1};
    const Matrix<T> q{z.data + q_offset_, z.row_stride, 1};
    if (s_.results[kX]) {
      T* const dx = is_dense_ ? g_.results(kX, g_.At(first.t, 0)) : dx_[0];
      products.Add(
          w_ih_.Times(z.data, z.row_stride, rows, dx, is_dense_ ? n_.inputs : dx_.stride()));
    }
    const GroupBuffers<T>& gradients = adjoint_ ? g_.results : g_.residual_cotangents;
    if (StartsAtZero() && n_.steps == 1) {
      Assign(gradients[kWhh], nullptr, n_.hidden * n_.columns);
    } else {
      accumulate(gradients[kWhh], kWhh, h_prev, q);
    }
    if (gradients[kWih]) {
      const Matrix<T> x = ChunkOfX(adjoint_ ? g_.residuals : g_.inputs, chunk, x_behind_);
      accumulate(gradients[kWih], kWih, {x.data, 1, x.row_stride}, z);
    }
    static constexpr T kOne = 1;
    accumulate(gradients[kBz], kBz, {&kOne, 1, 0}, z);
    accumulate(gradients[kBq], kBq, {&kOne, 1, 0}, q);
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
        ForShares(rows, team, [&](Range share) {
          for (int64_t b = share.begin; b < share.end; ++b) OnwardCell(step, b);
          // Apart, or each row would wait for its own stores.
          for (int64_t b = share.begin; b < share.end; ++b) WriteResults(step, b);
        });
      }
    }
  }

  template <typename Body>
  static void ForShares(Range rows, Team& team, const Body& body) {
    const int64_t tasks = std::min(team.size(), rows.size());
    team.ForEach(tasks, [&](int64_t task) {
      const Range share = Share(rows.size(), 1, tasks, task);
      body(Range{rows.begin + share.begin, rows.begin + share.end});
    });
  }

  template <typename Body>
  static void ForRows(Range rows, Team& team, const Body& body) {
    ForShares(rows, team, [&](Range share) {
      for (int64_t b = share.begin; b < share.end; ++b) body(b);
    });
  }

  void ApplyResets(Step step, Range rows) const {
    for (int64_t b = rows.begin; s_.flags && b < rows.end; ++b) {
      if (g_.Flags(g_.At(step.t, b)) == kReset) {
        Assign(h_[b], nullptr, n_.hidden);
        Assign(c_[b], nullptr, n_.hidden);
      }
    }
  }

  void MultiplyState(Step step, Range rows, Team& team) const {
    T *const h = h_[rows.begin], *const q = sums_[step.buffered + rows.begin] + q_offset_;
    Product<T> p = adjoint_ ? w_hh_.Times(q, sums_.stride(), rows.size(), h, h_.stride())
                            : w_hh_.Times(h, h_.stride(), rows.size(), q, sums_.stride());
    const bool has_offset = q_offset_ && !adjoint_;
    const bool is_zero = StartsAtZero() && IsFirst(step);
    if (has_offset && !is_zero && CanAddOffset(kBq, kQ, 1)) {
      AddOffset(p, kBq, kQ, g_.At(step.t, rows.begin));
    } else {
      for (int64_t i = 0; has_offset && i < rows.size(); ++i) {
        WriteOffset(q + i * sums_.stride(), kBq, kQ, g_.At(step.t, rows.begin + i));
      }
      p.Add(p.out, p.out_stride);
    }
    if (is_zero) return;
    sharing_.Multiply(p, step.t, team);
  }

  bool IsFirst(Step step) const { return step.t == (s_.reverse ? n_.steps - 1 : 0); }

  // The row of a state at the step that the forward sweep took before this one.
  template <typename Number>
  Number* Previous(const GroupBuffers<Number>& buffers, Name sequence, Name boundary, Step step,
                   int64_t b) const {
    if (IsFirst(step)) return buffers(boundary, g_.At(step.t, b));
    return buffers(sequence, g_.At(step.t + (s_.reverse ? 1 : -1), b));
  }

  Row<T> RowAt(Step step, int64_t b, const Place& at) const {
    T* const z = sums_[step.buffered + b];
    Row<T> row{z, z + q_offset_, h_[b], c_[b], g_.results(kGates, at), {}, {}, {}, {}, {}};
    if (s_.kind == Kind::kForward) return row;
    row.gates = g_.residuals(kGates, at);
    row.h_now = g_.residuals(kH, at);
    row.c_now = g_.residuals(kC, at);
    row.h_prev = g_.Flags(at) ? zeros_[0] : Previous(g_.residuals, kH, kH0, step, b);
    row.c_prev = g_.Flags(at) ? zeros_[0] : Previous(g_.residuals, kC, kC0, step, b);
    return row;
  }

  // The next step's rows lie a whole batch away, often backwards, where no prefetcher looks.
  // GCC deletes a call of a function that only prefetches, unless it is inlined.
  __attribute__((always_inline)) void FetchAhead(Step step, int64_t b) const {
    const int64_t t = step.t + (Descends() ? -1 : 1);
    if (t < 0 || t >= n_.steps) return;
    const Place at = g_.At(t, b);
    for (Name name : {kGates, kH, kC}) {
      for (const T* row : {g_.residuals(name, at), g_.inputs(name, at), g_.cotangents(name, at)}) {
        for (int64_t j = 0; row && j < n_.Width(name); j += kCacheLine / sizeof(T)) {
          __builtin_prefetch(row + j, /*write=*/0, /*locality=*/2);
        }
      }
    }
  }

  const CellKernels<T>& cell() const { return kernels_.cells[static_cast<int>(s_.cell)]; }

  void OnwardCell(Step step, int64_t b) const {
    const Place at = g_.At(step.t, b);
    const Row<T> row = RowAt(step, b, at);
    if (s_.kind == Kind::kTangent) FetchAhead(step, b);
    if (s_.cotangents[kH]) WriteCurvature(step, b, at, row);
    if (g_.Flags(at) & kSkip) {
      Assign(row.z, nullptr, q_offset_ + n_.columns);
      Assign(row.gates_out, nullptr, n_.Width(kGates));
    } else {
      (s_.kind == Kind::kForward ? cell().forward : cell().tangent)(row, n_.hidden);
    }
  }

  void WriteResults(Step step, int64_t b) const {
    const Place at = g_.At(step.t, b);
    InjectAndWriteState(b, at);
    WriteSums(sums_[step.buffered + b], at);
  }

  // The earlier adjoint's sums: given, or found again from its states, which is faster than memory.
  void BufferEarlierSums(Step step, int64_t b, const Place& at, Row<T> row) const {
    const auto bar = [&](Name name) { return g_.cotangents(name, at); };
    row.z = earlier_sums_[step.buffered + b];
    row.q = row.z + q_offset_;
    if (g_.Flags(at) & kSkip) return Assign(row.z, nullptr, q_offset_ + n_.columns);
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

  void WriteCurvature(Step step, int64_t b, const Place& at, const Row<T>& row) const {
    const auto [state, boundary] = traits_.reads_c ? std::pair(kC, kC0) : std::pair(kH, kH0);
    const int8_t flags = g_.Flags(at);
    T* const gates = g_.residual_cotangents(kGates, at);
    T* const now = g_.residual_cotangents(state, at);
    T* const spare = curvature_[b];
    Assign(h_prev_[step.buffered + b], flags ? nullptr : row.h, n_.hidden);
    BufferEarlierSums(step, b, at, row);
    if (flags & kSkip) {
      Assign(gates, nullptr, n_.Width(kGates));
      return Assign(now, nullptr, n_.hidden);
    }
    const Curvature<T> out{g_.cotangents(kH, at), g_.cotangents(kC, at),
                           gates ? gates : spare + 2 * n_.hidden, now ? now : spare + n_.hidden,
                           spare};
    cell().curvature(row, out, n_.hidden);
    T* const previous = Previous(g_.residual_cotangents, state, boundary, step, b);
    if (previous && !flags) kernels_.add(out.state_prev, previous, n_.hidden);
  }

  void AdjointCell(Step step, int64_t b) const {
    const Place at = g_.At(step.t, b);
    const Row<T> row = RowAt(step, b, at);
    FetchAhead(step, b);
    InjectAndWriteState(b, at);
    if (g_.Flags(at) & kSkip) {
      Assign(row.z, nullptr, q_offset_ + n_.columns);
    } else {
      cell().adjoint(row, n_.hidden);
      if (s_.inputs[kGates]) cell().pull_gates(row, g_.inputs(kGates, at), n_.hidden);
      Inject(row.z, kZ, at);
      Inject(row.q, kQ, at);
    }
    WriteSums(row.z, at);
    Assign(h_prev_[step.buffered + b], row.h_prev, n_.hidden);
  }

  void InjectAndWriteState(int64_t b, const Place& at) const {
    Inject(h_[b], kH, at);
    Inject(c_[b], kC, at);
    Assign(g_.results(kH, at), h_[b], n_.hidden);
    Assign(g_.results(kC, at), c_[b], n_.hidden);
  }

  void WriteSums(const T* z, const Place& at) const {
    Assign(g_.results(kZ, at), z, n_.columns);
    Assign(g_.results(kQ, at), z + q_offset_, n_.columns);
  }

  const Sweep<T>& s_;
  const Group<T>& g_;
  const Sizes n_;
  const CellTraits traits_;
  const Kernels<T>& kernels_;
  Team& team_;
  const bool adjoint_;
  const Chunks chunks_;
  StepSharing<T> sharing_;
  ProductTasks<T> products_;
  const int64_t q_offset_;  // within a row of sums_; 0 where z and q are one sum
  const int64_t chunk_rows_;
  const int64_t buffered_rows_;
  const bool is_dense_;  // a chunk of x, or else it passes through the three buffers below
  const Weights<T> w_ih_;
  const Weights<T> w_hh_;
  const ScratchRows<T> sums_;          // two chunks
  const ScratchRows<T> h_prev_;        // two chunks, for the gradient of w_hh
  const ScratchRows<T> curvature_;     // the results of `Curvature` that have no better place
  const ScratchRows<T> earlier_sums_;  // two chunks
  const ScratchRows<T> x_ahead_;       // for the projection
  const ScratchRows<T> x_behind_;      // for the gradient of w_ih
  const ScratchRows<T> dx_;
  const ScratchRows<T> h_;
  const ScratchRows<T> c_;
  const ScratchRows<T> zeros_;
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
      Pass<T>(sweep, group, kernels, workers).Run();
    }
  };
  RunIndependentLoops(passes, n.steps == 1 && blocks == 1, team, run);
}

template void Run(const Sweep<float>&, const Kernels<float>&, int64_t, const Scheduler&);
template void Run(const Sweep<double>&, const Kernels<double>&, int64_t, const Scheduler&);

}  // namespace jaxrnn::cpu
