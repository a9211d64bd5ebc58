// Each cell's step and its two linearisations, as in jaxrnn/_algebra.py.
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
struct Values {
  T gates[4], state, previous_state;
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
  static JAXRNN_INLINE void Tangent(const Values<T>& v, Terms<T>& d) {
    const T i = v.gates[0], f = v.gates[1], g = v.gates[2], o = v.gates[3];
    const T squashed = Math::Tanh(v.state);
    d.c = f * d.c + g * SigmoidSlope(i) * d.z[0] + v.previous_state * SigmoidSlope(f) * d.z[1] +
          i * TanhSlope(g) * d.z[2];
    d.h = squashed * SigmoidSlope(o) * d.z[3] + o * TanhSlope(squashed) * d.c;
  }

  template <typename T>
  static JAXRNN_INLINE void Adjoint(const Values<T>& v, Terms<T>& d) {
    const T i = v.gates[0], f = v.gates[1], g = v.gates[2], o = v.gates[3];
    const T squashed = Math::Tanh(v.state), dc = d.c + o * TanhSlope(squashed) * d.h;
    d.z[0] = g * SigmoidSlope(i) * dc;
    d.z[1] = v.previous_state * SigmoidSlope(f) * dc;
    d.z[2] = i * TanhSlope(g) * dc;
    d.z[3] = squashed * SigmoidSlope(o) * d.h;
    d.c = f * dc;
    d.h = 0.f;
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

  template <typename T>
  static JAXRNN_INLINE void Tangent(const Values<T>& v, Terms<T>& d) {
    const T r = v.gates[0], u = v.gates[1], n = v.gates[2], q_n = v.gates[3];
    const T sum_n = d.z[2] + r * d.q[2] + q_n * SigmoidSlope(r) * (d.z[0] + d.q[0]);
    d.h = u * d.h + (v.previous_state - n) * SigmoidSlope(u) * (d.z[1] + d.q[1]) +
          (1.f - u) * TanhSlope(n) * sum_n;
  }

  template <typename T>
  static JAXRNN_INLINE void Adjoint(const Values<T>& v, Terms<T>& d) {
    const T r = v.gates[0], u = v.gates[1], n = v.gates[2], q_n = v.gates[3];
    d.z[2] = (1.f - u) * TanhSlope(n) * d.h;
    d.q[2] = r * d.z[2];
    d.z[1] = d.q[1] = (v.previous_state - n) * SigmoidSlope(u) * d.h;
    d.z[0] = d.q[0] = q_n * SigmoidSlope(r) * d.z[2];
    d.h = u * d.h;
  }
};

// A cell of one gate, whose slope follows from h.
template <typename Unit>
struct Simple {
  static JAXRNN_INLINE void Forward(Terms<Pair>& s, Pair (&)[4]) { s.h = Unit::Value(s.z[0]); }

  static JAXRNN_INLINE void Tangent(const Values<Pair>& v, Terms<Pair>& d) {
    d.h = Unit::TimesSlope(d.z[0], v.state);
  }

  static JAXRNN_INLINE void Adjoint(const Values<Pair>& v, Terms<Pair>& d) {
    d.z[0] = Unit::TimesSlope(d.h, v.state);
    d.h = 0.f;
  }
};

template <typename Math>
struct Algebra<Cell::kTanh, Math> : Simple<Algebra<Cell::kTanh, Math>> {
  static JAXRNN_INLINE Pair Value(Pair z) { return Math::Tanh(z); }
  static JAXRNN_INLINE Pair TimesSlope(Pair d, Pair h) { return TanhSlope(h) * d; }
};

template <typename Math>
struct Algebra<Cell::kRelu, Math> : Simple<Algebra<Cell::kRelu, Math>> {
  static JAXRNN_INLINE Pair Value(Pair z) {
    return {z.low < 0 ? 0 : z.low, z.high < 0 ? 0 : z.high};  // keeps NaN
  }
  static JAXRNN_INLINE Pair TimesSlope(Pair d, Pair h) {
    return {h.low > 0 ? d.low : 0, h.high > 0 ? d.high : 0};
  }
};

}  // namespace jaxrnn::cuda
