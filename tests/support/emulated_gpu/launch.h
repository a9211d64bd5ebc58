// How the fake driver starts a kernel on the emulator.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace emulator {

struct Region {
  const void* first;
  size_t bytes;
  bool writable;
};

struct Launch {
  void (*kernel)(const void* arguments);
  const void* arguments;
  int blocks, threads, shared_bytes;
  int cluster;       // blocks in each, or 0 if there are none
  bool cooperative;  // without it, one block or cluster runs at a time
  unsigned seed;
  std::vector<Region> memory;
};

// What went wrong, or nothing.
std::string Run(const Launch& launch);

}  // namespace emulator
