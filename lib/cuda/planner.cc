#include "cuda/planner.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <type_traits>

#include "cuda/kernels/cells.h"

namespace jaxrnn::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

#define JAXRNN_LACKS(cell, ...) std::is_base_of_v<NoAlgebra, Algebra<Cell::cell, float>>,
constexpr bool kLacksAlgebra[] = {JAXRNN_CELLS(JAXRNN_LACKS)};
#undef JAXRNN_LACKS

// Returns the most blocks that a cluster can have on this GPU, or 0 if it has no clusters.
int LargestCluster(const Gpu& gpu) {
  const int major = gpu.architecture / 10;
  return major < 9 ? 0 : major <= 10 ? 16 : 8;
}

// Returns a rough count of the cycles that a block's product takes. More splits mean fewer reads of
// the operand, but more partial sums to hand over. The weights are estimates, which no benchmark
// has tuned.
int ProductCost(const LaunchPlan& plan) {
  const Layout layout(plan);
  const bool sends_sums = plan.variant.kind == SweepKind::kAdjoint && plan.route != Route::kBlock;
  const int mma = layout.warp_tiles * layout.warp_chunks * 32;
  const int reads = kWarps * (4 * layout.warp_chunks + 8 * layout.shared_fragments);
  return mma + reads + plan.splits * layout.outputs * (sends_sums ? 4 : 1) / 2;
}

// Returns the cheapest plan on this route with at most so many units in a block, if one fits.
std::optional<LaunchPlan> Fit(const Variant& variant, Route route, int units, const Gpu& gpu) {
  constexpr int kMaxWarpTiles = 8;  // their sums take registers
  const int blocks = CeilDiv(variant.hidden, units);
  const int most_blocks = route == Route::kBlock     ? 1
                          : route == Route::kCluster ? LargestCluster(gpu)
                          : gpu.cooperative          ? gpu.multiprocessors
                                                     : 0;
  if (blocks > most_blocks || (blocks == 1 && route != Route::kBlock)) return std::nullopt;
  units = 8 * CeilDiv(variant.hidden, 8 * blocks);  // the same blocks, with the least padding
  std::optional<LaunchPlan> best;
  for (int ahead : {4, 2}) {
    for (int splits : {1, 2, 4, 8}) {
      const LaunchPlan plan{variant, route, units, splits, ahead};
      const Layout layout(plan);
      if (layout.warp_tiles > kMaxWarpTiles || layout.SharedBytes(1) > gpu.shared_bytes) continue;
      if (!best || ProductCost(plan) < ProductCost(*best)) best = plan;
    }
    if (best) break;
  }
  return best;
}

// Returns a key that sorts the faster plans first. A step costs more on each route than on the one
// before (docs/cuda.md has the times), and more again if it reads weights from shared memory.
// Within a tie the order of consideration stands.
auto Precedence(const LaunchPlan& plan) {
  const int overflow = Layout(plan).shared_fragments;
  return std::tuple(overflow > 0, plan.route, overflow);
}

}  // namespace

std::string WhyNoKernels(Cell cell) {
  if (!kLacksAlgebra[static_cast<int>(cell)]) return "";
  return std::string("the kernels do not have the cell ") + TraitsOf(cell).name;
}

std::string NameOf(const LaunchPlan& plan) {
  return std::string(kRouteNames[static_cast<int>(plan.route)]) + ":" + std::to_string(plan.units);
}

std::vector<LaunchPlan> Plans(const Variant& variant, const Gpu& gpu, std::string_view only) {
  std::vector<LaunchPlan> plans;
  if (gpu.architecture < kOldestArchitecture || variant.hidden > kMaxHidden) return plans;
  if (!WhyNoKernels(variant.cell).empty()) return plans;
  const auto consider = [&](Route route, int units) {
    const std::optional<LaunchPlan> plan = Fit(variant, route, units, gpu);
    if (!plan) return;
    const std::string name = NameOf(*plan);
    if (!only.empty() && only != name && only != kRouteNames[static_cast<int>(route)]) return;
    const auto same = [&](const LaunchPlan& other) { return NameOf(other) == name; };
    if (std::none_of(plans.begin(), plans.end(), same)) plans.push_back(*plan);
  };
  consider(Route::kBlock, 64);
  // 32 units give each scheduler of a multiprocessor one warp of cell threads.
  for (int units : {32, 40, 48, 56, 64, 24, 16, 8}) consider(Route::kCluster, units);
  for (int units : {32, 24, 16, 8, 40, 48, 56, 64}) consider(Route::kMemory, units);
  std::stable_sort(plans.begin(), plans.end(), [](const LaunchPlan& a, const LaunchPlan& b) {
    return Precedence(a) < Precedence(b);
  });
  return plans;
}

std::string WhyNoPlan(const Variant& variant, const Gpu& gpu, std::string_view only) {
  if (std::string reason = WhyNoKernels(variant.cell); !reason.empty()) return reason;
  if (gpu.architecture < kOldestArchitecture) {
    return "the kernels need an Ampere GPU or a newer one, not sm_" +
           std::to_string(gpu.architecture);
  }
  const std::string sweep = "the " + std::string(kKindNames[static_cast<int>(variant.kind)]) +
                            " sweep with H=" + std::to_string(variant.hidden);
  if (!only.empty()) return "JAXRNN_CUDA_PLAN=" + std::string(only) + " is no plan for " + sweep;
  return "the weights of " + sweep + " do not fit on this GPU's " +
         std::to_string(gpu.multiprocessors) + " multiprocessors";
}

Capacity GuessCapacity(const LaunchPlan& plan, const Gpu& gpu) {
  const Layout layout(plan);
  Capacity capacity{};
  for (int tiles = 1; tiles <= kMaxTiles && layout.SharedBytes(tiles) <= gpu.shared_bytes;
       ++tiles) {
    capacity[tiles - 1] = gpu.multiprocessors / layout.blocks;
  }
  return capacity;
}

Index JobCount(int tiles, Index groups, Index batch) {
  return groups * CeilDiv<Index>(batch, tiles * kTileRows);
}

int BestTiles(const LaunchPlan& plan, const Capacity& capacity, Index groups, Index batch) {
  if (plan.route == Route::kBlock) return 1;  // a lone block has no exchange to hide
  // By our estimate, a step waits about as long for its exchange as it works on one tile.
  const auto cost = [&](int tiles) {
    return CeilDiv<Index>(JobCount(tiles, groups, batch), capacity[tiles - 1]) * (tiles + 1);
  };
  int best = 1;
  for (int tiles = 2; tiles <= kMaxTiles && capacity[tiles - 1] > 0; ++tiles) {
    if (cost(tiles) < cost(best)) best = tiles;
  }
  return best;
}

}  // namespace jaxrnn::cuda
