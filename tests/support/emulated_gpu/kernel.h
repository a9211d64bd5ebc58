// One of our kernels, compiled for the emulator, with the rules that a driver has for launching it.
// The ledger describes the GPU, so the caller must hold its lock.
#pragma once

#include <dlfcn.h>

#include "calls.h"
#include "launch.h"

namespace emulator {

struct Kernel {
  explicit Kernel(void* library)
      : entry(reinterpret_cast<void (*)(const void*)>(dlsym(library, "entry"))),
        threads(*static_cast<int*>(dlsym(library, "jaxrnn_threads"))),
        source(static_cast<const char*>(dlsym(library, "source"))) {}

  int BlocksAtOnce(size_t shared_bytes) const {
    if (shared_bytes > size_t(allowed_shared_bytes)) return 0;
    return ledger["multiprocessors"] * Setting("blocks per multiprocessor", 1);
  }

  bool AllowsCluster(int blocks) const {
    const int largest = allows_large_clusters ? Setting("largest cluster", 16) : 8;
    return ledger["architecture"] >= 90 && blocks <= largest;
  }

  bool Accepts(const Launch& launch) const {
    const int room = BlocksAtOnce(launch.shared_bytes);
    if (room == 0 || launch.blocks < 1 || launch.threads != threads) return false;
    if (launch.cooperative) return launch.blocks <= room;
    return !launch.cluster ||
           (launch.blocks % launch.cluster == 0 && AllowsCluster(launch.cluster));
  }

  void (*entry)(const void* arguments);
  int threads;
  const char* source;  // what NVRTC was given, which states the variant and the plan
  int allowed_shared_bytes = 48 << 10;
  bool allows_large_clusters = false;
};

}  // namespace emulator
