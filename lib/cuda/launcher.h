// Runs kernels whose buffers have been checked.
#pragma once

#include <string>

#include "cuda/device.h"

namespace jaxrnn::cuda {

// JAXRNN_CUDA_PLAN, or nothing.
std::string NamedPlan();

// Fills in `tiles` and `mailboxes`. Never waits for the GPU.
ffi::Error LaunchSweep(const Device& device, ffi::ScratchAllocator& scratch, const Variant& variant,
                       Arguments arguments);

ffi::Error LaunchStep(const Device& device, Cell cell, bool linear, Format format,
                      StepArguments arguments);

}  // namespace jaxrnn::cuda
