// jaxrnn_cudnn_forward_v1:   w, x, h0, c0, lengths -> y, h, c, reserve
// jaxrnn_cudnn_backward_v1:  w, x, h0, c0, lengths, y, reserve, dy, dh, dc
//                              -> dw, dx, dh0, dc0, spent_reserve
//
// vendor/stack.h gives the shapes. An empty reserve asks for inference. Both calls of a pair take
// the same attributes, which `Options` lists.
#include "cudnn/handlers.h"

#include <cstdint>
#include <string_view>
#include <vector>

#include "cudnn/algorithm.h"
#include "cudnn/device.h"
#include "cudnn/network.h"
#include "vendor/errors.h"
#include "vendor/stack.h"

namespace jaxrnn::cudnn {
namespace {

using ffi::AnyBuffer;
using vendor::Gradients;
using vendor::Inputs;
using vendor::Outputs;
using Result = ffi::Result<AnyBuffer>;

struct Options {
  std::string_view cell;        // lstm, gru, tanh or relu
  std::string_view algorithms;  // to try, in order, before the standard one
  bool allow_tf32;
  ffi::Span<const int32_t> known_lengths;  // if this and `lengths` are empty, every row is full
};

void* DataOrNull(AnyBuffer buffer) {
  return buffer.element_count() == 0 ? nullptr : buffer.untyped_data();
}

ffi::Error ReadLengths(Device& device, const Options& options, AnyBuffer on_device, Plan& plan) {
  const ffi::Span<const int32_t> known = options.known_lengths;
  plan.lengths.assign(plan.stack.batch, plan.stack.steps);
  if (on_device.element_count() > 0) {
    if (known.size() > 0) return vendor::Invalid("known_lengths must be empty if lengths is not");
    JAXRNN_TRY(device.CopyToHost(on_device.untyped_data(), plan.lengths));
  } else if (known.size() > 0) {
    plan.lengths.assign(known.begin(), known.end());
  }
  return vendor::CheckLengths(plan.stack, plan.lengths);
}

// Calls `work` with a network that is ready to run.
template <typename Work>
ffi::Error WithNetwork(Device& device, const Options& options, const vendor::Stack& stack,
                       ForwardMode mode, const Inputs& inputs, Work work) {
  std::vector<Algorithm> preferred;
  JAXRNN_TRY(ParseAlgorithms(options.algorithms, preferred));
  JAXRNN_TRY(device.Open());
  Plan plan{stack, options.allow_tf32, mode, {}};
  JAXRNN_TRY(ReadLengths(device, options, inputs.lengths, plan));
  Algorithm algorithm = kStandard;
  JAXRNN_TRY(ChooseAlgorithm(device, plan, preferred, inputs.w.untyped_data(), algorithm));
  Network network(device, plan);
  JAXRNN_TRY(network.Describe(algorithm));
  JAXRNN_TRY(network.AllocateWorkspace());
  return work(network);
}

// Python sizes the reserve without asking the library. Should a release of cuDNN outgrow it, the
// forward call saves nothing, and the backward call runs it again into scratch memory.
bool Fits(const Network& network, AnyBuffer reserve) {
  return network.reserve_bytes() <= reserve.size_bytes();
}

ffi::Error RunForward(const Network& network, const Inputs& in, const Outputs& out,
                      AnyBuffer reserve) {
  return network.Forward({DataOrNull(in.w), DataOrNull(in.x), DataOrNull(in.h0), DataOrNull(in.c0),
                          DataOrNull(out.y), DataOrNull(out.h), DataOrNull(out.c),
                          Fits(network, reserve) ? DataOrNull(reserve) : nullptr});
}

ffi::Error RunBackward(Device& device, const Network& network, const Inputs& in, AnyBuffer y,
                       AnyBuffer reserve, const Outputs& cotangents, const Gradients& out) {
  BackwardMemory m{DataOrNull(in.w),
                   DataOrNull(in.x),
                   DataOrNull(in.h0),
                   DataOrNull(in.c0),
                   DataOrNull(y),
                   DataOrNull(cotangents.y),
                   DataOrNull(cotangents.h),
                   DataOrNull(cotangents.c),
                   DataOrNull(out.dw),
                   DataOrNull(out.dx),
                   DataOrNull(out.dh0),
                   DataOrNull(out.dc0),
                   DataOrNull(reserve)};
  if (!Fits(network, reserve)) {
    void* y_again = nullptr;
    JAXRNN_TRY(device.Allocate(y.size_bytes(), y_again));
    JAXRNN_TRY(device.Allocate(network.reserve_bytes(), m.reserve));
    // The final state lands where its gradient is about to be written.
    JAXRNN_TRY(network.Forward({m.w, m.x, m.h0, m.c0, y_again, m.dh0, m.dc0, m.reserve}));
    m.y = y_again;
  }
  return network.Backward(m);
}

ffi::Error Forward(int32_t ordinal, Stream stream, ffi::ScratchAllocator scratch,
                   std::string_view cell, std::string_view algorithms, bool allow_tf32,
                   ffi::Span<const int32_t> known_lengths, AnyBuffer w, AnyBuffer x, AnyBuffer h0,
                   AnyBuffer c0, AnyBuffer lengths, Result y, Result h, Result c, Result reserve) {
  const Options options{cell, algorithms, allow_tf32, known_lengths};
  const Inputs inputs{w, x, h0, c0, lengths};
  const Outputs outputs{*y, *h, *c};
  vendor::Stack stack;
  JAXRNN_TRY(vendor::CheckForward(cell, inputs, outputs, *reserve, stack));
  Device device(ordinal, stream, scratch);
  const ForwardMode mode = reserve->element_count() == 0 ? kInference : kTraining;
  return WithNetwork(device, options, stack, mode, inputs, [&](const Network& network) {
    return RunForward(network, inputs, outputs, *reserve);
  });
}

ffi::Error Backward(int32_t ordinal, Stream stream, ffi::ScratchAllocator scratch,
                    std::string_view cell, std::string_view algorithms, bool allow_tf32,
                    ffi::Span<const int32_t> known_lengths, AnyBuffer w, AnyBuffer x, AnyBuffer h0,
                    AnyBuffer c0, AnyBuffer lengths, AnyBuffer y, AnyBuffer reserve, AnyBuffer dy,
                    AnyBuffer dh, AnyBuffer dc, Result dw, Result dx, Result dh0, Result dc0,
                    Result spent_reserve) {
  const Options options{cell, algorithms, allow_tf32, known_lengths};
  const Inputs inputs{w, x, h0, c0, lengths};
  const Outputs cotangents{dy, dh, dc};
  const Gradients gradients{*dw, *dx, *dh0, *dc0};
  vendor::Stack stack;
  JAXRNN_TRY(vendor::CheckBackward(cell, inputs, y, reserve, cotangents, gradients, *spent_reserve,
                                   stack));
  Device device(ordinal, stream, scratch);
  return WithNetwork(device, options, stack, kTraining, inputs, [&](const Network& network) {
    return RunBackward(device, network, inputs, y, *spent_reserve, cotangents, gradients);
  });
}

auto BindInputs() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::PlatformStream<Stream>>()
      .Ctx<ffi::ScratchAllocator>()
      .Attr<std::string_view>("cell")
      .Attr<std::string_view>("algorithms")
      .Attr<bool>("allow_tf32")
      .Attr<ffi::Span<const int32_t>>("known_lengths")
      .Arg<AnyBuffer>()   // w
      .Arg<AnyBuffer>()   // x
      .Arg<AnyBuffer>()   // h0
      .Arg<AnyBuffer>()   // c0
      .Arg<AnyBuffer>();  // lengths
}

XLA_FFI_DEFINE_HANDLER(kForward, Forward,
                       BindInputs()
                           .Ret<AnyBuffer>()    // y
                           .Ret<AnyBuffer>()    // h
                           .Ret<AnyBuffer>()    // c
                           .Ret<AnyBuffer>());  // reserve

XLA_FFI_DEFINE_HANDLER(kBackward, Backward,
                       BindInputs()
                           .Arg<AnyBuffer>()    // y
                           .Arg<AnyBuffer>()    // reserve
                           .Arg<AnyBuffer>()    // dy
                           .Arg<AnyBuffer>()    // dh
                           .Arg<AnyBuffer>()    // dc
                           .Ret<AnyBuffer>()    // dw
                           .Ret<AnyBuffer>()    // dx
                           .Ret<AnyBuffer>()    // dh0
                           .Ret<AnyBuffer>()    // dc0
                           .Ret<AnyBuffer>());  // spent_reserve

}  // namespace

Registrations Handlers() {
  return {{"jaxrnn_cudnn_forward_v1", kForward}, {"jaxrnn_cudnn_backward_v1", kBackward}};
}

std::string Fault() {
  const Api* api = nullptr;
  return LoadApi(api).message();
}

}  // namespace jaxrnn::cudnn
