// Conversions between float32 and the 16-bit types, in integer vector arithmetic. Only code that is
// compiled for each instruction set may include this.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

// Sixteen-bit values travel in the low halves of these lanes. Magnitudes compare as signed
// integers, which every instruction set can do.
using Bits = Vector<uint32_t>;
using Signed = Vector<int32_t>;
typedef uint16_t Packed16 __attribute__((vector_size(JAXRNN_VECTOR_BYTES / 2)));

constexpr int32_t kFloatInfinity = 0x7f800000;

struct Bfloat16 {
  static JAXRNN_INLINE Bits Widen(Bits narrow) { return narrow << 16; }

  static JAXRNN_INLINE Bits Round(Bits wide) {
    const Bits nearest_even = wide + 0x7fff + (wide >> 16 & 1), quiet_nan = wide | 0x400000;
    return ((Signed)(wide & 0x7fffffff) > kFloatInfinity ? quiet_nan : nearest_even) >> 16;
  }
};

// The subnormals of float16 are normal in float32, so flushing affects no step below.
struct Float16 {
  static constexpr int32_t kRebias = (127 - 15) << 23;
  static constexpr int32_t kLeastNormal = kRebias + (1 << 23);
  static constexpr int32_t kOverflow = (127 + 16) << 23;

  static JAXRNN_INLINE Bits Widen(Bits narrow) {
    const Signed normal = (Signed)((narrow & 0x7fff) << 13) + kRebias;
    const Signed subnormal = (Signed)((Vector<float>)(normal + (1 << 23)) - 0x1p-14f);
    const Signed finite = normal < kLeastNormal ? subnormal : normal;
    return (Bits)(normal >= kOverflow ? normal + kRebias : finite) | (narrow & 0x8000) << 16;
  }

  static JAXRNN_INLINE Bits Round(Bits wide) {
    const Bits magnitude = wide & 0x7fffffff;
    const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is that of a subnormal, so the addition does the rounding.
    const Bits subnormal = (Bits)((Vector<float>)magnitude + 0.5f) & 0x7ff;
    const Bits finite = (Signed)magnitude < kLeastNormal ? subnormal : normal;
    const Bits beyond = 0x7c00 | ((Bits)((Signed)magnitude > kFloatInfinity) & 0x200);
    return ((Signed)magnitude >= kOverflow ? beyond : finite) | (wide >> 16 & 0x8000);
  }
};

// Extends each lane to 32 bits. GCC would do a plain conversion in two halves.
JAXRNN_INLINE Bits Extend(Packed16 narrow) {
#if defined(__AVX512F__) && JAXRNN_VECTOR_BYTES == 64
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)narrow);
#elif defined(__AVX2__) && JAXRNN_VECTOR_BYTES == 32
  return (Bits)_mm256_cvtepu16_epi32((__m128i)narrow);
#else
  return __builtin_convertvector(narrow, Bits);
#endif
}

JAXRNN_INLINE Vector<float> LoadBfloat16(const uint16_t* from, int64_t count = kLanes<float>) {
  Packed16 narrow{};
  __builtin_memcpy(&narrow, from, count * sizeof(uint16_t));
  return (Vector<float>)Bfloat16::Widen(Extend(narrow));
}

// Returns `at[array]`, for weights that may be bfloat16.
template <typename At, typename T>
JAXRNN_INLINE auto Read(At at, const T* array) {
  return at[array];
}

template <int N>
JAXRNN_INLINE Bundle<float, N> Read(Whole<float, N> at, const uint16_t* array) {
  Bundle<float, N> value;
  JAXRNN_UNROLL for (int n = 0; n < N; ++n) {
    value.parts[n] = LoadBfloat16(array + at.offset + n * kLanes<float>);
  }
  return value;
}

JAXRNN_INLINE Bundle<float, 1> Read(Tail<float> at, const uint16_t* array) {
  Bundle<float, 1> value;
  value.parts[0] = LoadBfloat16(array + at.offset, at.count);
  return value;
}

// Maps whole vectors, and then a last one that is padded with zeros.
template <typename InVector, typename In, typename Out, typename Map>
JAXRNN_INLINE void MapVectors(const In* from, Out* to, int64_t count, Map map) {
  const auto run = [&](int64_t offset, int64_t lanes) __attribute__((always_inline)) {
    InVector in{};
    __builtin_memcpy(&in, from + offset, lanes * sizeof(In));
    const auto out = map(in);
    __builtin_memcpy(to + offset, &out, lanes * sizeof(Out));
  };
  int64_t offset = 0;
  for (; offset + kLanes<float> <= count; offset += kLanes<float>) run(offset, kLanes<float>);
  if (offset < count) run(offset, count - offset);
}

template <typename Format>
void Widen(const uint16_t* from, float* to, int64_t count) {
  MapVectors<Packed16>(from, to, count,
                       [](Packed16 narrow) { return Format::Widen(Extend(narrow)); });
}

template <typename Format>
void Round(const float* from, uint16_t* to, int64_t count) {
  MapVectors<Bits>(from, to, count, [](Bits wide) {
    return __builtin_convertvector(Format::Round(wide), Packed16);
  });
}

}  // namespace
}  // namespace jaxrnn::cpu
