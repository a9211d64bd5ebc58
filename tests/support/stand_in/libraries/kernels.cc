// The stand-in's modules and launches. Our kernels run on the emulator, and XLA's are translated
// from PTX by `stand_in/ptx`. Under the setting "runs nothing", the images come from NVIDIA's real
// compilers and every launch is skipped.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>

#include "driver.h"
#include "emulated_gpu/kernel.h"

struct CUmod_st {
  void* library = nullptr;
  std::vector<CUdeviceptr> variables;  // those that XLA has asked for
};

struct CUfunc_st {
  CUcontext context = nullptr;
  bool is_ours = false;
  std::optional<emulator::Kernel> emulated;
  // A translated kernel, and the size of each parameter, ended by a zero.
  void (*run)(const void* const* parameters, const stand_in::Dimensions*) = nullptr;
  const int* parameter_bytes = nullptr;
};

namespace stand_in {
namespace {

namespace fs = std::filesystem;

bool Translate(std::string ptx_path, std::string library_path) {
  char program[] = "translate_ptx";
  char* arguments[] = {program, ptx_path.data(), library_path.data(), nullptr};
  pid_t child;
  int status = 1;
  if (posix_spawnp(&child, program, nullptr, nullptr, arguments, environ) != 0) return false;
  return waitpid(child, &status, 0) == child && status == 0;
}

// Returns the library for some PTX, or null. Translations stay on disk under a hash of the PTX.
void* LoadTranslated(const std::string& ptx) {
  static std::atomic<int> loads;
  const std::string stem =
      std::getenv("STAND_IN_TRANSLATED") + ("/" + std::to_string(std::hash<std::string>()(ptx)));
  // Each load needs variables of its own, and so a file of its own.
  const std::string own = stem + "-" + std::to_string(getpid()) + "-" + std::to_string(loads++);
  if (!fs::exists(stem + ".so")) {
    std::ofstream(own + ".ptx") << ptx;
    if (!Translate(own + ".ptx", own + ".so")) return nullptr;
    fs::rename(own + ".ptx", stem + ".ptx");
    fs::rename(own + ".so", stem + ".so");
  }
  fs::copy_file(stem + ".so", own);
  void* library = dlopen(own.c_str(), RTLD_NOW);
  fs::remove(own);
  return library;
}

template <typename T>
T Find(CUmodule module, const std::string& symbol) {
  return reinterpret_cast<T>(dlsym(module->library, symbol.c_str()));
}

const CUlaunchAttributeValue* AttributeOf(const CUlaunchConfig& config, CUlaunchAttributeID id) {
  for (unsigned n = 0; n < config.numAttrs; ++n) {
    if (config.attrs[n].id == id) return &config.attrs[n].value;
  }
  return nullptr;
}

int ClusterOf(const CUlaunchConfig& config) {
  const auto* size = AttributeOf(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  return size ? size->clusterDim.x : 0;
}

CUresult Emulate(const CUlaunchConfig& config, const CUfunc_st& function, void* arguments) {
  const emulator::Kernel& kernel = *function.emulated;
  emulator::Launch launch{kernel.entry,
                          arguments,
                          int(config.gridDimX),
                          int(config.blockDimX),
                          int(config.sharedMemBytes),
                          ClusterOf(config),
                          AttributeOf(config, CU_LAUNCH_ATTRIBUTE_COOPERATIVE) != nullptr,
                          0,
                          MemoryOf(function.context->device)};
  {
    fake::Lock lock(fake::mutex);
    const bool is_at_home = function.context == CurrentContext() && fake::Enqueue(config.hStream);
    if (!is_at_home || !kernel.Accepts(launch)) return CUDA_ERROR_INVALID_VALUE;
    launch.seed = fake::ledger["our launches"];
  }
  const char* constants = std::strstr(kernel.source, "constexpr");
  Log("launches " + std::to_string(launch.blocks) + " blocks of " +
      std::string(constants, std::strchr(constants, '\n')));
  const std::string error = emulator::Run(launch);
  if (error.empty()) return CUDA_SUCCESS;
  std::fprintf(stderr, "The emulator found %s\n", error.c_str());
  return CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace

Work XlaLaunch(CUfunction function, Dimensions dimensions, void** parameters) {
  if (!function->run) {
    // The kernels that are built into the plugin come only as machine code.
    return [] { return Setting("runs nothing") ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED; };
  }
  std::vector<std::string> values;
  for (const int* bytes = function->parameter_bytes; *bytes; ++bytes) {
    values.emplace_back(static_cast<char*>(*parameters++), *bytes);
  }
  return [=] {
    std::vector<const void*> pointers;
    for (const std::string& value : values) pointers.push_back(value.data());
    fake::Lock lock(fake::mutex);  // a translated module has one shared memory
    function->run(pointers.data(), &dimensions);
    return CUDA_SUCCESS;
  };
}

// An image is either the path that the emulator's NVRTC returned, or PTX.
EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  *module = new CUmod_st;
  if (Setting("runs nothing")) return CUDA_SUCCESS;
  const char* text = static_cast<const char*>(image);
  (*module)->library =
      text[0] == '/' && text[1] != '/' ? dlopen(text, RTLD_NOW) : LoadTranslated(text);
  return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

EXPORT CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

EXPORT CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*,
                                   void**) {
  return cuModuleLoadData(module, image);
}

EXPORT CUresult cuModuleUnload(CUmodule module) {
  for (CUdeviceptr variable : module->variables) RemoveAllocation(variable);
  if (module->library) dlclose(module->library);
  delete module;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  CUfunc_st& found = *(*function = new CUfunc_st);
  found.context = CurrentContext();
  found.is_ours = std::strcmp(name, "jaxrnn_kernel") == 0;
  if (!module->library) return CUDA_SUCCESS;
  if (found.is_ours) {
    found.emulated.emplace(module->library);
    return Find<void*>(module, name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
  }
  found.run = Find<decltype(found.run)>(module, std::string("run_") + name);
  found.parameter_bytes = Find<const int*>(module, std::string("parameter_bytes_") + name);
  return found.run ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

EXPORT CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module,
                                  const char* name) {
  if (!module->library) {  // Nothing runs, so any memory that is large enough will do.
    constexpr size_t kLargestVariable = 1 << 26;
    if (bytes) *bytes = kLargestVariable;
    return cuMemAddressReserve(address, kLargestVariable, 0, 0, 0);
  }
  const auto* size = Find<const size_t*>(module, std::string("bytes_") + name);
  if (!size) return CUDA_ERROR_NOT_FOUND;
  if (bytes) *bytes = *size;
  *address = Find<CUdeviceptr>(module, std::string("variable_") + name);
  module->variables.push_back(*address);
  AddAllocation(*address, *size);
  return CUDA_SUCCESS;
}

EXPORT int cudaGetFuncBySymbol(CUfunction* function, const void*) {
  *function = new CUfunc_st;
  return 0;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    if (value > Setting("shared bytes")) return CUDA_ERROR_INVALID_VALUE;
    if (function->emulated) function->emulated->allowed_shared_bytes = value;
  }
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED && function->emulated) {
    function->emulated->allows_large_clusters = value;
  }
  return CUDA_SUCCESS;
}

EXPORT CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int,
                                                            size_t shared_bytes) {
  fake::Lock lock(fake::mutex);
  *blocks = function->emulated
                ? function->emulated->BlocksAtOnce(shared_bytes) / Setting("multiprocessors")
                : 1;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, CUfunction function, int threads, size_t shared_bytes, unsigned) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

EXPORT CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                             const CUlaunchConfig* config) {
  fake::Lock lock(fake::mutex);
  const int size = ClusterOf(*config);
  if (function->emulated && !function->emulated->AllowsCluster(size))
    return CUDA_ERROR_INVALID_VALUE;
  int blocks = 0;
  cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, 0, config->sharedMemBytes);
  *clusters = blocks * Setting("multiprocessors") / size;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                               unsigned grid_z, unsigned block_x, unsigned block_y,
                               unsigned block_z, unsigned, CUstream stream, void** parameters,
                               void**) {
  const Dimensions dimensions{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
  return Submit(stream, XlaLaunch(function, dimensions, parameters));
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function,
                                 void** parameters, void** extra) {
  if (fake::Lock lock(fake::mutex); function->is_ours) ++fake::ledger["our launches"];
  if (function->emulated) return Emulate(*config, *function, parameters[0]);
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}

}  // namespace stand_in
