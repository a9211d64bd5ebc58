// The sigmoid and tanh of vectors, accurate relative to their value. Only code that is compiled for
// each instruction set may include this.
#pragma once

#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

constexpr double kLn2 = 0.693147180559945309417;

// Returns the Taylor coefficient of r^power in 2^r.
constexpr double Exp2Coefficient(int power) {
  return power == 0 ? 1 : Exp2Coefficient(power - 1) * kLn2 / power;
}

// Computes 2^t as scale * (1 + excess). Kept apart, the two also give 2^t - 1 without cancellation.
template <typename T, int N>
struct Exp2 {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kDegree = kSingle ? 6 : 12;
  static constexpr int kMantissaBits = kSingle ? 23 : 52;
  static constexpr T kExponentBias = kSingle ? 127 : 1023;
  using Bits = Vector<std::conditional_t<kSingle, uint32_t, uint64_t>>;

  template <int kPower = 1>
  static JAXRNN_INLINE Bundle<T, N> Horner(const Bundle<T, N>& r) {
    constexpr T kCoefficient = Exp2Coefficient(kPower);
    if constexpr (kPower == kDegree) {
      return kCoefficient;
    } else {
      return Horner<kPower + 1>(r) * r + kCoefficient;
    }
  }

  explicit JAXRNN_INLINE Exp2(Bundle<T, N> t) {
    // A NaN fails both comparisons and passes through. At the upper limit 1 / 2^t is subnormal
    // and flushes, so a sigmoid saturates to exactly zero.
    Vector<T> high = Splat<T>(kExponentBias), low = Splat<T>(2 - kExponentBias);
    t = t.Map([&](Vector<T> v) { return high < v ? high : v; });
    t = t.Map([&](Vector<T> v) { return low > v ? low : v; });
    // This sum rounds t to an integer, and leaves it, biased, in the low bits of the mantissa.
    constexpr T kShifter = T(uint64_t{1} << kMantissaBits) + kExponentBias;
    const Bundle<T, N> shifted = t + kShifter;
    const Bundle<T, N> r = t - (shifted - kShifter);
    excess = Horner(r) * r;
    scale = shifted.Map([](Vector<T> v) { return (Vector<T>)((Bits)v << kMantissaBits); });
  }

  Bundle<T, N> scale;
  Bundle<T, N> excess;
};

template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Sigmoid(const Bundle<T, N>& x) {
  const Exp2<T, N> e(x * T(-1 / kLn2));
  return T(1) / (e.scale * e.excess + (e.scale + T(1)));
}

template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Tanh(const Bundle<T, N>& x) {
  const Exp2<T, N> e(x * T(2 / kLn2));
  const Bundle<T, N> expm1 = e.scale * e.excess + (e.scale - T(1));
  return expm1 / (expm1 + T(2));
}

// These two return an activation's derivative, given its result y.
template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> SigmoidSlope(const Bundle<T, N>& y) {
  return y * (T(1) - y);
}

template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> TanhSlope(const Bundle<T, N>& y) {
  return (T(1) - y) * (T(1) + y);
}

}  // namespace
}  // namespace jaxrnn::cpu
