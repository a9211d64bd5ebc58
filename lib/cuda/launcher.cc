#include "cuda/launcher.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <tuple>

#include "cuda/compiler.h"
#include "runtime/device_scratch.h"
#include "runtime/once.h"

namespace jaxrnn::cuda {
namespace {

std::atomic<long long> launch_count{0};

// Returns the configuration that launches so many teams. `attribute` must outlive the result.
LaunchConfig Configure(const LaunchPlan& plan, int teams, Stream stream,
                       LaunchAttribute& attribute) {
  const Layout layout(plan);
  const unsigned blocks = layout.blocks;
  attribute = plan.route == Route::kCluster ? LaunchAttribute{kClusterSize, {blocks, 1, 1}}
                                            : LaunchAttribute{kCooperative, {1}};
  return {{blocks * teams, 1, 1},
          {kThreads, 1, 1},
          unsigned(layout.SharedBytes(plan.tiles)),
          stream,
          &attribute,
          plan.route == Route::kBlock ? 0u : 1u};
}

// Asks the driver how many teams can run at once. The answer is exact for the function's own number
// of tiles. The kernel for another number may take other registers.
ffi::Error MeasureCapacity(const DeviceContext& device, const Gpu& gpu, LaunchPlan plan,
                           Function function, Capacity& capacity) {
  const Driver& driver = device.driver();
  const Layout layout(plan);
  const bool is_cluster = plan.route == Route::kCluster;
  JAXRNN_CALL(driver, cuFuncSetAttribute, function, kAllowSharedBytes, gpu.shared_bytes);
  if (is_cluster) JAXRNN_CALL(driver, cuFuncSetAttribute, function, kAllowLargeClusters, 1);
  capacity = {};
  for (plan.tiles = 1; plan.tiles <= kMaxTiles; ++plan.tiles) {
    const int bytes = layout.SharedBytes(plan.tiles);
    if (bytes > gpu.shared_bytes) break;
    int& teams = capacity[plan.tiles - 1];
    if (is_cluster) {
      LaunchAttribute attribute;
      const LaunchConfig config = Configure(plan, 1, device.stream(), attribute);
      // A partition of a GPU may refuse a large cluster. The next plan then serves.
      if (driver.cuOccupancyMaxActiveClusters(&teams, function, &config) != kDriverSuccess)
        teams = 0;
    } else {
      int blocks = 0;
      JAXRNN_CALL(driver, cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, function, kThreads,
                  size_t(bytes));
      teams = blocks * gpu.multiprocessors / layout.blocks;
    }
  }
  return ffi::Error::Success();
}

// Compiles and loads the kernel for the first plan of which the GPU can run at least one team.
ffi::Error FindKernel(const DeviceContext& device, const Variant& variant, Index groups,
                      Index batch, const std::string& only, SweepKernel& kernel) {
  Gpu gpu;
  JAXRNN_TRY(device.Describe(gpu));
  for (LaunchPlan plan : Plans(variant, gpu, only)) {
    // The tiles are compiled in and depend on the capacity, which only a compiled kernel tells.
    // So start from a guess. The second round compiles nothing unless the guess misled.
    Capacity capacity = GuessCapacity(plan, gpu);
    for (int round = 0; round < 2 && capacity[0] > 0; ++round) {
      plan.tiles = BestTiles(plan, capacity, groups, batch);
      JAXRNN_TRY(device.Load(SweepProgram(plan), kernel.function));
      JAXRNN_TRY(MeasureCapacity(device, gpu, plan, kernel.function, capacity));
    }
    kernel.plan = plan;
    kernel.teams = std::min<Index>(capacity[plan.tiles - 1], JobCount(plan.tiles, groups, batch));
    if (kernel.teams > 0) return ffi::Error::Success();
  }
  return {ffi::ErrorCode::kUnimplemented, "jaxrnn: " + WhyNoPlan(variant, gpu, only)};
}

ffi::Error Launch(const DeviceContext& device, const LaunchConfig& config, Function function,
                  void* arguments) {
  launch_count.fetch_add(1, std::memory_order_relaxed);
  return JAXRNN_CHECKED(device.driver(), cuLaunchKernelEx, &config, function, &arguments, nullptr);
}

}  // namespace

long long LaunchCount() { return launch_count; }

std::string NamedPlan() {
  const char* name = std::getenv("JAXRNN_CUDA_PLAN");
  return name ? name : "";
}

ffi::Error LoadSweep(const DeviceContext& device, const Variant& v, Index groups, Index batch,
                     const SweepKernel*& kernel) {
  using Key =
      std::tuple<Context, Cell, SweepKind, Format, int, unsigned, Index, Index, std::string>;
  static auto& kernels = *new Once<Key, SweepKernel>;
  const std::string only = NamedPlan();
  return kernels.Get(
      {device.context(), v.cell, v.kind, v.format, v.hidden, v.absent, groups, batch, only},
      [&](SweepKernel& found) { return FindKernel(device, v, groups, batch, only, found); },
      kernel);
}

ffi::Error LaunchSweep(const DeviceContext& device, ffi::ScratchAllocator& allocator,
                       const SweepKernel& kernel, Arguments arguments) {
  const LaunchPlan& plan = kernel.plan;
  const size_t bytes = size_t{2} * kernel.teams * plan.tiles * Layout(plan).mailbox * kPacketBytes;
  DeviceScratch<Driver> scratch(allocator, device.stream());
  const auto launch = [&] {
    if (bytes > 0) {
      JAXRNN_TRY(scratch.Allocate(device.driver(), bytes, arguments.mailboxes));
      JAXRNN_TRY(device.driver().Fill(arguments.mailboxes, 0xff, bytes, device.stream()));
    }
    LaunchAttribute attribute;
    const LaunchConfig config = Configure(plan, kernel.teams, device.stream(), attribute);
    return Launch(device, config, kernel.function, &arguments);
  };
  return scratch.Release(device.driver(), launch());
}

ffi::Error LoadStep(const DeviceContext& device, Cell cell, bool linear, Format format,
                    Function& kernel) {
  if (const std::string reason = WhyNoKernels(cell); !reason.empty()) {
    return {ffi::ErrorCode::kUnimplemented, "jaxrnn: " + reason};
  }
  return device.Load(StepProgram(cell, linear, format), kernel);
}

ffi::Error LaunchStep(const DeviceContext& device, Function kernel, StepArguments arguments) {
  constexpr Index kMaxBlocks = 1 << 20;  // beyond which each thread takes several units
  const unsigned blocks =
      std::min(kMaxBlocks, CeilDiv<Index>(arguments.rows * arguments.hidden, kThreads));
  return Launch(device, {{blocks, 1, 1}, {kThreads, 1, 1}, 0, device.stream(), nullptr, 0}, kernel,
                &arguments);
}

}  // namespace jaxrnn::cuda
