// Chooses the launch plan for a sweep on a GPU. This is plain arithmetic, so that it can be tested
// without one. kernels/plan.h defines the terms.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/kernels/plan.h"

namespace jaxrnn::cuda {

constexpr int kMaxHidden = 1024;

// These names are in the order of the enumerations.
constexpr std::array<std::string_view, 3> kKindNames = {"forward", "tangent", "adjoint"};
constexpr std::array<std::string_view, 4> kFormatNames = {"bf16", "f16", "tf32", "f32"};
constexpr std::array<std::string_view, 3> kRouteNames = {"block", "cluster", "memory"};

struct Gpu {
  int architecture;  // 90 for compute capability 9.0
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  bool cooperative;  // whether it can launch blocks that are sure to run together
};

// Returns why kernels/cells.h cannot serve the cell, or an empty string.
std::string WhyNoKernels(Cell cell);

// Returns a name such as "cluster:32": the route, and the units of a block.
std::string NameOf(const LaunchPlan& plan);

// Returns every plan that fits, the fastest first. A non-empty `only` keeps just those with that
// name or that route.
std::vector<LaunchPlan> Plans(const Variant& variant, const Gpu& gpu, std::string_view only);

// Returns the reason to give when `Plans` finds none.
std::string WhyNoPlan(const Variant& variant, const Gpu& gpu, std::string_view only);

// How many teams the GPU runs at once if each takes 1, 2, ... tiles; 0 if it cannot.
using Capacity = std::array<int, kMaxTiles>;

// Returns the capacity with one block on each multiprocessor.
Capacity GuessCapacity(const LaunchPlan& plan, const Gpu& gpu);

// Returns how often a team of this many tiles goes through all the steps, summed over the teams.
Index JobCount(int tiles, Index groups, Index batch);

// Returns how many tiles each team should take. The capacity for one tile must be above 0.
int BestTiles(const LaunchPlan& plan, const Capacity& capacity, Index groups, Index batch);

}  // namespace jaxrnn::cuda
