// What a back end hands to Python, which registers it with XLA.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxrnn {

struct Registration {
  // Exported programs hold this name, so a change of signature needs a new version suffix.
  std::string target;
  XLA_FFI_Handler* handler;
  XLA_FFI_Handler* initialize = nullptr;  // on a GPU, before each run of the program
};

using Registrations = std::vector<Registration>;

}  // namespace jaxrnn
