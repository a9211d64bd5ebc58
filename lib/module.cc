// The extension module: the table of custom-call handlers, and facts about this machine.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/handlers.h"
#include "cpu/instruction_sets.h"
#include "cuda/handlers.h"
#include "ffi/registration.h"
#include "runtime/scratch.h"
#include "vendor/cudnn/handlers.h"
#include "vendor/miopen/handlers.h"

namespace py = pybind11;

namespace jaxrnn {
namespace {

py::dict AsCapsules(const Registrations& registrations) {
  py::dict capsules;
  for (const auto& [target, handler] : registrations) {
    capsules[py::str(target)] = py::capsule(reinterpret_cast<void*>(handler));
  }
  return capsules;
}

// Handlers by FFI platform, then by target name.
py::dict AllRegistrations() {
  py::dict platforms;
  platforms["cpu"] = AsCapsules(cpu::Handlers());
  platforms["CUDA"] = AsCapsules(cuda::Handlers()) | AsCapsules(cudnn::Handlers());
  platforms["ROCM"] = AsCapsules(miopen::Handlers());
  return platforms;
}

}  // namespace

PYBIND11_MODULE(_jaxrnn, m) {
  m.def("registrations", &AllRegistrations);
  m.def("cpu_fault", [] { return cpu::ChosenInstructionSet().fault; });
  m.def("cpu_instruction_set", [] { return cpu::ChosenInstructionSet().name; });
  m.def("cpu_instruction_sets", &cpu::AvailableInstructionSets);
  m.def("take_peak_scratch_bytes", &cpu::TakePeakScratchBytes);
  m.def("cuda_fault", &cuda::Fault);
  m.def("cuda_obstacle", &cuda::Obstacle);
  m.def("cudnn_fault", &cudnn::Fault);
  m.def("miopen_fault", &miopen::Fault);
}

}  // namespace jaxrnn
