// What the stand-in for the loader and for XLA's runtime shares with the card in software.
#pragma once

#include <cstddef>
#include <vector>

namespace fake {

struct Region {
  void* first;
  size_t bytes;
  bool writable;
};

// The buffers and the scratch of the call that this thread is in.
inline thread_local std::vector<Region> reachable;

inline thread_local bool wants_real_libraries = false;

}  // namespace fake
