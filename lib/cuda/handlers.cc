#include "cuda/handlers.h"

#include "cuda/launcher.h"
#include "cuda/sweep_call.h"
#include "ffi/step_buffers.h"
#include "runtime/device_scratch.h"

namespace jaxrnn::cuda {
namespace {

// Each handler serves XLA's initialize stage and its execute stage. Both see the buffers' shapes
// and a stream, but only in the second do the buffers hold anything. The first compiles and loads
// the kernel, so that the second has only to launch it.
using ffi::ExecutionStage;
using OnStream = ffi::PlatformStream<Stream>;

// Checks a sweep's buffers and loads its kernel. In the execute stage it also launches it.
template <SweepKind kind, ExecutionStage stage>
ffi::Error Sweep(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                 std::string_view operands, std::string_view results, std::string_view cell,
                 std::string_view format, bool reverse, ffi::ScratchAllocator scratch) {
  if (stage == ExecutionStage::kInitialize) main_stream = stream;
  Variant variant{};
  Arguments arguments{};
  variant.kind = kind;
  arguments.reverse = reverse;
  JAXRNN_TRY(ParseVariant(cell, format, variant));
  JAXRNN_TRY(ReadSweepCall(args, rets, operands, results, variant, arguments));
  if (arguments.groups == 0 || arguments.batch == 0) return ffi::Error::Success();
  DeviceContext device(stream);
  JAXRNN_TRY(device.Open());
  const SweepKernel* kernel = nullptr;
  JAXRNN_TRY(LoadSweep(device, variant, arguments.groups, arguments.batch, kernel));
  if (stage == ExecutionStage::kInitialize) return ffi::Error::Success();
  return LaunchSweep(device, scratch, *kernel, arguments);
}

template <SweepKind kind, ExecutionStage stage>
XLA_FFI_Error* SweepEntry(XLA_FFI_CallFrame* frame) {
  static auto* const handler = BindNamedBuffers<OnStream, stage>()
                                   .template Attr<std::string_view>("cell")
                                   .template Attr<std::string_view>("format")
                                   .template Attr<bool>("reverse")
                                   .template Ctx<ffi::ScratchAllocator>()
                                   .To(&Sweep<kind, stage>)
                                   .release();
  return handler->Call(frame);
}

// Checks a single step's buffers and loads its kernel. In the execute stage it also launches it.
template <Cell cell, bool linear, ExecutionStage stage>
ffi::Error SingleStep(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                      std::string_view operands, std::string_view results) {
  const auto step = ReadStepBuffers(cell, linear, args, rets, operands, results);
  if (step.has_error()) return step.error();
  if (step->type == ffi::F64) return Invalid("z must not be float64 on a GPU");
  if (step->rows == 0 || step->hidden == 0) return ffi::Error::Success();
  const auto by_name = [](const auto& inputs, const auto& states) {
    const auto at = [](const void* buffer) { return const_cast<void*>(buffer); };
    return decltype(StepArguments::residuals){
        at(inputs[StepBuffers::kZ]), at(inputs[StepBuffers::kQ]), at(inputs[StepBuffers::kPrev]),
        at(states[StepBuffers::kH]), at(states[StepBuffers::kC])};
  };
  const Format format = step->type == ffi::BF16  ? Format::kBf16
                        : step->type == ffi::F16 ? Format::kF16
                                                 : Format::kF32;
  DeviceContext device(stream);
  JAXRNN_TRY(device.Open());
  Function kernel = nullptr;
  JAXRNN_TRY(LoadStep(device, cell, linear, format, kernel));
  if (stage == ExecutionStage::kInitialize) return ffi::Error::Success();
  return LaunchStep(
      device, kernel,
      {by_name(step->residuals, step->cotangents), by_name(step->inputs, step->inputs),
       by_name(step->results, step->results), step->rows, step->hidden});
}

template <Cell cell, bool linear, ExecutionStage stage>
XLA_FFI_Error* StepEntry(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      BindNamedBuffers<OnStream, stage>().To(&SingleStep<cell, linear, stage>).release();
  return handler->Call(frame);
}

template <SweepKind kind>
Registration SweepTarget() {
  return {Concat("jaxrnn_cuda_", kKindNames[int(kind)], "_v1"),
          SweepEntry<kind, ExecutionStage::kExecute>,
          SweepEntry<kind, ExecutionStage::kInitialize>};
}

template <Cell cell, bool linear>
Registration StepTarget() {
  return {
      Concat("jaxrnn_cuda_", TraitsOf(cell).name, linear ? "_step_linear_v1" : "_step_forward_v1"),
      StepEntry<cell, linear, ExecutionStage::kExecute>,
      StepEntry<cell, linear, ExecutionStage::kInitialize>};
}

// Succeeds if the GPU has a launch plan for each of the cell's three sweeps.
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
  for (SweepKind kind : {SweepKind::kForward, SweepKind::kTangent, SweepKind::kAdjoint}) {
    variant.kind = kind;
    if (Plans(variant, gpu, NamedPlan()).empty()) {
      return ffi::Error::Internal(WhyNoPlan(variant, gpu, NamedPlan()));
    }
  }
  return ffi::Error::Success();
}

}  // namespace

Registrations Handlers() {
  Registrations all = {SweepTarget<SweepKind::kForward>(), SweepTarget<SweepKind::kTangent>(),
                       SweepTarget<SweepKind::kAdjoint>()};
  ForEachCell([&](auto cell) {
    if constexpr (TraitsOf(cell).has_steps) {
      all.insert(all.end(), {StepTarget<cell, false>(), StepTarget<cell, true>()});
    }
  });
  return all;
}

std::string Unavailable() { return WhyUnavailable<Api>(); }
std::string Versions() { return VersionsOf<Api>(); }

std::string DriverVersion() {
  SharedLibrary library;
  nvidia::Driver driver;
  return driver.Open(library).success() ? nvidia::SpellVersion(driver.version) : "";
}

std::string Unsupported(int ordinal, const std::string& cell, const std::string& format,
                        int hidden) {
  return CheckFit(ordinal, cell, format, hidden).message();
}

}  // namespace jaxrnn::cuda
