// The work of a cell thread at one step of each sweep. plan.h defines the terms.
//
// Each sweep has a class. Its `Prepare` does what need not wait for the product with w_hh, `Take`
// does the rest, and `Close` ends a job.
#pragma once

#include "cuda/kernels/buffers.h"

namespace jaxrnn::cuda {

// The state that a cell thread carries from step to step, or its tangent or cotangent.
struct alignas(kPacketBytes) State {
  Pair h, c;
};

struct Outputs {
  Terms<Pair> terms;
  Pair gates[kMaxParts];
  Pair operand[kMaxParts];  // of the next product
};

// Returns the pre-activations that the product with w_hh is added to.
JAXRNN_INLINE Pair* Recurrent(Terms<Pair>& terms) { return kTraits.has_q ? terms.q : terms.z; }

JAXRNN_INLINE void AddSums(Terms<Pair>& to, const Terms<Pair>& terms) {
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    to.z[gate] = to.z[gate] + terms.z[gate];
    if (kTraits.has_q) to.q[gate] = to.q[gate] + terms.q[gate];
  }
}

JAXRNN_INLINE void ZeroSumsIf(bool zero, Terms<Pair>& terms) {
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    terms.z[gate] = ZeroIf(zero, terms.z[gate]);
    terms.q[gate] = ZeroIf(zero, terms.q[gate]);
  }
}

// Returns the pre-activations and previous states of a forward or tangent step, after any reset.
JAXRNN_INLINE Terms<Pair> Enter(Terms<Pair> terms, const Pair (&product)[kMaxParts], State state,
                                int flags) {
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    Recurrent(terms)[gate] = Recurrent(terms)[gate] + ZeroIf(flags & kReset, product[gate]);
  }
  terms.h = ZeroIf(flags & kReset, state.h);
  terms.c = ZeroIf(flags & kReset, state.c);
  return terms;
}

class ForwardStep {
 public:
  JAXRNN_INLINE ForwardStep(const Arguments& a, const Job& job) {
    if (!job.Has(0)) return;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      biases_.z[gate] = LoadFloats(a.in.b_z, a.b_z_entries.Of(job.group()), kGates, gate);
      if (kTraits.has_q)
        biases_.q[gate] = LoadFloats(a.in.b_q, a.b_q_entries.Of(job.group()), kGates, gate);
    }
  }

  JAXRNN_INLINE void Prepare(Inputs& in) const { AddSums(in.terms, biases_); }

  JAXRNN_INLINE Outputs Take(const Inputs& in, const Pair (&product)[kMaxParts], State& state) {
    Outputs out{};
    out.terms = Enter(in.terms, product, state, in.flags);
    CellAlgebra::Forward(out.terms, out.gates);
    if (!(in.flags & kSkip)) state = {out.terms.h, out.terms.c};
    out.terms.h = out.operand[0] = state.h;
    out.terms.c = state.c;
#pragma unroll
    for (Pair& gate : out.gates) gate = ZeroIf(in.flags & kSkip, gate);
    return out;
  }

  JAXRNN_INLINE void Close(const Arguments&, const Job&) const {}

 private:
  Terms<Pair> biases_{};
};

// The `Prepare` that the tangent and adjoint steps share.
struct LinearStep {
  JAXRNN_INLINE void Prepare(Inputs& in) const {
    in.residuals.previous_state = ZeroIf(in.flags & kReset, in.residuals.previous_state);
    in.slopes = CellAlgebra::Linearise(in.residuals);
  }
};

struct TangentStep : LinearStep {
  JAXRNN_INLINE TangentStep(const Arguments&, const Job&) {}

  JAXRNN_INLINE Outputs Take(const Inputs& in, const Pair (&product)[kMaxParts], State& state) {
    Outputs out{};
    out.terms = Enter(in.terms, product, state, in.flags);
    CellAlgebra::Tangent(in.slopes, out.terms);
    if (!(in.flags & kSkip)) state = {out.terms.h, out.terms.c};
    out.terms.h = out.operand[0] = state.h = state.h + in.terms.h;
    out.terms.c = state.c = state.c + in.terms.c;
    ZeroSumsIf(in.flags & kSkip, out.terms);
    return out;
  }

  JAXRNN_INLINE void Close(const Arguments&, const Job&) const {}
};

class AdjointStep : public LinearStep {
 public:
  JAXRNN_INLINE AdjointStep(const Arguments&, const Job&) {}

  // On entry and on return, `state` lacks the part of dh that comes through the product.
  JAXRNN_INLINE Outputs Take(const Inputs& in, const Pair (&product)[kMaxParts], State& state) {
    Outputs out{};
    const State whole = {state.h + in.terms.h + product[0], state.c + in.terms.c};
    out.terms.h = whole.h, out.terms.c = whole.c;
    CellAlgebra::Adjoint(in.slopes, out.terms);
    state = {ZeroIf(in.flags & kReset, out.terms.h), ZeroIf(in.flags & kReset, out.terms.c)};
    if (in.flags & kSkip) state = whole;
    out.terms.h = whole.h, out.terms.c = whole.c;
    AddSums(out.terms, in.terms);
    ZeroSumsIf(in.flags & kSkip, out.terms);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      out.operand[gate] = ZeroIf(in.flags & kReset, Recurrent(out.terms)[gate]);
    }
    if (kTileCount == 1 || !in.is_padding) AddSums(biases_, out.terms);
    return out;
  }

  // Stores the biases' cotangents. The first tile's rows get the sums for all the tiles.
  JAXRNN_INLINE void Close(const Arguments& a, const Job& job) {
#pragma unroll 1
    for (int tile = 0; tile < kTileCount && job.Has(tile); ++tile) {
      StoreParts<F32, kGates>(a.out.b_z, job.EdgeRow(tile), biases_.z);
      if (kTraits.has_q) StoreParts<F32, kGates>(a.out.b_q, job.EdgeRow(tile), biases_.q);
      ZeroSumsIf(true, biases_);
    }
  }

 private:
  Terms<Pair> biases_{};
};

using SweepStep = Choose<kKind == SweepKind::kForward, ForwardStep,
                         Choose<kKind == SweepKind::kTangent, TangentStep, AdjointStep>>;

// Stores one turn's results in those of the sequences that are present.
JAXRNN_INLINE void StoreOutputs(const Buffers& to, Index row, const Outputs& out) {
  StoreParts<Types::Term, 1>(to.h, row, &out.terms.h);
  if (kTraits.has_c) StoreParts<F32, 1>(to.c, row, &out.terms.c);
  if (kKind == SweepKind::kForward) {
    StoreParts<Types::Gate, kTraits.saved>(to.gates, row, out.gates);
  } else {
    StoreParts<Types::Term, kGates>(to.z, row, out.terms.z);
    if (kTraits.has_q) StoreParts<Types::Term, kGates>(to.q, row, out.terms.q);
  }
}

}  // namespace jaxrnn::cuda
