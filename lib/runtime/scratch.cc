#include "runtime/scratch.h"

#include <atomic>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "runtime/product_room.h"

namespace jaxrnn {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
std::atomic<size_t> held_bytes{0};
std::atomic<size_t> peak_bytes{0};

// AddressSanitizer's throwing `new` ends the process instead, which would leave this path untested.
void* Allocate(size_t size) {
  void* data = ::operator new(size, kAlignment, std::nothrow);
  if (!data) throw std::bad_alloc();
  return data;
}

// Not every loader aligns a thread's storage as it is asked to.
char* OnACacheLine(char* bytes) { return bytes + -reinterpret_cast<uintptr_t>(bytes) % kCacheLine; }

// Serves a thread's first small blocks, so that a short call allocates nothing.
class Arena {
 public:
  // Returns a block, or null if there is no room.
  void* Take(size_t size) {
    if (size > kBytes - used_) return nullptr;
    char* const block = OnACacheLine(bytes_) + used_;
    used_ += (size + kCacheLine - 1) / kCacheLine * kCacheLine;
    ++blocks_;
    return block;
  }

  void GiveBack() {
    if (--blocks_ == 0) used_ = 0;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kBytes = 0;  // it sees only the heap's blocks
#else
  static constexpr size_t kBytes = 64 << 10;
#endif
  size_t used_;
  size_t blocks_;
  char bytes_[kBytes + kCacheLine];
};

thread_local Arena arena;

}  // namespace

void* ProductRoom() {
  thread_local char bytes[kProductRoom + kCacheLine];
  return OnACacheLine(bytes);
}

void ScratchBytes::Acquire(size_t size) {
  if ((data_ = arena.Take(size))) return;
  data_ = Allocate(size);
  heap_bytes_ = size;
  PreferHugePages(data_, size);
  const size_t held = held_bytes += size;
  size_t peak = peak_bytes;
  while (peak < held && !peak_bytes.compare_exchange_weak(peak, held)) {
  }
}

void ScratchBytes::Release() {
  if (!heap_bytes_) return arena.GiveBack();
  held_bytes -= heap_bytes_;
  ::operator delete(data_, kAlignment);
}

void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kPage = 4 << 10;
  if (size < kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first_page = start / kPage * kPage;
  madvise(reinterpret_cast<void*>(first_page), start + size - first_page, MADV_HUGEPAGE);  // a hint
#endif
}

size_t TakePeakScratchBytes() { return peak_bytes.exchange(held_bytes); }

}  // namespace jaxrnn
