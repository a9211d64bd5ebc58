#include "cudnn/api.h"

#include <mutex>
#include <optional>

#include "vendor/errors.h"
#include "vendor/shared_library.h"

namespace jaxrnn::cudnn {
namespace {

// Early releases of cuDNN 8 need the lengths on the device too.
constexpr size_t kOldestVersion = 90000;

ffi::Error Load(Api& api) {
  vendor::SharedLibrary library;
#define JAXRNN_FIND(Result, name, ...) JAXRNN_TRY(library.Find(#name, api.name));
  JAXRNN_TRY(library.Open("libcuda.so.1"));
  JAXRNN_DRIVER_FUNCTIONS(JAXRNN_FIND)
  JAXRNN_TRY(library.Open("libcudnn.so.9"));
  // The version comes first: it explains a missing function better than the function's name.
  JAXRNN_TRY(library.Find("cudnnGetVersion", api.cudnnGetVersion));
  if (const size_t version = api.cudnnGetVersion(); version < kOldestVersion) {
    return ffi::Error::Internal(vendor::Concat("the installed version is ", version));
  }
  JAXRNN_CUDNN_FUNCTIONS(JAXRNN_FIND)
#undef JAXRNN_FIND
  return ffi::Error::Success();
}

}  // namespace

ffi::Error Api::Check(const char* function, Status status) const {
  if (status == kSuccess) return ffi::Error::Success();
  char detail[512] = "";
  cudnnGetLastErrorString(detail, sizeof(detail));
  return vendor::Failure(function, " failed with ", cudnnGetErrorString(status), ". ", detail);
}

ffi::Error Api::Check(const char* function, DriverStatus status) const {
  if (status == kDriverSuccess) return ffi::Error::Success();
  const char* text = nullptr;
  if (cuGetErrorString(status, &text) != kDriverSuccess) text = "unknown";
  return vendor::Failure(function, " failed with error ", int{status}, ": ", text);
}

ffi::Error LoadApi(const Api*& api) {
  static std::mutex mutex;
  static std::optional<Api> loaded;
  std::lock_guard<std::mutex> lock(mutex);
  if (!loaded) {
    Api found;
    if (ffi::Error error = Load(found); error.failure()) {
      return {ffi::ErrorCode::kFailedPrecondition,
              vendor::Concat("it needs NVIDIA's driver and cuDNN 9, which jax[cuda] installs, but ",
                             error.message())};
    }
    loaded = found;
  }
  api = &*loaded;
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cudnn
