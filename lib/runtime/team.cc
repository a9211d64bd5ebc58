#include "runtime/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/flush_subnormals.h"
#include "runtime/processors.h"
#include "runtime/scratch.h"
#include "runtime/thread_budget.h"
#include "runtime/usage_meter.h"

namespace jaxrnn {
namespace {

using Clock = ThreadBudget::Clock;

// A long wait may mean that the other thread has lost its processor. Only sleeping offers it ours.
template <typename Condition>
void SpinUntil(UsageMeter& meter, Condition holds) {
  if (holds()) return;
  const auto patience = Clock::now() + std::chrono::microseconds(150);
  for (int64_t spins = 1; !holds(); ++spins) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does nothing on cores that run one thread each
#endif
    if (spins % 256 != 0) continue;
    while (Clock::now() > patience && !holds()) meter.Nap();
  }
}

// What the members of a team share. It lives until the last helper has left.
//
// Each member has a seat, and the caller's is seat 0. A job offers one task at each of the first
// seats. Only a member that has taken an offer reads the job, and the job lasts until every offer
// has been served, so a late helper can never see a stale one.
struct Table {
  struct alignas(kCacheLine) Seat {
    std::atomic<bool> is_occupied{false};
    std::atomic<bool> has_offer{false};

    bool TakeOffer() {
      return has_offer.load(std::memory_order_relaxed) && has_offer.exchange(false);
    }
  };

  Table(int64_t most, int64_t processors) : seats(most), processors(processors) {}

  // Does the task of an offer just taken, then the further tasks, then those of absent members.
  void Work(int64_t seat) {
    (*task)(seat);
    for (int64_t i; (i = next_task++) < task_count;) (*task)(i);
    int64_t served = 1;
    for (int64_t other = 1; other < offer_count; ++other) {
      if (seats[other].TakeOffer()) {
        (*task)(other);
        ++served;
      }
    }
    unserved_offers -= served;
  }

  // Serves the offers at the first free seat, for as long as the team is allowed that seat.
  void Help() {
    for (int64_t seat = 1; seat < allowed; ++seat) {
      if (seats[seat].is_occupied.exchange(true)) continue;
      ++helpers_present;
      Serve(seat);
      --helpers_present;
      seats[seat].is_occupied = false;
    }
  }

  void Serve(int64_t seat) {
    const FlushSubnormals flush;
    UsageMeter meter(ProcessThreadBudget(), processors);
    while (seat < allowed) {
      SpinUntil(meter, [&] { return seats[seat].has_offer || seat >= allowed; });
      if (seats[seat].TakeOffer()) Work(seat);
      meter.ReportIfDue(Clock::now());
    }
  }

  std::vector<Seat> seats;
  const int64_t processors;
  std::atomic<int64_t> allowed{1};  // members, the caller among them
  std::atomic<int64_t> helpers_present{0};

  // The current job.
  alignas(kCacheLine) const std::function<void(int64_t)>* task = nullptr;
  int64_t task_count = 0;
  int64_t offer_count = 0;
  std::atomic<int64_t> next_task{0};
  alignas(kCacheLine) std::atomic<int64_t> unserved_offers{0};
};

}  // namespace

// The calling thread's side of a team that may have helpers.
class Team::Leader {
 public:
  Leader(int64_t most, int64_t processors, const Scheduler& schedule)
      : most_(most), schedule_(schedule), table_(std::make_shared<Table>(most, processors)) {
    budget_.AddDemand(most_);
  }

  ~Leader() {
    table_->allowed = 1;
    meter_.reset();  // its last report must still see this team's demand
    budget_.RemoveDemand(most_);
  }

  void Run(int64_t count, const std::function<void(int64_t)>& task) {
    Table& table = *table_;
    const int64_t offers = std::min(count, table.allowed.load());
    if (offers <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    table.task = &task;
    table.task_count = count;
    table.offer_count = offers;
    table.next_task = offers;
    table.unserved_offers = offers;
    for (int64_t seat = 1; seat < offers; ++seat) table.seats[seat].has_offer = true;
    table.Work(0);
    SpinUntil(*meter_, [&] { return table.unserved_offers == 0; });
  }

  // Dismisses or invites helpers as the budget allows, and returns the size to cut work for.
  int64_t Resize() {
    const Clock::time_point now = Clock::now();
    if (meter_) meter_->ReportIfDue(now);
    const int64_t before = table_->allowed;
    const int64_t allowed = budget_.Allowance(most_, table_->processors, now);
    if (allowed != before) {
      table_->allowed = allowed;
      // What a thread loses while it works alone says nothing about having too many threads.
      if (allowed == 1) meter_.reset();
      if (before == 1) meter_.emplace(budget_, table_->processors);
      for (int64_t n = before; n < allowed; ++n) Invite();
    }
    // A helper that is long overdue has found the pool or the processors busy. Cutting work for it
    // would only make the others' tiles smaller.
    return now < helpers_due_at_ ? allowed : std::min(allowed, 1 + table_->helpers_present);
  }

 private:
  void Invite() {
    schedule_([table = table_, caller = std::this_thread::get_id()] {
      // A full pool runs the function on the caller's thread, where it would spin forever.
      if (std::this_thread::get_id() != caller) table->Help();
    });
    helpers_due_at_ = Clock::now() + std::chrono::milliseconds(1);
  }

  ThreadBudget& budget_ = ProcessThreadBudget();
  const int64_t most_;
  const Scheduler& schedule_;
  const std::shared_ptr<Table> table_;
  std::optional<UsageMeter> meter_;  // present while the team is allowed helpers
  Clock::time_point helpers_due_at_;
};

// Delegating makes the destructor dismiss the first helpers if inviting a later one throws.
Team::Team(int64_t most, const Scheduler& schedule) : Team() {
  if (most <= 1) return;  // first, as the next line asks the system
  const int64_t processors = UsableProcessors();
  if (processors == 1) return;
  leader_ = new Leader(std::min(most, processors), processors, schedule);
  size_ = leader_->Resize();
}

void Team::Run(int64_t count, const std::function<void(int64_t)>& task) {
  leader_->Run(count, task);
  size_ = leader_->Resize();
}

void Team::Disband() { delete leader_; }

}  // namespace jaxrnn
