#include "cuda/launcher.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <tuple>

#include "cuda/compiler.h"
#include "runtime/once.h"

namespace jaxrnn::cuda {
namespace {

struct Kernel {
  Plan plan;
  Function function;
  Capacity capacity;
};

// `attribute` must outlive the result.
LaunchConfig Configure(const Plan& plan, Schedule schedule, Stream stream,
                       LaunchAttribute& attribute) {
  const Layout layout(plan);
  const unsigned blocks = layout.blocks;
  attribute = plan.route == Route::kCluster ? LaunchAttribute{kClusterSize, {blocks, 1, 1}}
                                            : LaunchAttribute{kCooperative, {1}};
  return {{blocks * schedule.teams, 1, 1},
          {kThreads, 1, 1},
          unsigned(layout.SharedBytes(schedule.tiles)),
          stream,
          &attribute,
          plan.route == Route::kBlock ? 0u : 1u};
}

ffi::Error MeasureCapacity(const Device& device, const Gpu& gpu, Kernel& kernel) {
  const Driver& driver = device.driver();
  const Layout layout(kernel.plan);
  const bool is_cluster = kernel.plan.route == Route::kCluster;
  kernel.capacity = {};
  JAXRNN_CALL(driver, cuFuncSetAttribute, kernel.function, kAllowSharedBytes, gpu.shared_bytes);
  if (is_cluster) JAXRNN_CALL(driver, cuFuncSetAttribute, kernel.function, kAllowLargeClusters, 1);
  for (int tiles = 1; tiles <= kMaxTiles && layout.SharedBytes(tiles) <= gpu.shared_bytes;
       ++tiles) {
    int& teams = kernel.capacity[tiles - 1];
    if (is_cluster) {
      LaunchAttribute attribute;
      const LaunchConfig config = Configure(kernel.plan, {tiles, 1}, device.stream(), attribute);
      // A partition of a GPU may refuse a large cluster. The next plan then serves.
      if (driver.cuOccupancyMaxActiveClusters(&teams, kernel.function, &config) != kDriverSuccess) {
        teams = 0;
      }
    } else {
      int blocks = 0;
      JAXRNN_CALL(driver, cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, kernel.function,
                  kThreads, size_t(layout.SharedBytes(tiles)));
      teams = blocks * gpu.multiprocessors / layout.blocks;
    }
  }
  return ffi::Error::Success();
}

ffi::Error FindKernel(const Device& device, const Variant& variant, const std::string& only,
                      Kernel& kernel) {
  Gpu gpu;
  JAXRNN_TRY(device.Describe(gpu));
  for (const Plan& plan : Plans(variant, gpu, only)) {
    kernel.plan = plan;
    JAXRNN_TRY(device.Load(SweepProgram(plan), kernel.function));
    JAXRNN_TRY(MeasureCapacity(device, gpu, kernel));
    if (kernel.capacity[0] > 0) return ffi::Error::Success();
  }
  return {ffi::ErrorCode::kUnimplemented, "jaxrnn: " + WhyNoPlan(variant, gpu, only)};
}

}  // namespace

std::string NamedPlan() {
  const char* name = std::getenv("JAXRNN_CUDA_PLAN");
  return name ? name : "";
}

ffi::Error LaunchSweep(const Device& device, ffi::ScratchAllocator& scratch, const Variant& variant,
                       Arguments arguments) {
  using Key = std::tuple<Context, Cell, Kind, Format, int, unsigned, std::string>;
  static auto& kernels = *new Once<Key, Kernel>;
  const std::string only = NamedPlan();
  const Kernel* kernel = nullptr;
  JAXRNN_TRY(kernels.Get(
      {device.context(), variant.cell, variant.kind, variant.format, variant.hidden, variant.absent,
       only},
      [&](Kernel& found) { return FindKernel(device, variant, only, found); }, kernel));

  const Schedule schedule =
      Share(kernel->plan, kernel->capacity, arguments.groups, arguments.batch);
  arguments.tiles = schedule.tiles;
  if (const size_t mailbox = Layout(kernel->plan).mailbox) {
    const size_t bytes = mailbox * kPacketBytes * 2 * schedule.tiles * schedule.teams;
    // XLA takes the memory back when the handler returns, in stream order.
    const std::optional<void*> memory = scratch.Allocate(bytes, kPacketBytes);
    if (!memory) {
      return {ffi::ErrorCode::kResourceExhausted,
              Concat("jaxrnn: out of memory for ", bytes, " bytes of a kernel's scratch")};
    }
    arguments.mailboxes = *memory;
    JAXRNN_CALL(device.driver(), cuMemsetD8Async, reinterpret_cast<DevicePointer>(*memory), 0xff,
                bytes, device.stream());
  }
  LaunchAttribute attribute;
  const LaunchConfig config = Configure(kernel->plan, schedule, device.stream(), attribute);
  void* parameters[] = {&arguments};
  JAXRNN_CALL(device.driver(), cuLaunchKernelEx, &config, kernel->function, parameters, nullptr);
  return ffi::Error::Success();
}

ffi::Error LaunchStep(const Device& device, Cell cell, bool linear, Format format,
                      StepArguments arguments) {
  constexpr Index kMaxBlocks = 1 << 20;  // beyond which each thread takes several units
  Function function = nullptr;
  JAXRNN_TRY(device.Load(StepProgram(cell, linear, format), function));
  const unsigned blocks =
      std::min(kMaxBlocks, CeilDiv<Index>(arguments.rows * arguments.hidden, kThreads));
  const LaunchConfig config{{blocks, 1, 1}, {kThreads, 1, 1}, 0, device.stream(), nullptr, 0};
  void* parameters[] = {&arguments};
  JAXRNN_CALL(device.driver(), cuLaunchKernelEx, &config, function, parameters, nullptr);
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cuda
