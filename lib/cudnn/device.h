// What one call has of the device: its stream, a cuDNN handle and scratch memory.
#pragma once

#include <cstdint>
#include <vector>

#include "cudnn/api.h"
#include "vendor/handle_pool.h"

namespace jaxrnn::cudnn {

class Device {
 public:
  Device(int32_t ordinal, Stream stream, ffi::ScratchAllocator& scratch)
      : ordinal_(ordinal), stream_(stream), scratch_(scratch), handle_(ordinal, stream) {}

  // Must succeed before anything else is used.
  ffi::Error Open();

  const Api& api() const { return *api_; }
  int32_t ordinal() const { return ordinal_; }
  Handle handle() const { return handle_.get(); }

  // XLA takes the memory back when the handler returns, in stream order.
  ffi::Error Allocate(size_t bytes, void*& memory);
  ffi::Error Zero(void* memory, size_t bytes);
  // Waits for all the work on the stream.
  ffi::Error CopyToHost(const void* memory, std::vector<int32_t>& values);

 private:
  const Api* api_ = nullptr;
  int32_t ordinal_;
  Stream stream_;
  ffi::ScratchAllocator& scratch_;
  vendor::HandleLoan<Handle> handle_;
};

}  // namespace jaxrnn::cudnn
