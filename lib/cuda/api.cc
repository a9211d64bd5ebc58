#include "cuda/api.h"

namespace jaxrnn::cuda {
namespace {

using nvidia::SpellVersion;

// CUDA 12.1 is the first version with the instruction `st.async`.
constexpr int kOldestVersion = 12010;

ffi::Error CheckVersion(const char* what, int version) {
  if (version >= kOldestVersion) return ffi::Error::Success();
  return ffi::Error::Internal(Concat(what, " is for CUDA ", SpellVersion(version)));
}

// NVRTC opens its builtins by their bare name. JAX loads it from a wheel that is off the loader's
// path, and 13.0 has no run path, so it finds them only if they are loaded already. Other installs
// may keep them elsewhere, so a failure here is none.
void LoadBuiltins(const Nvrtc& nvrtc) {
  Dl_info library;
  if (!dladdr(reinterpret_cast<void*>(nvrtc.nvrtcVersion), &library)) return;
  const std::string path = library.dli_fname, folder = path.substr(0, path.rfind('/') + 1);
  dlopen(Concat(folder, "libnvrtc-builtins.so.", SpellVersion(nvrtc.version)).c_str(),
         RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

ffi::Error Nvrtc::Check(const char* function, NvrtcStatus status) const {
  if (status == kNvrtcSuccess) return ffi::Error::Success();
  return Failure(function, " failed with ", nvrtcGetErrorString(status));
}

ffi::Error Nvrtc::Open(int driver_version) {
  SharedLibrary library;
  if (driver_version < 13000 || library.Open("libnvrtc.so.13").failure()) {
    JAXRNN_TRY(library.Open("libnvrtc.so.12"));
  }
  JAXRNN_NVRTC_FUNCTIONS(JAXRNN_FIND)
  int major = 0, minor = 0;
  JAXRNN_CALL(*this, nvrtcVersion, &major, &minor);
  version = major * 1000 + minor * 10;
  LoadBuiltins(*this);
  return CheckVersion("NVRTC", version);
}

ffi::Error Api::Load() {
  SharedLibrary library;
  JAXRNN_TRY(Driver::Open(library));
  // The version comes first: it explains a missing function better than the function's name.
  JAXRNN_TRY(CheckVersion("the driver", Driver::version));
  JAXRNN_CUDA_FUNCTIONS(JAXRNN_FIND)
  JAXRNN_TRY(Nvrtc::Open(Driver::version));
  versions = "NVRTC " + SpellVersion(Nvrtc::version);
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cuda
