// The kernel for one step of a cell, or for a derivative of it. ffi/step_buffers.h lists the
// buffers. Whoever compiles this file defines `kCell`, `kLinear` and `kFormat`.
#pragma once

#include "cuda/kernels/cells.h"
#include "cuda/kernels/numbers.h"

namespace jaxrnn::cuda {

// A number with its tangent. Running the cell's adjoint on these also gives the adjoint's
// derivative, which is the second-order term.
struct Dual {
  Dual() = default;
  JAXRNN_INLINE Dual(float value, float tangent = 0) : value(value), tangent(tangent) {}

  float value, tangent;
};

JAXRNN_INLINE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
JAXRNN_INLINE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
JAXRNN_INLINE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.value * b.tangent + a.tangent * b.value};
}

JAXRNN_INLINE Dual Sigmoid(Dual x) {
  const float y = Activations<false>::Sigmoid(x.value);
  return {y, SigmoidSlope(y) * x.tangent};
}
JAXRNN_INLINE Dual Tanh(Dual x) {
  const float y = Activations<false>::Tanh(x.value);
  return {y, TanhSlope(y) * x.tangent};
}
JAXRNN_INLINE Dual IfPositive(Dual x, Dual a, Dual b) { return x.value > 0 ? a : b; }
JAXRNN_INLINE Dual Clamped(Dual x) { return x; }  // a single step saves nothing

// Reads and writes one unit of one row, in buffers [rows, parts, H].
struct Element {
  using Type = TypesOf<kFormat, SweepKind::kForward>::Value;

  JAXRNN_INLINE Dual Read(const void* values, const void* tangents, int parts = 1,
                          int part = 0) const {
    const auto read = [&](const void* buffer) {
      const auto* from = static_cast<const Type::Single*>(buffer);
      return buffer ? Type::Widen(Load<Type::Single>(from + At(parts, part))) : 0;
    };
    return {read(values), kLinear ? read(tangents) : 0};
  }

  JAXRNN_INLINE void Write(void* buffer, Dual x, int parts = 1, int part = 0) const {
    if (!buffer) return;
    Store(static_cast<Type::Single*>(buffer) + At(parts, part),
          Type::Narrow(kLinear ? x.tangent : x.value));
  }

  JAXRNN_INLINE Index At(int parts, int part) const { return (row * parts + part) * hidden + unit; }

  Index row, unit, hidden;
};

// Computes all the results for one unit. Every read precedes every write, since a result may be the
// memory of an operand.
JAXRNN_INLINE void StepElement(const StepArguments& a, const Element& at) {
  using CellAlgebra = Algebra<kCell, Dual>;
  constexpr CellTraits kTraits = TraitsOf(kCell);
  constexpr int kGates = kTraits.gates;
  Terms<Dual> step{}, pulled{};
  Residuals<Dual> residuals;
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    step.z[gate] = at.Read(a.residuals.z, a.tangents.z, kGates, gate);
    if (kTraits.has_q) step.q[gate] = at.Read(a.residuals.q, a.tangents.q, kGates, gate);
  }
  (kTraits.reads_c ? step.c : step.h) = residuals.previous_state =
      at.Read(a.residuals.previous, a.tangents.previous);
  if (kLinear)
    pulled.h = at.Read(a.residuals.h, a.tangents.h),
    pulled.c = at.Read(a.residuals.c, a.tangents.c);

  CellAlgebra::Forward(step, residuals.gates);
  at.Write(a.results.h, step.h);
  at.Write(a.results.c, step.c);
  if (!kLinear) return;

  residuals.state = kTraits.reads_c ? step.c : step.h;
  CellAlgebra::Adjoint(CellAlgebra::Linearise(residuals), pulled);
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    at.Write(a.results.z, pulled.z[gate], kGates, gate);
    if (kTraits.has_q) at.Write(a.results.q, pulled.q[gate], kGates, gate);
  }
  at.Write(a.results.previous, kTraits.reads_c ? pulled.c : pulled.h);
}

JAXRNN_KERNEL(kThreads) jaxrnn_kernel(const StepArguments a) {
  const Index stride = Index{BlockCount()} * kThreads;
  for (Index i = Index{BlockIndex()} * kThreads + ThreadIndex(); i < a.rows * a.hidden;
       i += stride) {
    StepElement(a, {i / a.hidden, i % a.hidden, a.hidden});
  }
}

}  // namespace jaxrnn::cuda
