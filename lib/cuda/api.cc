#include "cuda/api.h"

#define JAXRNN_FIND_FOR(Result, name, ...) JAXRNN_TRY(library.Find(#name, found.name));

namespace jaxrnn::cuda {
namespace {

// The first with `st.async`.
constexpr int kOldestVersion = 12010;

ffi::Error CheckVersion(const char* what, int version) {
  if (version >= kOldestVersion) return ffi::Error::Success();
  return ffi::Error::Internal(Concat(what, " is for CUDA ", nvidia::SpellVersion(version)));
}

ffi::Error LoadDriver(Driver& found) {
  SharedLibrary library;
  JAXRNN_TRY(found.Open(library));
  // The version comes first: it explains a missing function better than the function's name.
  JAXRNN_TRY(CheckVersion("the driver", found.version));
  JAXRNN_CUDA_FUNCTIONS(JAXRNN_FIND_FOR)
  return ffi::Error::Success();
}

// NVRTC opens its builtins by their bare name. JAX loads it from a wheel that is off the loader's
// path, and 13.0 has no run path, so it finds them only if they are loaded already. Other installs
// may keep them elsewhere, so a failure here is none.
void LoadBuiltins(const Nvrtc& nvrtc, int major, int minor) {
  Dl_info library;
  if (!dladdr(reinterpret_cast<void*>(nvrtc.nvrtcVersion), &library)) return;
  const std::string path = library.dli_fname, folder = path.substr(0, path.rfind('/') + 1);
  dlopen(Concat(folder, "libnvrtc-builtins.so.", major, ".", minor).c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

ffi::Error Nvrtc::Check(const char* function, NvrtcStatus status) const {
  if (status == kNvrtcSuccess) return ffi::Error::Success();
  return Failure(function, " failed with ", nvrtcGetErrorString(status));
}

ffi::Error LoadNvrtc(int driver_version, Nvrtc& found) {
  SharedLibrary library;
  if (driver_version < 13000 || library.Open("libnvrtc.so.13").failure()) {
    JAXRNN_TRY(library.Open("libnvrtc.so.12"));
  }
  JAXRNN_NVRTC_FUNCTIONS(JAXRNN_FIND_FOR)
  int major = 0, minor = 0;
  JAXRNN_CALL(found, nvrtcVersion, &major, &minor);
  LoadBuiltins(found, major, minor);
  return CheckVersion("NVRTC", major * 1000 + minor * 10);
}

ffi::Error Api::Load() {
  JAXRNN_TRY(LoadDriver(*this));
  JAXRNN_TRY(LoadNvrtc(version, *this));
  int major = 0, minor = 0;
  JAXRNN_CALL(*this, nvrtcVersion, &major, &minor);
  versions = Concat("driver ", nvidia::SpellVersion(version), ", NVRTC ", major, ".", minor);
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cuda

#undef JAXRNN_FIND_FOR
