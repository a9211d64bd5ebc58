// The choice, at run time, among the compiled kernels.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/loop/instruction.h"

namespace jaxrnn::cpu {

struct InstructionSet {
  std::string name;
  const KernelTable* kernels;  // null if `unavailable` gives a reason
  const loop::Interpreters* interpreters;
  std::string unavailable;
};

// Returns the names of the instruction sets that this processor can run, fastest first.
std::vector<std::string> AvailableInstructionSets();

// Returns the one that JAXRNN_CPU_ISA names, or else the fastest. The variable is read once.
const InstructionSet& ChosenInstructionSet();

}  // namespace jaxrnn::cpu
