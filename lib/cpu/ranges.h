// Ranges of rows, columns or steps, and how one is cut into parts.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jaxrnn::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int64_t begin;
  int64_t end;
  int64_t size() const { return end - begin; }
};

// Cuts 0..total into `parts` nearly equal parts at multiples of `unit`, and returns part `index`.
inline Range Share(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  if (parts == 1) return {0, total};
  const int64_t units = CeilDiv(total, unit);
  return {std::min(total, units * index / parts * unit),
          std::min(total, units * (index + 1) / parts * unit)};
}

// Returns the index, from 0 to `last`, of the running total that is nearest to `target`.
inline int64_t NearestTo(int64_t target, const int64_t* totals, int64_t last) {
  const int64_t n = std::lower_bound(totals, totals + last, target) - totals;
  return n > 0 && target - totals[n - 1] < totals[n] - target ? n - 1 : n;
}

}  // namespace jaxrnn::cpu
