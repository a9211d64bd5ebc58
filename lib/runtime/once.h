// A thread-safe cache for entries that are slow to make, such as compiled kernels.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/errors.h"

namespace jaxrnn {

// Each entry is made once, without holding up the others. A failure is not remembered.
template <typename Key, typename Value>
class Once {
 public:
  // Points `value` at the key's entry. If there is none yet, `make(entry)` fills one in.
  template <typename Make>
  ffi::Error Get(const Key& key, Make make, const Value*& value) {
    std::unique_lock<std::mutex> table_lock(mutex_);
    Entry& entry = entries_[key];
    table_lock.unlock();
    std::lock_guard<std::mutex> entry_lock(entry.mutex);
    if (!entry.value) {
      Value made{};
      JAXRNN_TRY(make(made));
      entry.value = std::move(made);
    }
    value = &*entry.value;
    return ffi::Error::Success();
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

}  // namespace jaxrnn
