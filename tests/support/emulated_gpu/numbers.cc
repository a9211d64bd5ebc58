// The GPU's roundings, and the layouts of `mma` as the PTX manual gives them.
#include "numbers.h"

#include <cmath>
#include <cstring>

namespace emulator {
namespace {

float FloatOf(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

// The i-th number in a register.
float NumberIn(Operand type, unsigned word, int i) {
  if (type == Operand::kTf32) return FloatOf(word & ~0x1fff);
  return type == Operand::kF16 ? FromF16(word >> 16 * i) : FloatOf(word >> 16 * i << 16);
}

}  // namespace

unsigned short Round(Operand type, float x) {
  if (std::isnan(x)) return 0x7fff;
  const int fraction = type == Operand::kF16 ? 10 : 7, bias = type == Operand::kF16 ? 15 : 127;
  const int infinity = (2 * bias + 1) << fraction;
  int magnitude = infinity;
  if (std::isfinite(x)) {
    const int exponent = x == 0 ? 1 - bias : std::max(std::ilogb(x), 1 - bias);
    magnitude = ((exponent + bias - 1) << fraction) +
                static_cast<int>(std::nearbyint(std::ldexp(std::abs(x), fraction - exponent)));
  }
  return std::signbit(x) << 15 | std::min(magnitude, infinity);
}

float FromF16(unsigned short bits) {
  const unsigned sign = bits >> 15, rest = bits & 0x7fff;
  const float magnitude = rest >= 0x7c00  ? FloatOf(0x7f800000 | rest << 13)
                          : rest >= 0x400 ? FloatOf((rest << 13) + (112 << 23))
                                          : rest * 0x1p-24f;
  return sign ? -magnitude : magnitude;
}

void MultiplyFragments(Operand type, const Fragments (&lanes)[32]) {
  const int each = type == Operand::kTf32 ? 1 : 2;
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4;
    for (int i = 0; i < each; ++i) {
      const auto k = [&](int half) { return (4 * half + lane % 4) * each + i; };
      for (int r = 0; r < 4; ++r) {
        a[group + r % 2 * 8][k(r / 2)] = NumberIn(type, lanes[lane].a[r], i);
      }
      for (int r = 0; r < 2; ++r) b[k(r)][group] = NumberIn(type, lanes[lane].b[r], i);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int r = 0; r < 4; ++r) {
      const int row = lane / 4 + r / 2 * 8, column = lane % 4 * 2 + r % 2;
      for (int k = 0; k < 8 * each; ++k) lanes[lane].sums[r] += a[row][k] * b[k][column];
    }
  }
}

}  // namespace emulator
