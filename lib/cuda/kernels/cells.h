// The arithmetic of each cell's step, of its tangent (JVP) and of its adjoint (VJP). Besides its
// row in cell.h, a cell needs only a specialisation of `Algebra` here. One that has none is
// unsupported on this back end.
//
// `T` is a pair of floats in a sweep, and a number with its tangent in a single step. It has +, -
// and *, is made from a float, and takes these functions:
//
//   Sigmoid(x), Tanh(x)
//   IfPositive(x, a, b)   a where x > 0, and otherwise b
//   Clamped(x)            for a saved value with no bound: it stays finite in the type of `gates`
#pragma once

#include "cuda/kernels/plan.h"

namespace jaxrnn::cuda {

// The values that a step updates in place: the pre-activations and the states, or their tangents or
// cotangents. Unless the cell `has_q`, z holds z + q.
template <typename T>
struct Terms {
  T z[kMaxParts], q[kMaxParts], h, c;
};

// The saved values at which a step is linearised. The states are c if the cell `reads_c`, and
// otherwise h. A cell that saves `gates` gets its previous state, and `ReadsNewState` says which
// cells get the new one.
template <typename T>
struct Residuals {
  T gates[kMaxParts], state, previous_state;
};

// The partial derivatives of a step of an LSTM or a GRU. `Linearise` computes them ahead of the
// step's product, and `Tangent` and `Adjoint` apply them. A simpler cell passes one number instead.
template <typename T>
struct Slopes {
  T sum[kMaxParts];  // with respect to each gate's pre-activation
  T kept;            // with respect to the previous state
  T inner;           // of an LSTM's h with respect to c, or of a GRU's n-sum to q_n
};

template <typename T>
JAXRNN_INLINE T SigmoidSlope(T y) {
  return y * (1.f - y);
}

template <typename T>
JAXRNN_INLINE T TanhSlope(T y) {
  return (1.f - y) * (1.f + y);
}

struct NoAlgebra {};

template <Cell kCell, typename T>
struct Algebra : NoAlgebra {};

template <typename T>
struct Algebra<Cell::kLstm, T> {
  static JAXRNN_INLINE void Forward(Terms<T>& s, T* gates) {
    const T i = gates[0] = Sigmoid(s.z[0]), f = gates[1] = Sigmoid(s.z[1]);
    const T g = gates[2] = Tanh(s.z[2]), o = gates[3] = Sigmoid(s.z[3]);
    s.c = f * s.c + i * g;
    s.h = o * Tanh(s.c);
  }

  static JAXRNN_INLINE Slopes<T> Linearise(const Residuals<T>& v) {
    const T i = v.gates[0], f = v.gates[1], g = v.gates[2], o = v.gates[3];
    const T squashed = Tanh(v.state);
    return {{g * SigmoidSlope(i), v.previous_state * SigmoidSlope(f), i * TanhSlope(g),
             squashed * SigmoidSlope(o)},
            f,
            o * TanhSlope(squashed)};
  }

  static JAXRNN_INLINE void Tangent(const Slopes<T>& k, Terms<T>& d) {
    d.c = k.kept * d.c + k.sum[0] * d.z[0] + k.sum[1] * d.z[1] + k.sum[2] * d.z[2];
    d.h = k.sum[3] * d.z[3] + k.inner * d.c;
  }

  static JAXRNN_INLINE void Adjoint(const Slopes<T>& k, Terms<T>& d) {
    const T dc = d.c + k.inner * d.h;
    d = {{k.sum[0] * dc, k.sum[1] * dc, k.sum[2] * dc, k.sum[3] * d.h}, {}, 0.f, k.kept * dc};
  }
};

template <typename T>
struct Algebra<Cell::kGru, T> {
  static JAXRNN_INLINE void Forward(Terms<T>& s, T* gates) {
    const T r = gates[0] = Sigmoid(s.z[0] + s.q[0]), u = gates[1] = Sigmoid(s.z[1] + s.q[1]);
    const T n = gates[2] = Tanh(s.z[2] + r * s.q[2]);
    gates[3] = Clamped(s.q[2]);  // infinity would make its zero slope a NaN
    s.h = (1.f - u) * n + u * s.h;
  }

  // The first slope is that of n's pre-activation with respect to r's. The others are slopes of h.
  static JAXRNN_INLINE Slopes<T> Linearise(const Residuals<T>& v) {
    const T r = v.gates[0], u = v.gates[1], n = v.gates[2], q_n = v.gates[3];
    return {
        {q_n * SigmoidSlope(r), (v.previous_state - n) * SigmoidSlope(u), (1.f - u) * TanhSlope(n)},
        u,
        r};
  }

  static JAXRNN_INLINE void Tangent(const Slopes<T>& k, Terms<T>& d) {
    const T sum_n = d.z[2] + k.inner * d.q[2] + k.sum[0] * (d.z[0] + d.q[0]);
    d.h = k.kept * d.h + k.sum[1] * (d.z[1] + d.q[1]) + k.sum[2] * sum_n;
  }

  static JAXRNN_INLINE void Adjoint(const Slopes<T>& k, Terms<T>& d) {
    const T n = k.sum[2] * d.h, u = k.sum[1] * d.h, r = k.sum[0] * n;
    d = {{r, u, n}, {r, u, k.inner * n}, k.kept * d.h, 0.f};
  }
};

template <typename T>
struct Algebra<Cell::kTanh, T> {
  static JAXRNN_INLINE void Forward(Terms<T>& s, T*) { s.h = Tanh(s.z[0]); }
  static JAXRNN_INLINE T Linearise(const Residuals<T>& v) { return TanhSlope(v.state); }
  static JAXRNN_INLINE void Tangent(T slope, Terms<T>& d) { d.h = slope * d.z[0]; }
  static JAXRNN_INLINE void Adjoint(T slope, Terms<T>& d) { d = {{slope * d.h}, {}, 0.f, 0.f}; }
};

// Selects keep a NaN in the value, and keep it out of a derivative whose slope is zero.
template <typename T>
struct Algebra<Cell::kRelu, T> {
  static JAXRNN_INLINE void Forward(Terms<T>& s, T*) {
    s.h = IfPositive(0.f - s.z[0], 0.f, s.z[0]);
  }
  static JAXRNN_INLINE T Linearise(const Residuals<T>& v) { return v.state; }
  static JAXRNN_INLINE void Tangent(T h, Terms<T>& d) { d.h = IfPositive(h, d.z[0], 0.f); }
  static JAXRNN_INLINE void Adjoint(T h, Terms<T>& d) {
    d = {{IfPositive(h, d.h, 0.f)}, {}, 0.f, 0.f};
  }
};

}  // namespace jaxrnn::cuda
