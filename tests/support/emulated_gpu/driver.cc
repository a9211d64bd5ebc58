// The CUDA driver and NVRTC over the emulator. This NVRTC hands the real kernel source to
// the host's compiler, with device.h replaced by ours.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "cuda/api.h"
#include "fake_libraries/host.h"
#include "fake_libraries/ledger.h"
#include "launch.h"

struct _nvrtcProgram {
  std::string source;
  std::map<std::string, std::string> headers;
  std::string library, log;
};

struct CUfunc_st {
  void (*entry)(const void*);
  int threads;
  long long device;
  int allowed_shared_bytes = 48 << 10;
  bool allows_large_clusters = false;
};

namespace emulator {
namespace {

namespace ours = jaxrnn::cuda;
namespace fs = std::filesystem;
using fake::ledger;

constexpr int kOk = 0, kInvalid = 1, kFailed = 999;
std::string compiler, folder;
thread_local std::vector<ours::Context> contexts;

#define EMULATOR_ENTER()        \
  fake::Lock lock(fake::mutex); \
  if (fake::Fails(__func__)) return kFailed

// What may wait for the whole GPU, or take seconds, must be over before a program's first kernel.
#define EMULATOR_ENTER_SLOW_CALL() \
  EMULATOR_ENTER();                \
  if (fake::is_executing) return kInvalid

int Setting(const char* name, int usual) { return ledger[name] ? ledger[name] : usual; }

ours::Context CurrentContext() { return reinterpret_cast<ours::Context>(ledger["device"] + 1); }
bool HasContext() { return !contexts.empty() && contexts.back() == CurrentContext(); }

int BlocksAtOnce(ours::Function function, size_t shared_bytes) {
  if (shared_bytes > size_t(function->allowed_shared_bytes)) return 0;
  return ledger["multiprocessors"] * Setting("blocks per multiprocessor", 1);
}

int ClusterOf(const ours::LaunchConfig& config) {
  const bool has = config.attribute_count && config.attributes->id == ours::kClusterSize;
  return has ? config.attributes->value[0] : 0;
}

bool AllowsCluster(ours::Function function, int blocks) {
  const int largest = function->allows_large_clusters ? Setting("largest cluster", 16) : 8;
  return ledger["architecture"] >= 90 && blocks <= largest;
}

std::string Read(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

// Libraries stay on disk under the hash of their source.
bool CompileForHost(_nvrtcProgram& program) {
  program.headers["cuda/kernels/device.h"] = "#include \"emulated_gpu/device.h\"\n";
  program.headers["kernel.cc"] =
      program.source +
      "template <typename A> void Call(void (*kernel)(A), const void* a) { kernel(*(A*)a); }\n"
      "extern \"C\" void entry(const void* a) { Call(jaxrnn::cuda::jaxrnn_kernel, a); }\n";
  std::string all = compiler;
  for (const auto& [name, text] : program.headers) all += text;
  const fs::path library = folder / fs::path(std::to_string(std::hash<std::string>()(all)) + ".so");
  program.library = library;
  if (fs::exists(library)) return true;
  std::string pattern = folder + "/XXXXXX";
  const fs::path work = mkdtemp(pattern.data());
  fs::create_directories(work / "cuda/kernels");
  for (const auto& [name, text] : program.headers) std::ofstream(work / name) << text;
  const std::string command = "cd '" + work.string() + "' && " + compiler + " >log 2>&1";
  const bool compiled = std::system(command.c_str()) == 0;
  program.log = Read(work / "log");
  if (compiled) fs::rename(work / "kernel.so", library);
  fs::remove_all(work);
  return compiled;
}

int CopyOut(const std::string& text, char* to) { return std::strcpy(to, text.c_str()), kOk; }

}  // namespace

// `command` turns kernel.cc into kernel.so.
EXPORT void emulator_configure(const char* command, const char* cache) {
  compiler = command, folder = cache;
}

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
  *function = new CUfunc_st{reinterpret_cast<void (*)(const void*)>(dlsym(module, "entry")),
                            *static_cast<int*>(dlsym(module, "jaxrnn_threads")), ledger["device"]};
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
  return *blocks = BlocksAtOnce(function, shared_bytes) / ledger["multiprocessors"], kOk;
}

EXPORT int cuOccupancyMaxActiveClusters(int* clusters, ours::Function function,
                                        const ours::LaunchConfig* config) {
  if (fake::Lock lock(fake::mutex); AllowsCluster(function, ClusterOf(*config))) {
    return *clusters = BlocksAtOnce(function, config->shared_bytes) / ClusterOf(*config), kOk;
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
    const int room = BlocksAtOnce(function, launch.shared_bytes);
    if (!HasContext() || function->device != ledger["device"] || room == 0 || launch.blocks < 1 ||
        launch.threads != function->threads || (launch.cooperative && launch.blocks > room) ||
        (launch.cluster &&
         (launch.blocks % launch.cluster || !AllowsCluster(function, launch.cluster)))) {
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

EXPORT const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }

EXPORT int nvrtcVersion(int* major, int* minor) {
  EMULATOR_ENTER();
  const int version = Setting("nvrtc version", 13000);
  return *major = version / 1000, *minor = version % 1000 / 10, kOk;
}

constexpr int kArchitectures[] = {80, 86, 90, 100};

EXPORT int nvrtcGetNumSupportedArchs(int* count) {
  EMULATOR_ENTER();
  return *count = std::size(kArchitectures), kOk;
}

EXPORT int nvrtcGetSupportedArchs(int* known) {
  EMULATOR_ENTER();
  return std::copy(std::begin(kArchitectures), std::end(kArchitectures), known), kOk;
}

EXPORT int nvrtcCreateProgram(ours::Program* program, const char* source, const char*, int count,
                              const char* const* texts, const char* const* names) {
  EMULATOR_ENTER();
  *program = new _nvrtcProgram{source, {}, "", ""};
  for (int n = 0; n < count; ++n) (*program)->headers[names[n]] = texts[n];
  return ++ledger["live programs"], kOk;
}

EXPORT int nvrtcDestroyProgram(ours::Program* program) {
  fake::Lock lock(fake::mutex);
  return delete *program, --ledger["live programs"], kOk;
}

EXPORT int nvrtcCompileProgram(ours::Program program, int, const char* const*) {
  EMULATOR_ENTER_SLOW_CALL();
  return CompileForHost(*program) ? kOk : kFailed;
}

#define EMULATOR_OUTPUT(Name, field)                                     \
  EXPORT int nvrtcGet##Name##Size(ours::Program program, size_t* size) { \
    EMULATOR_ENTER();                                                    \
    return *size = program->field.size() + 1, kOk;                       \
  }                                                                      \
  EXPORT int nvrtcGet##Name(ours::Program program, char* text) {         \
    EMULATOR_ENTER();                                                    \
    return CopyOut(program->field, text);                                \
  }
EMULATOR_OUTPUT(ProgramLog, log)
EMULATOR_OUTPUT(CUBIN, library)
EMULATOR_OUTPUT(PTX, library)

}  // namespace emulator
