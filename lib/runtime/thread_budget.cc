#include "runtime/thread_budget.h"

#include <algorithm>

namespace jaxrnn {

int64_t ThreadBudget::Limit(int64_t processors) const {
  return std::min(limit_.load(), processors);
}

int64_t ThreadBudget::Allowance(int64_t wanted, int64_t processors, Clock::time_point now) {
  if (now >= pause_ends_at_.load()) {
    const std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
    if (lock && now >= pause_ends_at_.load()) {
      pause_ends_at_ = kNever;
      SetLimit(2 * limit_, now);
    }
  }
  const int64_t limit = Limit(processors), demand = demand_;
  return demand <= limit ? wanted : std::max<int64_t>(1, wanted * limit / demand);
}

void ThreadBudget::Report(const Usage& usage, int64_t processors) {
  if (usage.begin < changed_at_.load()) return;  // it tells of another limit
  const int64_t threads = std::clamp<int64_t>(demand_, 2, std::max<int64_t>(2, Limit(processors)));
  const int64_t enough = kTimeForVerdict.count() * threads;
  ran_ += std::min(usage.ran, usage.wanted).count();
  if ((wanted_ += usage.wanted.count()) < enough) return;
  const std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
  if (!lock || wanted_ < enough) return;
  const double wanted = wanted_.exchange(0);
  Judge(ran_.exchange(0) / wanted, threads, usage.end);
}

void ThreadBudget::Judge(double share, int64_t threads, Clock::time_point now) {
  bad_verdicts_ = share < kLeastShare ? std::min(bad_verdicts_ + 1, kVerdictsForMildLoss) : 0;
  if (share < kLeastShare) {
    const bool is_first = limit_ == kUnlimited;
    if (is_first && share >= kMildShare && bad_verdicts_ < kVerdictsForMildLoss) return;
    // A processor counts if the threads got three fifths of it. For two threads, that is the same
    // boundary as kLeastShare.
    SetLimit(std::max<int64_t>(1, threads * share + 0.4), now);
    ++reductions_;
    pause_ends_at_ = now + next_pause_;
    next_pause_ = std::min(2 * next_pause_, kLongestPause);
  } else if (pause_ends_at_.load() == kNever && limit_ < kUnlimited) {
    SetLimit(2 * limit_, now);
    next_pause_ = kShortestPause;
  }
}

void ThreadBudget::SetLimit(int64_t limit, Clock::time_point now) {
  limit_ = std::min(limit, kUnlimited);
  changed_at_ = now;
  wanted_ = ran_ = 0;
}

ThreadBudget& ProcessThreadBudget() {
  // It is never destroyed, because a helper may still report while the process exits.
  static ThreadBudget* const budget = new ThreadBudget;
  return *budget;
}

}  // namespace jaxrnn
