// How many processors the system says that this process may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace jaxrnn {

// Returns the processors that the calling thread may run on, or its cgroup's quota if that is less.
// A container usually sees all the processors of its host, and has only a quota to hold it back.
int64_t UsableProcessors();

// Returns the tightest CPU quota of this process's cgroup and its ancestors, to the nearest whole
// processor and at least 1. It reads cgroups of versions 1 and 2. `root` goes before every path, so
// that a test can give its own files.
std::optional<int64_t> ReadCgroupQuota(const std::string& root);

}  // namespace jaxrnn
