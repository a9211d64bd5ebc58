// Runs the instructions between two matrix products. Like kernels.cc, it is compiled once for each
// instruction set, and must share no inline function with another source.
#include "cpu/loop/functions.h"
#include "cpu/loop/instruction.h"
#include "cpu/loop/lines.h"

namespace jaxrnn::cpu {
namespace {

using loop::Code;

template <typename T>
JAXRNN_INLINE void Execute(const Instruction& i, const Block<T>& block) {
  using V = Vector<T>;
  using Bits = typename Format<T>::Bits;  // unsigned, so its arithmetic may wrap around
  using Integers = Vector<typename Format<T>::Integer>;
  const auto add = [](V a, V b) { return a + b; };
  const auto max = [](V a, V b) { return Larger<T>(a, b); };
#define JAXRNN_UNARY(...) Map<1>(i, block, [](V a) -> V { return __VA_ARGS__; })
#define JAXRNN_BINARY(...) Map<2>(i, block, [](V a, V b) -> V { return __VA_ARGS__; })
#define JAXRNN_TEST(...) JAXRNN_BINARY(__VA_ARGS__ ? Splat<T>(1) : V{})
#define JAXRNN_ON_BITS(op) JAXRNN_BINARY((V)((Bits)a op(Bits) b))
#define JAXRNN_BUNDLES(...) MapBundles(i, block, [](const auto& a) { return __VA_ARGS__; })
  // clang-format off
  switch (i.code) {
    case Code::product: case Code::product_transposed: case Code::accumulate: return;
    case Code::sum: return Reduce(i, block, T(0), add);
    case Code::largest: return Reduce(i, block, -Format<T>::kInfinity, max);
    case Code::dot: return Dot(i, block);
    case Code::sum_of_lines: return SumOfLines(i, block);
    case Code::argmax: return Argmax(i, block);
    case Code::lookup: return Lookup(i, block);
    case Code::copy:
      return i.at[1].stride == 0 || i.at[1].stride == 1 ? JAXRNN_UNARY(a) : CopyStrided(i, block);
    case Code::add: return Map<2>(i, block, add);
    case Code::sub: return JAXRNN_BINARY(a - b);
    case Code::mul: return JAXRNN_BINARY(a * b);
    case Code::div: return JAXRNN_BINARY(a / b);
    case Code::fma: return Map<3>(i, block, [](V a, V b, V c) { return a * b + c; });
    case Code::max: return Map<2>(i, block, max);
    case Code::min: return JAXRNN_BINARY(a != a ? a : a < b ? a : b);
    case Code::neg: return JAXRNN_UNARY(-a);
    case Code::abs: return JAXRNN_UNARY(Abs<T>(a));
    case Code::sign: return JAXRNN_UNARY(Abs<T>(a) > 0 ? WithSignOf<T>(Splat<T>(1), a) : a);
    case Code::round: return JAXRNN_UNARY(Round<T>(a));
    case Code::lt: return JAXRNN_TEST(a < b);
    case Code::le: return JAXRNN_TEST(a <= b);
    case Code::eq: return JAXRNN_TEST(a == b);
    case Code::ne: return JAXRNN_TEST(a != b);
    case Code::select: return Map<3>(i, block, [](V a, V b, V c) { return a != 0 ? c : b; });
    case Code::sqrt: return JAXRNN_UNARY(Sqrt<T>(a));
    case Code::logistic: return JAXRNN_BUNDLES(Sigmoid(a));
    case Code::tanh: return JAXRNN_BUNDLES(Tanh(a));
    case Code::exp: return JAXRNN_BUNDLES(Exp(a));
    case Code::expm1: return JAXRNN_BUNDLES(Expm1(a));
    case Code::log: return JAXRNN_BUNDLES(Log(a));
    case Code::log1p: return JAXRNN_BUNDLES(Log1p(a));
    case Code::erf: return JAXRNN_BUNDLES(Erf(a));
    case Code::erfc: return JAXRNN_BUNDLES(Erfc(a));
    case Code::sin: return JAXRNN_BUNDLES(a.Map(Sine<T, 0>));
    case Code::cos: return JAXRNN_BUNDLES(a.Map(Sine<T, 1>));
    case Code::atan2: return JAXRNN_BINARY(Atan2<T>(a, b));
    case Code::pow: return JAXRNN_BINARY(Power<T>(a, b));
    case Code::to_bfloat16: return JAXRNN_UNARY(Narrowed<T, 7, 127>(a));
    case Code::to_float16: return JAXRNN_UNARY(Narrowed<T, 10, 15>(a));
    case Code::to_float32: return JAXRNN_UNARY(Narrowed<T, 23, 127>(a));
    case Code::to_integer: return JAXRNN_UNARY(ToInteger<T>(a));
    case Code::from_integer: return JAXRNN_UNARY(__builtin_convertvector((Integers)a, V));
    case Code::integer_add: return JAXRNN_ON_BITS(+);
    case Code::integer_sub: return JAXRNN_ON_BITS(-);
    case Code::integer_mul: return JAXRNN_ON_BITS(*);
    case Code::integer_div: return JAXRNN_BINARY(Quotient<T>(a, b));
    case Code::integer_and: return JAXRNN_ON_BITS(&);
    case Code::integer_xor: return JAXRNN_ON_BITS(^);
    case Code::integer_lt: return JAXRNN_TEST((Integers)a < (Integers)b);
    case Code::integer_eq: return JAXRNN_TEST((Integers)a == (Integers)b);
  }
  // clang-format on
}

template <typename T>
void Interpret(const Instruction* begin, const Instruction* end, const Rows<T>* buffers,
               int64_t rows, int64_t block_rows) {
  for (int64_t first = 0; first < rows; first += block_rows) {
    const Block<T> block{buffers, first, Min(block_rows, rows - first)};
    for (const Instruction* next = begin; next != end; ++next) Execute(*next, block);
  }
}

}  // namespace

namespace JAXRNN_ISA {
extern const loop::Interpreters kInterpreters = {Interpret<float>, Interpret<double>};
}
}  // namespace jaxrnn::cpu
