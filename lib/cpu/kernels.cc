// One instruction set's table. The build compiles this file once for each, and defines
// JAXRNN_ISA, JAXRNN_VECTOR_BYTES and JAXRNN_REGISTERS.
#include "cpu/kernels.h"

#include "cpu/cells.h"
#include "cpu/conversions.h"
#include "cpu/multiply.h"

namespace jaxrnn::cpu {
namespace {

template <typename T, typename Algebra>
constexpr CellKernels<T> kCell = {Algebra::Forward, Algebra::Tangent, Algebra::Adjoint,
                                  Algebra::PullGates, Algebra::Curve};

// The cells are in the order of `Cell`.
template <typename T>
constexpr Kernels<T> kKernels = {kLanes<T>,
                                 Multiply<T>,
                                 Pack<T>,
                                 Add<T>,
                                 {kCell<T, Lstm<T>>, kCell<T, Gru<T>>,
                                  kCell<T, Simple<T, TanhUnit>>, kCell<T, Simple<T, ReluUnit>>}};

template <typename Format>
constexpr Conversion kConversion = {Widen<Format>, Round<Format>};

}  // namespace

namespace JAXRNN_ISA {
extern const KernelTable kTable = {kKernels<float>, kKernels<double>, kConversion<Bfloat16>,
                                   kConversion<Float16>};
}
}  // namespace jaxrnn::cpu
