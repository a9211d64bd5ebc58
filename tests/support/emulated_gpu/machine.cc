#undef _FORTIFY_SOURCE  // whose longjmp refuses to change stacks

#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>

#include "launch.h"
#include "numbers.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 32 << 10, kGuardBytes = 64 << 10;

// Threads wait for `phase` to change.
struct Meeting {
  int arrived = 0;
  long phase = 0;
};

struct Barrier {
  long phase = 0, bytes = 0;
  bool expected = false;

  void Count(long more) {
    if ((bytes += more) == 0 && expected) ++phase, expected = false;
  }
};

struct Block {
  int index;
  std::vector<unsigned char> memory;  // between two guards; all bits set is NaN in every type
  Meeting meeting;
  std::map<size_t, Barrier> barriers;
  int running;
  Meeting* cluster;

  unsigned char* shared() { return memory.data() + kGuardBytes; }
};

struct Warp {
  Meeting meeting;
  unsigned words[32], shuffled[32];
  Fragments fragments[32];
  bool slow;
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Thread {
  int index;
  Block* block;
  Warp* warp;
  ucontext_t entry;
  sigjmp_buf resumption;
  std::unique_ptr<char[]> stack;
  bool started = false, done = false;
  const long* watched = nullptr;
  long seen = 0;
  std::deque<std::vector<Copy>> copies{1};  // the last group is still open
  const void* first_polled = nullptr;
  long posts_seen = 0;

  bool CanRun() const { return !done && (!watched || *watched != seen); }
};

// The blocks that are on the GPU together.
struct Wave {
  const Launch& launch;
  std::mt19937 random;
  std::deque<Block> blocks = {};
  std::deque<Meeting> clusters = {};
  std::deque<Warp> warps = {};
  std::deque<Thread> threads = {};
  std::vector<std::function<void()>> in_flight = {};
  long posts = 0;
  std::string error = {};
  sigjmp_buf scheduler = {};
};

thread_local Wave* wave;
thread_local Thread* self;

// A context only starts a fiber: `swapcontext` would make a system call at every switch.
void Yield() {
  if (!sigsetjmp(self->resumption, 0)) siglongjmp(wave->scheduler, 1);
}

void Resume() {
  if (sigsetjmp(wave->scheduler, 0)) return;
  if (self->started) siglongjmp(self->resumption, 1);
  self->started = true;
  setcontext(&self->entry);
}

void Require(bool holds, const char* otherwise) {
  if (holds) return;
  wave->error = std::string(otherwise) + " in thread " + std::to_string(self->index) +
                " of block " + std::to_string(self->block->index);
  Yield();  // for good
}

void WaitForChange(const long& value, long from) {
  self->watched = &value, self->seen = from;
  if (value == from) Yield();
  self->watched = nullptr;
}

// The last thread to arrive calls `complete`.
template <typename Complete>
void Meet(Meeting& meeting, int count, Complete complete) {
  if (++meeting.arrived < count) return WaitForChange(meeting.phase, meeting.phase);
  complete();
  meeting = {0, meeting.phase + 1};
}

void CheckGlobal(const void* address, size_t bytes, bool writes) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  Require(at % bytes == 0, "a misaligned access to device memory");
  for (const Region& region : wave->launch.memory) {
    const auto first = reinterpret_cast<uintptr_t>(region.first);
    if (first <= at && at + bytes <= first + region.bytes && (region.writable || !writes)) return;
  }
  Require(false, writes ? "a store outside the results" : "a load outside the buffers");
}

size_t SharedOffset(const void* address, size_t bytes) {
  const size_t at = static_cast<const unsigned char*>(address) - self->block->shared();
  Require(at % bytes == 0 && at < size_t(wave->launch.shared_bytes), "a bad shared address");
  return at;
}

Barrier& BarrierIn(Block& block, const void* address) {
  const auto found = block.barriers.find(SharedOffset(address, 8));
  Require(found != block.barriers.end(), "a barrier used before it was made");
  return found->second;
}

void Start() {
  wave->launch.kernel(wave->launch.arguments);
  for (const auto& group : self->copies) Require(group.empty(), "an exit with a copy in flight");
  self->done = true;
  --self->block->running;
  Yield();  // for good
}

void AddBlock(int index) {
  const Launch& launch = wave->launch;
  if (launch.cluster && index % launch.cluster == 0) wave->clusters.emplace_back();
  Block& block = wave->blocks.emplace_back();
  block.index = index, block.running = launch.threads;
  block.memory.assign(launch.shared_bytes + 2 * kGuardBytes, 0xff);
  block.cluster = launch.cluster ? &wave->clusters.back() : nullptr;
  for (int n = 0; n < launch.threads; ++n) {
    if (n % 32 == 0) wave->warps.emplace_back().slow = wave->random() % 4 == 0;
    Thread& thread = wave->threads.emplace_back();
    thread.index = n, thread.block = &block, thread.warp = &wave->warps.back();
    thread.stack.reset(new char[kStackBytes]);
    getcontext(&thread.entry);
    thread.entry.uc_stack = {thread.stack.get(), 0, kStackBytes};
    thread.entry.uc_link = nullptr;
    makecontext(&thread.entry, Start, 0);
  }
}

// As far as the warp can get on its own, which exposes any missing barrier.
bool RunWarp(size_t warp) {
  bool moved = false;
  for (bool again = true; again && wave->error.empty(); moved |= again) {
    again = false;
    for (int lane = 0; lane < 32 && wave->error.empty(); ++lane) {
      self = &wave->threads[32 * warp + lane];
      if (self->CanRun()) again = true, Resume();
    }
  }
  return moved;
}

bool Deliver(bool all) {
  std::vector<std::function<void()>> waiting;
  std::swap(waiting, wave->in_flight);
  for (auto& delivery : waiting) {
    all || wave->random() % 4 ? delivery() : wave->in_flight.push_back(std::move(delivery));
  }
  return !waiting.empty();
}

void RunWave() {
  std::vector<size_t> order(wave->warps.size());
  for (size_t n = 0; n < order.size(); ++n) order[n] = n;
  // Slow warps mostly run only when nothing else can.
  for (int stalls = 0; stalls < 2 && wave->error.empty();) {
    std::shuffle(order.begin(), order.end(), wave->random);
    bool moved = false;
    for (size_t warp : order) {
      if (!wave->warps[warp].slow || stalls || wave->random() % 8 == 0) moved |= RunWarp(warp);
    }
    moved |= Deliver(/*all=*/!moved);
    stalls = moved ? 0 : stalls + 1;
  }
  for (Block& block : wave->blocks) {
    const auto is_whole = [](auto guard) {
      return std::count(guard, guard + kGuardBytes, 0xff) == kGuardBytes;
    };
    if (!wave->error.empty()) return;
    if (block.running) wave->error = "a deadlock in block " + std::to_string(block.index);
    if (!is_whole(block.memory.begin()) || !is_whole(block.memory.end() - kGuardBytes)) {
      wave->error = "a store outside shared memory";
    }
  }
}

}  // namespace

std::string Run(const Launch& launch) {
  const int together = launch.cooperative ? launch.blocks : std::max(launch.cluster, 1);
  for (int first = 0; first < launch.blocks; first += together) {
    Wave current{launch, std::mt19937(launch.seed + first)};
    wave = &current;
    for (int n = 0; n < together; ++n) AddBlock(first + n);
    RunWave();
    if (!current.error.empty()) return current.error;
  }
  return "";
}

int ThreadIndex() { return self->index; }
int BlockIndex() { return self->block->index; }
int BlockCount() { return wave->launch.blocks; }
void* SharedMemory() { return self->block->shared(); }

void Assume(bool holds) { Require(holds, "a false assumption"); }

void SyncBlock() {
  self->first_polled = nullptr;
  Meet(self->block->meeting, wave->launch.threads, [] {});
}

void SyncCluster() {
  Require(self->block->cluster, "a cluster's barrier with no cluster");
  Meet(*self->block->cluster, wave->launch.cluster * wave->launch.threads, [] {});
}

unsigned Shuffle(unsigned word, int lane) {
  Warp& warp = *self->warp;
  warp.words[self->index % 32] = word;
  Meet(warp.meeting, 32, [&] { std::copy_n(warp.words, 32, warp.shuffled); });
  return warp.shuffled[lane % 32];
}

void Mma(Operand operand, float* sums, const unsigned* a, const unsigned* b) {
  Warp& warp = *self->warp;
  warp.fragments[self->index % 32] = {sums, a, b};
  Meet(warp.meeting, 32, [&] { MultiplyFragments(operand, warp.fragments); });
}

void Load(void* to, const void* from, int bytes) {
  CheckGlobal(from, bytes, false);
  std::memcpy(to, from, bytes);
}

void Store(void* to, const void* from, int bytes) {
  CheckGlobal(to, bytes, true);
  std::memcpy(to, from, bytes);
}

void CopyAsync(void* to, const void* from, int bytes) {
  CheckGlobal(from, bytes, false);
  SharedOffset(to, bytes);
  std::memset(to, 0xff, bytes);
  self->copies.back().push_back({to, from, bytes});
}

void CommitCopies() { self->copies.emplace_back(); }

void AwaitCopies(int pending) {
  for (; self->copies.size() > size_t(pending) + 1; self->copies.pop_front()) {
    for (const Copy& copy : self->copies.front()) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

void Post(void* to, const void* packet) {
  CheckGlobal(to, 16, true);
  for (int half = 0; half < 2; ++half) {
    uint64_t word;
    std::memcpy(&word, static_cast<const char*>(packet) + 8 * half, 8);
    wave->in_flight.push_back([=] { static_cast<uint64_t*>(to)[half] = word, ++wave->posts; });
  }
}

void Poll(void* packet, const void* from) {
  // Coming back to an address, the thread can find nothing new until something is delivered.
  if (from == self->first_polled) WaitForChange(wave->posts, self->posts_seen);
  if (!self->first_polled) self->first_polled = from;
  if (from == self->first_polled) self->posts_seen = wave->posts;
  Load(packet, from, 16);
}

void InitBarrier(void* barrier) { self->block->barriers[SharedOffset(barrier, 8)] = {}; }

void Expect(void* address, int bytes) {
  Barrier& barrier = BarrierIn(*self->block, address);
  Require(!barrier.expected, "two arrivals in one phase");
  barrier.expected = true;
  barrier.Count(bytes);
}

bool HasEnded(void* address, unsigned phase_parity) {
  const Barrier& barrier = BarrierIn(*self->block, address);
  if (barrier.phase % 2 != phase_parity) return true;
  WaitForChange(barrier.phase, barrier.phase);
  return false;
}

void SendToBlock(int rank, void* to, const void* packet, void* address) {
  Require(rank >= 0 && rank < wave->launch.cluster, "a send outside the cluster");
  const int own_rank = self->block->index % wave->launch.cluster;
  Block* target = &wave->blocks[self->block->index - wave->blocks[0].index - own_rank + rank];
  Barrier* barrier = &BarrierIn(*target, address);
  unsigned char* place = target->shared() + SharedOffset(to, 16);
  const std::string bytes(static_cast<const char*>(packet), 16);
  wave->in_flight.push_back([=] {
    if (target->running == 0) wave->error = "a send to a block that has left";
    std::memcpy(place, bytes.data(), 16);
    barrier->Count(-16);
  });
}

}  // namespace emulator
