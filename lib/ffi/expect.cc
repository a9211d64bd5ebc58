#include "ffi/expect.h"

#include "runtime/errors.h"

namespace jaxrnn::vendor {
namespace {

std::string Spell(ffi::DataType type, const Shape& shape) {
  return Concat(type, buffers::Describe(shape));
}

}  // namespace

std::string Describe(ffi::AnyBuffer buffer) {
  return Spell(buffer.element_type(), ShapeOf(buffer));
}

ffi::Error Expect(const char* name, ffi::AnyBuffer buffer, ffi::DataType type, const Shape& shape) {
  if (buffer.element_type() == type && ShapeOf(buffer) == shape) return ffi::Error::Success();
  return Invalid(name, " must be ", Spell(type, shape), ", got ", Describe(buffer));
}

ffi::Error ExpectLike(const char* name, ffi::AnyBuffer buffer, ffi::AnyBuffer like) {
  return Expect(name, buffer, like.element_type(), ShapeOf(like));
}

ffi::Error ExpectFloats(const char* name, ffi::AnyBuffer buffer) {
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::F32 || type == ffi::BF16 || type == ffi::F16 || type == ffi::F64) {
    return ffi::Error::Success();
  }
  return Invalid(name, " must be F32, BF16, F16 or F64, got ", type);
}

}  // namespace jaxrnn::vendor
