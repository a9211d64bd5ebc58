// Reads the buffers of a single step's custom call, which are alike on every platform. A forward
// call computes the step, and a linear call a derivative of it.
//
// `prev` stands for the state that the cell reads, c_prev or h_prev. Not every cell has q or c.
//
//            operands                                        results
//   forward  z q prev                                        h c
//   linear   z q prev  bar_h bar_c  dz dq dprev dh dc        dz dq dprev dh dc
//
// All but the operands z, q and prev are optional. All have one float type, and the shape of prev
// but for the last axis of z and q. Any result may be the memory of an operand of its shape.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "cell.h"
#include "runtime/errors.h"

namespace jaxrnn {

// The checked buffers of one call. An absent buffer is null: zeros as an operand, and unwanted as a
// result.
struct StepBuffers {
  enum Name { kZ, kQ, kPrev, kH, kC, kNameCount };

  Cell cell;
  bool linear;
  ffi::DataType type;
  int64_t rows;  // the product of all axes but the last
  int64_t hidden;
  std::array<const void*, kNameCount> residuals;
  std::array<const void*, kNameCount> cotangents;  // bar_h and bar_c
  std::array<const void*, kNameCount> inputs;      // the operands that start with d
  std::array<void*, kNameCount> results;

  // Returns the size of a buffer's last axis, in multiples of `hidden`.
  int64_t Parts(int name) const { return name > kQ ? 1 : GateCount(cell); }
};

// Names and checks every buffer. `cell` is one that has single steps.
ffi::ErrorOr<StepBuffers> ReadStepBuffers(Cell cell, bool linear, ffi::RemainingArgs args,
                                          ffi::RemainingRets rets, std::string_view operands,
                                          std::string_view results);

}  // namespace jaxrnn
