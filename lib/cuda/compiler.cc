#include "cuda/compiler.h"

#include <algorithm>
#include <memory>
#include <vector>

namespace jaxrnn::cuda {
namespace {

struct Header {
  const char *name, *text;
};

constexpr Header kHeaders[] = {
#include "cuda_kernel_text.inc"
};

// Finds the newest architecture that NVRTC knows and the GPU can run.
ffi::Error NearestArchitecture(const Nvrtc& nvrtc, int architecture, int& nearest) {
  int count = 0;
  JAXRNN_CALL(nvrtc, nvrtcGetNumSupportedArchs, &count);
  std::vector<int> known(count);
  JAXRNN_CALL(nvrtc, nvrtcGetSupportedArchs, known.data());
  nearest = 0;
  for (int other : known) {
    if (other <= architecture) nearest = std::max(nearest, other);
  }
  return nearest ? ffi::Error::Success() : Failure("NVRTC lacks sm_", architecture);
}

// Returns a source that defines these constants, and then includes the kernel's header.
std::string ProgramOf(const char* header, const std::string& constants) {
  return Concat("#include \"cuda/kernels/plan.h\"\nnamespace jaxrnn::cuda { ", constants,
                " }\n#include \"cuda/kernels/", header, "\"\n");
}

}  // namespace

std::string SweepProgram(const LaunchPlan& plan) {
  const Variant& v = plan.variant;
  return ProgramOf("sweep.h",
                   Concat("constexpr LaunchPlan kPlan{{Cell(", int(v.cell), "), SweepKind(",
                          int(v.kind), "), Format(", int(v.format), "), ", v.hidden, ", ", v.absent,
                          "}, Route(", int(plan.route), "), ", plan.units, ", ", plan.splits, ", ",
                          plan.ahead, ", ", plan.tiles, "};"));
}

std::string StepProgram(Cell cell, bool linear, Format format) {
  return ProgramOf("single_step.h", Concat("constexpr Cell kCell{", int(cell),
                                           "}; constexpr bool kLinear = ", linear,
                                           "; constexpr Format kFormat{", int(format), "};"));
}

ffi::Error Compile(const Nvrtc& nvrtc, const std::string& program, int architecture,
                   Compiled& compiled) {
  int nearest = 0;
  JAXRNN_TRY(NearestArchitecture(nvrtc, architecture, nearest));
  const bool is_known = nearest == architecture;
  const std::string target = Concat("-arch=", is_known ? "sm_" : "compute_", nearest);
  std::vector<const char*> options = {target.c_str(), "-std=c++17", "-default-device"};
  if (is_known) options.push_back("--ptxas-options=-v");

  std::vector<const char*> names, texts;
  for (const Header& header : kHeaders) names.push_back(header.name), texts.push_back(header.text);
  Program unit = nullptr;
  JAXRNN_CALL(nvrtc, nvrtcCreateProgram, &unit, program.c_str(), "jaxrnn.cu", int(names.size()),
              texts.data(), names.data());
  const auto destroy = [&](Program* owned) { nvrtc.nvrtcDestroyProgram(owned); };
  const std::unique_ptr<Program, decltype(destroy)> owner(&unit, destroy);

  const NvrtcStatus status = nvrtc.nvrtcCompileProgram(unit, int(options.size()), options.data());
  const auto read = [&](auto get_size, auto get, std::string& text) {
    size_t size = 0;
    JAXRNN_TRY(nvrtc.Check("reading NVRTC's output", get_size(unit, &size)));
    text.assign(size, '\0');
    return nvrtc.Check("reading NVRTC's output", get(unit, text.data()));
  };
  JAXRNN_TRY(read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, compiled.log));
  compiled.log = compiled.log.c_str();  // without its final zero
  if (status != kNvrtcSuccess) {
    return Failure("NVRTC failed with ", nvrtc.nvrtcGetErrorString(status), ":\n", compiled.log);
  }
  if (is_known) return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, compiled.image);
  return read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, compiled.image);
}

}  // namespace jaxrnn::cuda
