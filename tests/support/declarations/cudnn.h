// lib/vendor/cudnn/api.h against NVIDIA's headers.
#include <cudnn.h>

#include "vendor/cudnn/api.h"

namespace ours = jaxrnn::cudnn;

#include "compare.h"

SAME_ENUM(Status, cudnnStatus_t)
SAME_ENUM(Algorithm, cudnnRNNAlgo_t)
SAME_ENUM(CellMode, cudnnRNNMode_t)
SAME_ENUM(BiasMode, cudnnRNNBiasMode_t)
SAME_ENUM(DirectionMode, cudnnDirectionMode_t)
SAME_ENUM(InputMode, cudnnRNNInputMode_t)
SAME_ENUM(DataType, cudnnDataType_t)
SAME_ENUM(MathType, cudnnMathType_t)
SAME_ENUM(DataLayout, cudnnRNNDataLayout_t)
SAME_ENUM(ForwardMode, cudnnForwardMode_t)
SAME_ENUM(WeightGradientMode, cudnnWgradMode_t)
SAME_ENUM(ActivationMode, cudnnActivationMode_t)
SAME_ENUM(NanMode, cudnnNanPropagation_t)

JAXRNN_CUDNN_FUNCTIONS(SAME_FUNCTION)

static_assert(CUDNN_MAJOR == 9, "the soname that lib/vendor/cudnn/api.cc loads");
