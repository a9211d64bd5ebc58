// The plan as constants, and a thread's place in it. Whoever compiles a sweep defines `kPlan`.
#pragma once

#include "cuda/kernels/numbers.h"

namespace jaxrnn::cuda {

constexpr Layout kLayout(kPlan);
constexpr Cell kCell = kPlan.variant.cell;
constexpr Kind kKind = kPlan.variant.kind;
constexpr Route kRoute = kPlan.route;
constexpr int kHidden = kPlan.variant.hidden, kUnits = kPlan.units, kGates = GateCount(kCell);
constexpr int kTileCount = kPlan.tiles;
constexpr bool kOnward = kKind != Kind::kAdjoint;

using Types = TypesOf<kPlan.variant.format, kKind>;
using Operand = Types::Operand;
static_assert(kLayout.per_packet * sizeof(Operand::Single) == kPacketBytes);

JAXRNN_INLINE int Lane() { return unsigned(ThreadIndex()) % kWarp; }
JAXRNN_INLINE int Warp() { return unsigned(ThreadIndex()) / kWarp; }
JAXRNN_INLINE int Rank() { return unsigned(BlockIndex()) % kLayout.blocks; }
JAXRNN_INLINE int Team() { return unsigned(BlockIndex()) / kLayout.blocks; }
JAXRNN_INLINE int TeamCount() { return unsigned(BlockCount()) / kLayout.blocks; }

// The same for a whole warp.
JAXRNN_INLINE bool IsCellThread() {
  return kLayout.cell_threads == kThreads || ThreadIndex() < kLayout.cell_threads;
}

// A warp has runs of units from two rows, so its loads and stores fill whole sectors.
JAXRNN_INLINE int RowInTile() { return unsigned(ThreadIndex()) / kUnits * 2 + (ThreadIndex() & 1); }
JAXRNN_INLINE int UnitInBlock() { return unsigned(ThreadIndex()) % kUnits & ~1; }
JAXRNN_INLINE int Unit() { return Rank() * kUnits + UnitInBlock(); }

// A tile's part of shared memory: the cell threads' states, then any inboxes.
JAXRNN_INLINE Packet* TileMemory(int tile) {
  return SharedMemory() + kLayout.tiles_at + tile * kLayout.per_tile;
}

}  // namespace jaxrnn::cuda
