// The three sweeps over time, on buffers whose shapes have been checked.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels.h"
#include "runtime/team.h"

namespace jaxrnn::cpu {

enum class Kind { kForward, kTangent, kAdjoint };

// The names of a sweep's buffers. handlers.cc gives their shapes and meaning.
enum Name {
  kWih,
  kWhh,
  kBz,
  kBq,
  kX,
  kZ,
  kQ,
  kGates,
  kH,
  kC,
  kH0,
  kC0,
  kHLast,
  kCLast,
  kNameCount
};

// Returns whether a sequence lies in the user's order, and so may have batch axes before time.
constexpr bool IsInGivenOrder(Name name) { return name == kX || name == kZ || name == kH; }

struct Sizes {
  int64_t groups;
  int64_t steps;
  int64_t batch;
  int64_t inputs;
  int64_t hidden;
  int64_t columns;  // of z and q
  int64_t saved;    // the columns of `gates`

  Sizes WithBatch(int64_t rows) const {
    return {groups, steps, rows, inputs, hidden, columns, saved};
  }

  // Returns the size of a buffer's last axis.
  int64_t Width(Name name) const {
    if (name == kX) return inputs;
    if (name == kGates) return saved;
    return name < kGates ? columns : hidden;
  }

  // Returns how many rows a buffer has in one group: the product of its other axes.
  int64_t Rows(Name name) const {
    if (name <= kWhh) return name == kWih ? inputs : hidden;
    if (name <= kBq) return 1;
    return name < kH0 ? steps * batch : batch;
  }
};

using AxisSet = uint32_t;  // a bit for each group axis

// The group axes along which each operand has one entry, that all those groups share.
struct Sharing {
  using Axes = std::array<AxisSet, kNameCount>;
  const int64_t* shape = nullptr;  // of the groups; needed only if something is shared
  int rank = 0;
  Axes residuals = {};
  Axes inputs = {};
  Axes cotangents = {};
  AxisSet flags = 0;
};

// One call of a sweep. An absent buffer is null, which means zeros for an input, and that a result
// is not wanted.
template <typename T>
struct Sweep {
  Kind kind;
  Cell cell;
  bool reverse;
  Sizes sizes;
  const int8_t* flags;
  // The operands of the forward sweep and, for its derivatives, the values that it saved.
  std::array<const T*, kNameCount> residuals;
  // The tangents or cotangents that come in. For a forward sweep, these are its operands again.
  std::array<const T*, kNameCount> inputs;
  std::array<T*, kNameCount> results;
  // A tangent sweep within a second derivative also reads the solution of the earlier adjoint, and
  // gives the cotangents of the residuals.
  std::array<const T*, kNameCount> cotangents;
  std::array<T*, kNameCount> residual_cotangents;

  Sharing sharing = {};
  int64_t ahead_of_time = 1;  // the product of the batch axes that x, z and h have before T
  std::array<const uint16_t*, 2> narrow = {};  // w_ih and w_hh, if they come as bfloat16
};

// Runs a sweep on at most `threads` threads. Throws std::bad_alloc.
template <typename T>
void Run(const Sweep<T>& sweep, const Kernels<T>& kernels, int64_t threads,
         const Scheduler& schedule);

}  // namespace jaxrnn::cpu
