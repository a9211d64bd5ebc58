// How Python reads and writes the ledger.
#include "ledger.h"

namespace fake {

EXPORT long long fake_get(const char* name) {
  Lock lock(mutex);
  return ledger[name];
}

EXPORT void fake_set(const char* name, long long value) {
  Lock lock(mutex);
  ledger[name] = value;
}

// Forgets every setting and count but those of live objects.
EXPORT void fake_reset() {
  Lock lock(mutex);
  for (auto& [name, value] : ledger) {
    if (name.rfind("live ", 0) != 0) value = 0;
  }
}

}  // namespace fake
