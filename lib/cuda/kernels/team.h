// Turns the launch plan into constants, and gives each thread its place in it. plan.h defines the
// terms. Whoever compiles a sweep defines `kPlan`.
#pragma once

#include "cuda/kernels/cells.h"
#include "cuda/kernels/numbers.h"

namespace jaxrnn::cuda {

constexpr Layout kLayout(kPlan);
constexpr Cell kCell = kPlan.variant.cell;
constexpr CellTraits kTraits = TraitsOf(kCell);
constexpr SweepKind kKind = kPlan.variant.kind;
constexpr Route kRoute = kPlan.route;
constexpr int kHidden = kPlan.variant.hidden, kUnits = kPlan.units, kGates = kTraits.gates;
constexpr int kTileCount = kPlan.tiles;
constexpr bool kOnward = kKind != SweepKind::kAdjoint;

using Types = TypesOf<kPlan.variant.format, kKind>;
using Operand = Types::Operand;
static_assert(kLayout.per_packet * sizeof(Operand::Single) == kPacketBytes);

using Math = Activations<kPlan.variant.format == Format::kBf16>;
JAXRNN_INLINE Pair Sigmoid(Pair x) { return {Math::Sigmoid(x.low), Math::Sigmoid(x.high)}; }
JAXRNN_INLINE Pair Tanh(Pair x) { return {Math::Tanh(x.low), Math::Tanh(x.high)}; }
JAXRNN_INLINE Pair Clamped(Pair pair) {
  if (sizeof(Types::Gate::Single) == 4) return pair;
  const auto in_f16 = [](float x) { return x > 65504 ? 65504 : x < -65504 ? -65504 : x; };
  return {in_f16(pair.low), in_f16(pair.high)};
}
using CellAlgebra = Algebra<kCell, Pair>;

JAXRNN_INLINE int Lane() { return unsigned(ThreadIndex()) % kWarp; }
JAXRNN_INLINE int Warp() { return unsigned(ThreadIndex()) / kWarp; }
// These return this block's index within its team, the team's index, and the number of teams.
JAXRNN_INLINE int Rank() { return unsigned(BlockIndex()) % kLayout.blocks; }
JAXRNN_INLINE int Team() { return unsigned(BlockIndex()) / kLayout.blocks; }
JAXRNN_INLINE int TeamCount() { return unsigned(BlockCount()) / kLayout.blocks; }

// Returns whether this thread runs the cell. The answer is the same for a whole warp.
JAXRNN_INLINE bool IsCellThread() {
  return kLayout.cell_threads == kThreads || ThreadIndex() < kLayout.cell_threads;
}

// These return a cell thread's row, and the first of its two units. A warp has runs of units from
// two rows, so its loads and stores fill whole sectors.
JAXRNN_INLINE int RowInTile() { return unsigned(ThreadIndex()) / kUnits * 2 + (ThreadIndex() & 1); }
JAXRNN_INLINE int UnitInBlock() { return unsigned(ThreadIndex()) % kUnits & ~1; }
JAXRNN_INLINE int Unit() { return Rank() * kUnits + UnitInBlock(); }

// Returns a tile's part of shared memory, which holds the cell threads' states and then any
// inboxes.
JAXRNN_INLINE Packet* TileMemory(int tile) {
  return SharedMemory() + kLayout.tiles_at + tile * kLayout.per_tile;
}

}  // namespace jaxrnn::cuda
