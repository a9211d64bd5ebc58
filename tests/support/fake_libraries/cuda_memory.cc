// The CUDA driver's copies and waits, on host memory.
#include "cudnn.h"

namespace fake::cudnn {

EXPORT int cuGetErrorString(int, const char** text) {
  *text = last_error;
  return kOk;
}

EXPORT int cuMemsetD8Async(void* memory, unsigned char value, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(Enqueue(stream), kBadParam);
  std::memset(memory, value, bytes);
  return kOk;
}

EXPORT int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(Enqueue(stream), kBadParam);
  std::memcpy(to, from, bytes);
  return kOk;
}

EXPORT int cuMemcpyHtoDAsync_v2(void* device, const void* host, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(Enqueue(stream), kBadParam);
  std::memcpy(device, host, bytes);
  return kOk;
}

EXPORT int cuMemcpyDtoHAsync_v2(void* host, const void* device, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(Enqueue(stream), kBadParam);
  StartCopy(host, device, bytes);
  return kOk;
}

EXPORT int cuStreamSynchronize(void* stream) {
  return Synchronize(__func__, stream) ? kOk : kInternalError;
}

}  // namespace fake::cudnn
