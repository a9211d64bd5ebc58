// The threads that work on one call.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace jaxrnn {

// Hands a function to a thread pool, which may run it at once, late, or after the call has ended.
using Scheduler = std::function<void(std::function<void()>)>;

// The calling thread and helpers from a pool, which spin between jobs: a job can be shorter than
// the time that a sleeping thread takes to wake.
//
// Nobody ever waits for a helper that has not taken a task, and the caller does whatever they
// leave. So a busy pool costs speed but cannot cause a deadlock.
class Team {
 public:
  Team() = default;  // the calling thread alone
  // Has at most `size` members, and no more than there are processors to run them.
  Team(int64_t size, const Scheduler& schedule);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // The number of members for which to cut the next job. Read it again after each job.
  int64_t size() const { return size_; }

  // Calls task(i), which must not throw, for every i below count, and returns when all are done.
  // Member i starts with task i, and so finds that task's data in its cache from the last job.
  template <typename Task>
  void ForEach(int64_t count, const Task& task) {
    if (size_ == 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
    } else {
      Run(count, std::cref(task));
    }
  }

 private:
  struct Shared;
  void Run(int64_t count, const std::function<void(int64_t)>& task);

  int64_t size_ = 1;
  std::shared_ptr<Shared> shared_;
};

// The processors that this process may run on. More spinning threads would only slow each other.
int64_t UsableProcessors();

}  // namespace jaxrnn
