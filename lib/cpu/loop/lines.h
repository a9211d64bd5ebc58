// The loops with which an instruction visits its lines in a block of rows. Only for interpreter.cc.
#pragma once

#include "cpu/loop/functions.h"
#include "cpu/loop/instruction.h"
#include "cpu/pack.h"

namespace jaxrnn::cpu {
namespace {

using loop::Instruction, loop::Place, loop::Rows;

// This many vectors go through each operation together, which hides the operation's latency.
constexpr int kInterleaved = 4;

// A place in a block of rows, with its buffer's address looked up.
template <typename T>
struct Lines {
  JAXRNN_INLINE T* At(int64_t row, int64_t line) const {
    return data + row * row_stride + line * line_stride;
  }

  T* data;
  int64_t row_stride;
  int64_t line_stride;
};

// The `rows` rows from row `first` on.
template <typename T>
struct Block {
  JAXRNN_INLINE Lines<T> operator[](const Place& place) const {
    const Rows<T>& buffer = buffers[place.buffer];
    return {buffer.data + first * buffer.advance + place.offset, buffer.stride, place.line_stride};
  }

  const Rows<T>* buffers;
  int64_t first;
  int64_t rows;
};

// One line of an operand, whose elements are either contiguous or all the same.
template <typename T, bool kRepeats>
struct Line {
  explicit JAXRNN_INLINE Line(const T* data) : data(data), first(kRepeats ? *data : 0) {}

  template <typename Position>
  JAXRNN_INLINE auto operator[](Position at) const {
    if constexpr (kRepeats) {
      return decltype(at[data])(first);
    } else {
      return at[data];
    }
  }

  const T* data;
  T first;
};

// The lines of an operand, with a type that tells whether they repeat one element.
template <typename T, bool kRepeats>
struct Operand {
  JAXRNN_INLINE Line<T, kRepeats> At(int64_t row, int64_t line) const {
    return Line<T, kRepeats>(lines.At(row, line));
  }
  Lines<T> lines;
};

// Calls body(operands...) with the first `kCount` operands. Each combination of repeated and
// contiguous operands so gets a loop of its own, with no test inside it.
template <int kCount, typename T, typename Body, typename... Operands>
JAXRNN_INLINE void WithOperands(const Instruction& instruction, const Block<T>& block, Body body,
                                Operands... operands) {
  if constexpr (sizeof...(operands) == kCount) {
    body(operands...);
  } else if (const Place& next = instruction.at[sizeof...(operands) + 1]; next.stride) {
    WithOperands<kCount>(instruction, block, body, operands..., Operand<T, false>{block[next]});
  } else {
    WithOperands<kCount>(instruction, block, body, operands..., Operand<T, true>{block[next]});
  }
}

// Calls body(row, line) for each line of each row.
template <typename T, typename Body>
JAXRNN_INLINE void ForLines(const Instruction& instruction, const Block<T>& block, Body body) {
  const int64_t rows = block.rows, lines = instruction.depth;
  if (lines == 1) {
    for (int64_t row = 0; row < rows; ++row) body(row, 0);
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t line = 0; line < lines; ++line) body(row, line);
  }
}

template <typename T, typename Function, typename... Operands>
JAXRNN_FLATTEN __attribute__((noinline)) void MapLines(const Instruction& instruction,
                                                       const Block<T>& block, Function function,
                                                       Operands... operands) {
  const int64_t count = instruction.count, rows = block.rows, lines = instruction.depth;
  const Lines<T> out = block[instruction.at[0]];
  const auto map = [=](T* to, auto... from) {
    Elementwise<T, kInterleaved>(count, [&](auto at) { at.Set(to, function(from[at]...)); });
  };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t line = 0; line < lines; ++line) map(out.At(row, line), operands.At(row, line)...);
  }
}

// Applies a function of `kCount` vectors to each element.
template <int kCount, typename T, typename Function>
JAXRNN_INLINE void Map(const Instruction& instruction, const Block<T>& block, Function function) {
  const auto on_bundles = [=](const auto&... bundles) { return Zip(function, bundles...); };
  WithOperands<kCount>(instruction, block, [&](auto... operands) {
    MapLines(instruction, block, on_bundles, operands...);
  });
}

// Applies a long function of one bundle to each element. A repeated operand is rare, so it is first
// written out, which spares a second copy of the function's code.
template <typename T, typename Function>
JAXRNN_INLINE void MapBundles(const Instruction& instruction, const Block<T>& block,
                              Function function) {
  const bool repeats = instruction.at[1].stride == 0;
  if (repeats) Map<1>(instruction, block, [](Vector<T> x) { return x; });
  MapLines(instruction, block, function, Operand<T, false>{block[instruction.at[repeats ? 0 : 1]]});
}

// Copies a rectangle whose source has contiguous lines along the other axis, a square at a time.
template <typename T>
JAXRNN_INLINE void CopyTransposed(const T* from, int64_t stride, T* to, int64_t line_stride,
                                  int64_t lines, int64_t count) {
  constexpr int lanes = kLanes<T>;
  // The last square on each side overlaps the one before it, so that every square is whole.
  for (int64_t next_line = 0; next_line < lines; next_line += lanes) {
    for (int64_t next = 0; next < count; next += lanes) {
      const int64_t line = Min(next_line, lines - lanes), n = Min(next, count - lanes);
      Vector<T> square[lanes];
      JAXRNN_UNROLL for (int k = 0; k < lanes; ++k) square[k] =
          Load(from + (n + k) * stride + line);
      Transpose<T>(square, std::make_integer_sequence<int, lanes>());
      JAXRNN_UNROLL for (int k = 0; k < lanes; ++k)
          Store(to + (line + k) * line_stride + n, square[k]);
    }
  }
}

// Copies between `kShort` long lines and the array in which their elements take turns. With that
// number known, the compiler makes shuffles of the loop.
template <int kShort, bool kInterleaves, typename T>
__attribute__((noinline)) void CopyInterleaved(const T* __restrict from, T* __restrict to,
                                               int64_t stride, int64_t length) {
  for (int64_t n = 0; n < length; ++n) {
    JAXRNN_UNROLL for (int k = 0; k < kShort; ++k) {
      to[kInterleaves ? n * kShort + k : k * stride + n] =
          from[kInterleaves ? k * stride + n : n * kShort + k];
    }
  }
}

template <bool kInterleaves, typename T>
constexpr void (*kCopyInterleaved[])(const T*, T*, int64_t, int64_t) = {
    CopyInterleaved<2, kInterleaves, T>, CopyInterleaved<3, kInterleaves, T>,
    CopyInterleaved<4, kInterleaves, T>};

// Copies from a place with any strides.
template <typename T>
JAXRNN_FLATTEN __attribute__((noinline)) void CopyStrided(const Instruction& instruction,
                                                          const Block<T>& block) {
  const Lines<T> out = block[instruction.at[0]], in = block[instruction.at[1]];
  const int64_t count = instruction.count, lines = instruction.depth;
  const int64_t stride = instruction.at[1].stride;
  const bool transposes = in.line_stride == 1;
  const bool interleaves = transposes && out.line_stride == count;
  const bool separates = transposes && stride == lines;
  for (int64_t row = 0; row < block.rows; ++row) {
    const T* const from = in.At(row, 0);
    T* const to = out.At(row, 0);
    if (transposes && count >= kLanes<T> && lines >= kLanes<T>) {
      CopyTransposed(from, stride, to, out.line_stride, lines, count);
    } else if (interleaves && 2 <= count && count <= 4) {
      kCopyInterleaved<true, T>[count - 2](from, to, stride, lines);
    } else if (separates && 2 <= lines && lines <= 4) {
      kCopyInterleaved<false, T>[lines - 2](from, to, out.line_stride, count);
    } else if (count >= lines) {
      for (int64_t line = 0; line < lines; ++line) {
        for (int64_t n = 0; n < count; ++n)
          to[line * out.line_stride + n] = from[line * in.line_stride + n * stride];
      }
    } else {
      for (int64_t n = 0; n < count; ++n) {
        for (int64_t line = 0; line < lines; ++line)
          to[line * out.line_stride + n] = from[line * in.line_stride + n * stride];
      }
    }
  }
}

template <typename T>
JAXRNN_INLINE Vector<T> LaneNumbers() {
  Vector<T> numbers{};
  JAXRNN_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Returns the combination of `count` terms, in an order that `count` alone decides. `terms` gives
// the vector at a position.
template <typename T, typename Terms, typename Combine>
JAXRNN_INLINE T Fold(int64_t count, T identity, Terms terms, Combine combine) {
  constexpr int64_t lanes = kLanes<T>;
  const int64_t whole = count / lanes * lanes;
  Vector<T> even = Splat(identity), odd = even;
  if (whole < count)
    odd =
        LaneNumbers<T>() < T(count - whole) ? terms(Tail<T>{whole, count - whole}).parts[0] : even;
  int64_t n = 0;
  for (; n + lanes < whole; n += 2 * lanes) {
    even = combine(even, terms(Whole<T, 1>{n}).parts[0]);
    odd = combine(odd, terms(Whole<T, 1>{n + lanes}).parts[0]);
  }
  if (n < whole) even = combine(even, terms(Whole<T, 1>{n}).parts[0]);
  return Across<T>(combine(even, odd), combine, std::make_integer_sequence<int, lanes>());
}

// Reduces each line of the first operand to one number.
template <typename T, typename Combine>
JAXRNN_FLATTEN __attribute__((noinline)) void Reduce(const Instruction& instruction,
                                                     const Block<T>& block, T identity,
                                                     Combine combine) {
  const Lines<T> out = block[instruction.at[0]], in = block[instruction.at[1]];
  const int64_t count = instruction.count;
  ForLines(instruction, block, [&](int64_t row, int64_t line) {
    const T* const x = in.At(row, line);
    *out.At(row, line) = Fold(count, identity, [=](auto at) { return at[x]; }, combine);
  });
}

template <typename T>
JAXRNN_FLATTEN __attribute__((noinline)) void Dot(const Instruction& instruction,
                                                  const Block<T>& block) {
  const Lines<T> out = block[instruction.at[0]];
  const Lines<T> left = block[instruction.at[1]], right = block[instruction.at[2]];
  const int64_t count = instruction.count;
  ForLines(instruction, block, [&](int64_t row, int64_t line) {
    const T *const a = left.At(row, line), *const b = right.At(row, line);
    const auto terms = [=](auto at) { return at[a] * at[b]; };
    *out.At(row, line) = Fold(count, T(0), terms, [](Vector<T> x, Vector<T> y) { return x + y; });
  });
}

template <typename T>
JAXRNN_FLATTEN __attribute__((noinline)) void SumOfLines(const Instruction& instruction,
                                                         const Block<T>& block) {
  const Lines<T> out = block[instruction.at[0]];
  const int64_t count = instruction.count, lines = instruction.depth;
  WithOperands<2>(instruction, block, [&](auto a, auto b) {
    for (int64_t row = 0; row < block.rows; ++row) {
      // Eight sums at once keep two multiply-add units busy.
      Elementwise<T, 8>(count, [&](auto at) {
        auto sum = a.At(row, 0)[at] * b.At(row, 0)[at];
        for (int64_t line = 1; line < lines; ++line)
          sum = a.At(row, line)[at] * b.At(row, line)[at] + sum;
        at.Set(out.At(row, 0), sum);
      });
    }
  });
}

template <typename T>
JAXRNN_FLATTEN __attribute__((noinline)) void Argmax(const Instruction& instruction,
                                                     const Block<T>& block) {
  const Lines<T> out = block[instruction.at[0]], in = block[instruction.at[1]];
  const int64_t count = instruction.count;
  constexpr T lowest = -Format<T>::kInfinity;
  ForLines(instruction, block, [&](int64_t row, int64_t line) {
    const T* const x = in.At(row, line);
    const T top = Fold(count, lowest, [=](auto at) { return at[x]; }, Larger<T>);
    // The first match has the largest negated index. A line is short enough for T to hold that.
    const auto negated_matches = [=](auto at) {
      const Vector<T> negated = T(-at.offset) - LaneNumbers<T>();
      return at[x].Map(
          [=](Vector<T> v) { return ((v == top) | (v != v)) ? negated : Splat(lowest); });
    };
    const typename Format<T>::Integer first = -Fold(count, lowest, negated_matches, Larger<T>);
    __builtin_memcpy(out.At(row, line), &first, sizeof(T));
  });
}

template <typename T>
__attribute__((noinline)) void Lookup(const Instruction& instruction, const Block<T>& block) {
  const Place& place = instruction.at[2];
  const Lines<T> out = block[instruction.at[0]], indices = block[instruction.at[1]];
  const Lines<T> table = block[place];
  const int64_t count = instruction.count;
  const int64_t last =
      (block.buffers[place.buffer].width - place.offset - count) / place.line_stride;
  ForLines(instruction, block, [&](int64_t row, int64_t line) {
    typename Format<T>::Integer index;
    __builtin_memcpy(&index, indices.At(row, line), sizeof(T));
    const T* const from = table.At(row, index < 0 ? 0 : Min(index, last));
    T* const to = out.At(row, line);
    Elementwise<T>(count, [&](auto at) { at.Set(to, at[from]); });
  });
}

}  // namespace
}  // namespace jaxrnn::cpu
