// How many threads the teams of one process may run between them.
//
// The members of a team wait for each other at every step, so one that has no processor holds up
// all the others. The system does not say how many processors are really free: other processes, a
// hypervisor or a hidden quota may take them. So each member reports how much of the time that it
// wanted to run it did run. If too much is lost, the budget falls to the number of processors that
// the members got between them. After a pause it doubles again, for as long as little is lost. On a
// quiet machine it never falls.
//
// This class reads no clock and starts no thread, so that a test can give it any history.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

namespace jaxrnn {

class ThreadBudget {
 public:
  using Clock = std::chrono::steady_clock;
  using Duration = std::chrono::nanoseconds;

  // What one thread got of a processor between two moments.
  struct Usage {
    Clock::time_point begin;
    Clock::time_point end;
    Duration wanted;  // all the time but that for which it chose to sleep
    Duration ran;
  };

  // A team states how many members it wants while it lives.
  void AddDemand(int64_t members) { demand_ += members; }
  void RemoveDemand(int64_t members) { demand_ -= members; }

  // Returns how many members a team that wants `wanted` may have now, and at least 1. Teams that
  // want too much between them, as those of several host devices may, share in proportion.
  int64_t Allowance(int64_t wanted, int64_t processors, Clock::time_point now);

  // Takes note of the usage of one member of a team that has helpers.
  void Report(const Usage& usage, int64_t processors);

  // Returns how many threads may run at present, out of `processors`.
  int64_t Limit(int64_t processors) const;

  // Returns how often the limit has fallen.
  int64_t reductions() const { return reductions_; }

 private:
  // No benchmark set these. They follow from the time slices of a scheduler, which last a few
  // milliseconds: a verdict spans several, so that one interruption does not decide it.
  static constexpr Duration kTimeForVerdict = std::chrono::milliseconds(25);  // for each thread
  static constexpr Duration kShortestPause = std::chrono::milliseconds(50);
  static constexpr Duration kLongestPause = std::chrono::milliseconds(800);
  // On a quiet machine too, the system may leave two threads on one processor for a verdict or two.
  // Unless more than that is lost, the first reduction therefore takes this many in a row. With one
  // verdict, `benchmarks.fuse` on two quiet cores lost a thread about once a second.
  static constexpr int kVerdictsForMildLoss = 4;
  static constexpr double kMildShare = 0.45;
  // Two threads that share two processors with a third get at most three quarters of their time.
  static constexpr double kLeastShare = 0.8;
  static constexpr int64_t kUnlimited = 1 << 20;
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  void Judge(double share, int64_t threads, Clock::time_point now);
  void SetLimit(int64_t limit, Clock::time_point now);

  std::atomic<int64_t> demand_{0};
  std::atomic<int64_t> limit_{kUnlimited};
  std::atomic<int64_t> reductions_{0};
  std::atomic<Clock::time_point> changed_at_{Clock::time_point::min()};
  std::atomic<Clock::time_point> pause_ends_at_{kNever};  // kNever outside a pause

  // The sums of the reports since the last verdict, in nanoseconds.
  std::atomic<int64_t> wanted_{0};
  std::atomic<int64_t> ran_{0};

  std::mutex mutex_;  // held to change the limit, and never waited for
  Duration next_pause_ = kShortestPause;
  int bad_verdicts_ = 0;  // in a row
};

// Returns the budget that all teams share.
ThreadBudget& ProcessThreadBudget();

}  // namespace jaxrnn
