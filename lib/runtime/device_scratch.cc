#include "runtime/device_scratch.h"

namespace jaxrnn {

XLA_FFI_Error* NoteMainStream(XLA_FFI_CallFrame* frame) {
  const auto note = [](void* stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
    main_stream = stream;
    return ffi::Error::Success();
  };
  static auto* const handler = ffi::Ffi::BindInitialize()
                                   .Ctx<ffi::PlatformStream<void*>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(note)
                                   .release();
  return handler->Call(frame);
}

}  // namespace jaxrnn
