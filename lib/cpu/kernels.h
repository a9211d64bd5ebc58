// The arithmetic that is compiled once for each instruction set, behind a table of functions.
//
// kernels.cc and its headers must use no inline function from outside their own anonymous
// namespace: the linker would keep one copy of it, perhaps the AVX-512 one, for all callers.
#pragma once

#include <cstdint>

#include "cell.h"
#include "runtime/product_room.h"

namespace jaxrnn::cpu {

// Element (i, j) lies at data[i * row_stride + j * column_stride]. One of the strides is 1.
template <typename T>
struct Matrix {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;
};

// A matrix that is cut into vertical strips, each one vector wide. Packing makes each strip
// contiguous from its first row to its last, so that a product streams it, and pads the last strip
// with zeros.
template <typename T>
struct Strips {
  const T* data;
  int64_t strip_stride;
  int64_t row_stride;
  const T* next = nullptr;  // the next block of this shape, to prefetch meanwhile
};

// The order in which a product takes the columns of `right`. If that matrix outgrows a cache, a
// product that takes the opposite order from the last one starts with what is still there.
enum class Order { kAny, kAscending, kDescending };

// out[rows, columns] = initial + left[rows, depth] @ right[depth, columns]
//
// The order of each sum depends on `depth` alone, so no split among threads changes a bit.
template <typename T>
struct Product {
  T* out;
  int64_t out_stride;
  const T* initial;        // null for zeros; may be `out`
  int64_t initial_stride;  // 0 for a bias
  Matrix<T> left;
  Matrix<T> right;
  Strips<T> packed;  // `right` packed ahead of time, or null
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Order order = Order::kAny;
  const uint16_t* narrow = nullptr;  // bfloat16 rows, in place of `right.data` if T is float

  // Sets `initial`. It must be inlined, or the linker could keep a copy that was built for another
  // instruction set.
  __attribute__((always_inline)) void Add(const T* rows, int64_t stride) {
    initial = rows;
    initial_stride = stride;
  }
};

// The arrays that a cell reads and writes for one row of the batch at one step. handlers.cc
// explains the names.
template <typename T>
struct Row {
  // In a forward sweep these are the values themselves. In a tangent or adjoint sweep they are
  // their tangents or cotangents.
  T* z;
  T* q;
  T* h;  // the carried state, updated in place
  T* c;

  T* gates_out;  // forward only; null when nothing is saved

  // These are the forward sweep's values, from which the derivatives are computed.
  const T* gates;
  const T* h_now;
  const T* c_now;
  const T* h_prev;
  const T* c_prev;

  // This holds tanh(c_now) for a cell that uses it. If it is not null, `forward` stores that value
  // here, and the other functions read it instead of computing it again.
  T* squashed = nullptr;
};

// What a tangent step adds to a second derivative: the gradient of <bar, its new state> in the
// residuals. handlers.cc has the derivation.
template <typename T>
struct Curvature {
  const T* bar_h;
  const T* bar_c;
  // These are the results. The state is the one whose value the derivatives read: see
  // `CellTraits::reads_c`.
  T* gates;
  T* state_now;
  T* state_prev;
};

// One cell's arithmetic. Each function takes one row through one step.
template <typename T>
struct CellKernels {
  using Function = void (*)(const Row<T>& row, int64_t hidden);
  Function forward;  // overwrites z and q
  Function tangent;
  Function adjoint;  // leaves in h what reaches h_prev without passing through w_hh
  // Adds to the cotangents of z and q what a cotangent of the saved gates gives them. It is null
  // for a cell that saves no gates.
  void (*pull_gates)(const Row<T>& row, const T* cotangent, int64_t hidden);
  // Writes a step's terms of a second derivative. It must be called before `tangent`.
  void (*curvature)(const Row<T>& row, const Curvature<T>& out, int64_t hidden);
};

template <typename T>
struct Kernels {
  int64_t lanes;  // the numbers in one vector
  void (*multiply)(const Product<T>& product);
  void (*pack)(Matrix<T> source, int64_t rows, int64_t columns, T* strips, int64_t strip_stride);
  void (*add)(const T* term, T* sum, int64_t count);
  CellKernels<T> cells[kCellCount];
  // Does what `pack` does, from rows of bfloat16. It is null unless T is float.
  void (*pack_narrow)(Matrix<uint16_t> source, int64_t rows, int64_t columns, T* strips,
                      int64_t strip_stride);
};

// Converts between float32 and a 16-bit type. Rounding is to the nearest, with ties to even.
struct Conversion {
  void (*widen)(const uint16_t* from, float* to, int64_t count);
  void (*round)(const float* from, uint16_t* to, int64_t count);
};

struct KernelTable {
  Kernels<float> f32;
  Kernels<double> f64;
  Conversion bf16;
  Conversion f16;
};

}  // namespace jaxrnn::cpu
