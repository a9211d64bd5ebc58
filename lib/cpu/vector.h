// Vectors of JAXRNN_VECTOR_BYTES bytes, and elementwise loops over them. Only code that is compiled
// for each instruction set may include this.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JAXRNN_INLINE inline __attribute__((always_inline))
#define JAXRNN_FLATTEN __attribute__((flatten))
#define JAXRNN_UNROLL _Pragma("GCC unroll 16")

namespace jaxrnn::cpu {
namespace {

template <typename T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(JAXRNN_VECTOR_BYTES)));
  typedef T Unaligned __attribute__((vector_size(JAXRNN_VECTOR_BYTES), aligned(1), may_alias));
};

template <typename T>
using Vector = typename VectorOf<T>::Type;

template <typename T>
constexpr int kLanes = JAXRNN_VECTOR_BYTES / sizeof(T);

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename T>
JAXRNN_INLINE Vector<T> Splat(T value) {
  return value - Vector<T>{};  // unlike adding zero, this is exact and so is folded away
}

template <typename T>
JAXRNN_INLINE Vector<T> Load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <typename T>
JAXRNN_INLINE void Store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = value;
}

// MultiplyAdd returns a * b + c, for products. Left to itself, GCC fuses it in some tiles and not
// in others, and then the bits would depend on how threads divide a product.
#if defined(__AVX512F__) && JAXRNN_VECTOR_BYTES == 64
#define JAXRNN_FUSED(x86, arm) _mm512_fmadd_##x86(a, b, c)
#elif defined(__FMA__) && JAXRNN_VECTOR_BYTES == 32
#define JAXRNN_FUSED(x86, arm) _mm256_fmadd_##x86(a, b, c)
#elif defined(__FMA__) && JAXRNN_VECTOR_BYTES == 16
#define JAXRNN_FUSED(x86, arm) _mm_fmadd_##x86(a, b, c)
#elif defined(__aarch64__) && JAXRNN_VECTOR_BYTES == 16
#define JAXRNN_FUSED(x86, arm) vfmaq_##arm(c, a, b)
#else
#define JAXRNN_FUSED(x86, arm) (a * b + c)
#endif
JAXRNN_INLINE Vector<float> MultiplyAdd(Vector<float> a, Vector<float> b, Vector<float> c) {
  return JAXRNN_FUSED(ps, f32);
}
JAXRNN_INLINE Vector<double> MultiplyAdd(Vector<double> a, Vector<double> b, Vector<double> c) {
  return JAXRNN_FUSED(pd, f64);
}
#undef JAXRNN_FUSED

// LoadFirst and StoreFirst touch only the first `count` lanes. A load gives zeros in the rest.
#if defined(__AVX512F__) && JAXRNN_VECTOR_BYTES == 64
template <typename T>
JAXRNN_INLINE __mmask16 FirstWords(int64_t count) {
  return (1u << count * sizeof(T) / 4) - 1;
}

template <typename T>
JAXRNN_INLINE Vector<T> LoadFirst(const T* from, int64_t count) {
  return (Vector<T>)_mm512_maskz_loadu_ps(FirstWords<T>(count), from);
}

template <typename T>
JAXRNN_INLINE void StoreFirst(T* to, Vector<T> value, int64_t count) {
  _mm512_mask_storeu_ps(to, FirstWords<T>(count), (__m512)value);
}
#elif defined(__AVX2__) && JAXRNN_VECTOR_BYTES == 32
template <typename T>
JAXRNN_INLINE Vector<T> LoadFirst(const T* from, int64_t count) {
  const Vector<int32_t> words{0, 1, 2, 3, 4, 5, 6, 7};
  const auto wanted = (__m256i)(words < int32_t(count * sizeof(T) / 4));
  return (Vector<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), wanted);
}

// This stores in pieces, since a masked store is very slow on AMD's cores.
template <typename T>
JAXRNN_INLINE void StoreFirst(T* to, Vector<T> value, int64_t count) {
  const int64_t words = count * sizeof(T) / 4;
  float* next = reinterpret_cast<float*>(to);
  __m128 rest = _mm256_castps256_ps128((__m256)value);
  if (words & 4) {
    _mm_storeu_ps(next, rest);
    next += 4;
    rest = _mm256_extractf128_ps((__m256)value, 1);
  }
  if (words & 2) {
    _mm_storel_epi64(reinterpret_cast<__m128i*>(next), (__m128i)rest);
    next += 2;
    rest = _mm_movehl_ps(rest, rest);
  }
  if (sizeof(T) == 4 && words & 1) _mm_store_ss(next, rest);
}
#else
template <typename T>
Vector<T> LoadFirst(const T* from, int64_t count) {
  Vector<T> value{};
  JAXRNN_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
}

template <typename T>
void StoreFirst(T* to, Vector<T> value, int64_t count) {
  JAXRNN_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
}
#endif

// N vectors that go through each operation together. An activation is one long chain of
// dependent instructions, and interleaving several hides their latency.
template <typename T, int N>
struct Bundle {
  Bundle() = default;
  JAXRNN_INLINE Bundle(T value) {  // implicit, so that formulas can mix in constants
    JAXRNN_UNROLL for (int n = 0; n < N; ++n) parts[n] = Splat(value);
  }

  template <typename F>
  JAXRNN_INLINE Bundle Map(F function) const {
    Bundle result;
    JAXRNN_UNROLL for (int n = 0; n < N; ++n) result.parts[n] = function(parts[n]);
    return result;
  }

  JAXRNN_INLINE void AddProduct(const Bundle& a, T b) {
    JAXRNN_UNROLL for (int n = 0; n < N; ++n) parts[n] =
        MultiplyAdd(a.parts[n], Splat(b), parts[n]);
  }

#define JAXRNN_OPERATOR(op)                                                               \
  friend JAXRNN_INLINE Bundle operator op(const Bundle& a, const Bundle& b) {             \
    Bundle result;                                                                        \
    JAXRNN_UNROLL for (int n = 0; n < N; ++n) result.parts[n] = a.parts[n] op b.parts[n]; \
    return result;                                                                        \
  }
  JAXRNN_OPERATOR(+)
  JAXRNN_OPERATOR(-)
  JAXRNN_OPERATOR(*)
  JAXRNN_OPERATOR(/)
#undef JAXRNN_OPERATOR

  Vector<T> parts[N];
};

// A position in an elementwise loop: N whole vectors from `offset` on.
template <typename T, int N>
struct Whole {
  JAXRNN_INLINE Bundle<T, N> operator[](const T* array) const {
    Bundle<T, N> value;
    JAXRNN_UNROLL for (int n = 0; n < N; ++n) value.parts[n] = Load(array + offset + n * kLanes<T>);
    return value;
  }
  JAXRNN_INLINE void Set(T* array, const Bundle<T, N>& value) const {
    JAXRNN_UNROLL for (int n = 0; n < N; ++n) Store(array + offset + n * kLanes<T>, value.parts[n]);
  }
  int64_t offset;
};

// The end of the loop: N - 1 whole vectors, and then `count` elements, fewer than a vector.
template <typename T, int N = 1>
struct Tail {
  JAXRNN_INLINE Bundle<T, N> operator[](const T* array) const {
    Bundle<T, N> value;
    array += offset;
    JAXRNN_UNROLL for (int n = 0; n < N - 1; ++n) value.parts[n] = Load(array + n * kLanes<T>);
    value.parts[N - 1] = LoadFirst(array + (N - 1) * kLanes<T>, count);
    return value;
  }
  JAXRNN_INLINE void Set(T* array, const Bundle<T, N>& value) const {
    array += offset;
    JAXRNN_UNROLL for (int n = 0; n < N - 1; ++n) Store(array + n * kLanes<T>, value.parts[n]);
    StoreFirst(array + (N - 1) * kLanes<T>, value.parts[N - 1], count);
  }
  int64_t offset;
  int64_t count;
};

// Calls body(at) over `count` elements, N vectors at a time while they last.
template <typename T, int N = 1, typename Body>
JAXRNN_INLINE void Elementwise(int64_t count, Body body) {
  int64_t offset = 0;
  if constexpr (N > 1) {
    for (; offset + N * kLanes<T> <= count; offset += N * kLanes<T>) body(Whole<T, N>{offset});
  }
  for (; offset + kLanes<T> <= count; offset += kLanes<T>) body(Whole<T, 1>{offset});
  if (offset < count) body(Tail<T>{offset, count - offset});
}

// Does the same for a body that is one long chain of dependent instructions. It takes the last few
// vectors together too, which hides their latency.
template <typename T, int N, typename Body>
JAXRNN_INLINE void Interleaved(int64_t count, Body body) {
  constexpr int64_t lanes = kLanes<T>;
  int64_t offset = 0;
  if constexpr (N > 2) {
    for (; offset + N * lanes <= count; offset += N * lanes) body(Whole<T, N>{offset});
    const int64_t beyond_two = count - offset - 2 * lanes;
    if (0 < beyond_two && beyond_two < lanes) return body(Tail<T, 3>{offset, beyond_two});
  }
  for (; offset + 2 * lanes <= count; offset += 2 * lanes) body(Whole<T, 2>{offset});
  const int64_t left = count - offset;
  if (left > lanes) {
    body(Tail<T, 2>{offset, left - lanes});
  } else if (left == lanes) {
    body(Whole<T, 1>{offset});
  } else if (left) {
    body(Tail<T>{offset, left});
  }
}

}  // namespace
}  // namespace jaxrnn::cpu
