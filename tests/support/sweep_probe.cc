// Runs the real sweeps on plain threads, with kernels that only observe. Under XLA, which sets the
// floating-point mode itself and allocates too, neither of these could be seen.
//
//   sweep_probe mode|memory GROUPS      prints lines of "name count"
#include <atomic>
#include <cfenv>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <new>
#include <string_view>
#include <thread>
#include <vector>

#include "cpu/sweeps.h"
#include "runtime/caches.h"
#include "runtime/processors.h"
#include "runtime/thread_budget.h"

namespace {

using namespace jaxrnn::cpu;
using jaxrnn::Cell;

std::atomic<int> live_blocks{0}, allocations_until_failure{-1}, failures_on_helpers{0};
std::atomic<int> helper_kernels{0}, unflushed_kernels{0}, changed_modes{0};
thread_local bool is_helper = false;

void* TryAllocate(size_t size, size_t alignment) {
  if (allocations_until_failure-- == 0) {
    failures_on_helpers += is_helper;
    return nullptr;
  }
  ++live_blocks;
  return std::aligned_alloc(alignment, (size + alignment - 1) / alignment * alignment);
}

void* Allocate(size_t size, size_t alignment) {
  if (void* data = TryAllocate(size, alignment)) return data;
  throw std::bad_alloc();
}

void Free(void* data) {
  live_blocks -= data != nullptr;
  std::free(data);
}

bool Flushes() {
  volatile float smallest = std::numeric_limits<float>::min();
  return smallest / 2 == 0;
}

// Threads start unflushed and, to tell a restored mode from a default one, rounding upwards.
void CheckMode() { changed_modes += Flushes() || std::fegetround() != FE_UPWARD; }

constexpr auto kObserve = [](auto... /*arguments*/) {
  unflushed_kernels += !Flushes();
  helper_kernels += is_helper;
  std::this_thread::yield();  // so that helpers get tasks on a busy machine too
};

// A forward sweep with enough work for three threads. Returns whether it found its memory.
bool RunSweep(int64_t groups) {
  Kernels<float> kernels{};
  kernels.lanes = 4;
  kernels.multiply = [](const Product<float>&) { kObserve(); };
  kernels.pack = kObserve;
  kernels.cells[static_cast<int>(Cell::kTanh)].forward = [](const Row<float>&, int64_t) {};

  static const float kZeros[1 << 18] = {};
  Sweep<float> sweep{};
  sweep.kind = Kind::kForward;
  sweep.cell = Cell::kTanh;
  sweep.sizes = {groups, /*steps=*/20, /*batch=*/16, /*inputs=*/128, /*hidden=*/128, 128, 0};
  for (Name name : {kWih, kWhh, kX, kH0}) sweep.residuals[name] = sweep.inputs[name] = kZeros;

  std::thread helpers[16];  // a team invites new helpers if it shrinks and then grows
  std::thread* next = helpers;
  bool succeeded = true;
  try {
    Run(sweep, kernels, 3, [&](std::function<void()> help) {
      if (next == std::end(helpers)) return;
      *next++ = std::thread([help = std::move(help)] {
        is_helper = true;
        std::fesetenv(FE_DFL_ENV);  // a new thread inherits the flushing of its parent
        std::fesetround(FE_UPWARD);
        help();
        CheckMode();
      });
    });
  } catch (const std::bad_alloc&) {
    succeeded = false;
  }
  for (std::thread& helper : helpers) {
    if (helper.joinable()) helper.join();
  }
  CheckMode();
  return succeeded;
}

// Fails each allocation of a sweep in turn. Returns how many sweeps reported the wrong outcome.
int FailEachAllocation(int64_t groups, int& failures) {
  for (int wrong = 0, n = 0;; ++n) {
    allocations_until_failure = n;
    const bool succeeded = RunSweep(groups);
    const bool failed = allocations_until_failure.exchange(-1) < 0;
    wrong += succeeded == failed;
    if (!failed) return wrong;
    ++failures;
  }
}

}  // namespace

int64_t jaxrnn::UsableProcessors() { return 64; }  // so that any machine can run this

void* operator new(size_t size) { return Allocate(size, alignof(std::max_align_t)); }
void* operator new(size_t size, std::align_val_t to) { return Allocate(size, size_t(to)); }
void* operator new(size_t size, std::align_val_t to, const std::nothrow_t&) noexcept {
  return TryAllocate(size, size_t(to));
}
void operator delete(void* data) noexcept { Free(data); }
void operator delete(void* data, size_t) noexcept { Free(data); }
void operator delete(void* data, std::align_val_t) noexcept { Free(data); }
void operator delete(void* data, size_t, std::align_val_t) noexcept { Free(data); }

int main(int, char** arguments) {
  const bool starve = std::string_view(arguments[1]) == "memory";
  const int64_t groups = std::atoi(arguments[2]);
  jaxrnn::Caches(), jaxrnn::ProcessThreadBudget();  // these allocate only the first time
  const int blocks_at_start = live_blocks;
  std::fesetround(FE_UPWARD);
  int failures = 0, wrong_outcomes = 0;
  // Which thread takes a task is a race, so repeat until a helper has met what is being tested.
  std::atomic<int>& met = starve && groups > 1 ? failures_on_helpers : helper_kernels;
  for (int tries = 0; tries < 10'000 && !met; ++tries) {
    wrong_outcomes += starve ? FailEachAllocation(groups, failures) : !RunSweep(groups);
  }
  std::printf("helper_kernels %d\nunflushed_kernels %d\nchanged_modes %d\n", helper_kernels.load(),
              unflushed_kernels.load(), changed_modes.load());
  std::printf("failures %d\nfailures_on_helpers %d\nwrong_outcomes %d\nleaked_blocks %d\n",
              failures, failures_on_helpers.load(), wrong_outcomes, live_blocks - blocks_at_start);
}
