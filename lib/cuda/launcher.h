// Loads and runs kernels whose buffers have been checked.
//
// Loading a module may wait for the whole GPU, and so for a collective that waits for us. The
// `Load` functions do that, once. On XLA's main stream the `Launch` functions never wait.
#pragma once

#include <string>

#include "cuda/device.h"

namespace jaxrnn::cuda {

// Returns the value of JAXRNN_CUDA_PLAN, or an empty string.
std::string NamedPlan();

// Returns how many launches this process has begun. A program loads all its kernels, XLA's too,
// before it launches any, so a trial can tell by this when slow compiling has ended and a hang
// could begin.
long long LaunchCount();

// A loaded kernel, with its plan and the number of teams to launch.
struct SweepKernel {
  LaunchPlan plan;
  Function function;
  int teams;
};

// Finds the kernel for a call, and compiles it at its first use. The call must have at least one
// group and one row.
ffi::Error LoadSweep(const DeviceContext& device, const Variant& variant, Index groups, Index batch,
                     const SweepKernel*& kernel);
ffi::Error LaunchSweep(const DeviceContext& device, ffi::ScratchAllocator& allocator,
                       const SweepKernel& kernel, Arguments arguments);

ffi::Error LoadStep(const DeviceContext& device, Cell cell, bool linear, Format format,
                    Function& kernel);
ffi::Error LaunchStep(const DeviceContext& device, Function kernel, StepArguments arguments);

}  // namespace jaxrnn::cuda
