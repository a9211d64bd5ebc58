#include "cudnn/device.h"

#include <algorithm>
#include <optional>

#include "vendor/errors.h"

namespace jaxrnn::cudnn {

ffi::Error Device::Open() {
  if (ffi::Error error = LoadApi(api_); error.failure()) {
    return {ffi::ErrorCode::kFailedPrecondition, "jaxrnn: cuDNN cannot run: " + error.message()};
  }
  if (handle() == nullptr) {
    Handle created = nullptr;  // for the current device, which XLA has set
    JAXRNN_CALL(api(), cudnnCreate, &created);
    handle_.Adopt(created);
  }
  JAXRNN_CALL(api(), cudnnSetStream, handle(), stream_);
  return ffi::Error::Success();
}

ffi::Error Device::Allocate(size_t bytes, void*& memory) {
  constexpr size_t kAlignment = 16;  // what cuDNN needs, and the most that XLA accepts
  // cuDNN refuses a null workspace even if it needs none.
  std::optional<void*> allocated = scratch_.Allocate(std::max(bytes, kAlignment), kAlignment);
  if (!allocated) {
    return {ffi::ErrorCode::kResourceExhausted,
            vendor::Concat("jaxrnn: out of memory for ", bytes, " bytes of scratch for cuDNN")};
  }
  memory = *allocated;
  return ffi::Error::Success();
}

ffi::Error Device::Zero(void* memory, size_t bytes) {
  JAXRNN_CALL(api(), cuMemsetD8Async, reinterpret_cast<DevicePointer>(memory), 0, bytes, stream_);
  return ffi::Error::Success();
}

ffi::Error Device::CopyToHost(const void* memory, std::vector<int32_t>& values) {
  JAXRNN_CALL(api(), cuMemcpyDtoHAsync_v2, values.data(), reinterpret_cast<DevicePointer>(memory),
              values.size() * sizeof(int32_t), stream_);
  JAXRNN_CALL(api(), cuStreamSynchronize, stream_);
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cudnn
