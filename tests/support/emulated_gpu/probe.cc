// The planner and the compiler, for tests to call with any GPU in mind.
#include "cuda/compiler.h"
#include "cuda/handlers.h"
#include "cuda/planner.h"
#include "fake_libraries/host.h"
#include "fake_libraries/ledger.h"

namespace {

using namespace jaxrnn::cuda;

const char* Lasting(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

// A line for each plan: its name, then its numbers in the order of `emulation.Plan`, then its
// program.
EXPORT const char* probe_plans(const int* variant, const int* gpu, const char* only) {
  const Variant v{jaxrnn::Cell(variant[0]), SweepKind(variant[1]), Format(variant[2]), variant[3],
                  unsigned(variant[4])};
  std::string lines;
  for (LaunchPlan plan : Plans(v, {gpu[0], gpu[1], gpu[2], true}, only)) {
    plan.tiles = variant[5];
    const Layout layout(plan);
    lines += jaxrnn::Concat(NameOf(plan), " ", plan.units, " ", layout.blocks, " ",
                            layout.SharedBytes(1), " ", SweepProgram(plan), "\v");
  }
  return Lasting(lines);
}

EXPORT const char* probe_step_program(int cell, int linear, int format) {
  return Lasting(StepProgram(jaxrnn::Cell(cell), linear, Format(format)));
}

// With the real NVRTC. The image's first bytes and then the log, or else an error.
EXPORT const char* probe_compile(const char* program, int architecture) {
  Nvrtc nvrtc;
  Compiled compiled;
  fake::wants_real_libraries = true;
  xla::ffi::Error error = nvrtc.Open(13000);
  fake::wants_real_libraries = false;
  if (error.success()) error = Compile(nvrtc, program, architecture, compiled);
  return Lasting(error.success() ? compiled.image.substr(0, 4) + compiled.log : error.message());
}

EXPORT const char* probe_unsupported(int ordinal, const char* cell, const char* format,
                                     int hidden) {
  return Lasting(Unsupported(ordinal, cell, format, hidden));
}
