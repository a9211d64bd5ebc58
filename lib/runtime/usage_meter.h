// Measures how much of a processor the calling thread gets, and reports that to a `ThreadBudget`.
#pragma once

#include <time.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <thread>

#include "runtime/thread_budget.h"

namespace jaxrnn {

// Only the thread that made it may use it.
class UsageMeter {
 public:
  using Clock = ThreadBudget::Clock;
  using Duration = ThreadBudget::Duration;

  UsageMeter(ThreadBudget& budget, int64_t processors) : budget_(budget), processors_(processors) {}
  ~UsageMeter() { Report(); }
  UsageMeter(const UsageMeter&) = delete;
  UsageMeter& operator=(const UsageMeter&) = delete;

  // Reports now and then, since reading a thread's own clock takes a system call.
  void ReportIfDue(Clock::time_point now) {
    if (now - begin_ >= std::chrono::milliseconds(2)) Report();
  }

  // Sleeps as briefly as the system allows. That time is not lost, unless the thread then has to
  // queue for a processor.
  void Nap() {
    constexpr Duration kLongestPromptNap = std::chrono::microseconds(300);
    const Clock::time_point start = Clock::now();
    std::this_thread::sleep_for(std::chrono::microseconds(20));
    slept_ += std::min<Duration>(Clock::now() - start, kLongestPromptNap);
  }

 private:
  static Duration ThreadTime() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
  }

  // Some sandboxes count a thread's time in ticks of several milliseconds, in which a short call
  // would seem to have had no processor at all.
  static bool HasFineClock() {
    const Duration first = ThreadTime();
    Duration tick{0};
    for (int tries = 0; tries < 1000 && tick == Duration(0); ++tries) tick = ThreadTime() - first;
    return Duration(0) < tick && tick < std::chrono::milliseconds(1);
  }

  void Report() {
    static const bool has_fine_clock = HasFineClock();
    const Clock::time_point end = Clock::now();
    const Duration thread_time = ThreadTime();
    if (has_fine_clock) {
      budget_.Report({begin_, end, end - begin_ - slept_, thread_time - thread_time_}, processors_);
    }
    begin_ = end, thread_time_ = thread_time, slept_ = Duration(0);
  }

  ThreadBudget& budget_;
  const int64_t processors_;
  Clock::time_point begin_ = Clock::now();
  Duration thread_time_ = ThreadTime();
  Duration slept_{0};
};

}  // namespace jaxrnn
