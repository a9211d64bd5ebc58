// The general kernel's instructions. Exported programs hold their numbers, which never change.
#pragma once

#include <cstdint>

namespace jaxrnn::cpu::loop {

// Each entry has a name and a number of operands. jaxrnn/_ops/loop/program.py lists the same names
// in the same order.
// clang-format off
#define JAXRNN_LOOP_CODES(X)                                                                     \
  X(product, 3) X(product_transposed, 3) X(accumulate, 2) X(sum, 1) X(largest, 1)                \
  X(copy, 1) X(add, 2) X(sub, 2) X(mul, 2) X(div, 2) X(fma, 3) X(max, 2) X(min, 2) X(neg, 1)     \
  X(abs, 1) X(sign, 1) X(round, 1) X(lt, 2) X(le, 2) X(eq, 2) X(ne, 2) X(select, 3) X(sqrt, 1)   \
  X(logistic, 1) X(tanh, 1) X(exp, 1) X(expm1, 1) X(log, 1) X(log1p, 1) X(erf, 1) X(erfc, 1)     \
  X(sin, 1) X(cos, 1) X(atan2, 2) X(pow, 2) X(to_bfloat16, 1) X(to_float16, 1) X(to_float32, 1)  \
  X(dot, 2) X(sum_of_lines, 2) X(argmax, 1) X(lookup, 2) X(to_integer, 1) X(from_integer, 1)     \
  X(integer_add, 2) X(integer_sub, 2) X(integer_mul, 2) X(integer_div, 2) X(integer_and, 2)      \
  X(integer_xor, 2) X(integer_lt, 2) X(integer_eq, 2)
// clang-format on

#define JAXRNN_NAME(name, operands) name,
enum class Code { JAXRNN_LOOP_CODES(JAXRNN_NAME) };
#undef JAXRNN_NAME

// A rectangle of elements within each row of a buffer. Element i of line j lies at
// offset + j * line_stride + i * stride. A stride of 0 repeats an element or a line.
struct Place {
  int64_t buffer;
  int64_t offset;
  int64_t stride;
  int64_t line_stride;
};

// With the places in `at` named out, a, b and c, an instruction does this in every row.
//
// The matrix products, whose matrix serves all rows:
//
//   product             out[count] = a[depth] @ b[depth, count] + c[count], where c may be absent
//   product_transposed  the same with b[count, depth]
//   accumulate          out[depth, count] += a[depth] * b[count], into one `out` for all rows
//
// The others work on `depth` lines of `count` elements:
//
//   sum, largest        one number for each line of a
//   argmax              for each line of a, the integer index of its first NaN or largest number
//   dot                 for each line, the sum of a * b
//   sum_of_lines        one line: the sum of the lines of a * b
//   lookup              for each line, the line of b that the one integer in a names. An index
//                       beyond the buffer gives the nearest line that is within it.
//   copy                a, which alone may have any stride
//   select              c where a is not 0, else b
//   to_TYPE             the nearest number that TYPE has
//   to_integer          a rounded towards zero. It saturates, and NaN gives 0.
//   any other           elementwise, with 1.0 and 0.0 for true and false
//
// An integer is held by its own bits, in a signed word as wide as the program's floats, so it is
// never rounded. Its arithmetic wraps around, and a division by zero gives -1, as in XLA.
struct Instruction {
  Code code;
  int64_t count;
  int64_t depth;
  Place at[4];
};

// A buffer at one step. Row r of the block that starts at row n is at n * advance + r * stride.
template <typename T>
struct Rows {
  T* data;
  int64_t stride;
  int64_t advance;  // 0 if all blocks share their memory
  int64_t width;
};

// Takes `rows` rows, `block` of them at a time, through instructions that are not matrix products.
template <typename T>
using Interpreter = void (*)(const Instruction* begin, const Instruction* end,
                             const Rows<T>* buffers, int64_t rows, int64_t block);

struct Interpreters {
  Interpreter<float> f32;
  Interpreter<double> f64;
};

}  // namespace jaxrnn::cpu::loop
