// Drives lib/runtime without XLA, for test_cpu_threads.py. Each command prints lines of numbers.
//
//   runtime_probe quota ROOT        the cgroup's quota in the files under ROOT, or 0
//   runtime_probe caches FOLDER     the sizes of the two caches that FOLDER describes
//   runtime_probe shares PROCESSORS WANTED...    what teams that live together are allowed
//   runtime_probe history PROCESSORS MILLISECONDS FREE [MILLISECONDS FREE]...
//       the size of a team in each millisecond of a made-up history, in whose periods only FREE
//       processors run its threads
//   runtime_probe team              a real team's sizes as its budget changes, and its faults
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "runtime/caches.h"
#include "runtime/processors.h"
#include "runtime/team.h"
#include "runtime/thread_budget.h"

namespace {

using namespace jaxrnn;
using Clock = ThreadBudget::Clock;

void Print(long long number) { std::printf("%lld\n", number); }

void PrintShares(int64_t processors, const std::vector<double>& teams) {
  ThreadBudget budget;
  for (int64_t wanted : teams) budget.AddDemand(wanted);
  for (int64_t wanted : teams) Print(budget.Allowance(wanted, processors, {}));
}

void PrintHistory(int64_t processors, const std::vector<double>& periods) {
  constexpr ThreadBudget::Duration kTick = std::chrono::milliseconds(1);
  ThreadBudget budget;
  budget.AddDemand(processors);
  Clock::time_point now;
  for (size_t n = 0; n < periods.size(); n += 2) {
    for (int tick = 0; tick < periods[n]; ++tick, now += kTick) {
      const int64_t size = budget.Allowance(processors, processors, now);
      const double share = std::min(1.0, periods[n + 1] / size);
      const ThreadBudget::Duration ran(static_cast<int64_t>(share * kTick.count()));
      for (int64_t member = 0; size > 1 && member < size; ++member) {
        budget.Report({now, now + kTick, kTick, ran}, processors);
      }
      Print(size);
    }
  }
}

// Another team's demand takes the processors away from a real team, and then gives them back.
void PrintTeam() {
  std::vector<std::thread> threads;
  std::atomic<int> helpers{0};
  bool pool_is_busy = false;
  const Scheduler schedule = [&](std::function<void()> help) {
    if (pool_is_busy) return;
    ++helpers;
    threads.emplace_back([&helpers, help] { help(), --helpers; });
  };
  int wrong_jobs = 0;
  const auto run_until = [&](Team& team, auto holds) {
    do {
      std::atomic<int> calls[5] = {};
      team.ForEach(5, [&](int64_t task) { ++calls[task], std::this_thread::yield(); });
      wrong_jobs += std::count(calls, calls + 5, 1) != 5;
    } while (!holds());
    Print(team.size());
  };
  {
    Team team(2, schedule);
    Print(team.size());
    ProcessThreadBudget().AddDemand(1 << 16);
    run_until(team, [&] { return helpers == 0; });
    ProcessThreadBudget().RemoveDemand(1 << 16);
    run_until(team, [&] { return team.size() == 2 && helpers > 0; });
  }
  pool_is_busy = true;
  Team deserted(2, schedule);
  run_until(deserted, [&] { return deserted.size() == 1; });
  for (std::thread& thread : threads) thread.join();
  Print(wrong_jobs);
}

}  // namespace

int main(int count, char** arguments) {
  const std::string command = arguments[1];
  std::vector<double> numbers;
  for (int n = 3; n < count; ++n) numbers.push_back(std::atof(arguments[n]));
  if (command == "quota") Print(ReadCgroupQuota(arguments[2]).value_or(0));
  if (command == "caches") {
    const CacheSizes sizes = ReadLinuxCaches(arguments[2]);
    Print(sizes.level1), Print(sizes.level2);
  }
  if (command == "shares") PrintShares(std::atoi(arguments[2]), numbers);
  if (command == "history") PrintHistory(std::atoi(arguments[2]), numbers);
  if (command == "team") PrintTeam();
}
