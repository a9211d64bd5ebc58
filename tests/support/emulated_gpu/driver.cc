// The CUDA driver over the emulator, for handlers that run under XLA's CPU runtime.
#include <dlfcn.h>

#include <cstdio>

#include "cuda/api.h"
#include "kernel.h"

struct CUfunc_st : emulator::Kernel {
  long long device;
};

namespace emulator {
namespace {

namespace ours = jaxrnn::cuda;

thread_local std::vector<ours::Context> contexts;

ours::Context CurrentContext() { return reinterpret_cast<ours::Context>(ledger["device"] + 1); }
bool HasContext() { return !contexts.empty() && contexts.back() == CurrentContext(); }

int ClusterOf(const ours::LaunchConfig& config) {
  const bool has = config.attribute_count && config.attributes->id == ours::kClusterSize;
  return has ? config.attributes->value[0] : 0;
}

}  // namespace

EXPORT int cuDriverGetVersion(int* version) {
  EMULATOR_ENTER();
  return *version = Setting("driver version", 13000), kOk;
}

EXPORT int cuDeviceGet(int* device, int ordinal) {
  EMULATOR_ENTER();
  return *device = ordinal, kOk;
}

EXPORT int cuDeviceGetAttribute(int* value, ours::DeviceAttribute attribute, int) {
  EMULATOR_ENTER();
  const std::map<int, long long> facts = {{ours::kMajor, ledger["architecture"] / 10},
                                          {ours::kMinor, ledger["architecture"] % 10},
                                          {ours::kMultiprocessors, ledger["multiprocessors"]},
                                          {ours::kSharedBytes, ledger["shared bytes"]},
                                          {ours::kCanCooperate, 1}};
  return *value = facts.at(attribute), kOk;
}

EXPORT int cuStreamGetCtx(void*, ours::Context* context) {
  EMULATOR_ENTER();
  return *context = CurrentContext(), kOk;
}

EXPORT int cuCtxPushCurrent_v2(ours::Context context) {
  EMULATOR_ENTER();
  return contexts.push_back(context), ++ledger["live contexts"], kOk;
}

EXPORT int cuCtxPopCurrent_v2(ours::Context* context) {
  fake::Lock lock(fake::mutex);
  return *context = contexts.back(), contexts.pop_back(), --ledger["live contexts"], kOk;
}

EXPORT int cuCtxGetDevice(int* device) {
  EMULATOR_ENTER();
  return *device = ledger["device"], HasContext() ? kOk : kInvalid;
}

EXPORT int cuModuleLoadData(void** module, const char* image) {
  EMULATOR_ENTER_SLOW_CALL();
  *module = (dlopen)(image, RTLD_NOW | RTLD_LOCAL);
  return *module && HasContext() ? kOk : kInvalid;
}

EXPORT int cuModuleGetFunction(ours::Function* function, void* module, const char* name) {
  EMULATOR_ENTER_SLOW_CALL();
  if (!dlsym(module, name)) return kInvalid;
  *function = new CUfunc_st{Kernel(module), ledger["device"]};
  return kOk;
}

EXPORT int cuFuncSetAttribute(ours::Function function, ours::FunctionAttribute attribute,
                              int value) {
  EMULATOR_ENTER();
  if (attribute == ours::kAllowLargeClusters) return function->allows_large_clusters = value, kOk;
  function->allowed_shared_bytes = value;
  return value <= ledger["shared bytes"] ? kOk : kInvalid;
}

EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, ours::Function function, int,
                                                       size_t shared_bytes) {
  EMULATOR_ENTER();
  return *blocks = function->BlocksAtOnce(shared_bytes) / ledger["multiprocessors"], kOk;
}

EXPORT int cuOccupancyMaxActiveClusters(int* clusters, ours::Function function,
                                        const ours::LaunchConfig* config) {
  if (fake::Lock lock(fake::mutex); function->AllowsCluster(ClusterOf(*config))) {
    return *clusters = function->BlocksAtOnce(config->shared_bytes) / ClusterOf(*config), kOk;
  }
  return kInvalid;
}

EXPORT int cuLaunchKernelEx(const ours::LaunchConfig* config, ours::Function function,
                            void** parameters, void**) {
  Launch launch{function->entry,
                parameters[0],
                int(config->grid[0]),
                int(config->block[0]),
                int(config->shared_bytes),
                ClusterOf(*config),
                false,
                0,
                {}};
  launch.cooperative = config->attribute_count && !launch.cluster && config->attributes->value[0];
  {
    EMULATOR_ENTER();
    if (!HasContext() || function->device != ledger["device"] || !function->Accepts(launch)) {
      return kInvalid;
    }
    if (!fake::Enqueue(config->stream)) return kInvalid;
    ledger["blocks"] = launch.blocks;
    launch.seed = ledger["cuLaunchKernelEx"];
    ++ledger[launch.cluster ? "cluster" : launch.cooperative ? "memory" : "block"];
  }
  for (const auto& [first, bytes, writable] : fake::reachable) {
    launch.memory.push_back({first, bytes, writable});
  }
  const std::string error = Run(launch);
  if (!error.empty()) std::fprintf(stderr, "The emulator found %s\n", error.c_str());
  return error.empty() ? kOk : kFailed;
}

}  // namespace emulator
