// Runs the real sweeps and kernels on a masked batch, counts their work, and hashes their results.
// It chooses the machine itself, so that two cores can test any team and any size of cache.
//
//   padding_probe lstm|gru REVERSE BATCH_MAJOR THREADS LEVEL2_BYTES BATCH FLAGS
//
// FLAGS has a digit for each step and row. The output is lines of "name number". A negative THREADS
// makes the team's size change at random between jobs, up to that many.
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <string_view>
#include <thread>
#include <vector>

#include "cpu/live_rows.h"
#include "cpu/sweeps.h"
#include "runtime/caches.h"
#include "runtime/processors.h"
#include "runtime/thread_budget.h"

namespace jaxrnn::cpu::portable {
extern const KernelTable kTable;
}

namespace {

using namespace jaxrnn;
using namespace jaxrnn::cpu;

constexpr int64_t kInputs = 37, kHidden = 50;
const Kernels<float>& real = portable::kTable.f32;

CacheSizes caches;
bool team_changes;
int cell;
std::atomic<int64_t> multiply_adds{0}, cell_calls{0};

Kernels<float> CountingKernels() {
  Kernels<float> kernels = real;
  kernels.multiply = [](const Product<float>& p) {
    multiply_adds += p.rows * p.columns * p.depth, real.multiply(p);
  };
  CellKernels<float>& own = kernels.cells[cell];
  own.forward = [](auto& row, int64_t n) { ++cell_calls, real.cells[cell].forward(row, n); };
  own.tangent = [](auto& row, int64_t n) { ++cell_calls, real.cells[cell].tangent(row, n); };
  own.adjoint = [](auto& row, int64_t n) { ++cell_calls, real.cells[cell].adjoint(row, n); };
  return kernels;
}

// Makes the buffers of a sweep, or null for those that its cell lacks.
class Buffers {
 public:
  explicit Buffers(const Sweep<float>& sweep) : sweep_(sweep) {}

  // Returns random numbers, with NaN wherever a skipped step must not read them.
  float* Operand(Name name) {
    float* const data = Allocate(name, operands_);
    const Sizes& n = sweep_.sizes;
    const bool is_batch_major = sweep_.ahead_of_time > 1 && IsInGivenOrder(name);
    for (int64_t row = 0; data && row < n.Rows(name); ++row) {
      const int64_t flag = is_batch_major ? row % n.steps * n.batch + row / n.steps : row;
      if (kX <= name && name <= kGates && sweep_.flags[flag] & kSkip) continue;
      for (int64_t j = 0; j < n.Width(name); ++j) data[row * n.Width(name) + j] = draw_(random_);
    }
    return data;
  }

  // Returns NaN, which shows any element that is not written.
  float* Result(Name name) { return Allocate(name, results_); }

  void PrintResults() const {
    unsigned long long hash = 0, nans = 0;
    for (const std::vector<float>& result : results_) {
      const auto bytes = reinterpret_cast<const char*>(result.data());
      hash = 31 * hash + std::hash<std::string_view>()({bytes, result.size() * sizeof(float)});
      for (float number : result) nans += std::isnan(number);
    }
    std::printf("hash %llu\nnans %llu\n", hash, nans);
  }

 private:
  float* Allocate(Name name, std::deque<std::vector<float>>& list) const {
    const CellTraits traits = TraitsOf(sweep_.cell);
    if (!traits.has_c && (name == kC || name == kC0 || name == kCLast)) return nullptr;
    if (!traits.has_q && (name == kQ || name == kBq)) return nullptr;
    return list.emplace_back(sweep_.sizes.Rows(name) * sweep_.sizes.Width(name), NAN).data();
  }

  const Sweep<float>& sweep_;
  std::minstd_rand random_;
  std::uniform_real_distribution<float> draw_{-0.2, 0.2};
  std::deque<std::vector<float>> operands_, results_;
};

void RunAndCount(const char* label, const Sweep<float>& sweep, int64_t threads) {
  std::vector<std::thread> helpers;
  Run(sweep, CountingKernels(), threads, [&](auto help) { helpers.emplace_back(help); });
  for (std::thread& helper : helpers) helper.join();
  std::printf("%s_multiply_adds %lld\n", label, static_cast<long long>(multiply_adds.exchange(0)));
  std::printf("%s_cells %lld\n", label, static_cast<long long>(cell_calls.exchange(0)));
}

// Prints the live rows of the larger of two slices, summed over the chunks.
void PrintBalance(const Sweep<float>& sweep) {
  const Sizes& n = sweep.sizes;
  const Groups<float> groups(sweep);
  Group<float> group(sweep, groups);
  group.MoveTo(0, {0, n.batch});
  const int64_t capacity = 4 * n.batch;
  const Chunks chunks = ChunksOfLiveRows(group, n.steps, capacity, sweep.reverse);
  LiveRows live(n.batch, capacity, true);
  long long larger_slices = 0;
  for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
    live.Find(group, chunks.Times(chunk));
    int64_t first = 0;
    chunks.ForEachStep(chunk,
                       [&](int64_t t) { first += live.Slots(t, live.Part(4, 2, 0)).size(); });
    larger_slices += std::max(first, live.count() - first);
  }
  std::printf("larger_slices %lld\n", larger_slices);
}

}  // namespace

namespace jaxrnn {
const CacheSizes& Caches() { return caches; }
int64_t UsableProcessors() { return 64; }
ThreadBudget& ProcessThreadBudget() {
  static ThreadBudget budget;
  return budget;
}
int64_t ThreadBudget::Allowance(int64_t wanted, int64_t, Clock::time_point) {
  return team_changes ? 1 + std::rand() % wanted : wanted;
}
void ThreadBudget::Report(const Usage&, int64_t) {}
}  // namespace jaxrnn

int main(int, char** arguments) {
  const auto number = [&](int n) { return std::atoll(arguments[n]); };
  const int64_t threads = std::abs(number(4)), batch = number(6);
  team_changes = number(4) < 0;
  caches.level2 = number(5);
  std::vector<int8_t> flags;
  for (const char digit : std::string_view(arguments[7])) flags.push_back(digit - '0');

  Sweep<float> forward{};
  forward.cell = std::string_view(arguments[1]) == "lstm" ? Cell::kLstm : Cell::kGru;
  cell = static_cast<int>(forward.cell);
  const int64_t steps = flags.size() / batch, columns = GateCount(forward.cell) * kHidden;
  forward.sizes = {1, steps, batch, kInputs, kHidden, columns, 4 * kHidden};
  forward.reverse = number(2);
  forward.ahead_of_time = number(3) ? batch : 1;
  forward.flags = flags.data();
  Buffers buffers(forward);
  for (Name name : {kWih, kWhh, kX, kH0, kC0}) forward.residuals[name] = buffers.Operand(name);
  Sweep<float> adjoint = forward;

  forward.inputs = forward.residuals;
  for (Name name : {kBz, kBq}) forward.inputs[name] = buffers.Operand(name);
  for (Name name : {kGates, kH, kC})
    adjoint.residuals[name] = forward.results[name] = buffers.Result(name);
  for (Name name : {kHLast, kCLast}) forward.results[name] = buffers.Result(name);
  RunAndCount("forward", forward, threads);
  Sweep<float> tangent = adjoint;

  adjoint.kind = Kind::kAdjoint;
  for (Name name : {kZ, kQ, kGates, kH, kC, kHLast}) adjoint.inputs[name] = buffers.Operand(name);
  for (int name = kWih; name <= kC0; ++name) {
    if (name != kGates) adjoint.results[name] = buffers.Result(Name(name));
  }
  RunAndCount("adjoint", adjoint, threads);

  tangent.kind = Kind::kTangent;
  for (Name name : {kX, kZ, kQ, kH, kH0}) tangent.inputs[name] = buffers.Operand(name);
  for (Name name : {kZ, kQ, kH, kC, kHLast}) tangent.results[name] = buffers.Result(name);
  RunAndCount("tangent", tangent, threads);

  for (Name name : {kH, kC}) tangent.cotangents[name] = adjoint.results[name];
  const bool reads_c = TraitsOf(forward.cell).reads_c;
  for (Name name : {kWih, kWhh, kGates, reads_c ? kC : kH, reads_c ? kC0 : kH0}) {
    tangent.residual_cotangents[name] = buffers.Result(name);
  }
  RunAndCount("second_order", tangent, threads);

  buffers.PrintResults();
  PrintBalance(forward);
}
