// cuDNN's activations on host memory, by the formulas in its reference manual.
#include <numeric>

#include "cudnn.h"

namespace fake::cudnn {

struct Activation {
  enum Mode { kSigmoid, kRelu, kTanh, kClippedRelu, kElu } mode;
  bool propagates_nan;
  double coefficient;

  double Value(double x) const {
    if (mode == kSigmoid) return 1 / (1 + std::exp(-x));
    if (mode == kTanh) return std::tanh(x);
    if (mode == kElu) return x > 0 ? x : coefficient * std::expm1(x);
    if (std::isnan(x)) return propagates_nan ? x : 0;
    return std::clamp<double>(x, 0, mode == kRelu ? INFINITY : coefficient);
  }

  double Slope(double x, double y) const {
    if (mode == kSigmoid) return y * (1 - y);
    if (mode == kTanh) return 1 - y * y;
    if (mode == kElu) return x > 0 ? 1 : y + coefficient;
    return x > 0 && (mode == kRelu || x < coefficient);
  }
};

// out = alpha * compute(n) + beta * out, where `compute` gets a reader of each input's element n.
template <typename Compute>
int Blend(const Handle& handle, std::vector<const Tensor*> tensors, const void* alpha,
          const void* beta, void* out, Compute compute) {
  const Tensor& like = *tensors[0];
  REQUIRE(handle.usable(), kBadParam);
  for (const Tensor* t : tensors)
    REQUIRE(t->type == like.type && t->sizes == like.sizes, kBadParam);
  const Type type = Type(like.type), factors = type == kDouble ? kDouble : kFloat;
  const double a = Read(alpha, 1, factors)[0], b = Read(beta, 1, factors)[0];
  const size_t count =
      std::accumulate(like.sizes.begin(), like.sizes.end(), size_t{1}, std::multiplies<>());
  // A test of huge buffers leaves nearly all of their pages untouched.
  const size_t stride = ledger["ends_only"] && count > 1 ? count - 1 : 1;
  for (size_t n = 0; n < count; n += stride) {
    const size_t offset = n * SizeOf(type);
    auto read = [&](const void* memory) {
      return Read(static_cast<const char*>(memory) + offset, 1, type)[0];
    };
    // With a beta of zero, `out` may hold NaN.
    Write({a * compute(read) + (b == 0 ? 0 : b * read(out))}, type,
          static_cast<char*>(out) + offset);
  }
  ledger["beta"] = b;
  return kOk;
}

DESCRIPTOR(cudnn, Activation, Activation)

EXPORT int cudnnSetActivationDescriptor(Activation* desc, int mode, int nan, double coefficient) {
  ENTER();
  REQUIRE(mode >= 0 && mode <= Activation::kElu, kBadParam);
  *desc = {Activation::Mode(mode), nan == 1, coefficient};
  return kOk;
}

EXPORT int cudnnActivationForward(Handle* handle, Activation* f, const void* alpha, Tensor* x_desc,
                                  const void* x, const void* beta, Tensor* y_desc, void* y) {
  ENTER();
  return Blend(*handle, {x_desc, y_desc}, alpha, beta, y,
               [&](auto read) { return f->Value(read(x)); });
}

EXPORT int cudnnActivationBackward(Handle* handle, Activation* f, const void* alpha, Tensor* y_desc,
                                   const void* y, Tensor* dy_desc, const void* dy, Tensor* x_desc,
                                   const void* x, const void* beta, Tensor* dx_desc, void* dx) {
  ENTER();
  return Blend(*handle, {y_desc, dy_desc, x_desc, dx_desc}, alpha, beta, dx,
               [&](auto read) { return read(dy) * f->Slope(read(x), read(y)); });
}

}  // namespace fake::cudnn
