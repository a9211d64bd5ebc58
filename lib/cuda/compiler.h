// From the source in kernels/, which the module carries as text, to code for one GPU.
#pragma once

#include <string>

#include "cuda/api.h"
#include "cuda/kernels/plan.h"

namespace jaxrnn::cuda {

// Every program defines one kernel, of this name.
constexpr char kKernelName[] = "jaxrnn_kernel";

std::string SweepProgram(const Plan& plan);
std::string StepProgram(Cell cell, bool linear, Format format);

struct Compiled {
  std::string image;
  std::string log;  // has the assembler's count of registers and spills
};

// For a GPU that NVRTC does not know, the image is PTX, which the driver finishes.
ffi::Error Compile(const Nvrtc& nvrtc, const std::string& program, int architecture,
                   Compiled& compiled);

}  // namespace jaxrnn::cuda
