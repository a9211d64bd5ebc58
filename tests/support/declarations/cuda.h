// lib/cuda/api.h against NVIDIA's headers.
#include <cuda.h>
#include <nvrtc.h>

#include "cuda/api.h"

namespace ours = jaxrnn::cuda;

#include "compare.h"

SAME_ENUM(DriverStatus, CUresult)
SAME_ENUM(NvrtcStatus, nvrtcResult)
SAME_ENUM(DeviceAttribute, CUdevice_attribute)
SAME_ENUM(FunctionAttribute, CUfunction_attribute)
SAME_ENUM(LaunchAttributeId, CUlaunchAttributeID)

template <>
struct Theirs<const ours::LaunchConfig*> {
  using type = const CUlaunchConfig*;
};

#define SAME_FIELD(Ours, field, Real, real_field)                            \
  static_assert(offsetof(ours::Ours, field) == offsetof(Real, real_field) && \
                sizeof(ours::Ours) == sizeof(Real));

SAME_FIELD(LaunchAttribute, id, CUlaunchAttribute, id)
SAME_FIELD(LaunchAttribute, value[0], CUlaunchAttribute, value.cooperative)
SAME_FIELD(LaunchAttribute, value[0], CUlaunchAttribute, value.clusterDim.x)
SAME_FIELD(LaunchAttribute, value[2], CUlaunchAttribute, value.clusterDim.z)
SAME_FIELD(LaunchConfig, grid[0], CUlaunchConfig, gridDimX)
SAME_FIELD(LaunchConfig, block[0], CUlaunchConfig, blockDimX)
SAME_FIELD(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes)
SAME_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream)
SAME_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs)
SAME_FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs)

JAXRNN_DRIVER_FUNCTIONS(SAME_FUNCTION)
JAXRNN_CUDA_FUNCTIONS(SAME_FUNCTION)
JAXRNN_NVRTC_FUNCTIONS(SAME_FUNCTION)
