#include "runtime/processors.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

#include "runtime/system_files.h"

namespace jaxrnn {
namespace {

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) c == separator ? void(parts.emplace_back()) : parts.back().push_back(c);
  return parts;
}

bool ListsCpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// Returns the processors that one cgroup's own files allow, or infinity. A quota is microseconds of
// processor time in each period, and is "max" or -1 where there is none.
double QuotaIn(const std::string& folder, bool is_version_2) {
  const std::string text = is_version_2 ? ReadSystemFile(folder + "/cpu.max")
                                        : ReadSystemFile(folder + "/cpu.cfs_quota_us") +
                                              ReadSystemFile(folder + "/cpu.cfs_period_us");
  char* rest = nullptr;
  const double quota = std::strtoll(text.c_str(), &rest, 10), period = std::atoll(rest);
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

// Returns the least quota of a cgroup and of those of its ancestors that the mounts show.
double LeastQuota(const std::string& root, const std::string& cgroup, bool is_version_2) {
  double least = HUGE_VAL;
  // A line reads "ID PARENT DEVICE TOP MOUNT_POINT ... - TYPE SOURCE OPTIONS", where TOP is the
  // cgroup that appears at the mount point.
  for (const std::string& line : Split(ReadSystemFile(root + "/proc/self/mountinfo"), '\n')) {
    const std::vector<std::string> fields = Split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (is_version_2 ? type != "cgroup2" : type != "cgroup" || !ListsCpu(fields.back())) continue;
    const std::string top = fields[3] == "/" ? "" : fields[3];
    if ((cgroup + "/").rfind(top + "/", 0) != 0) continue;
    std::string folder = root + fields[4];
    for (const std::string& name : Split(cgroup.substr(top.size()), '/')) {
      folder += "/" + name;  // the first name is empty, and so stands for the top
      least = std::min(least, QuotaIn(folder, is_version_2));
    }
  }
  return least;
}

int64_t AllowedProcessors() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

std::optional<int64_t> ReadCgroupQuota(const std::string& root) {
  double least = HUGE_VAL;
  // A line reads "ID:CONTROLLERS:PATH". That of version 2 names no controllers.
  for (const std::string& line : Split(ReadSystemFile(root + "/proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = Split(line, ':');
    if (fields.size() < 3 || !(fields[1].empty() || ListsCpu(fields[1]))) continue;
    const std::string path = line.substr(fields[0].size() + fields[1].size() + 2);
    least = std::min(least, LeastQuota(root, path, fields[1].empty()));
  }
  if (least == HUGE_VAL) return std::nullopt;
  return std::max<int64_t>(1, std::llround(least));
}

int64_t UsableProcessors() {
  static const std::optional<int64_t> quota = ReadCgroupQuota("");
  const int64_t allowed = AllowedProcessors();
  return std::min(allowed, quota.value_or(allowed));
}

}  // namespace jaxrnn
