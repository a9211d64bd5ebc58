// Declares the few parts of the CUDA driver and of NVRTC that we use, so that the build needs no
// toolkit. The tests hold each function, field and constant against the real headers.
#pragma once

#include <cstddef>

#include "runtime/cuda_driver.h"

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct _nvrtcProgram;

namespace jaxrnn::cuda {

using nvidia::DevicePointer, nvidia::DriverStatus, nvidia::kDriverSuccess, nvidia::Stream;

using Context = CUctx_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Program = _nvrtcProgram*;

enum NvrtcStatus : int {
  kNvrtcSuccess = 0,  // NVRTC_SUCCESS
};
enum DeviceAttribute : int {
  kMultiprocessors = 16,  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
  kMajor = 75,            // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  kMinor = 76,            // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
  kCanCooperate = 95,     // CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
  kSharedBytes = 97,      // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
};
enum FunctionAttribute : int {
  kAllowSharedBytes = 8,     // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
  kAllowLargeClusters = 14,  // CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
};
enum LaunchAttributeId : int {
  kCooperative = 2,  // CU_LAUNCH_ATTRIBUTE_COOPERATIVE
  kClusterSize = 4,  // CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
};

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// clang-format off
#define JAXRNN_CUDA_FUNCTIONS(F)                                                                   \
  F(DriverStatus, cuDeviceGet, int*, int)                                                          \
  F(DriverStatus, cuDeviceGetAttribute, int*, DeviceAttribute, int)                                \
  F(DriverStatus, cuStreamGetCtx, Stream, Context*)                                                \
  F(DriverStatus, cuCtxPushCurrent_v2, Context)                                                    \
  F(DriverStatus, cuCtxPopCurrent_v2, Context*)                                                    \
  F(DriverStatus, cuCtxGetDevice, int*)                                                            \
  F(DriverStatus, cuModuleLoadData, Module*, const void*)                                          \
  F(DriverStatus, cuModuleGetFunction, Function*, Module, const char*)                             \
  F(DriverStatus, cuFuncSetAttribute, Function, FunctionAttribute, int)                            \
  F(DriverStatus, cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, Function, int, size_t)        \
  F(DriverStatus, cuOccupancyMaxActiveClusters, int*, Function, const LaunchConfig*)               \
  F(DriverStatus, cuLaunchKernelEx, const LaunchConfig*, Function, void**, void**)

#define JAXRNN_NVRTC_FUNCTIONS(F)                                                                  \
  F(const char*, nvrtcGetErrorString, NvrtcStatus)                                                 \
  F(NvrtcStatus, nvrtcVersion, int*, int*)                                                         \
  F(NvrtcStatus, nvrtcGetNumSupportedArchs, int*)                                                  \
  F(NvrtcStatus, nvrtcGetSupportedArchs, int*)                                                     \
  F(NvrtcStatus, nvrtcCreateProgram, Program*, const char*, const char*, int, const char* const*,  \
    const char* const*)                                                                            \
  F(NvrtcStatus, nvrtcDestroyProgram, Program*)                                                    \
  F(NvrtcStatus, nvrtcCompileProgram, Program, int, const char* const*)                            \
  F(NvrtcStatus, nvrtcGetProgramLogSize, Program, size_t*)                                         \
  F(NvrtcStatus, nvrtcGetProgramLog, Program, char*)                                               \
  F(NvrtcStatus, nvrtcGetCUBINSize, Program, size_t*)                                              \
  F(NvrtcStatus, nvrtcGetCUBIN, Program, char*)                                                    \
  F(NvrtcStatus, nvrtcGetPTXSize, Program, size_t*)                                                \
  F(NvrtcStatus, nvrtcGetPTX, Program, char*)
// clang-format on

struct Driver : nvidia::Driver {
  JAXRNN_CUDA_FUNCTIONS(JAXRNN_DECLARE)
};

struct Nvrtc {
  JAXRNN_NVRTC_FUNCTIONS(JAXRNN_DECLARE)
  int version = 0;

  // Finds the newest NVRTC whose code a driver of this version can run.
  ffi::Error Open(int driver_version);
  ffi::Error Check(const char* function, NvrtcStatus status) const;
};

// The table of both libraries' functions, which `LoadApi` in runtime/api.h fills.
struct Api : Driver, Nvrtc {
  static constexpr char kNeeds[] =
      "NVIDIA's driver, and the NVRTC that jax[cuda] installs, both for CUDA 12.1 or later";

  using Driver::Check, Nvrtc::Check;
  std::string versions;

  ffi::Error Load();
};

}  // namespace jaxrnn::cuda
