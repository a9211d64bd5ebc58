#include "cuda/handlers.h"

#include "cuda/launcher.h"
#include "cuda/sweep_call.h"

namespace jaxrnn::cuda {
namespace {

template <Kind kind>
XLA_FFI_Error* SweepEntry(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::PlatformStream<Stream>>()
          .Ctx<ffi::ScratchAllocator>()
          .RemainingArgs()
          .RemainingRets()
          .Attr<std::string_view>("operands")
          .Attr<std::string_view>("results")
          .Attr<std::string_view>("cell")
          .Attr<std::string_view>("format")
          .Attr<bool>("reverse")
          .To([](Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs args,
                 ffi::RemainingRets rets, std::string_view operands, std::string_view results,
                 std::string_view cell, std::string_view format, bool reverse) {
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
          })
          .release();
  return handler->Call(frame);
}

ffi::Error CheckFit(int ordinal, const std::string& cell, const std::string& format, int hidden) {
  const Api* api = nullptr;
  int device = 0;
  Card card;
  Variant variant{};
  variant.hidden = hidden;
  JAXRNN_TRY(ParseVariant(cell, format, variant));
  JAXRNN_TRY(LoadApi(api));
  JAXRNN_CALL(api->driver, cuDeviceGet, &device, ordinal);
  JAXRNN_TRY(DescribeCard(api->driver, device, card));
  for (Kind kind : {Kind::kForward, Kind::kTangent, Kind::kAdjoint}) {
    variant.kind = kind;
    if (Plans(variant, card, NamedPlan()).empty()) {
      return ffi::Error::Internal(Misfit(variant, card, NamedPlan()));
    }
  }
  return ffi::Error::Success();
}

}  // namespace

Registrations Handlers() {
  return {{"jaxrnn_cuda_forward_v1", SweepEntry<Kind::kForward>},
          {"jaxrnn_cuda_tangent_v1", SweepEntry<Kind::kTangent>},
          {"jaxrnn_cuda_adjoint_v1", SweepEntry<Kind::kAdjoint>}};
}

std::string Fault() {
  const Api* api = nullptr;
  return LoadApi(api).message();
}

std::string Obstacle(int ordinal, const std::string& cell, const std::string& format, int hidden) {
  return CheckFit(ordinal, cell, format, hidden).message();
}

}  // namespace jaxrnn::cuda
