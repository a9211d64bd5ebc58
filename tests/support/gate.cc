// A custom call that holds its program until the test opens a gate, by writing to a pipe.

#include <poll.h>
#include <pthread.h>

#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Only a failing test waits this long.
constexpr int kPatienceMilliseconds = 20'000;

// The operand only puts this call after the one that computed it.
static ffi::Error Wait(ffi::AnyBuffer, std::int64_t pipe, ffi::ResultBuffer<ffi::U64> thread) {
  pollfd gate{static_cast<int>(pipe), POLLIN, 0};
  if (poll(&gate, 1, kPatienceMilliseconds) != 1) {
    return ffi::Error::Internal("the gate stayed shut: the caller did not get control back");
  }
  *thread->typed_data() = (std::uint64_t)pthread_self();  // a number or a pointer, by platform
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Gate, Wait,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Attr<std::int64_t>("pipe").Ret<ffi::Buffer<ffi::U64>>());
