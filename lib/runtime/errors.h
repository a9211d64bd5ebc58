// Errors as values.
#pragma once

#include <sstream>
#include <string>
#include <utility>

#include "xla/ffi/api/ffi.h"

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

template <typename... Parts>
ffi::Error Invalid(const Parts&... parts) {
  return ffi::Error::InvalidArgument(Concat("jaxrnn: ", parts...));
}

template <typename... Parts>
ffi::Error Failure(const Parts&... parts) {
  return ffi::Error::Internal(Concat("jaxrnn: ", parts...));
}

}  // namespace jaxrnn
