// Lists the standard cells and the flags of a step, for all of the native code. NVRTC reads this
// file too, so it includes nothing.
#pragma once

namespace jaxrnn {

// Describes a cell to the code outside its own arithmetic. A step takes the pre-activations z = x
// w_ih + b_z and q = h w_hh + b_q. Widths count in multiples of the hidden size.
struct CellTraits {
  const char* name;  // in attributes and in the targets' names
  int gates;         // the width of z and q
  int saved;         // the width of the residual `gates`, which a cell with 0 does not have
  bool has_c;        // the state is (h, c), not h alone
  bool has_q;        // q stays apart; otherwise it is added to z, and there is no q or b_q
  bool reads_c;      // the one state that its derivatives read is c, not h
  bool has_steps;    // there are targets for a single step, which is given only that state

  constexpr int state_parts() const { return has_c ? 2 : 1; }
};

// clang-format off
#define JAXRNN_CELLS(F)                                               \
  /*        name    gates  saved  has_c  has_q  reads_c  has_steps */ \
  F(kLstm, "lstm",  4,     4,     true,  false, true,    true)        \
  F(kGru,  "gru",   3,     4,     false, true,  false,   true)        \
  F(kTanh, "tanh",  1,     0,     false, false, false,   false)       \
  F(kRelu, "relu",  1,     0,     false, false, false,   false)
// clang-format on

#define JAXRNN_ENUMERATOR(cell, ...) cell,
#define JAXRNN_TRAITS(cell, ...) {__VA_ARGS__},
#define JAXRNN_NAME(cell, name, ...) name,
enum class Cell { JAXRNN_CELLS(JAXRNN_ENUMERATOR) };
constexpr CellTraits kCellTraits[] = {JAXRNN_CELLS(JAXRNN_TRAITS)};
constexpr const char* kCellNames[] = {JAXRNN_CELLS(JAXRNN_NAME)};
#undef JAXRNN_ENUMERATOR
#undef JAXRNN_TRAITS
#undef JAXRNN_NAME

constexpr int kCellCount = sizeof(kCellTraits) / sizeof(CellTraits);
constexpr CellTraits TraitsOf(Cell cell) { return kCellTraits[static_cast<int>(cell)]; }
constexpr int GateCount(Cell cell) { return TraitsOf(cell).gates; }

// The bits of a row's flags at one step. kSkip keeps the state as it was, and kReset zeroes it
// before the step.
constexpr int kSkip = 1, kReset = 2;

}  // namespace jaxrnn
