// Defines the kernels' pairs of floats, the types that they are stored in, and the activations.
#pragma once

#include "cuda/kernels/device.h"

namespace jaxrnn::cuda {

// This is std::conditional, which the kernels cannot include.
template <bool kFirst, typename First, typename Second>
struct Conditional {
  using Type = First;
};
template <typename First, typename Second>
struct Conditional<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, typename First, typename Second>
using Choose = typename Conditional<kFirst, First, Second>::Type;

// The values of two neighbouring units of one row.
struct alignas(8) Pair {
  Pair() = default;
  JAXRNN_INLINE Pair(float both) : low(both), high(both) {}
  JAXRNN_INLINE Pair(float low, float high) : low(low), high(high) {}

  float low, high;
};

JAXRNN_INLINE Pair operator+(Pair a, Pair b) { return {a.low + b.low, a.high + b.high}; }
JAXRNN_INLINE Pair operator-(Pair a, Pair b) { return {a.low - b.low, a.high - b.high}; }
JAXRNN_INLINE Pair operator*(Pair a, Pair b) { return {a.low * b.low, a.high * b.high}; }

JAXRNN_INLINE Pair IfPositive(Pair x, Pair a, Pair b) {
  return {x.low > 0 ? a.low : b.low, x.high > 0 ? a.high : b.high};
}

// Selects zero or x. Multiplying by a mask would let NaN through.
JAXRNN_INLINE Pair ZeroIf(bool zero, Pair x) { return {zero ? 0 : x.low, zero ? 0 : x.high}; }

// Each type has a `Single` and a `Packed` pair as they lie in memory.

struct F32 {
  using Single = float;
  using Packed = Pair;
  static JAXRNN_INLINE float Widen(float x) { return x; }
  static JAXRNN_INLINE float Narrow(float x) { return x; }
  static JAXRNN_INLINE Pair Unpack(Pair pair) { return pair; }
  static JAXRNN_INLINE Pair Pack(Pair pair) { return pair; }
};

struct Tf32 : F32 {
  static JAXRNN_INLINE Pair Pack(Pair pair) {
    return {FromBits(RoundTf32(pair.low)), FromBits(RoundTf32(pair.high))};
  }
  static JAXRNN_INLINE void Mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    MmaTf32(sums, a, b);
  }
};

struct Bf16 {
  using Single = unsigned short;
  using Packed = unsigned;
  static JAXRNN_INLINE float Widen(unsigned short bits) { return FromBits(unsigned{bits} << 16); }
  static JAXRNN_INLINE unsigned short Narrow(float x) { return PackBf16(x, 0); }
  static JAXRNN_INLINE Pair Unpack(unsigned word) {
    return {FromBits(word << 16), FromBits(word & 0xffff0000)};
  }
  static JAXRNN_INLINE unsigned Pack(Pair pair) { return PackBf16(pair.low, pair.high); }
  static JAXRNN_INLINE void Mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    MmaBf16(sums, a, b);
  }
};

struct F16 {
  using Single = unsigned short;
  using Packed = unsigned;
  static JAXRNN_INLINE float Widen(unsigned short bits) { return FromF16(bits); }
  static JAXRNN_INLINE unsigned short Narrow(float x) { return PackF16(x, 0); }
  static JAXRNN_INLINE Pair Unpack(unsigned word) { return {FromF16(word), FromF16(word >> 16)}; }
  static JAXRNN_INLINE unsigned Pack(Pair pair) { return PackF16(pair.low, pair.high); }
  static JAXRNN_INLINE void Mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    MmaF16(sums, a, b);
  }
};

// The types that one sweep uses in one format. c, the biases and the states at the edges are
// float32 in every format.
template <Format kFormat, SweepKind kKind>
struct TypesOf {
  static constexpr bool kIsBf16 = kFormat == Format::kBf16, kIsF16 = kFormat == Format::kF16;
  // The type of w_hh, and of the forward sweep's z and h.
  using Value = Choose<kIsBf16, Bf16, Choose<kIsF16, F16, F32>>;
  // The type of the saved gates. They are bounded, and bfloat16 would round a forget gate of 0.999
  // to 1.
  using Gate = Choose<kIsBf16 || kIsF16, F16, F32>;
  // The type of this sweep's z, q and h. float16 lacks the range that a derivative needs.
  using Term = Choose<kIsF16 && kKind != SweepKind::kForward, F32, Value>;
  // The type of both factors of the product.
  using Operand = Choose<sizeof(typename Term::Single) == 2 || kFormat == Format::kF32, Term, Tf32>;
};

// The sigmoid and tanh. The rough forms are still finer than bfloat16, and take half the
// special-function instructions.
template <bool kRough>
struct Activations {
  static JAXRNN_INLINE float Sigmoid(float x) {
    if (kRough) return 0.5f * RoughTanh(0.5f * x) + 0.5f;
    return Reciprocal(1 + Exp2(-1.442695041f * x));
  }

  static JAXRNN_INLINE float Tanh(float x) {
    if (kRough) return RoughTanh(x);
    // The series takes over where the subtraction would cancel.
    const float s = x * x;
    const float tail = -1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835)));
    const float far = 1 - 2 * Sigmoid(-2 * x);
    return s < 0.125f ? x + x * s * tail : far;
  }
};

}  // namespace jaxrnn::cuda
