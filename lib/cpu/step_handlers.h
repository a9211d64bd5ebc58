#pragma once

#include "ffi/registration.h"

namespace jaxrnn::cpu {

// jaxrnn_{lstm,gru}_step_{forward,linear}_v1, whose signatures are in step_buffers.h.
Registrations StepHandlers();

}  // namespace jaxrnn::cpu
