// The stand-in's devices and contexts.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "driver.h"

namespace stand_in {
namespace {

thread_local std::vector<CUcontext> context_stack{nullptr};

// Returns the physical numbers of the devices that CUDA_VISIBLE_DEVICES leaves. As with a real
// driver, the list ends before the first entry that names no device.
std::vector<int> VisibleDevices() {
  std::vector<int> devices;
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(listed ? listed : "0,1,2,3,4,5,6,7");
  for (int number; entries >> number && number >= 0 && number < Setting("gpus"); entries.ignore()) {
    devices.push_back(number);
  }
  return devices;
}

// In exclusive-process mode, the first process to open a device keeps it until that process ends.
bool TakeExclusively(CUdevice device) {
  const std::string path =
      std::getenv("STAND_IN_LOCKS") + ("/gpu" + std::to_string(PhysicalNumber(device)));
  return flock(open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600), LOCK_EX | LOCK_NB) == 0;
}

std::pair<const char*, const char*> NameAndText(CUresult status) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"};
  if (status == CUDA_ERROR_DEVICE_UNAVAILABLE) {
    return {"CUDA_ERROR_DEVICE_UNAVAILABLE", "CUDA-capable device(s) is/are busy or unavailable"};
  }
  return {"CUDA_ERROR_UNKNOWN", "an error of the stand-in"};
}

}  // namespace

CUcontext CurrentContext() { return context_stack.back(); }

int PhysicalNumber(CUdevice device) { return VisibleDevices().at(device); }

void Log(const std::string& line) {
  if (const char* path = std::getenv("STAND_IN_LOG")) {
    std::ofstream(path, std::ios::app) << std::to_string(getpid()) + " " + line + "\n";
  }
}

EXPORT CUresult cuInit(unsigned) {
  return VisibleDevices().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

EXPORT CUresult cuDriverGetVersion(int* version) {
  *version = Setting("driver version");
  return CUDA_SUCCESS;
}

// The real NVRTC asks for the driver's private functions, and does without them.
EXPORT CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

EXPORT CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = NameAndText(status).first;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = NameAndText(status).second;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int* count) {
  *count = VisibleDevices().size();
  return CUDA_SUCCESS;
}

EXPORT int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return size_t(ordinal) < VisibleDevices().size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

EXPORT CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "%s", std::getenv("STAND_IN_NAME"));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  std::snprintf(id, size, "0000:f%d:00.0", PhysicalNumber(device));
  return CUDA_SUCCESS;
}

// The clocks and the memory system are an H100's for every model. XLA's cost model reads them.
EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  constexpr int kReservedSharedBytes = 1024;
  const std::map<CUdevice_attribute, long long> facts = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, Setting("architecture") / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, Setting("architecture") % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, Setting("multiprocessors")},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, Setting("shared bytes")},
      {CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, kReservedSharedBytes},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
       Setting("shared bytes") + kReservedSharedBytes},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 2147483647},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'980'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'619'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
  };
  *value = facts.count(attribute) ? facts.at(attribute) : 0;
  return CUDA_SUCCESS;
}

// With peer access XLA would add up arrays in a kernel that waits for those of the other devices,
// and here only one kernel runs at a time.
EXPORT CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) {
  *can = 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = *active = 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  static auto& opened = *new std::map<CUdevice, CUctx_st>;
  fake::Lock lock(fake::mutex);
  if (!opened.count(device)) {
    if (Setting("exclusive") && !TakeExclusively(device)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    opened[device] = {device};
    Log("opens " + std::to_string(PhysicalNumber(device)));
  }
  *context = &opened[device];
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CurrentContext();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.back() = context;  // it is gone while a thread ends
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context) *context = CurrentContext();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) {
  if (!CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = CurrentContext()->device;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return CUDA_SUCCESS;
}

}  // namespace stand_in
