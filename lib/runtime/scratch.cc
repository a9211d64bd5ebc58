#include "runtime/scratch.h"

#include <atomic>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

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

}  // namespace

ScratchBytes::ScratchBytes(size_t size) : data_(size ? Allocate(size) : nullptr), size_(size) {
  PreferHugePages(data_, size);
  const size_t held = held_bytes += size;
  size_t peak = peak_bytes;
  while (peak < held && !peak_bytes.compare_exchange_weak(peak, held)) {
  }
}

ScratchBytes::~ScratchBytes() {
  held_bytes -= size_;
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
