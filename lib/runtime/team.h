// The threads that work on one call.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxrnn {

// Hands a function to a thread pool, which may run it at once, late, or after the call has ended.
using Scheduler = std::function<void(std::function<void()>)>;

// A team is the calling thread and helpers from a pool. The helpers spin between jobs, because a
// job can be shorter than the time that a sleeping thread takes to wake.
//
// Nobody ever waits for a helper that has not taken a task, and the caller does whatever they
// leave. So a busy pool costs speed but cannot cause a deadlock.
//
// After each job the team takes the size that thread_budget.h allows it. It sends helpers back to
// the pool when processors are scarce, and invites others when they are free again.
class Team {
 public:
  // Makes a team of the calling thread alone.
  Team() = default;
  // Makes a team of at most `most` members. `schedule` must outlive it.
  Team(int64_t most, const Scheduler& schedule);
  ~Team() {
    if (leader_) Disband();
  }
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // Returns the number of members for which to cut the next job. Any job may change it.
  int64_t size() const { return size_; }

  // Runs a job: calls task(i), which must not throw, for every i below count, and returns when all
  // are done. Member i starts with task i, and so finds that task's data in its cache from the last
  // job. Throws std::bad_alloc if it cannot invite a helper afterwards.
  template <typename Task>
  void ForEach(int64_t count, const Task& task) {
    if (leader_) return Run(count, std::cref(task));
    for (int64_t i = 0; i < count; ++i) task(i);
  }

 private:
  class Leader;
  void Run(int64_t count, const std::function<void(int64_t)>& task);
  void Disband();

  int64_t size_ = 1;
  Leader* leader_ = nullptr;  // owned; a bare pointer lets a team of one compile to nothing
};

}  // namespace jaxrnn
