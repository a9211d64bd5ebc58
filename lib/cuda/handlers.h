// Offers our own kernels as custom calls for the CUDA platform.
#pragma once

#include <string>

#include "cuda/kernels/plan.h"
#include "ffi/binding.h"

namespace jaxrnn::cuda {

// Returns the handlers, without loading any library.
Registrations Handlers();

// Loads the driver and NVRTC, and returns why they cannot be used, or an empty string.
std::string Unavailable();

// Returns NVRTC's version, or an empty string if it or the driver is unavailable.
std::string Versions();

// Returns the newest CUDA that the driver supports, such as "13.0", or an empty string if there is
// no driver.
std::string DriverVersion();

// Returns why the GPU with this ordinal cannot run one of a cell's sweeps, or an empty string.
std::string Unsupported(int ordinal, const std::string& cell, const std::string& format,
                        int hidden);

}  // namespace jaxrnn::cuda
