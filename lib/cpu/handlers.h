#pragma once

#include "ffi/registration.h"

namespace jaxrnn::cpu {

// jaxrnn_{lstm,gru,tanh,relu}_{forward,tangent,adjoint}_v1, and those of step_handlers.h.
Registrations Handlers();

}  // namespace jaxrnn::cpu
