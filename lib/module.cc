// Defines the extension module `_jaxrnn`. It gives Python the handlers of our custom calls, which
// Python registers with XLA, and facts about this machine. Each function named `*_unavailable` or
// `*_unsupported` returns the reason, or an empty string if nothing stands in the way.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/handlers.h"
#include "cpu/instruction_sets.h"
#include "cuda/handlers.h"
#include "cuda/launcher.h"
#include "ffi/binding.h"
#include "runtime/processors.h"
#include "runtime/scratch.h"
#include "runtime/thread_budget.h"
#include "vendor/handlers.h"

namespace py = pybind11;

namespace jaxrnn {

extern const char kSourceDigest[];  // a hash of lib/, from digest.py, that keys the GPU records

namespace {

// Returns handlers by target name, in the form that `jax.ffi.register_ffi_target` takes. XLA runs
// an `initialize` handler before the program's first operation.
py::dict AsCapsules(const Registrations& registrations) {
  const auto wrap = [](XLA_FFI_Handler* f) { return py::capsule(reinterpret_cast<void*>(f)); };
  py::dict capsules;
  for (const auto& [target, execute, initialize] : registrations) {
    py::object entry = wrap(execute);
    if (initialize)
      entry = py::dict(py::arg("initialize") = wrap(initialize), py::arg("execute") = entry);
    capsules[py::str(target)] = entry;
  }
  return capsules;
}

// Returns the handlers by FFI platform, and then by target name.
py::dict AllRegistrations() {
  py::dict platforms;
  platforms["cpu"] = AsCapsules(cpu::Handlers());
  platforms["CUDA"] = AsCapsules(cuda::Handlers()) | AsCapsules(cudnn::Handlers());
  platforms["ROCM"] = AsCapsules(miopen::Handlers());
  return platforms;
}

// Returns the processors that the system allows, how many threads the CPU kernels may run at
// present, and how often they have cut that number because their threads had no processor.
py::dict CpuThreads() {
  const int64_t processors = UsableProcessors();
  const ThreadBudget& budget = ProcessThreadBudget();
  return py::dict(py::arg("processors") = processors, py::arg("limit") = budget.Limit(processors),
                  py::arg("reductions") = budget.reductions());
}

}  // namespace

PYBIND11_MODULE(_jaxrnn, m) {
  m.attr("GPU_SOURCE_DIGEST") = &kSourceDigest[0];
  m.def("registrations", &AllRegistrations);
  m.def("cpu_unavailable", [] { return cpu::ChosenInstructionSet().unavailable; });
  m.def("cpu_instruction_set", [] { return cpu::ChosenInstructionSet().name; });
  m.def("cpu_instruction_sets", &cpu::AvailableInstructionSets);
  m.def("cpu_threads", &CpuThreads);
  m.def("take_peak_scratch_bytes", &TakePeakScratchBytes);
  m.def("cuda_unavailable", &cuda::Unavailable);
  m.def("cuda_versions", &cuda::Versions);
  m.def("cuda_driver_version", &cuda::DriverVersion);
  m.def("cuda_launch_count", &cuda::LaunchCount);
  m.def("cuda_unsupported", &cuda::Unsupported);
  m.def("cudnn_unavailable", &WhyUnavailable<cudnn::Api>);
  m.def("cudnn_versions", &VersionsOf<cudnn::Api>);
  m.def("miopen_unavailable", &WhyUnavailable<miopen::Api>);
  m.def("miopen_versions", &VersionsOf<miopen::Api>);
}

}  // namespace jaxrnn
