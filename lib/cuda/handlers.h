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

// NVRTC's version, or nothing if either is unavailable.
std::string Versions();

// The newest CUDA that the driver supports, such as "13.0", or nothing if there is no driver.
std::string DriverVersion();

// Why the GPU with this ordinal cannot run one of a cell's sweeps, or nothing.
std::string Unsupported(int ordinal, const std::string& cell, const std::string& format,
                        int hidden);

}  // namespace jaxrnn::cuda
