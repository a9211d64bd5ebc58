// Which launch serves a sweep on a GPU. Plain arithmetic, so that it is tested without one.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/kernels/plan.h"

namespace jaxrnn::cuda {

constexpr int kMaxHidden = 1024;

// In the order of the enumerations.
constexpr std::array<std::string_view, 3> kKindNames = {"forward", "tangent", "adjoint"};
constexpr std::array<std::string_view, 4> kFormatNames = {"bf16", "f16", "tf32", "f32"};
constexpr std::array<std::string_view, 3> kRouteNames = {"block", "cluster", "memory"};

struct Gpu {
  int architecture;  // 90 for compute capability 9.0
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  bool cooperative;  // whether it can launch blocks that are sure to run together
};

// Why kernels/cells.h cannot serve the cell, or nothing.
std::string WhyNoKernels(Cell cell);

// Such as "cluster:32", with the units of a block.
std::string NameOf(const Plan& plan);

// Every plan that fits, the fastest first. A non-empty `only` is a plan's name, or a route's.
std::vector<Plan> Plans(const Variant& variant, const Gpu& gpu, std::string_view only);

// Why there is no such plan.
std::string WhyNoPlan(const Variant& variant, const Gpu& gpu, std::string_view only);

// How many teams the GPU runs at once if each takes 1, 2, ... tiles; 0 if it cannot.
using Capacity = std::array<int, kMaxTiles>;

// The capacity with one block on each multiprocessor.
Capacity GuessCapacity(const Plan& plan, const Gpu& gpu);

// How often a team of this many tiles goes through all the steps, summed over the teams.
Index JobCount(int tiles, Index groups, Index batch);

// The tiles for each team. Needs room for teams of one tile.
int BestTiles(const Plan& plan, const Capacity& capacity, Index groups, Index batch);

}  // namespace jaxrnn::cuda
