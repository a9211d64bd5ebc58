#include "cpu/scratch.h"

#include <atomic>
#include <new>

namespace jaxrnn::cpu {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
std::atomic<size_t> held_bytes{0};
std::atomic<size_t> peak_bytes{0};

}  // namespace

ScratchBytes::ScratchBytes(size_t size)
    : data_(size ? ::operator new(size, kAlignment) : nullptr), size_(size) {
  const size_t held = held_bytes += size;
  size_t peak = peak_bytes;
  while (peak < held && !peak_bytes.compare_exchange_weak(peak, held)) {
  }
}

ScratchBytes::~ScratchBytes() {
  held_bytes -= size_;
  ::operator delete(data_, kAlignment);
}

size_t TakePeakScratchBytes() { return peak_bytes.exchange(held_bytes); }

}  // namespace jaxrnn::cpu
