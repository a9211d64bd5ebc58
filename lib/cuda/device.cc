#include "cuda/device.h"

#include <utility>

#include "cuda/compiler.h"
#include "runtime/once.h"

namespace jaxrnn::cuda {

ffi::Error DescribeGpu(const Driver& driver, int device, Gpu& gpu) {
  int major = 0, minor = 0, cooperative = 0;
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &major, kMajor, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &minor, kMinor, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &cooperative, kCanCooperate, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &gpu.multiprocessors, kMultiprocessors, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &gpu.shared_bytes, kSharedBytes, device);
  gpu.architecture = 10 * major + minor;
  gpu.cooperative = cooperative != 0;
  return ffi::Error::Success();
}

DeviceContext::~DeviceContext() {
  if (context_ != nullptr) driver().cuCtxPopCurrent_v2(&context_);
}

ffi::Error DeviceContext::Open() {
  if (ffi::Error error = LoadApi(api_); error.failure()) {
    return {ffi::ErrorCode::kFailedPrecondition,
            "jaxrnn: a CUDA kernel cannot run: " + error.message()};
  }
  Context context = nullptr;
  JAXRNN_CALL(driver(), cuStreamGetCtx, stream_, &context);
  JAXRNN_CALL(driver(), cuCtxPushCurrent_v2, context);
  context_ = context;
  return ffi::Error::Success();
}

ffi::Error DeviceContext::Describe(Gpu& gpu) const {
  int device = 0;
  JAXRNN_CALL(driver(), cuCtxGetDevice, &device);
  return DescribeGpu(driver(), device, gpu);
}

ffi::Error DeviceContext::Load(const std::string& program, Function& function) const {
  // Leaked, since XLA's threads may outlive static destructors.
  static auto& images = *new Once<std::pair<int, std::string>, Compiled>;
  static auto& functions = *new Once<std::pair<Context, std::string>, Function>;
  const auto load = [&](Function& loaded) {
    Gpu gpu;
    JAXRNN_TRY(Describe(gpu));
    const auto compile = [&](Compiled& compiled) {
      return Compile(*api_, program, gpu.architecture, compiled);
    };
    const Compiled* compiled = nullptr;
    JAXRNN_TRY(images.Get({gpu.architecture, program}, compile, compiled));
    Module module = nullptr;
    JAXRNN_CALL(driver(), cuModuleLoadData, &module, compiled->image.data());
    JAXRNN_CALL(driver(), cuModuleGetFunction, &loaded, module, kKernelName);
    return ffi::Error::Success();
  };
  const Function* loaded = nullptr;
  JAXRNN_TRY(functions.Get({context_, program}, load, loaded));
  function = *loaded;
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cuda
