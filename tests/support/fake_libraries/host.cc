// Stands in for the dynamic loader and for XLA's GPU runtime, so that the shipped handlers run
// unchanged under XLA's CPU runtime.
#include "host.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cuda/handlers.h"
#include "ledger.h"
#include "vendor/handlers.h"

using fake::ledger;
using fake::Lock;

#undef dlopen
void* FakeDlopen(const char* soname, int flags) {
  if (fake::wants_real_libraries) return dlopen(soname, flags);
  Lock lock(fake::mutex);
  ++ledger["dlopen"];
  const std::string name = std::strncmp(soname, "libnvrtc", 8) == 0 ? "libnvrtc" : soname;
  const bool known = name == "libcuda.so.1" || name == "libnvrtc" || name == "libcudnn.so.9" ||
                     name == "libMIOpen.so.1";
  const bool present = known && !ledger["no " + name];
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&FakeDlopen), &self);
  return dlopen(present ? self.dli_fname : "libjaxrnn_absent.so", flags);
}

long long fake::CurrentDevice() { return ledger["device"]; }

bool fake::Enqueue(void* stream) {
  own_stream_is_busy = true;
  ledger["scratch races"] += ledger["side stream"] && main_stream_is_busy;
  return stream == OwnStream();
}

namespace {

thread_local const XLA_FFI_Api* real_api;

XLA_FFI_Error* Error(const char* message) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                 XLA_FFI_Error_Code_INTERNAL};
  return real_api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* Allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  Lock lock(fake::mutex);
  if (fake::Fails("allocate")) return Error("out of memory");
  if (args->alignment > 16) return Error("unsupported alignment");
  // All bits set is NaN in every type.
  args->data = std::memset(std::malloc(args->size), 0xff, args->size);
  ++ledger["live allocations"];
  fake::main_stream_is_busy = true;
  fake::reachable.push_back({args->data, args->size, true});
  return nullptr;
}

XLA_FFI_Error* Free(XLA_FFI_DeviceMemory_Free_Args* args) {
  Lock lock(fake::mutex);
  std::free(args->data);
  --ledger["live allocations"];
  ledger["scratch races"] += ledger["side stream"] && fake::own_stream_is_busy;
  fake::main_stream_is_busy = false;
  return nullptr;
}

template <void* (*stream)()>
XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  Lock lock(fake::mutex);
  args->stream = stream();
  return nullptr;
}

XLA_FFI_Error* GetDevice(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  Lock lock(fake::mutex);
  args->device_ordinal = ledger["device"];
  return nullptr;
}

fake::Region RegionOf(void* entry, bool writable) {
  const auto& buffer = *static_cast<XLA_FFI_Buffer*>(entry);
  size_t bytes = xla::ffi::ByteWidth(static_cast<xla::ffi::DataType>(buffer.dtype));
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return {buffer.data, bytes, writable};
}

// Notes the call's buffers, and spoils its results: XLA's start out with whatever the memory held.
void PrepareBuffers(const XLA_FFI_CallFrame& frame) {
  std::vector<fake::Region>& regions = fake::reachable = {};
  for (int64_t n = 0; n < frame.args.size; ++n)
    regions.push_back(RegionOf(frame.args.args[n], false));
  const bool spoils = (Lock{fake::mutex}, !ledger["ends_only"]);
  for (int64_t n = 0; n < frame.rets.size; ++n) {
    const fake::Region result = RegionOf(frame.rets.rets[n], true);
    const auto is_aliased = [&](const fake::Region& other) { return other.first == result.first; };
    if (spoils && result.bytes > 0 && std::none_of(regions.begin(), regions.end(), is_aliased)) {
      std::memset(result.first, 0xff, result.bytes);
    }
    regions.push_back(result);
  }
}

jaxrnn::Registrations AllHandlers() {
  jaxrnn::Registrations all = jaxrnn::cudnn::Handlers();
  for (const auto& registration : jaxrnn::miopen::Handlers()) all.push_back(registration);
  for (const auto& registration : jaxrnn::cuda::Handlers()) all.push_back(registration);
  return all;
}

template <size_t index>
XLA_FFI_Error* OnHost(XLA_FFI_CallFrame* real_frame) {
  static const jaxrnn::Registration target = AllHandlers().at(index);
  if (real_frame->ctx == nullptr)
    return target.handler(real_frame);  // XLA only asks for its version
  real_api = real_frame->api;
  XLA_FFI_Api api = *real_api;
  api.XLA_FFI_DeviceMemory_Allocate = Allocate;
  api.XLA_FFI_DeviceMemory_Free = Free;
  api.XLA_FFI_DeviceOrdinal_Get = GetDevice;
  XLA_FFI_CallFrame frame = *real_frame;
  frame.api = &api;
  jaxrnn::main_stream.reset();
  fake::is_executing = false;
  if (target.initialize) {
    frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
    api.XLA_FFI_Stream_Get = GetStream<fake::MainStream>;
    if (XLA_FFI_Error* error = target.initialize(&frame)) return error;
  }
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  fake::is_executing = true;
  api.XLA_FFI_Stream_Get = GetStream<fake::OwnStream>;
  PrepareBuffers(frame);
  return target.handler(&frame);
}

template <size_t... indices>
auto Wrappers(std::index_sequence<indices...>) {
  return std::array{OnHost<indices>...};
}

}  // namespace

EXPORT XLA_FFI_Handler* fake_handler(const char* target) {
  const auto wrappers = Wrappers(std::make_index_sequence<16>());
  const jaxrnn::Registrations all = AllHandlers();
  for (size_t n = 0; n < all.size(); ++n) {
    if (all[n].target == target) return wrappers.at(n);
  }
  return nullptr;
}

EXPORT const char* fake_fault(const char* vendor) {
  static std::string fault;
  const std::string name = vendor;
  fault = name == "cuda"    ? jaxrnn::cuda::Unavailable()
          : name == "cudnn" ? jaxrnn::WhyUnavailable<jaxrnn::cudnn::Api>()
                            : jaxrnn::WhyUnavailable<jaxrnn::miopen::Api>();
  return fault.c_str();
}

EXPORT const char* fake_versions(const char* vendor) {
  static std::string versions;
  const std::string name = vendor;
  versions = name == "cuda"    ? jaxrnn::cuda::Versions()
             : name == "cudnn" ? jaxrnn::VersionsOf<jaxrnn::cudnn::Api>()
                               : jaxrnn::VersionsOf<jaxrnn::miopen::Api>();
  return versions.c_str();
}
