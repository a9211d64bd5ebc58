// Lends GPU memory for the length of one call, on whichever stream the call runs.
//
// XLA's pool takes scratch back when the handler returns, with its work still queued, and hands it
// out again at once. Only the order of the main stream keeps two users apart. A call on another
// stream, as under `compute_on("gpu_stream:1")`, must therefore wait for the main stream before it
// touches scratch, and for its own before it gives scratch back. The main stream pays nothing.
#pragma once

#include <algorithm>
#include <optional>

#include "runtime/errors.h"

namespace jaxrnn {

// Every run of a program starts with the initialize stage of all its calls, on the main stream and
// on the thread that then executes them. The execute stage sees only the call's own stream.
inline thread_local std::optional<void*> main_stream;

// Sets `main_stream`, as the initialize stage of a target that takes scratch. A target with an
// initialize stage of its own must set it there.
XLA_FFI_Error* NoteMainStream(XLA_FFI_CallFrame* frame);

// The scratch memory of one call. `Api` must have `Stream` and `Synchronize(stream)`.
template <typename Api>
class DeviceScratch {
 public:
  using Stream = typename Api::Stream;

  DeviceScratch(ffi::ScratchAllocator& allocator, Stream stream)
      : allocator_(allocator), stream_(stream) {}

  ffi::Error Allocate(const Api& api, size_t bytes, void*& memory) {
    constexpr size_t kAlignment = 16;  // the most that XLA accepts
    // Never null, which cuDNN refuses even for a workspace that it does not need.
    const std::optional<void*> found = allocator_.Allocate(std::max(bytes, kAlignment), kAlignment);
    if (!found) {
      return {ffi::ErrorCode::kResourceExhausted,
              Concat("jaxrnn: out of memory for ", bytes, " bytes of scratch")};
    }
    memory = *found;
    if (main_stream.value_or(stream_) == stream_) return ffi::Error::Success();
    must_wait_ = true;
    return api.Synchronize(static_cast<Stream>(*main_stream));
  }

  // Waits for the call's stream if need be, and returns `outcome` or else any error from the wait.
  // The handler must end with this, after a failure too, since some work may have been queued.
  ffi::Error Release(const Api& api, ffi::Error outcome) {
    const ffi::Error waited = must_wait_ ? api.Synchronize(stream_) : ffi::Error::Success();
    return outcome.failure() ? outcome : waited;
  }

 private:
  ffi::ScratchAllocator& allocator_;
  Stream stream_;
  bool must_wait_ = false;
};

}  // namespace jaxrnn
