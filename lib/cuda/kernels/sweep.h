// The kernel for every sweep and cell. It loads the weights, and then at each step multiplies, runs
// the cell and exchanges the results. plan.h defines the terms.
#pragma once

#include "cuda/kernels/product.h"
#include "cuda/kernels/steps.h"

namespace jaxrnn::cuda {

using TeamProduct = Choose<kOnward, Gather, Scatter>;

// Holds a cell thread's state for each tile. Registers cannot be indexed, so with several tiles the
// states lie in shared memory.
class States {
 public:
  JAXRNN_INLINE State& operator[](int tile) {
    return kTileCount == 1 ? only_ : reinterpret_cast<State*>(TileMemory(tile))[ThreadIndex()];
  }

 private:
  State only_{};
};

// Carries one job's rows through all steps. A forward or tangent step starts from a product, and an
// adjoint step ends in one. Either way a job sends `steps` messages for each tile, numbered from
// `first`.
JAXRNN_INLINE void RunJob(const Arguments& a, const Job& job, unsigned first,
                          TeamProduct& product) {
  Feed feed(a, job);
  SweepStep step(a, job);
  States states;
  product.matrix.LoadGroup(a, job.group());

#pragma unroll 1
  for (int tile = 0; tile < kTileCount; ++tile) {
    State state{};
    if (job.Has(tile)) {
      state = {LoadFloats(a.in.h_edge, job.EdgeRow(tile)),
               LoadFloats(a.in.c_edge, job.EdgeRow(tile))};
    }
    if (IsCellThread()) states[tile] = state;
    if (kOnward) product.Begin({tile, first}, {state.h});
  }

  for (Turn turn = job.FirstTurn(); turn.step < a.steps; turn = job.After(turn)) {
    const unsigned next = first + turn.step + kOnward;
    Inputs inputs;
    State state;
    if (IsCellThread()) {
      inputs = feed.Read(turn), state = states[turn.tile];
      step.Prepare(inputs);
    }
    Pair sums[kMaxParts] = {};
    if (kOnward || turn.step > 0) product.Finish({turn.tile, next - 1}, sums);
    Outputs outputs;
    if (IsCellThread()) outputs = step.Take(inputs, sums, state);
    if (!kOnward || turn.step + 1 < a.steps) product.Begin({turn.tile, next}, outputs.operand);
    // The traffic to device memory overlaps the exchange.
    if (!IsCellThread()) continue;
    states[turn.tile] = state;
    if (job.Has(turn.tile)) StoreOutputs(a.out, turn.row, outputs);
    feed.Fetch();
  }

#pragma unroll 1
  for (int tile = 0; tile < kTileCount; ++tile) {
    Pair sums[kMaxParts] = {};
    if (!kOnward) {
      product.Finish({tile, first + a.steps - 1}, sums);
      SyncBlock();  // in place of the one in `Begin`
    }
    if (!job.Has(tile)) continue;
    const State state = {states[tile].h + sums[0], states[tile].c};
    StoreParts<F32, 1>(a.out.h_edge, job.EdgeRow(tile), &state.h);
    if (kTraits.has_c) StoreParts<F32, 1>(a.out.c_edge, job.EdgeRow(tile), &state.c);
  }
  step.Close(a, job);
}

JAXRNN_KERNEL(kThreads) jaxrnn_kernel(Arguments a) {
  // Telling the compiler which buffers are present removes their tests from the loop.
  ForEachOptional(a, [](int bit, void*& buffer) {
    if (kPlan.variant.absent >> bit & 1) {
      buffer = nullptr;
    } else {
      Assume(buffer != nullptr);
    }
  });
  if (kKind != SweepKind::kForward)
    Assume(a.states != nullptr && (!kTraits.saved || a.gates != nullptr));
  // Padding is read as these zeros.
  const int end = kLayout.tiles_at + kTileCount * kLayout.per_tile;
#pragma unroll 1
  for (int i = kLayout.handoffs_at + ThreadIndex(); i < end; i += kThreads) {
    SharedMemory()[i] = {};
  }
  TeamProduct product(a);
  unsigned messages = 0;
  for (Index job = Team(); job < Job::Count(a); job += TeamCount()) {
    RunJob(a, Job(a, job), messages, product);
    messages += a.steps;
  }
  product.exchange.Close();
}

}  // namespace jaxrnn::cuda
