#include "cuda/handlers.h"

#include "cuda/launcher.h"
#include "cuda/sweep_call.h"
#include "ffi/step_buffers.h"

namespace jaxrnn::cuda {
namespace {

auto BindNamedBuffers() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<Stream>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("operands")
      .Attr<std::string_view>("results");
}

template <Kind kind>
ffi::Error Sweep(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                 std::string_view operands, std::string_view results, std::string_view cell,
                 std::string_view format, bool reverse, ffi::ScratchAllocator scratch) {
  Variant variant{};
  Arguments arguments{};
  variant.kind = kind;
  arguments.reverse = reverse;
  JAXRNN_TRY(ParseVariant(cell, format, variant));
  JAXRNN_TRY(ReadSweepCall(args, rets, operands, results, variant, arguments));
  if (arguments.groups == 0 || arguments.batch == 0) return ffi::Error::Success();
  Device device(stream);
  JAXRNN_TRY(device.Open());
  return LaunchSweep(device, scratch, variant, arguments);
}

template <Kind kind>
XLA_FFI_Error* SweepEntry(XLA_FFI_CallFrame* frame) {
  static auto* const handler = BindNamedBuffers()
                                   .Attr<std::string_view>("cell")
                                   .Attr<std::string_view>("format")
                                   .Attr<bool>("reverse")
                                   .Ctx<ffi::ScratchAllocator>()
                                   .To(&Sweep<kind>)
                                   .release();
  return handler->Call(frame);
}

template <Cell cell, bool linear>
ffi::Error Step(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                std::string_view operands, std::string_view results) {
  const auto step = ReadStepBuffers(cell, linear, args, rets, operands, results);
  if (step.has_error()) return step.error();
  if (step->type == ffi::F64) return Invalid("z must not be float64 on a GPU");
  if (step->rows == 0 || step->hidden == 0) return ffi::Error::Success();
  const auto by_name = [](const auto& inputs, const auto& states) {
    const auto at = [](const void* buffer) { return const_cast<void*>(buffer); };
    return decltype(StepArguments::values){
        at(inputs[StepBuffers::kZ]), at(inputs[StepBuffers::kQ]), at(inputs[StepBuffers::kPrev]),
        at(states[StepBuffers::kH]), at(states[StepBuffers::kC])};
  };
  const Format format = step->type == ffi::BF16  ? Format::kBf16
                        : step->type == ffi::F16 ? Format::kF16
                                                 : Format::kF32;
  Device device(stream);
  JAXRNN_TRY(device.Open());
  return LaunchStep(device, cell, linear, format,
                    {by_name(step->values, step->bars), by_name(step->ports, step->ports),
                     by_name(step->results, step->results), step->rows, step->hidden});
}

template <Cell cell, bool linear>
XLA_FFI_Error* StepEntry(XLA_FFI_CallFrame* frame) {
  static auto* const handler = BindNamedBuffers().To(&Step<cell, linear>).release();
  return handler->Call(frame);
}

ffi::Error CheckFit(int ordinal, const std::string& cell, const std::string& format, int hidden) {
  const Api* api = nullptr;
  int device = 0;
  Gpu gpu;
  Variant variant{};
  variant.hidden = hidden;
  JAXRNN_TRY(ParseVariant(cell, format, variant));
  JAXRNN_TRY(LoadApi(api));
  JAXRNN_CALL(*api, cuDeviceGet, &device, ordinal);
  JAXRNN_TRY(DescribeGpu(*api, device, gpu));
  for (Kind kind : {Kind::kForward, Kind::kTangent, Kind::kAdjoint}) {
    variant.kind = kind;
    if (Plans(variant, gpu, NamedPlan()).empty()) {
      return ffi::Error::Internal(WhyNoPlan(variant, gpu, NamedPlan()));
    }
  }
  return ffi::Error::Success();
}

}  // namespace

Registrations Handlers() {
  return {{"jaxrnn_cuda_forward_v1", SweepEntry<Kind::kForward>},
          {"jaxrnn_cuda_tangent_v1", SweepEntry<Kind::kTangent>},
          {"jaxrnn_cuda_adjoint_v1", SweepEntry<Kind::kAdjoint>},
          {"jaxrnn_cuda_lstm_step_forward_v1", StepEntry<Cell::kLstm, false>},
          {"jaxrnn_cuda_lstm_step_linear_v1", StepEntry<Cell::kLstm, true>},
          {"jaxrnn_cuda_gru_step_forward_v1", StepEntry<Cell::kGru, false>},
          {"jaxrnn_cuda_gru_step_linear_v1", StepEntry<Cell::kGru, true>}};
}

std::string Unavailable() { return WhyUnavailable<Api>(); }
std::string Versions() { return VersionsOf<Api>(); }

std::string Unsupported(int ordinal, const std::string& cell, const std::string& format,
                        int hidden) {
  return CheckFit(ordinal, cell, format, hidden).message();
}

}  // namespace jaxrnn::cuda
