// Opens a library at run time, so that one build serves machines with and without it.
#pragma once

#include <dlfcn.h>

#include "runtime/errors.h"

namespace jaxrnn {

// An open library. It is never unloaded, since GPU libraries do not survive that.
class SharedLibrary {
 public:
  // Opens the library. A copy that the process has loaded under this soname is found wherever its
  // file lies.
  ffi::Error Open(const char* soname) {
    soname_ = soname;
    library_ = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
    if (library_ != nullptr) return ffi::Error::Success();
    const char* reason = dlerror();
    return ffi::Error::Internal(
        Concat(soname, " did not load (", reason ? reason : "no reason given", ")"));
  }

  template <typename Function>
  ffi::Error Find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(library_, name));
    if (function != nullptr) return ffi::Error::Success();
    return ffi::Error::Internal(Concat(soname_, " has no function ", name));
  }

 private:
  const char* soname_ = nullptr;
  void* library_ = nullptr;
};

}  // namespace jaxrnn
