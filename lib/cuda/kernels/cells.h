// Each cell's step and its two linearisations.
#pragma once

#include "cuda/kernels/numbers.h"

namespace jaxrnn::cuda {

// What a step maps, in place: the sums and the states, or their tangents or cotangents.
template <typename T>
struct Terms {
  T z[4], q[4], h, c;
};

// What fixes a step's linearisation. The states are an LSTM's c, and another cell's h.
template <typename T>
struct Residuals {
  T gates[4], state, previous_state;
};

// The coefficients of the linearisation, which need not wait for the step's product.
template <typename T>
struct Slopes {
  T sum[4];  // of each gate's sum
  T kept;    // of the previous state
  T inner;   // of an LSTM's h in c, and of a GRU's n-sum in q_n
};

template <typename T>
JAXRNN_INLINE T SigmoidSlope(T y) {
  return y * (1.f - y);
}

template <typename T>
JAXRNN_INLINE T TanhSlope(T y) {
  return (1.f - y) * (1.f + y);
}

template <Cell kCell, typename Math>
struct Algebra;

template <typename Math>
struct Algebra<Cell::kLstm, Math> {
  template <typename T>
  static JAXRNN_INLINE void Forward(Terms<T>& s, T (&gates)[4]) {
    const T i = gates[0] = Math::Sigmoid(s.z[0]), f = gates[1] = Math::Sigmoid(s.z[1]);
    const T g = gates[2] = Math::Tanh(s.z[2]), o = gates[3] = Math::Sigmoid(s.z[3]);
    s.c = f * s.c + i * g;
    s.h = o * Math::Tanh(s.c);
  }

  template <typename T>
  static JAXRNN_INLINE Slopes<T> Linearise(const Residuals<T>& v) {
    const T i = v.gates[0], f = v.gates[1], g = v.gates[2], o = v.gates[3];
    const T squashed = Math::Tanh(v.state);
    return {{g * SigmoidSlope(i), v.previous_state * SigmoidSlope(f), i * TanhSlope(g),
             squashed * SigmoidSlope(o)},
            f,
            o * TanhSlope(squashed)};
  }

  template <typename T>
  static JAXRNN_INLINE void Tangent(const Slopes<T>& k, Terms<T>& d) {
    d.c = k.kept * d.c + k.sum[0] * d.z[0] + k.sum[1] * d.z[1] + k.sum[2] * d.z[2];
    d.h = k.sum[3] * d.z[3] + k.inner * d.c;
  }

  template <typename T>
  static JAXRNN_INLINE void Adjoint(const Slopes<T>& k, Terms<T>& d) {
    const T dc = d.c + k.inner * d.h;
    d = {{k.sum[0] * dc, k.sum[1] * dc, k.sum[2] * dc, k.sum[3] * d.h}, {}, 0.f, k.kept * dc};
  }
};

template <typename Math>
struct Algebra<Cell::kGru, Math> {
  template <typename T>
  static JAXRNN_INLINE void Forward(Terms<T>& s, T (&gates)[4]) {
    const T r = gates[0] = Math::Sigmoid(s.z[0] + s.q[0]);
    const T u = gates[1] = Math::Sigmoid(s.z[1] + s.q[1]);
    const T n = gates[2] = Math::Tanh(s.z[2] + r * s.q[2]);
    gates[3] = s.q[2];
    s.h = (1.f - u) * n + u * s.h;
  }

  // The slope of r's sum is in n's sum, and the others are in h.
  template <typename T>
  static JAXRNN_INLINE Slopes<T> Linearise(const Residuals<T>& v) {
    const T r = v.gates[0], u = v.gates[1], n = v.gates[2], q_n = v.gates[3];
    return {
        {q_n * SigmoidSlope(r), (v.previous_state - n) * SigmoidSlope(u), (1.f - u) * TanhSlope(n)},
        u,
        r};
  }

  template <typename T>
  static JAXRNN_INLINE void Tangent(const Slopes<T>& k, Terms<T>& d) {
    const T sum_n = d.z[2] + k.inner * d.q[2] + k.sum[0] * (d.z[0] + d.q[0]);
    d.h = k.kept * d.h + k.sum[1] * (d.z[1] + d.q[1]) + k.sum[2] * sum_n;
  }

  template <typename T>
  static JAXRNN_INLINE void Adjoint(const Slopes<T>& k, Terms<T>& d) {
    const T n = k.sum[2] * d.h, u = k.sum[1] * d.h, r = k.sum[0] * n;
    d = {{r, u, n}, {r, u, k.inner * n}, k.kept * d.h, 0.f};
  }
};

// A cell of one gate, whose slope follows from h.
template <typename Unit>
struct Simple {
  static JAXRNN_INLINE void Forward(Terms<Pair>& s, Pair (&)[4]) { s.h = Unit::Value(s.z[0]); }

  static JAXRNN_INLINE Slopes<Pair> Linearise(const Residuals<Pair>& v) {
    return {{Unit::Slope(v.state)}, 0.f, 0.f};
  }

  static JAXRNN_INLINE void Tangent(const Slopes<Pair>& k, Terms<Pair>& d) {
    d.h = Unit::Times(k.sum[0], d.z[0]);
  }

  static JAXRNN_INLINE void Adjoint(const Slopes<Pair>& k, Terms<Pair>& d) {
    d = {{Unit::Times(k.sum[0], d.h)}, {}, 0.f, 0.f};
  }
};

template <typename Math>
struct Algebra<Cell::kTanh, Math> : Simple<Algebra<Cell::kTanh, Math>> {
  static JAXRNN_INLINE Pair Value(Pair z) { return Math::Tanh(z); }
  static JAXRNN_INLINE Pair Slope(Pair h) { return TanhSlope(h); }
  static JAXRNN_INLINE Pair Times(Pair slope, Pair d) { return slope * d; }
};

// Selects keep a NaN in the value, and keep it out of a derivative whose slope is zero.
template <typename Math>
struct Algebra<Cell::kRelu, Math> : Simple<Algebra<Cell::kRelu, Math>> {
  static JAXRNN_INLINE Pair Value(Pair z) {
    return {z.low < 0 ? 0 : z.low, z.high < 0 ? 0 : z.high};
  }
  static JAXRNN_INLINE Pair Slope(Pair h) { return h; }
  static JAXRNN_INLINE Pair Times(Pair h, Pair d) {
    return {h.low > 0 ? d.low : 0, h.high > 0 ? d.high : 0};
  }
};

}  // namespace jaxrnn::cuda
