// The stand-in's device memory, and the copies to and from it.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "driver.h"

namespace stand_in {
namespace {

constexpr size_t kTotalBytes = size_t{16} << 30;

struct Allocation {
  size_t bytes;
  CUdevice device;
};

// XLA's threads may outlive static destructors, so this is never destroyed.
auto& allocations = *new std::map<CUdeviceptr, Allocation>;
size_t used_bytes = 0;

void* At(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

// The setting "free megabytes" plays a GPU of which another process holds the rest.
CUresult Take(size_t bytes) {
  fake::Lock lock(fake::mutex);
  const size_t free_bytes = Setting("free megabytes") << 20;
  if (free_bytes && used_bytes + bytes > free_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  used_bytes += bytes;
  return CUDA_SUCCESS;
}

}  // namespace

void AddAllocation(CUdeviceptr address, size_t bytes) {
  fake::Lock lock(fake::mutex);
  allocations[address] = {bytes, CurrentContext() ? CurrentContext()->device : 0};
}

void RemoveAllocation(CUdeviceptr address) {
  fake::Lock lock(fake::mutex);
  allocations.erase(address);
}

std::vector<emulator::Region> MemoryOf(CUdevice device) {
  fake::Lock lock(fake::mutex);
  std::vector<emulator::Region> regions;
  for (const auto& [address, allocation] : allocations) {
    if (allocation.device == device) regions.push_back({At(address), allocation.bytes, true});
  }
  std::sort(regions.begin(), regions.end(), [](auto a, auto b) { return a.bytes > b.bytes; });
  return regions;
}

Work Copy(void* to, const void* from, size_t bytes) {
  return [=] {
    std::memmove(to, from, bytes);
    return CUDA_SUCCESS;
  };
}

Work Fill(CUdeviceptr to, unsigned value, unsigned value_bytes, size_t count) {
  return [=] {
    for (size_t n = 0; n < count; ++n) std::memcpy(At(to + n * value_bytes), &value, value_bytes);
    return CUDA_SUCCESS;
  };
}

EXPORT CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = kTotalBytes;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kTotalBytes;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                              CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

// Reserved addresses are usable at once, and cost the host nothing until they are touched.
EXPORT CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                                    unsigned long long) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(memory);
  AddAllocation(*address, bytes);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  RemoveAllocation(address);
  return munmap(At(address), bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// The handle of physical memory is its size.
EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                            const CUmemAllocationProp*, unsigned long long) {
  *handle = bytes;
  return Take(bytes);
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  fake::Lock lock(fake::mutex);
  used_bytes -= handle;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (CUresult status = Take(bytes)) return status;
  return cuMemAddressReserve(address, bytes, 0, 0, 0);
}

EXPORT CUresult cuMemFree(CUdeviceptr address) {
  fake::Lock lock(fake::mutex);
  const size_t bytes = allocations.at(address).bytes;
  used_bytes -= bytes;
  return cuMemAddressFree(address, bytes);
}

EXPORT CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return posix_memalign(memory, 4096, bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

EXPORT CUresult cuMemFreeHost(void* memory) {
  std::free(memory);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return CUDA_SUCCESS;
}

// XLA asks only for the device or the type of memory.
EXPORT CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute,
                                      CUdeviceptr address) {
  fake::Lock lock(fake::mutex);
  auto found = allocations.upper_bound(address);
  const bool is_allocated =
      found != allocations.begin() && (--found, address < found->first + found->second.bytes);
  if (!is_allocated) return CUDA_ERROR_INVALID_VALUE;
  const bool asks_device = attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
  *static_cast<int*>(answer) = asks_device ? found->second.device : int{CU_MEMORYTYPE_DEVICE};
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Submit(stream, Copy(At(to), from, bytes));
}

EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Submit(stream, Copy(to, At(from), bytes));
}

EXPORT CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Submit(stream, Copy(At(to), At(from), bytes));
}

EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext,
                                  size_t bytes, CUstream stream) {
  return Submit(stream, Copy(At(to), At(from), bytes));
}

EXPORT CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return Copy(At(to), from, bytes)();
}

EXPORT CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return Copy(to, At(from), bytes)();
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count,
                                CUstream stream) {
  return Submit(stream, Fill(to, value, 1, count));
}

EXPORT CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return Submit(stream, Fill(to, value, 4, count));
}

}  // namespace stand_in
