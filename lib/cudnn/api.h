// The few parts of cuDNN and of the CUDA driver that we use, declared here so that the build needs
// no toolkit. tests/cudnn holds every function, and every constant by the name in its comment,
// against the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

struct CUstream_st;
struct cudnnContext;
struct cudnnDropoutStruct;
struct cudnnRNNDataStruct;
struct cudnnRNNStruct;
struct cudnnTensorStruct;

namespace jaxrnn::cudnn {

namespace ffi = xla::ffi;

using Stream = CUstream_st*;
using DevicePointer = unsigned long long;
using Handle = cudnnContext*;
using DropoutDesc = cudnnDropoutStruct*;
using DataDesc = cudnnRNNDataStruct*;
using RnnDesc = cudnnRNNStruct*;
using TensorDesc = cudnnTensorStruct*;

enum DriverStatus : int {
  kDriverSuccess = 0,  // CUDA_SUCCESS
};
enum Status : int {
  kSuccess = 0,  // CUDNN_STATUS_SUCCESS
};
enum Algorithm : int {
  kStandard = 0,       // CUDNN_RNN_ALGO_STANDARD
  kPersistStatic = 1,  // CUDNN_RNN_ALGO_PERSIST_STATIC
  kSmallH = 3,         // CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H
};
enum CellMode : int {
  kReluMode = 0,  // CUDNN_RNN_RELU
  kTanhMode = 1,  // CUDNN_RNN_TANH
  kLstmMode = 2,  // CUDNN_LSTM
  kGruMode = 3,   // CUDNN_GRU
};
enum BiasMode : int {
  kDoubleBias = 2,  // CUDNN_RNN_DOUBLE_BIAS
};
enum DirectionMode : int {
  kUnidirectional = 0,  // CUDNN_UNIDIRECTIONAL
  kBidirectional = 1,   // CUDNN_BIDIRECTIONAL
};
enum InputMode : int {
  kLinearInput = 0,  // CUDNN_LINEAR_INPUT
};
enum DataType : int {
  kFloat = 0,     // CUDNN_DATA_FLOAT
  kDouble = 1,    // CUDNN_DATA_DOUBLE
  kHalf = 2,      // CUDNN_DATA_HALF
  kBfloat16 = 9,  // CUDNN_DATA_BFLOAT16
};
enum MathType : int {
  kDefaultMath = 0,   // CUDNN_DEFAULT_MATH
  kTensorOpMath = 1,  // CUDNN_TENSOR_OP_MATH
  kFmaMath = 3,       // CUDNN_FMA_MATH
};
enum DataLayout : int {
  kTimeMajorPadded = 0,  // CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED
};
enum ForwardMode : int {
  kInference = 0,  // CUDNN_FWD_MODE_INFERENCE
  kTraining = 1,   // CUDNN_FWD_MODE_TRAINING
};
enum WeightGradientMode : int {
  kAddGradient = 0,  // CUDNN_WGRAD_MODE_ADD
};
constexpr uint32_t kPaddedIo = 1;  // CUDNN_RNN_PADDED_IO_ENABLED

// clang-format off
#define JAXRNN_DRIVER_FUNCTIONS(F)                                                                 \
  F(DriverStatus, cuGetErrorString, DriverStatus, const char**)                                    \
  F(DriverStatus, cuMemcpyDtoHAsync_v2, void*, DevicePointer, size_t, Stream)                      \
  F(DriverStatus, cuMemsetD8Async, DevicePointer, unsigned char, size_t, Stream)                   \
  F(DriverStatus, cuStreamSynchronize, Stream)

#define JAXRNN_CUDNN_FUNCTIONS(F)                                                                  \
  F(size_t, cudnnGetVersion, void)                                                                 \
  F(const char*, cudnnGetErrorString, Status)                                                      \
  F(void, cudnnGetLastErrorString, char*, size_t)                                                  \
  F(Status, cudnnCreate, Handle*)                                                                  \
  F(Status, cudnnSetStream, Handle, Stream)                                                        \
  F(Status, cudnnCreateDropoutDescriptor, DropoutDesc*)                                            \
  F(Status, cudnnDestroyDropoutDescriptor, DropoutDesc)                                            \
  F(Status, cudnnSetDropoutDescriptor, DropoutDesc, Handle, float, void*, size_t,                  \
    unsigned long long)                                                                            \
  F(Status, cudnnCreateTensorDescriptor, TensorDesc*)                                              \
  F(Status, cudnnDestroyTensorDescriptor, TensorDesc)                                              \
  F(Status, cudnnSetTensorNdDescriptor, TensorDesc, DataType, int, const int*, const int*)         \
  F(Status, cudnnCreateRNNDataDescriptor, DataDesc*)                                               \
  F(Status, cudnnDestroyRNNDataDescriptor, DataDesc)                                               \
  F(Status, cudnnSetRNNDataDescriptor, DataDesc, DataType, DataLayout, int, int, int, const int*,  \
    void*)                                                                                         \
  F(Status, cudnnCreateRNNDescriptor, RnnDesc*)                                                    \
  F(Status, cudnnDestroyRNNDescriptor, RnnDesc)                                                    \
  F(Status, cudnnSetRNNDescriptor_v8, RnnDesc, Algorithm, CellMode, BiasMode, DirectionMode,       \
    InputMode, DataType, DataType, MathType, int32_t, int32_t, int32_t, int32_t, DropoutDesc,      \
    uint32_t)                                                                                      \
  F(Status, cudnnGetRNNTempSpaceSizes, Handle, RnnDesc, ForwardMode, DataDesc, size_t*, size_t*)   \
  F(Status, cudnnGetRNNWeightSpaceSize, Handle, RnnDesc, size_t*)                                  \
  F(Status, cudnnGetRNNWeightParams, Handle, RnnDesc, int32_t, size_t, const void*, int32_t,       \
    TensorDesc, void**, TensorDesc, void**)                                                        \
  F(Status, cudnnRNNForward, Handle, RnnDesc, ForwardMode, const int32_t*, DataDesc, const void*,  \
    DataDesc, void*, TensorDesc, const void*, void*, TensorDesc, const void*, void*, size_t,       \
    const void*, size_t, void*, size_t, void*)                                                     \
  F(Status, cudnnRNNBackwardData_v8, Handle, RnnDesc, const int32_t*, DataDesc, const void*,       \
    const void*, DataDesc, void*, TensorDesc, const void*, const void*, void*, TensorDesc,         \
    const void*, const void*, void*, size_t, const void*, size_t, void*, size_t, void*)            \
  F(Status, cudnnRNNBackwardWeights_v8, Handle, RnnDesc, WeightGradientMode, const int32_t*,       \
    DataDesc, const void*, TensorDesc, const void*, DataDesc, const void*, size_t, void*, size_t,  \
    void*, size_t, void*)
// clang-format on

struct Api {
#define JAXRNN_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  JAXRNN_DRIVER_FUNCTIONS(JAXRNN_DECLARE)
  JAXRNN_CUDNN_FUNCTIONS(JAXRNN_DECLARE)
#undef JAXRNN_DECLARE

  ffi::Error Check(const char* function, Status status) const;
  ffi::Error Check(const char* function, DriverStatus status) const;
};

// Calls one of `api`'s functions, and returns from the caller if it fails.
#define JAXRNN_CALL(api, function, ...) \
  JAXRNN_TRY((api).Check(#function, (api).function(__VA_ARGS__)))

// Loads both libraries at the first success. A failure is not remembered, since JAX brings its own
// copy of cuDNN into the process only when its back end starts.
ffi::Error LoadApi(const Api*& api);

}  // namespace jaxrnn::cudnn
