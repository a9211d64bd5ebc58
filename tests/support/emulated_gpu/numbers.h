#pragma once

#include "card.h"

namespace twin {

// One lane's registers in an `mma`.
struct Fragments {
  float* sums;
  const unsigned *a, *b;
};

void MultiplyFragments(Operand type, const Fragments (&lanes)[32]);

}  // namespace twin
