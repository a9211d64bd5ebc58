// Helpers for errors, which the native code returns as values and never throws.
#pragma once

#include <sstream>
#include <string>
#include <utility>

#include "xla/ffi/api/ffi.h"

// Evaluates an expression, and returns its error from the enclosing function if it failed.
#define JAXRNN_TRY(...)                                                            \
  do {                                                                             \
    if (::xla::ffi::Error failed = (__VA_ARGS__); failed.failure()) return failed; \
  } while (false)

namespace jaxrnn {

namespace ffi = xla::ffi;

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Returns the error for a bad argument, with the parts joined as its message.
template <typename... Parts>
ffi::Error Invalid(const Parts&... parts) {
  return ffi::Error::InvalidArgument(Concat("jaxrnn: ", parts...));
}

// Returns the error for a failure that is not the caller's fault.
template <typename... Parts>
ffi::Error Failure(const Parts&... parts) {
  return ffi::Error::Internal(Concat("jaxrnn: ", parts...));
}

}  // namespace jaxrnn
