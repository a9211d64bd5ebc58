// What the stand-in for the loader and for XLA's runtime shares with the emulator.
#pragma once

#include <cstddef>
#include <vector>

#include "ledger.h"

namespace fake {

struct Region {
  void* first;
  size_t bytes;
  bool writable;
};

// The buffers and the scratch of the call that this thread is in.
inline thread_local std::vector<Region> reachable;
inline thread_local bool is_executing = false;  // past its initialize stage

// Whether the main stream may still use the call's scratch for something else, and whether the
// call's own stream may still use it. They matter only under the setting "side stream".
inline thread_local bool main_stream_is_busy = false, own_stream_is_busy = false;

inline void* OwnStream() { return reinterpret_cast<void*>(ledger["stream"] + 1); }
inline void* MainStream() { return ledger["side stream"] ? &ledger : OwnStream(); }

// The fake libraries ask these two of whatever plays the driver: host.cc, or the stand-in GPU.
long long CurrentDevice();
// Notes that work is put on a stream, and says whether the caller may use that stream.
bool Enqueue(void* stream);

inline thread_local bool wants_real_libraries = false;

}  // namespace fake
