// The calls that have nothing to do on the stand-in. This file includes none of NVIDIA's headers,
// so that a function need not declare the parameters that it ignores.
#include <cstdio>

#include "fake_libraries/ledger.h"

#define SUCCEEDS(name) \
  EXPORT int name() { return 0; }
#define DESCRIBES(name) \
  EXPORT const char* name() { return "an error of the stand-in"; }

// All work is done by the time that its call returns.
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamWaitEvent)

// All memory is mapped already.
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemUnmap)

// Small objects last until the process ends.
SUCCEEDS(cuDeviceGraphMemTrim)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuStreamDestroy_v2)

// These only tune a kernel, or serve kernels that the stand-in never runs.
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGraphKernelNodeSetAttribute)
SUCCEEDS(cuTensorMapEncodeTiled)

// The CUDA runtime, with which the plugin registers its built-in kernels.
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
DESCRIBES(cudaGetErrorName)
DESCRIBES(cudaGetErrorString)

EXPORT void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

EXPORT int cudaRuntimeGetVersion(int* version) {
  *version = 13000;
  return 0;
}

// NVML, from which XLA learns the version of the kernel's driver.
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
DESCRIBES(nvmlErrorString)

EXPORT int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  std::snprintf(text, size, "580.159.0");
  return 0;
}

// cuBLAS and cuBLASLt, apart from the products in cublas.cc.
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
DESCRIBES(cublasGetStatusString)

// NCCL, apart from the collectives in nccl.cc.
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclGroupStart)
DESCRIBES(ncclGetErrorString)
DESCRIBES(ncclGetLastError)
