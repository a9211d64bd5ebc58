// Declares the part of the CUDA driver that both our kernels and cuDNN need, so that the build
// needs no toolkit. The tests hold each function and constant against the real headers.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/api.h"

struct CUstream_st;

namespace jaxrnn::nvidia {

using Stream = CUstream_st*;
using DevicePointer = unsigned long long;

enum DriverStatus : int {
  kDriverSuccess = 0,  // CUDA_SUCCESS
};

// clang-format off
#define JAXRNN_DRIVER_FUNCTIONS(F)                                                                 \
  F(DriverStatus, cuGetErrorString, DriverStatus, const char**)                                    \
  F(DriverStatus, cuDriverGetVersion, int*)                                                        \
  F(DriverStatus, cuMemcpyDtoDAsync_v2, DevicePointer, DevicePointer, size_t, Stream)              \
  F(DriverStatus, cuMemcpyDtoHAsync_v2, void*, DevicePointer, size_t, Stream)                      \
  F(DriverStatus, cuMemcpyHtoDAsync_v2, DevicePointer, const void*, size_t, Stream)                \
  F(DriverStatus, cuMemsetD8Async, DevicePointer, unsigned char, size_t, Stream)                   \
  F(DriverStatus, cuStreamSynchronize, Stream)
// clang-format on

// Returns a CUDA version as text: "13.0" for 13000.
inline std::string SpellVersion(int version) {
  return Concat(version / 1000, ".", version % 1000 / 10);
}

inline DevicePointer Address(const void* memory) { return reinterpret_cast<DevicePointer>(memory); }

struct Driver {
  using Stream = nvidia::Stream;

  JAXRNN_DRIVER_FUNCTIONS(JAXRNN_DECLARE)
  int version = 0;

  // Loads the driver's functions. It leaves the driver open in `library`, where the caller may find
  // more.
  ffi::Error Open(SharedLibrary& library) {
    JAXRNN_TRY(library.Open("libcuda.so.1"));
    JAXRNN_DRIVER_FUNCTIONS(JAXRNN_FIND)
    return JAXRNN_CHECKED(*this, cuDriverGetVersion, &version);
  }

  ffi::Error Check(const char* function, DriverStatus status) const {
    if (status == kDriverSuccess) return ffi::Error::Success();
    const char* text = nullptr;
    if (cuGetErrorString(status, &text) != kDriverSuccess) text = "unknown";
    return Failure(function, " failed with error ", int{status}, ": ", text);
  }

  ffi::Error Synchronize(Stream stream) const {
    return JAXRNN_CHECKED(*this, cuStreamSynchronize, stream);
  }

  ffi::Error CopyToHost(void* host, const void* memory, size_t bytes, Stream stream) const {
    JAXRNN_CALL(*this, cuMemcpyDtoHAsync_v2, host, Address(memory), bytes, stream);
    return Synchronize(stream);
  }

  ffi::Error CopyToDevice(void* memory, const void* host, size_t bytes, Stream stream) const {
    JAXRNN_CALL(*this, cuMemcpyHtoDAsync_v2, Address(memory), host, bytes, stream);
    return Synchronize(stream);
  }

  ffi::Error Copy(void* to, const void* from, size_t bytes, Stream stream) const {
    return JAXRNN_CHECKED(*this, cuMemcpyDtoDAsync_v2, Address(to), Address(from), bytes, stream);
  }

  ffi::Error Fill(void* memory, unsigned char value, size_t bytes, Stream stream) const {
    return JAXRNN_CHECKED(*this, cuMemsetD8Async, Address(memory), value, bytes, stream);
  }
};

}  // namespace jaxrnn::nvidia
