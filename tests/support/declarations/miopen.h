// lib/vendor/miopen/api.h against AMD's headers.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <miopen/miopen.h>

#include "vendor/miopen/api.h"

namespace ours = jaxrnn::miopen;

#include "compare.h"

SAME_ENUM(HipStatus, hipError_t)
SAME_ENUM(Status, miopenStatus_t)
SAME_ENUM(Algorithm, miopenRNNAlgo_t)
SAME_ENUM(CellMode, miopenRNNMode_t)
SAME_ENUM(BiasMode, miopenRNNBiasMode_t)
SAME_ENUM(DirectionMode, miopenRNNDirectionMode_t)
SAME_ENUM(InputMode, miopenRNNInputMode_t)
SAME_ENUM(DataType, miopenDataType_t)
SAME_ENUM(DataLayout, miopenRNNBaseLayout_t)
SAME_ENUM(ForwardMode, miopenRNNFWDMode_t)

JAXRNN_HIP_FUNCTIONS(SAME_FUNCTION)
JAXRNN_MIOPEN_FUNCTIONS(SAME_FUNCTION)
