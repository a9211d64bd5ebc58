// Compiles the kernels for one GPU with NVRTC. The module carries their source, which is in
// kernels/, as text.
#pragma once

#include <string>

#include "cuda/api.h"
#include "cuda/kernels/plan.h"

namespace jaxrnn::cuda {

// Every program defines one kernel, of this name.
constexpr char kKernelName[] = "jaxrnn_kernel";

// These return the source of a sweep's kernel and of a single step's.
std::string SweepProgram(const LaunchPlan& plan);
std::string StepProgram(Cell cell, bool linear, Format format);

struct Compiled {
  std::string image;
  std::string log;  // has the assembler's count of registers and spills
};

// Compiles a program for an architecture, such as 90 for sm_90. For a GPU that NVRTC does not know,
// the image is PTX, which the driver finishes.
ffi::Error Compile(const Nvrtc& nvrtc, const std::string& program, int architecture,
                   Compiled& compiled);

}  // namespace jaxrnn::cuda
