// Provides memory that lasts for one custom call. It comes from a small block that each thread
// keeps and, once that is full, from the heap. XLA cannot provide it as a result of the call: its
// size depends on the instruction set and the threads, and an exported program must not.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace jaxrnn {

inline constexpr int64_t kCacheLine = 64;

// A block of memory, uninitialised and aligned to a cache line. The thread that made it must free
// it. The constructor throws std::bad_alloc.
class ScratchBytes {
 public:
  explicit ScratchBytes(size_t size) {
    if (size) Acquire(size);
  }
  ~ScratchBytes() {
    if (data_) Release();
  }
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

  void* data() const { return data_; }

 private:
  void Acquire(size_t size);
  void Release();

  void* data_ = nullptr;
  size_t heap_bytes_ = 0;  // 0 if the memory lies in the thread's own block
};

// A matrix whose rows lie an odd number of cache lines apart, so that a column never crowds into a
// few cache sets.
template <typename T>
class ScratchRows {
 public:
  ScratchRows(int64_t rows, int64_t width)
      : stride_(((width + kPerLine - 1) / kPerLine | 1) * kPerLine),
        bytes_(width ? rows * stride_ * sizeof(T) : 0) {
#ifdef __SANITIZE_ADDRESS__
    // Without this, running off the end of a row would land in its padding, unseen.
    for (int64_t row = 0; width && row < rows; ++row) {
      ASAN_POISON_MEMORY_REGION((*this)[row] + width, (stride_ - width) * sizeof(T));
    }
#endif
  }

  // Returns a row, or null if the width is zero.
  T* operator[](int64_t row) const {
    return bytes_.data() ? static_cast<T*>(bytes_.data()) + row * stride_ : nullptr;
  }
  int64_t stride() const { return stride_; }

 private:
  static constexpr int64_t kPerLine = kCacheLine / sizeof(T);
  int64_t stride_;
  ScratchBytes bytes_;
};

// Asks for huge pages where the memory is large enough, as NumPy does. The allocator maps large
// blocks afresh for every call, and faulting them in by small pages can cost a fifth of a call.
void PreferHugePages(void* data, size_t size);

// Returns the most heap scratch that was held at once since the last call of this function. The
// benchmark and the tests read it.
size_t TakePeakScratchBytes();

}  // namespace jaxrnn
