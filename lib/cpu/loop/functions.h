// The elementary functions of the general kernel, on vectors. Only for interpreter.cc.
//
// Each is good to a few units in the last place, and treats infinities and NaN as XLA does.
#pragma once

#include <limits>
#include <utility>

#include "cpu/activations.h"
#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

template <typename T>
struct Format {
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Integer = std::make_signed_t<Word>;
  using Bits = Vector<Word>;
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
  static constexpr Word kSign = Word{1} << (8 * sizeof(T) - 1);
  static constexpr T kIntegers = Word{1} << kMantissaBits;  // from here on there are no fractions
};

// Applies a function of vectors to bundles.
template <typename Function, typename T, int N, typename... Others>
JAXRNN_INLINE Bundle<T, N> Zip(Function function, const Bundle<T, N>& first,
                               const Others&... others) {
  Bundle<T, N> result;
  JAXRNN_UNROLL for (int n = 0; n < N; ++n) {
    result.parts[n] = function(first.parts[n], others.parts[n]...);
  }
  return result;
}

template <typename T>
JAXRNN_INLINE Vector<T> Abs(Vector<T> x) {
  return (Vector<T>)((typename Format<T>::Bits)x & ~Format<T>::kSign);
}

template <typename T>
JAXRNN_INLINE Vector<T> WithSignOf(Vector<T> magnitude, Vector<T> x) {
  using Bits = typename Format<T>::Bits;
  return (Vector<T>)((Bits)magnitude | ((Bits)x & Format<T>::kSign));
}

// Returns the larger number, or NaN if either is one.
template <typename T>
JAXRNN_INLINE Vector<T> Larger(Vector<T> a, Vector<T> b) {
  return a != a ? a : a > b ? a : b;
}

template <typename T>
JAXRNN_INLINE Vector<T> Sqrt(Vector<T> x) {
  JAXRNN_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    x[lane] = sizeof(T) == 4 ? __builtin_sqrtf(x[lane]) : T(__builtin_sqrt(x[lane]));
  }
  return x;
}

// Returns the bits of the integers that the `to_integer` instruction gives.
template <typename T>
JAXRNN_INLINE Vector<T> ToInteger(Vector<T> x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  constexpr T kLimit = T(F::kSign);
  const Vector<T> within = Abs<T>(x) < kLimit ? x : Vector<T>{};
  const Bits bits = (Bits) __builtin_convertvector(within, Vector<typename F::Integer>);
  return (Vector<T>)(x >= kLimit    ? Bits{} + (F::kSign - 1)
                     : x <= -kLimit ? Bits{} + F::kSign
                                    : bits);
}

// Divides the integers with these bits. The two cases that would trap have XLA's results.
template <typename T>
__attribute__((noinline)) Vector<T> Quotient(Vector<T> a, Vector<T> b) {
  using Integers = Vector<typename Format<T>::Integer>;
  const Integers top = (Integers)a, bottom = (Integers)b;
  const Integers negated = (Integers)(-(typename Format<T>::Bits)a);
  const Integers safe = ((bottom == 0) | (bottom == -1)) ? Integers{} + 1 : bottom;
  return (Vector<T>)(bottom == 0 ? Integers{} - 1 : bottom == -1 ? negated : top / safe);
}

// Rounds to the nearest multiple of `unit`, a power of two, with ties to even.
template <typename T>
JAXRNN_INLINE Vector<T> Round(Vector<T> x, T unit = 1) {
  const Vector<T> shifter = Splat(unit * Format<T>::kIntegers), size = Abs<T>(x);
  return size < shifter ? WithSignOf<T>((size + shifter) - shifter, x) : x;
}

// Rounds to the nearest number with this many mantissa bits, and exponents of at most this size.
template <typename T, int kMantissaBits, int kLargestExponent>
JAXRNN_INLINE Vector<T> Narrowed(Vector<T> x) {
  using F = Format<T>;
  constexpr int kLost = F::kMantissaBits - kMantissaBits;
  if constexpr (kLost == 0) {
    return x;
  } else {
    constexpr auto kPowerOfTwo = [](int power) {
      double value = 1;
      for (; power; power += power < 0 ? 1 : -1) value *= power < 0 ? 0.5 : 2;
      return value;
    };
    constexpr T kNormal = kPowerOfTwo(1 - kLargestExponent),
                kLargest = kPowerOfTwo(kLargestExponent) * (2 - kPowerOfTwo(-kMantissaBits));
    constexpr T kUnit = kPowerOfTwo(1 - kLargestExponent - kMantissaBits);
    constexpr typename F::Word kMask = (typename F::Word{1} << kLost) - 1;
    const auto bits = (typename F::Bits)x;
    Vector<T> near = (Vector<T>)((bits + (kMask >> 1) + (bits >> kLost & 1)) & ~kMask);
    if constexpr (kLargestExponent < F::kBias) {
      near = Abs<T>(x) < kNormal ? Round<T>(x, kUnit) : near;
      near = Abs<T>(near) > kLargest ? WithSignOf<T>(Splat(F::kInfinity), x) : near;
    }
    return x == x ? near : x;
  }
}

// ln 2 in two parts. An exponent times the first is exact.
constexpr double kLn2High = 0.693359375, kLn2Low = -2.12194440054690582768e-4;

// e^x = 2^k e^r with |r| <= ln 2 / 2, as 2 * half * (1 + excess). Half of 2^k has room for the
// largest k.
template <typename T, int N>
struct Exponential {
  explicit JAXRNN_INLINE Exponential(Bundle<T, N> x) {
    using F = Format<T>;
    const Vector<T> high = Splat<T>((F::kBias + 1.25) * kLn2),
                    low = Splat<T>((1 - F::kBias) * kLn2);
    x = x.Map([&](Vector<T> v) { return high < v ? high : low > v ? low : v; });
    constexpr T kShifter = F::kIntegers + F::kBias - 1;
    const Bundle<T, N> shifted = x * T(1 / kLn2) + kShifter, k = shifted - kShifter;
    const Bundle<T, N> r = ((x - k * T(kLn2High)) - k * T(kLn2Low)) * T(1 / kLn2);
    excess = Exp2<T, N>::Horner(r) * r;
    half = shifted.Map(
        [](Vector<T> v) { return (Vector<T>)((typename F::Bits)v << F::kMantissaBits); });
  }
  Bundle<T, N> half;
  Bundle<T, N> excess;
};

template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Exp(const Bundle<T, N>& x) {
  const Exponential<T, N> e(x);
  return e.half * (e.excess * T(2) + T(2));
}

template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Expm1(const Bundle<T, N>& x) {
  const Exponential<T, N> e(x);
  return (e.half * e.excess + (e.half - T(0.5))) * T(2);
}

// With x = 2^k m and m near 1, ln m = 2 atanh(s) = 2 (s + s^3/3 + ...) for s = (m - 1) / (m + 1).
template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Log(const Bundle<T, N>& x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  const Bits one = (Bits)Splat(T(1)), least = (Bits)Splat(T(0.70710678118654752));
  const Bits integers = (Bits)Splat(F::kIntegers);
  const auto biased = [&](Vector<T> v) { return ((Bits)v + (one - least)) >> F::kMantissaBits; };
  const Bundle<T, N> k = x.Map([&](Vector<T> v) { return (Vector<T>)(biased(v) | integers); }) -
                         (F::kIntegers + F::kBias);
  const Bundle<T, N> m = x.Map(
      [&](Vector<T> v) { return (Vector<T>)((Bits)v + one - (biased(v) << F::kMantissaBits)); });
  const Bundle<T, N> s = (m - T(1)) / (m + T(1)), square = s * s;
  constexpr int kLastPower = sizeof(T) == 4 ? 9 : 21;
  Bundle<T, N> series = T(2.0 / kLastPower);
  JAXRNN_UNROLL for (int power = kLastPower - 2; power > 0; power -= 2) series =
      series * square + T(2.0 / power);
  const auto at_limits = [](Vector<T> log, Vector<T> v) {
    log = v < F::kInfinity ? log : v;
    return v == 0 ? Splat(-F::kInfinity) : v < 0 ? Splat(F::kNan) : log;
  };
  return Zip(at_limits, k * T(kLn2) + s * series, x);
}

// The second term restores what rounding 1 + x has lost.
template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Log1p(const Bundle<T, N>& x) {
  const Bundle<T, N> sum = x + T(1), lost = (x - (sum - T(1))) / sum;
  return Zip([](Vector<T> log, Vector<T> v) { return v == v ? log + v : log; }, Log(sum), lost);
}

// For x >= 0 and t = 2 / (2 + x), erfc(x) = t e^(-x^2) P(2t - 1). These are P's coefficients,
// highest first, from its interpolation at Chebyshev's nodes.
constexpr double kErfcSingle[] = {4.42884147e-5, -3.67643616e-5, -3.04719086e-4, 4.31040022e-4,
                                  1.53384704e-3, -3.24373307e-3, -0.0107533109,  0.0182217491,
                                  0.139735946,   0.343580313,    0.510791353};
constexpr double kErfcDouble[] = {
    -2.2124653785049849e-9, 6.6185477376167174e-9,  8.3313983029885386e-9,  -5.1579015426615876e-8,
    3.1237899528464258e-8,  1.5002373169874065e-7,  -3.1904880762943955e-7, 1.527560153078624e-8,
    1.023671759497573e-6,   -1.8346763716451884e-6, -5.7327470330444217e-7, 8.0668689493588414e-6,
    -1.0844830478580393e-5, -1.7076546276097943e-5, 7.2234701530060389e-5,  -1.7185277049606434e-5,
    -3.3153666721072968e-4, 4.1864797455347001e-4,  1.5453060235237156e-3,  -3.2395925298231458e-3,
    -0.010755330944543401,  0.018221115753306546,   0.13973604627802543,    0.34358034220690658,
    0.51079135262101149};

template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Erfc(const Bundle<T, N>& x) {
  const Bundle<T, N> t = T(2) / (x.Map(Abs<T>) + T(2)), u = t * T(2) - T(1);
  Bundle<T, N> sum = T(0);
  const auto horner = [&](const auto& coefficients) {
    for (double coefficient : coefficients) sum = sum * u + T(coefficient);
  };
  sizeof(T) == 4 ? horner(kErfcSingle) : horner(kErfcDouble);
  const auto mirrored = [](Vector<T> tail, Vector<T> v) { return v < 0 ? 2 - tail : tail; };
  return Zip(mirrored, t * sum * Exp(T(0) - x * x), x);
}

// Near zero 1 - erfc(x) would cancel, so there it is 2 / sqrt(pi) sum (-x^2)^n x / (n! (2n + 1)).
template <typename T, int N>
JAXRNN_INLINE Bundle<T, N> Erf(const Bundle<T, N>& x) {
  Bundle<T, N> series = T(1);
  JAXRNN_UNROLL for (int n = sizeof(T) == 4 ? 6 : 12; n > 0; --n) {
    series = T(1) - x * x * series * T((2.0 * n - 1) / (n * (2.0 * n + 1)));
  }
  const auto either = [](Vector<T> near, Vector<T> far, Vector<T> v) {
    return Abs<T>(v) < T(0.5) ? near : far;
  };
  return Zip(either, x * series * T(1.12837916709551257390), T(1) - Erfc(x), x);
}

// Combines all lanes, in an order that is fixed.
template <typename T, int kHalf = kLanes<T> / 2, typename Combine, int... kLane>
JAXRNN_INLINE T Across(Vector<T> x, Combine combine, std::integer_sequence<int, kLane...> lanes) {
  x = combine(x, Vector<T>{x[kLane ^ kHalf]...});
  if constexpr (kHalf > 1) return Across<T, kHalf / 2>(x, combine, lanes);
  return x[0];
}

// Returns `result`, with the C library's function of a and b in each lane where `is_good` is false.
template <typename T, typename Mask, typename Function>
JAXRNN_INLINE Vector<T> OrLibrary(Mask is_good, Vector<T> result, Function function, Vector<T> a,
                                  Vector<T> b) {
  const auto add = [](Vector<T> x, Vector<T> y) { return x + y; };
  const Vector<T> failures = is_good ? Vector<T>{} : Splat<T>(1);
  if (Across<T>(failures, add, std::make_integer_sequence<int, kLanes<T>>()) == 0) return result;
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (failures[lane]) result[lane] = function(a[lane], b[lane]);
  }
  return result;
}

#define JAXRNN_LIBRARY(name, ...)                                                             \
  [](T a, [[maybe_unused]] T b) -> T {                                                        \
    return sizeof(T) == 4 ? __builtin_##name##f(__VA_ARGS__) : __builtin_##name(__VA_ARGS__); \
  }

template <typename T>
__attribute__((noinline)) Vector<T> Atan2(Vector<T> y, Vector<T> x) {
  return OrLibrary<T>(typename Format<T>::Bits{}, y, JAXRNN_LIBRARY(atan2, a, b), y, x);
}

// Returns sin(x + kQuarters * pi / 2).
//
// With x = k pi / 2 + r and |r| <= pi / 4, that is the sine or the cosine of r, by k + kQuarters
// modulo 4, and Taylor's series give both. To find r, pi / 2 is cut into parts so short that k
// times each but the last is exact (Cody and Waite's method). That fails for a large k, and loses
// digits where r is tiny. The library takes those cases.
template <typename T, int kQuarters>
JAXRNN_FLATTEN __attribute__((noinline)) Vector<T> Sine(Vector<T> x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr T kFirst = kSingle ? 0x1.92p0 : 0x1.921fb544p0;
  constexpr T kSecond = kSingle ? 0x1.fb4p-12 : 0x1.0b4611a6p-34;
  constexpr T kThird = kSingle ? 0x1.4442d2p-24 : 0x1.3198a2e037073p-69;
  constexpr T kLargest = kSingle ? 0x1p13 : 0x1p20;
  constexpr T kShifter = T(1.5) * F::kIntegers;  // adding it leaves k in the lowest bits
  const Vector<T> shifted = x * T(0.63661977236758134308) + kShifter, k = shifted - kShifter;
  const Vector<T> r = ((x - k * kFirst) - k * kSecond) - k * kThird, square = r * r;
  Vector<T> sine = Splat<T>(1), cosine = sine;
  JAXRNN_UNROLL for (int n = kSingle ? 5 : 8; n > 0; --n) {
    sine = T(1) - square * T(1.0 / (2 * n * (2 * n + 1))) * sine;
    cosine = T(1) - square * T(1.0 / (2 * n * (2 * n - 1))) * cosine;
  }
  const Bits quarters = (Bits)shifted + kQuarters;
  const Vector<T> size = (quarters & 1) != 0 ? cosine : r * sine;
  const Vector<T> result = (quarters & 2) != 0 ? -size : size;
  const auto is_good = (Abs<T>(x) < kLargest) & (Abs<T>(r) >= Abs<T>(k) * (2 * kThird));
  if constexpr (kQuarters == 0) return OrLibrary<T>(is_good, result, JAXRNN_LIBRARY(sin, a), x, x);
  return OrLibrary<T>(is_good, result, JAXRNN_LIBRARY(cos, a), x, x);
}

// Returns x^y as e^(y ln x), in double precision. The rounding of y ln x is multiplied by its size,
// so a double's power is taken this way only where that is small. The library takes the other
// cases, and every x that is not positive and finite.
template <typename T>
JAXRNN_FLATTEN __attribute__((noinline)) Vector<T> Power(Vector<T> x, Vector<T> y) {
  constexpr int kParts = sizeof(double) / sizeof(T);
  typedef double Doubles __attribute__((vector_size(JAXRNN_VECTOR_BYTES * kParts)));
  const auto widened = [](Vector<T> v) {
    const Doubles wide = __builtin_convertvector(v, Doubles);
    Bundle<double, kParts> bundle;
    __builtin_memcpy(&bundle, &wide, sizeof(wide));
    return bundle;
  };
  const auto narrowed = [](const Bundle<double, kParts>& bundle) {
    Doubles wide;
    __builtin_memcpy(&wide, &bundle, sizeof(wide));
    return __builtin_convertvector(wide, Vector<T>);
  };
  const Bundle<double, kParts> exponent = widened(y) * Log(widened(x));
  const auto is_good = (x > 0) & (Abs<T>(narrowed(exponent)) < T(sizeof(T) == 4 ? 700 : 2));
  return OrLibrary<T>(is_good, narrowed(Exp(exponent)), JAXRNN_LIBRARY(pow, a, b), x, y);
}
#undef JAXRNN_LIBRARY

}  // namespace
}  // namespace jaxrnn::cpu
