// The part of cuBLASLt through which XLA multiplies matrices. The numbers are those of cublasLt.h.
// Matrices are column-major, unless their layout says otherwise.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "driver.h"
#include "emulated_gpu/machine.h"

namespace stand_in {
namespace {

enum Status { kSuccess = 0, kNotSupported = 15 };
enum Type { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBfloat16 = 14 };
enum LayoutAttribute { kType, kIsRowMajor, kRows, kColumns, kLeading, kBatch, kBatchStride };
enum ProductAttribute {
  kScaleType = 1,
  kTransposesA = 3,
  kTransposesB = 4,
  kEpilogue = 7,
  kBiasPointer = 8
};
enum Epilogue { kPlain = 1, kRelu = 2, kBias = 4 };

// Both kinds of descriptor are tables of numbers.
using Descriptor = std::map<int, int64_t>;

struct Matrix {
  Matrix(const void* data, Descriptor layout, bool transposed)
      : data(static_cast<char*>(const_cast<void*>(data))),
        type(layout[kType]),
        rows(layout[kRows]),
        columns(layout[kColumns]),
        row_stride(layout[kIsRowMajor] ? layout[kLeading] : 1),
        column_stride(layout[kIsRowMajor] ? 1 : layout[kLeading]),
        batch_stride(layout[kBatchStride]) {
    if (transposed) std::swap(rows, columns), std::swap(row_stride, column_stride);
  }

  template <typename T>
  T& At(int64_t entry, int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(
        data)[entry * batch_stride + row * row_stride + column * column_stride];
  }

  double Get(int64_t entry, int64_t row, int64_t column) const {
    if (type == kFloat32) return At<float>(entry, row, column);
    if (type == kFloat64) return At<double>(entry, row, column);
    const uint32_t bits = At<uint16_t>(entry, row, column);
    return type == kFloat16 ? emulator::FromF16(bits) : __builtin_bit_cast(float, bits << 16);
  }

  void Set(int64_t entry, int64_t row, int64_t column, double value) const {
    const auto narrow = type == kFloat16 ? emulator::Operand::kF16 : emulator::Operand::kBf16;
    if (type == kFloat32) {
      At<float>(entry, row, column) = value;
    } else if (type == kFloat64) {
      At<double>(entry, row, column) = value;
    } else {
      At<uint16_t>(entry, row, column) = emulator::Round(narrow, value);
    }
  }

  char* data;
  int64_t type, rows, columns, row_stride, column_stride, batch_stride;
};

// Returns one entry of the batch of `a @ b`, by columns.
std::vector<double> Multiply(const Matrix& a, const Matrix& b, int64_t entry) {
  constexpr int64_t kPanel = 32;  // columns of `a`, which stay in the cache together
  std::vector<double> product(a.rows * b.columns), panel(a.rows * kPanel);
  for (int64_t first = 0; first < a.columns; first += kPanel) {
    const int64_t depth = std::min(kPanel, a.columns - first);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t i = 0; i < a.rows; ++i) panel[k * a.rows + i] = a.Get(entry, i, first + k);
    }
    for (int64_t j = 0; j < b.columns; ++j) {
      for (int64_t k = 0; k < depth; ++k) {
        const double factor = b.Get(entry, first + k, j);
        for (int64_t i = 0; i < a.rows; ++i)
          product[j * a.rows + i] += panel[k * a.rows + i] * factor;
      }
    }
  }
  return product;
}

int SetAttribute(Descriptor* descriptor, int attribute, const void* value, size_t bytes) {
  std::memcpy(&((*descriptor)[attribute] = 0), value, bytes);
  return kSuccess;
}

int GetAttribute(Descriptor* descriptor, int attribute, void* value, size_t bytes) {
  std::memcpy(value, &(*descriptor)[attribute], bytes);
  return kSuccess;
}

int Create(Descriptor** descriptor, Descriptor contents = {}) {
  *descriptor = new Descriptor(std::move(contents));
  return kSuccess;
}

int Destroy(Descriptor* descriptor) {
  delete descriptor;
  return kSuccess;
}

}  // namespace

EXPORT int cublasCreate_v2(Descriptor** handle) { return Create(handle); }
EXPORT int cublasLtCreate(Descriptor** handle) { return Create(handle); }
EXPORT int cublasLtMatmulPreferenceCreate(Descriptor** preference) { return Create(preference); }
EXPORT int cublasLtMatmulDescDestroy(Descriptor* product) { return Destroy(product); }
EXPORT int cublasLtMatrixLayoutDestroy(Descriptor* layout) { return Destroy(layout); }

EXPORT int cublasLtMatmulDescCreate(Descriptor** product, int, int scale_type) {
  return Create(product, {{kScaleType, scale_type}, {kEpilogue, kPlain}});
}

EXPORT int cublasLtMatrixLayoutCreate(Descriptor** layout, int type, int64_t rows, int64_t columns,
                                      int64_t leading) {
  return Create(
      layout,
      {{kType, type}, {kRows, rows}, {kColumns, columns}, {kLeading, leading}, {kBatch, 1}});
}

EXPORT int cublasLtMatmulDescSetAttribute(Descriptor* product, int attribute, const void* value,
                                          size_t bytes) {
  return SetAttribute(product, attribute, value, bytes);
}

EXPORT int cublasLtMatrixLayoutSetAttribute(Descriptor* layout, int attribute, const void* value,
                                            size_t bytes) {
  return SetAttribute(layout, attribute, value, bytes);
}

EXPORT int cublasLtMatmulDescGetAttribute(Descriptor* product, int attribute, void* value,
                                          size_t bytes, size_t*) {
  return GetAttribute(product, attribute, value, bytes);
}

EXPORT int cublasLtMatrixLayoutGetAttribute(Descriptor* layout, int attribute, void* value,
                                            size_t bytes, size_t*) {
  return GetAttribute(layout, attribute, value, bytes);
}

// Offers one algorithm. A result that is all zeros says that it works and needs no workspace.
EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                          void* results, int* count) {
  constexpr size_t kResultBytes = 96;
  std::memset(results, 0, kResultBytes);
  *count = 1;
  return kSuccess;
}

// d = alpha * a @ b + beta * c, and then any bias and ReLU.
EXPORT int cublasLtMatmul(void*, Descriptor* product, const void* alpha_pointer, const void* a_data,
                          Descriptor* a_layout, const void* b_data, Descriptor* b_layout,
                          const void* beta_pointer, const void* c_data, Descriptor* c_layout,
                          void* d_data, Descriptor* d_layout, const void*, void*, size_t,
                          CUstream stream) {
  const Matrix a(a_data, *a_layout, (*product)[kTransposesA]), c(c_data, *c_layout, false);
  const Matrix b(b_data, *b_layout, (*product)[kTransposesB]), d(d_data, *d_layout, false);
  const Matrix bias(reinterpret_cast<void*>((*product)[kBiasPointer]), {{kType, d.type}}, false);
  const auto scalar = [&](const void* pointer) {
    return Matrix(pointer, {{kType, (*product)[kScaleType]}}, false).Get(0, 0, 0);
  };
  const double alpha = scalar(alpha_pointer), beta = scalar(beta_pointer);
  const int64_t epilogue = (*product)[kEpilogue], batch = (*d_layout)[kBatch];
  if (epilogue & ~(kPlain | kRelu | kBias)) return kNotSupported;
  return Submit(stream, [=] {
    for (int64_t entry = 0; entry < batch && !Setting("runs nothing"); ++entry) {
      const std::vector<double> sums = Multiply(a, b, entry);
      for (int64_t j = 0; j < d.columns; ++j) {
        for (int64_t i = 0; i < d.rows; ++i) {
          double value = alpha * sums[j * d.rows + i];
          if (beta != 0) value += beta * c.Get(entry, i, j);
          if (epilogue & kBias) value += bias.Get(0, i, 0);
          d.Set(entry, i, j, epilogue & kRelu && value < 0 ? 0 : value);
        }
      }
    }
    return CUDA_SUCCESS;
  });
}

}  // namespace stand_in
