// Holds each function in lib/cudnn/api.h against NVIDIA's own declaration of it.
#include <cuda.h>
#include <cudnn.h>

#include <type_traits>

#include "cudnn/api.h"

namespace ours = jaxrnn::cudnn;

// One of our types, with NVIDIA's enumerations in place of ours.
template <typename T>
struct Theirs {
  using type = T;
};

template <typename Result, typename... Arguments>
struct Theirs<Result (*)(Arguments...)> {
  using type = typename Theirs<Result>::type (*)(typename Theirs<Arguments>::type...);
};

#define SAME_ENUM(Ours, Real)                        \
  static_assert(sizeof(ours::Ours) == sizeof(Real)); \
  template <>                                        \
  struct Theirs<ours::Ours> {                        \
    using type = Real;                               \
  };

SAME_ENUM(DriverStatus, CUresult)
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

// A name that the headers turn into another is not the symbol that a program would link to.
#define SPELLING(name) #name
#define SAME_FUNCTION(Result, name, ...)                                                    \
  static_assert(std::is_same_v<Theirs<decltype(ours::Api::name)>::type, decltype(&::name)>, \
                #name);                                                                     \
  static_assert(std::string_view(#name) == SPELLING(name), #name);

JAXRNN_DRIVER_FUNCTIONS(SAME_FUNCTION)
JAXRNN_CUDNN_FUNCTIONS(SAME_FUNCTION)

#define SAME_CONSTANT(name, real)                                                              \
  static_assert(static_cast<long>(ours::name) == static_cast<long>(real), #name);              \
  static_assert(                                                                               \
      std::is_same_v<Theirs<std::remove_const_t<decltype(ours::name)>>::type, decltype(real)>, \
      #name);

static_assert(CUDNN_MAJOR == 9, "the soname that lib/cudnn/api.cc loads");
