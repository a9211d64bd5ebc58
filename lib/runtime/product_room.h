// Gives each thread the memory in which a product packs its operands. The stack will not do, since
// it may be as small as 64 KB.
#pragma once

#include <cstdint>

namespace jaxrnn {

constexpr int64_t kProductRoom = 264 << 10;  // bytes

// Returns the calling thread's own room, aligned to a cache line. scratch.cc defines it.
void* ProductRoom();

}  // namespace jaxrnn
