#include "runtime/caches.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include "runtime/system_files.h"

namespace jaxrnn {
namespace {

// Returns how many processors a hexadecimal mask such as "00ff,0000000f" holds, and at least 1.
int64_t CountProcessors(const std::string& mask) {
  int64_t count = 0;
  for (const unsigned char digit : mask) {
    if (!std::isxdigit(digit)) continue;
    count += __builtin_popcount(std::isdigit(digit) ? digit - '0' : std::tolower(digit) - 'a' + 10);
  }
  return std::max<int64_t>(count, 1);
}

#ifdef __APPLE__
// Returns 0 for a name that this system lacks. A 32-bit value fills the low half.
int64_t SystemValue(const char* name) {
  int64_t value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

// Level 0 describes the performance cores, several of which share one second-level cache.
CacheSizes ReadCaches() {
  const int64_t level1 = SystemValue("hw.perflevel0.l1dcachesize");
  const int64_t level2 = SystemValue("hw.perflevel0.l2cachesize");
  const int64_t sharers = SystemValue("hw.perflevel0.cpusperl2");
  return level1 && level2 && sharers ? CacheSizes{level1, level2 / sharers} : CacheSizes{};
}
#else
CacheSizes ReadCaches() { return ReadLinuxCaches("/sys/devices/system/cpu/cpu0/cache"); }
#endif

}  // namespace

CacheSizes ReadLinuxCaches(const std::string& folder) {
  CacheSizes sizes;
  int64_t threads_per_core = 1;
  for (int index = 0;; ++index) {
    const std::string cache = folder + "/index" + std::to_string(index) + "/";
    const int level = std::atoi(ReadSystemFile(cache + "level").c_str());
    if (level == 0) return sizes;
    const int64_t bytes = std::atoll(ReadSystemFile(cache + "size").c_str()) * 1024;  // as in "32K"
    if (bytes <= 0 || ReadSystemFile(cache + "type") == "Instruction\n") continue;
    // The processors that share a first-level cache are the hardware threads of one core.
    const int64_t sharers = CountProcessors(ReadSystemFile(cache + "shared_cpu_map"));
    if (level == 1) sizes.level1 = bytes, threads_per_core = sharers;
    if (level == 2) sizes.level2 = bytes / std::max<int64_t>(sharers / threads_per_core, 1);
  }
}

const CacheSizes& Caches() {
  static const CacheSizes sizes = ReadCaches();
  return sizes;
}

}  // namespace jaxrnn
