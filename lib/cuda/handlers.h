// Our own kernels as custom calls for the CUDA platform.
#pragma once

#include <string>

#include "cuda/kernels/plan.h"
#include "ffi/binding.h"

namespace jaxrnn::cuda {

// Loads no library.
Registrations Handlers();

// Why the driver or NVRTC cannot be used, or nothing. Loads them.
std::string Unavailable();

// Their versions, or nothing if they are unavailable.
std::string Versions();

// Why the GPU with this ordinal cannot run one of a cell's sweeps, or nothing.
std::string Unsupported(int ordinal, const std::string& cell, const std::string& format,
                        int hidden);

}  // namespace jaxrnn::cuda
