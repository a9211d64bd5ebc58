#include "cuda/device.h"

#include <utility>

#include "cuda/compiler.h"
#include "runtime/once.h"

namespace jaxrnn::cuda {

ffi::Error DescribeCard(const Driver& driver, int device, Card& card) {
  int major = 0, minor = 0, cooperative = 0;
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &major, kMajor, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &minor, kMinor, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &cooperative, kCanCooperate, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &card.multiprocessors, kMultiprocessors, device);
  JAXRNN_CALL(driver, cuDeviceGetAttribute, &card.shared_bytes, kSharedBytes, device);
  card.architecture = 10 * major + minor;
  card.cooperative = cooperative != 0;
  return ffi::Error::Success();
}

Device::~Device() {
  if (context_ != nullptr) driver().cuCtxPopCurrent_v2(&context_);
}

ffi::Error Device::Open() {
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

ffi::Error Device::Describe(Card& card) const {
  int device = 0;
  JAXRNN_CALL(driver(), cuCtxGetDevice, &device);
  return DescribeCard(driver(), device, card);
}

ffi::Error Device::Load(const std::string& program, Function& function) const {
  // Leaked, since XLA's threads may outlive static destructors.
  static auto& images = *new Once<std::pair<int, std::string>, Compiled>;
  static auto& functions = *new Once<std::pair<Context, std::string>, Function>;
  const auto load = [&](Function& loaded) {
    Card card;
    JAXRNN_TRY(Describe(card));
    const auto compile = [&](Compiled& compiled) {
      return Compile(*api_, program, card.architecture, compiled);
    };
    const Compiled* compiled = nullptr;
    JAXRNN_TRY(images.Get({card.architecture, program}, compile, compiled));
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
