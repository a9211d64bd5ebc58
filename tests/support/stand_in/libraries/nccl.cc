// The part of NCCL that data parallelism needs within one process: sums of float32, and gathering.
// XLA drives each device from a thread of its own, and those threads meet here.
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <map>

#include "driver.h"

namespace stand_in {
namespace {

// The numbers are those of nccl.h.
enum Status { kSuccess = 0, kInvalidArgument = 4 };
constexpr int kSum = 0, kFloat32 = 7;
constexpr size_t kTypeBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct UniqueId {
  long long number;
  char unused[120];
};

// The devices that share a unique identifier.
class Clique {
 public:
  using Parts = std::vector<std::string>;

  // Waits for every rank's data, and returns them all in order.
  Parts Exchange(int rank, int ranks, const void* data, size_t bytes) {
    std::unique_lock<std::mutex> lock(mutex_);
    arriving_.resize(ranks);
    arriving_[rank].assign(static_cast<const char*>(data), bytes);
    const long long round = arrivals_++ / ranks;
    if (arrivals_ % ranks == 0) complete_ = arriving_, all_arrived_.notify_all();
    all_arrived_.wait(lock, [&] { return arrivals_ / ranks > round; });
    return complete_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable all_arrived_;
  long long arrivals_ = 0;
  Parts arriving_, complete_;
};

struct Communicator {
  Clique* clique;
  int rank, ranks;

  Clique::Parts Exchange(const void* data, size_t bytes) const {
    return clique->Exchange(rank, ranks, data, bytes);
  }
};

}  // namespace

EXPORT int ncclGetVersion(int* version) {
  *version = 22900;
  return kSuccess;
}

EXPORT int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<long long> made;
  *id = {++made, {}};
  return kSuccess;
}

EXPORT int ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId id, int rank,
                                  void*) {
  static auto& cliques = *new std::map<long long, Clique>;
  fake::Lock lock(fake::mutex);
  *communicator = new Communicator{&cliques[id.number], rank, ranks};
  return kSuccess;
}

EXPORT int ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return kSuccess;
}

EXPORT int ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}

EXPORT int ncclCommGetAsyncError(Communicator*, int* status) { return *status = kSuccess; }

EXPORT int ncclAllReduce(const float* from, float* to, size_t count, int type, int operation,
                         Communicator* communicator, CUstream stream) {
  if (type != kFloat32 || operation != kSum) return kInvalidArgument;
  return Submit(stream, [=] {
    const Clique::Parts parts = communicator->Exchange(from, count * sizeof(float));
    std::fill_n(to, count, 0);
    for (const std::string& part : parts) {
      for (size_t n = 0; n < count; ++n) to[n] += reinterpret_cast<const float*>(part.data())[n];
    }
    return CUDA_SUCCESS;
  });
}

EXPORT int ncclAllGather(const void* from, char* to, size_t count, int type,
                         Communicator* communicator, CUstream stream) {
  return Submit(stream, [=] {
    char* next = to;
    for (const std::string& part : communicator->Exchange(from, count * kTypeBytes[type])) {
      next += part.copy(next, part.size());
    }
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
