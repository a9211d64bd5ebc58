#pragma once

#include "ffi/binding.h"

namespace jaxrnn::cpu {

// Returns the CPU's custom calls. Each cell of cell.h has jaxrnn_CELL_{forward,tangent,adjoint}_v1,
// and if it has single steps, jaxrnn_CELL_step_{forward,linear}_v1. Any other loop has
// jaxrnn_loop_v1 and _v2.
Registrations Handlers();

}  // namespace jaxrnn::cpu
