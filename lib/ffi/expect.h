// Checks of a buffer's type and shape, whose errors name it.
#pragma once

#include <string>

#include "ffi/buffers.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn::vendor {

namespace ffi = xla::ffi;

using buffers::Shape;
using buffers::ShapeOf;

std::string Describe(ffi::AnyBuffer buffer);

ffi::Error Expect(const char* name, ffi::AnyBuffer buffer, ffi::DataType type, const Shape& shape);
ffi::Error ExpectLike(const char* name, ffi::AnyBuffer buffer, ffi::AnyBuffer like);
ffi::Error ExpectFloats(const char* name, ffi::AnyBuffer buffer);

inline void* DataOrNull(ffi::AnyBuffer buffer) {
  return buffer.element_count() == 0 ? nullptr : buffer.untyped_data();
}

}  // namespace jaxrnn::vendor
