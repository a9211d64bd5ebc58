// The sizes of this processor's caches. They may choose how work is laid out, but never the order
// of a sum, so that a result does not depend on them.
#pragma once

#include <cstdint>
#include <string>

namespace jaxrnn {

// The bytes of data cache that one core has to itself. The defaults stand in for a size that the
// system does not report. They are those of Zen 3, on which the kernels were tuned.
struct CacheSizes {
  int64_t level1 = 32 << 10;
  int64_t level2 = 512 << 10;
};

// Returns the sizes on this machine, which are read once.
const CacheSizes& Caches();

// Returns the sizes that Linux describes in a folder such as /sys/devices/system/cpu/cpu0/cache.
CacheSizes ReadLinuxCaches(const std::string& folder);

}  // namespace jaxrnn
