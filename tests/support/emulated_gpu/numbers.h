#pragma once

#include "machine.h"

namespace emulator {

// One lane's registers in an `mma`.
struct Fragments {
  float* sums;
  const unsigned *a, *b;
};

void MultiplyFragments(Operand type, const Fragments (&lanes)[32]);

}  // namespace emulator
