// Defines what the host and the kernels must agree on: a launch's plan, its layout in shared memory
// and its arguments. NVRTC reads this folder, so it includes no library.
//
// A sweep is one launch that runs one layer over all steps: forward for the values, tangent for
// their JVP, or adjoint for their VJP. The first two go onward in time. A group is a batch with its
// own weights.
//
// The batch is cut into tiles of 8 rows. A team of thread blocks carries a few tiles through all
// steps, and each of its blocks owns some hidden units and holds their weights on chip. A turn is
// one step of one tile. In it, the block's cell threads do the cell's arithmetic, and all its
// threads share the product with w_hh. Blocks exchange results in packets of 16 bytes.
#pragma once

#include "cell.h"

#ifdef __CUDACC__
#define JAXRNN_INLINE __forceinline__
#else
#define JAXRNN_INLINE inline
#endif

namespace jaxrnn::cuda {

using Index = long long;

enum class SweepKind { kForward, kTangent, kAdjoint };
// The types of the buffers and of the product; numbers.h has the table.
enum class Format { kBf16, kF16, kTf32, kF32 };
// How the blocks of a team hand each other a step's results.
enum class Route { kBlock, kCluster, kMemory };

constexpr int kWarp = 32, kWarps = 8, kThreads = kWarp * kWarps;  // of a block
constexpr int kTileRows = 8;      // batch rows in one tensor-core product
constexpr int kTileOutputs = 16;  // and the sums that it gives for each
constexpr int kMaxTiles = 4;      // tiles of rows that a team takes in turn, to hide its exchange
constexpr int kPacketBytes = 16;

template <typename T>
constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

// Returns the greatest width of any cell's z or `gates`, in multiples of H.
constexpr int MaxParts(int from = 0) {
  if (from == kCellCount) return 0;
  const CellTraits cell = TraitsOf(Cell(from));
  const int own = cell.gates > cell.saved ? cell.gates : cell.saved, rest = MaxParts(from + 1);
  return own > rest ? own : rest;
}
constexpr int kMaxParts = MaxParts();

// Returns whether the tangent and adjoint sweeps load a step's new state. A new h follows from the
// saved gates, if there are any.
constexpr bool ReadsNewState(CellTraits cell) { return cell.reads_c || !cell.saved; }

// Says which kernel a call needs. The steps and the batch are no part of it.
struct Variant {
  Cell cell;
  SweepKind kind;
  Format format;
  int hidden;
  unsigned absent = 0;  // a bit for each `Optional` buffer whose code can be left out
};

// Says how a sweep is spread over the GPU. Each block of a team owns `units` hidden units.
struct LaunchPlan {
  Variant variant;
  Route route;
  int units;      // a multiple of 8, up to 64
  int splits;     // how many warps share each sum
  int ahead;      // how many turns early a load from device memory starts
  int tiles = 1;  // of rows, which a team takes in turn
};

// The sizes and offsets that follow from a plan. Those in shared memory count packets.
struct Layout {
  constexpr explicit Layout(const LaunchPlan& plan) {
    const Variant& v = plan.variant;
    const CellTraits cell = TraitsOf(v.cell);
    const int gates = cell.gates;
    // Forward and tangent sweeps gather all of h in each block. The adjoint scatters partial sums
    // instead. product.h has both.
    const bool gathers = v.kind != SweepKind::kAdjoint;
    const bool narrow =
        v.format == Format::kBf16 || (v.format == Format::kF16 && v.kind == SweepKind::kForward);
    blocks = CeilDiv(v.hidden, plan.units);
    cell_threads = plan.units / 2 * kTileRows;
    per_packet = narrow ? 8 : 4;

    outputs = (gathers ? gates : blocks) * plan.units;
    depth = (gathers ? blocks : gates) * plan.units;
    warp_tiles = CeilDiv(CeilDiv(outputs, kTileOutputs), kWarps / plan.splits);
    warp_chunks = CeilDiv(CeilDiv(depth, 4 * per_packet), plan.splits);
    const int fragments = warp_tiles * warp_chunks, room = 16;  // half of a thread's registers
    held_fragments = fragments < room ? fragments : room;
    shared_fragments = fragments - held_fragments;

    const int operand = plan.splits * warp_chunks * kWarp;
    const int sums = plan.splits * outputs * kTileRows / 4;
    message = gathers ? depth / per_packet * kTileRows : sums;
    // The adjoint's pollers add as they go, so each keeps to one place in a part.
    const int part = plan.units * kTileRows / 4, most = gathers ? kThreads : kThreads / part * part;
    pollers = message < most ? message : most;
    inbox = gathers ? operand : plan.route == Route::kMemory ? pollers : sums;
    handoff = gathers ? sums : operand;
    const int terms = cell.has_q * gates + cell.state_parts();
    const int residuals = ReadsNewState(cell) + (cell.saved ? 1 + cell.saved : 0);
    streams = 1 + gates + (v.kind == SweepKind::kForward ? 0 : terms + residuals);

    weights_at = kMaxTiles;  // after two barriers for each tile
    handoffs_at = weights_at + 2 * shared_fragments * kThreads;
    feed_at = handoffs_at + 2 * handoff;
    inbox_at = feed_at + plan.ahead * streams * cell_threads / 2;
    tiles_at = inbox_at + (plan.route == Route::kMemory ? inbox : 0);
    per_tile = cell_threads + (plan.route == Route::kMemory ? 0 : 2 * inbox);
    mailbox = plan.route != Route::kMemory ? 0 : gathers ? message : blocks * message;
  }

  constexpr int SharedBytes(int tiles) const {
    return kPacketBytes * (tiles_at + tiles * per_tile);
  }

  int blocks = 0;
  int cell_threads = 0;  // each has two units of one row; the other threads only multiply
  int per_packet = 0;    // numbers of the product's operand type

  // A block's matrix is [outputs, depth]. A warp has some tiles of its outputs and some chunks of
  // its depth, four packets each. A fragment is one chunk of one tile.
  int outputs = 0, depth = 0, warp_tiles = 0, warp_chunks = 0;
  int held_fragments = 0, shared_fragments = 0;  // in registers, and in shared memory

  int message = 0;  // what a block receives for a tile at each step
  int pollers = 0;  // threads that fetch it from device memory
  int inbox = 0;    // a message as it lies in shared memory
  int handoff = 0;  // what passes between the cell and the product inside a block
  int mailbox = 0;  // one message for all the blocks of a team, in device memory
  int streams = 0;  // pairs of numbers that a cell thread loads at each step

  // The offsets of the parts of shared memory, in order, and the size of each tile's part.
  int weights_at = 0, handoffs_at = 0, feed_at = 0, inbox_at = 0, tiles_at = 0, per_tile = 0;
};

// A sweep's operands or its results. An absent one is null.
struct Buffers {
  void *z, *q, *gates, *h, *c;
  void *h_edge, *c_edge;  // the states before the sweep's first step, or after its last
  void *b_z, *b_q;        // as results, [groups, batch, N]: partial sums to add over the rows
};

// Maps a group to its entry of a parameter that groups may share. The parameter has `count`
// entries. Each serves `run` groups in a row, and then they repeat.
struct Entries {
  Index run, count;
  constexpr Index Of(Index group) const { return group / run % count; }
};

// The argument of a sweep's kernel: its buffers and its sizes.
struct Arguments {
  void *w_hh, *flags;
  // For the linear sweeps: the saved gates, and the state that the cell reads with its first value.
  void *gates, *states, *first_state;
  Buffers in, out;
  void* mailboxes;  // for the memory route; the launcher sets all their bits first
  Entries w_hh_entries, b_z_entries, b_q_entries;
  Index groups, batch;
  int steps, reverse;
};

// The optional buffers that cost instructions at every step.
enum Optional { kInZ, kInQ, kInH, kInC, kOutZ, kOutQ, kOutH, kOutC, kOutGates, kFlags };

template <typename Visit>
constexpr void ForEachOptional(Arguments& a, Visit visit) {
  visit(kInZ, a.in.z), visit(kInQ, a.in.q), visit(kInH, a.in.h), visit(kInC, a.in.c);
  visit(kOutZ, a.out.z), visit(kOutQ, a.out.q), visit(kOutH, a.out.h), visit(kOutC, a.out.c);
  visit(kOutGates, a.out.gates), visit(kFlags, a.flags);
}

// The argument of the kernel in single_step.h. Among the residuals, h and c are the new states'
// cotangents.
struct StepArguments {
  struct {
    void *z, *q, *previous, *h, *c;
  } residuals, tangents, results;
  Index rows, hidden;
};

}  // namespace jaxrnn::cuda
