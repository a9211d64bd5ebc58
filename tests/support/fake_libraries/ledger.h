// The named numbers through which a test steers the double and sees what was asked of it.
#pragma once

#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace fake {

inline std::recursive_mutex mutex;
inline std::map<std::string, long long> ledger;  // a missing name is 0
using Lock = std::lock_guard<std::recursive_mutex>;

// Counts a call, and says whether it is the one that the test wants to fail.
inline bool Fails(const std::string& function) {
  ++ledger[function];
  return ++ledger["calls"] == ledger["fail_at_call"] || ledger["fail " + function];
}

}  // namespace fake
