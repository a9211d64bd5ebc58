// One step of a cell, or a derivative of it, in one pass over buffers that have been checked.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "ffi/step_buffers.h"
#include "runtime/team.h"

namespace jaxrnn::cpu {

// Runs a step on at most `threads` threads. Throws std::bad_alloc.
void RunStep(const StepBuffers& step, const KernelTable& kernels, int64_t threads,
             const Scheduler& schedule);

}  // namespace jaxrnn::cpu
