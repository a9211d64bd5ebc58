#include "runtime/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

#include "runtime/flush_subnormals.h"
#include "runtime/scratch.h"

namespace jaxrnn {
namespace {

// A long wait means that the other thread has lost its processor. Only sleeping offers it this one.
template <typename Condition>
void SpinUntil(Condition holds) {
  using namespace std::chrono_literals;
  if (holds()) return;
  const auto patience = std::chrono::steady_clock::now() + 150us;
  for (int64_t spins = 1; !holds(); ++spins) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does nothing on cores that run one thread each
#endif
    if (spins % 256 != 0) continue;
    while (std::chrono::steady_clock::now() > patience && !holds())
      std::this_thread::sleep_for(20us);
  }
}

}  // namespace

// A job opens one seat for each member. Only a seat's holder reads the job, and the job lasts
// until every seat is given back, so a late helper can never see a stale one.
struct Team::Shared {
  struct alignas(kCacheLine) Seat {
    std::atomic<bool> open{false};
    bool Take() { return open.load(std::memory_order_relaxed) && open.exchange(false); }
  };

  explicit Shared(int64_t size) : seats(size) {}

  // For the holder of the seat: its task, then the further tasks, then those of absent members.
  void Work(int64_t seat) {
    (*task)(seat);
    for (int64_t i; (i = next_task++) < count;) (*task)(i);
    int64_t held = 1;
    for (int64_t other = 1; other < static_cast<int64_t>(seats.size()); ++other) {
      if (seats[other].Take()) {
        (*task)(other);
        ++held;
      }
    }
    seats_out -= held;
  }

  void Help(int64_t seat) {
    const FlushSubnormals flush;
    while (!dismissed) {
      SpinUntil([&] { return seats[seat].open || dismissed; });
      if (seats[seat].Take()) Work(seat);
    }
  }

  std::vector<Seat> seats;
  std::atomic<bool> dismissed{false};
  alignas(kCacheLine) const std::function<void(int64_t)>* task = nullptr;
  int64_t count = 0;
  std::atomic<int64_t> next_task{0};
  alignas(kCacheLine) std::atomic<int64_t> seats_out{0};
};

// Delegating makes the destructor dismiss the first helpers if scheduling a later one throws.
Team::Team(int64_t size, const Scheduler& schedule) : Team() {
  if (size > 1) size = std::min(size, UsableProcessors());  // only then, as it asks the system
  if (size <= 1) return;
  size_ = size;
  shared_ = std::make_shared<Shared>(size);
  for (int64_t seat = 1; seat < size; ++seat) {
    schedule([shared = shared_, seat, caller = std::this_thread::get_id()] {
      // A full pool runs the function on the caller's thread, where it would spin forever.
      if (std::this_thread::get_id() != caller) shared->Help(seat);
    });
  }
}

Team::~Team() {
  if (shared_) shared_->dismissed = true;
}

void Team::Run(int64_t count, const std::function<void(int64_t)>& task) {
  Shared& shared = *shared_;
  const int64_t seats = std::min(count, size_);
  shared.task = &task;
  shared.count = count;
  shared.next_task = seats;
  shared.seats_out = seats;
  for (int64_t seat = 1; seat < seats; ++seat) shared.seats[seat].open = true;
  shared.Work(0);
  SpinUntil([&] { return shared.seats_out == 0; });
}

int64_t UsableProcessors() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace jaxrnn
