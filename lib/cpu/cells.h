// Each cell's arithmetic on one row of `n` units. Only kernels.cc may include this.
#pragma once

#include "cpu/activations.h"
#include "cpu/kernels.h"
#include "cpu/vector.h"

namespace jaxrnn::cpu {
namespace {

// How many vectors go through an activation together.
constexpr int kInterleave = 4;

template <typename T>
JAXRNN_FLATTEN void ApplySigmoid(const T* from, T* to, int64_t count) {
  Elementwise<T, kInterleave>(count, [=](auto at) { at.Set(to, Sigmoid(at[from])); });
}

template <typename T>
JAXRNN_FLATTEN void ApplyTanh(const T* from, T* to, int64_t count) {
  Elementwise<T, kInterleave>(count, [=](auto at) { at.Set(to, Tanh(at[from])); });
}

template <typename T>
void Add(const T* term, T* sum, int64_t count) {
  Elementwise<T>(count, [=](auto at) { at.Set(sum, at[sum] + at[term]); });
}

// This has a specialisation for each cell of cell.h, with the functions that `CellKernels`
// describes.
template <Cell cell, typename T>
struct Algebra;

template <typename T>
struct Algebra<Cell::kLstm, T> {
  // Returns tanh(c_now): the value that was kept, or else one that it computes into `room`.
  static const T* Squashed(const Row<T>& row, T* room, int64_t n) {
    if (row.squashed) return row.squashed;
    ApplyTanh(row.c_now, room, n);
    return room;
  }

  // The gates stay in registers. Read back from memory, those of a narrow row would have to wait
  // for their stores to finish.
  JAXRNN_FLATTEN static void Forward(const Row<T>& row, int64_t n) {
    Interleaved<T, kInterleave>(n, [n, row](auto at) {
      const auto i = Sigmoid(at[row.z]), g = Tanh(at[row.z + 2 * n]);
      const auto f = Sigmoid(at[row.z + n]), o = Sigmoid(at[row.z + 3 * n]);
      const auto cell = f * at[row.c] + i * g;
      const auto squashed = Tanh(cell);
      at.Set(row.c, cell);
      at.Set(row.h, squashed * o);
      if (row.squashed) at.Set(row.squashed, squashed);
      if (!row.gates_out) return;
      at.Set(row.gates_out, i);
      at.Set(row.gates_out + n, f);
      at.Set(row.gates_out + 2 * n, g);
      at.Set(row.gates_out + 3 * n, o);
    });
  }

  static void Tangent(const Row<T>& row, int64_t n) {
    const T* const tanh_c = Squashed(row, row.h, n);  // the old h has already entered z
    Elementwise<T>(n, [n, row, tanh_c](auto at) {
      const auto i = at[row.gates], f = at[row.gates + n];
      const auto g = at[row.gates + 2 * n], o = at[row.gates + 3 * n], squashed = at[tanh_c];
      const auto dc = f * at[row.c] + g * SigmoidSlope(i) * at[row.z] +
                      at[row.c_prev] * SigmoidSlope(f) * at[row.z + n] +
                      i * TanhSlope(g) * at[row.z + 2 * n];
      at.Set(row.c, dc);
      at.Set(row.h, o * TanhSlope(squashed) * dc + squashed * SigmoidSlope(o) * at[row.z + 3 * n]);
    });
  }

  static void Adjoint(const Row<T>& row, int64_t n) {
    const T* const tanh_c = Squashed(row, row.z, n);
    Elementwise<T>(n, [n, row, tanh_c](auto at) {
      const auto i = at[row.gates], f = at[row.gates + n];
      const auto g = at[row.gates + 2 * n], o = at[row.gates + 3 * n], squashed = at[tanh_c];
      const auto dh = at[row.h], dc = at[row.c] + o * TanhSlope(squashed) * dh;
      at.Set(row.z, g * SigmoidSlope(i) * dc);
      at.Set(row.z + n, at[row.c_prev] * SigmoidSlope(f) * dc);
      at.Set(row.z + 2 * n, i * TanhSlope(g) * dc);
      at.Set(row.z + 3 * n, squashed * SigmoidSlope(o) * dh);
      at.Set(row.c, f * dc);
      at.Set(row.h, T(0));
    });
  }

  static void PullGates(const Row<T>& row, const T* cotangent, int64_t n) {
    for (int gate = 0; gate < 4; ++gate) {
      const T *const value = row.gates + gate * n, *const d = cotangent + gate * n;
      T* const z = row.z + gate * n;
      Elementwise<T>(n, [=](auto at) {
        at.Set(z, at[z] + (gate == 2 ? TanhSlope(at[value]) : SigmoidSlope(at[value])) * at[d]);
      });
    }
  }

  // With S = tanh(c), y' = y (1 - y) for a sigmoid's value y, and z_i and so on the sums' tangents,
  // this differentiates bar_h dh + bar_c dc in i, f, g, o, c and c_prev, taken as independent:
  //   dc = f dc_prev + c_prev f' z_f + g i' z_i + i (1 - g^2) z_g
  //   dh = S o' z_o + o (1 - S^2) dc
  // Through dh, the cotangent of dc gains bar_h o (1 - S^2).
  static void Curve(const Row<T>& row, const Curvature<T>& out, int64_t n) {
    const T* const tanh_c = Squashed(row, out.state_now, n);
    Elementwise<T>(n, [n, row, out, tanh_c](auto at) {
      const auto i = at[row.gates], f = at[row.gates + n];
      const auto g = at[row.gates + 2 * n], o = at[row.gates + 3 * n], squashed = at[tanh_c];
      const auto z_i = at[row.z], z_f = at[row.z + n];
      const auto z_g = at[row.z + 2 * n], z_o = at[row.z + 3 * n];
      const auto c_prev = at[row.c_prev], dc_prev = at[row.c], bar_h = at[out.bar_h];
      const auto di = SigmoidSlope(i) * z_i, df = SigmoidSlope(f) * z_f, dg = TanhSlope(g) * z_g;
      const auto dc = f * dc_prev + df * c_prev + di * g + i * dg;
      const auto bar_squashed = bar_h * TanhSlope(squashed);
      const auto bar_c = at[out.bar_c] + bar_squashed * o;
      at.Set(out.gates, bar_c * ((T(1) - T(2) * i) * g * z_i + dg));
      at.Set(out.gates + n, bar_c * ((T(1) - T(2) * f) * c_prev * z_f + dc_prev));
      at.Set(out.gates + 2 * n, bar_c * (di - T(2) * i * g * z_g));
      at.Set(out.gates + 3 * n, bar_h * (T(1) - T(2) * o) * squashed * z_o + bar_squashed * dc);
      at.Set(out.state_now, bar_squashed * (SigmoidSlope(o) * z_o - T(2) * o * squashed * dc));
      at.Set(out.state_prev, bar_c * df);
    });
  }
};

template <typename T>
struct Algebra<Cell::kGru, T> {
  JAXRNN_FLATTEN static void Forward(const Row<T>& row, int64_t n) {
    T *const z = row.z, *const q = row.q, *const h = row.h, *const saved = row.gates_out;
    T* const gates = saved ? saved : z;
    Elementwise<T, kInterleave>(2 * n, [=](auto at) { at.Set(gates, Sigmoid(at[z] + at[q])); });
    Interleaved<T, kInterleave>(n, [=](auto at) {
      const auto candidate = Tanh(at[z + 2 * n] + at[gates] * at[q + 2 * n]);
      const auto u = at[gates + n];
      at.Set(h, (T(1) - u) * candidate + u * at[h]);
      if (saved) {
        at.Set(saved + 2 * n, candidate);
        at.Set(saved + 3 * n, at[q + 2 * n]);
      }
    });
  }

  static void Tangent(const Row<T>& row, int64_t n) {
    Elementwise<T>(n, [n, row](auto at) {
      const auto r = at[row.gates], u = at[row.gates + n];
      const auto candidate = at[row.gates + 2 * n], q_n = at[row.gates + 3 * n];
      const auto dr = SigmoidSlope(r) * (at[row.z] + at[row.q]);
      const auto du = SigmoidSlope(u) * (at[row.z + n] + at[row.q + n]);
      const auto dn = TanhSlope(candidate) * (at[row.z + 2 * n] + dr * q_n + r * at[row.q + 2 * n]);
      at.Set(row.h, u * at[row.h] + (at[row.h_prev] - candidate) * du + (T(1) - u) * dn);
    });
  }

  static void Adjoint(const Row<T>& row, int64_t n) {
    Elementwise<T>(n, [n, row](auto at) {
      const auto r = at[row.gates], u = at[row.gates + n];
      const auto candidate = at[row.gates + 2 * n], q_n = at[row.gates + 3 * n], dh = at[row.h];
      const auto dz_n = (T(1) - u) * TanhSlope(candidate) * dh;
      const auto dz_u = (at[row.h_prev] - candidate) * SigmoidSlope(u) * dh;
      const auto dz_r = q_n * SigmoidSlope(r) * dz_n;
      at.Set(row.z, dz_r);
      at.Set(row.z + n, dz_u);
      at.Set(row.z + 2 * n, dz_n);
      at.Set(row.q, dz_r);
      at.Set(row.q + n, dz_u);
      at.Set(row.q + 2 * n, r * dz_n);
      at.Set(row.h, u * dh);
    });
  }

  static void PullGates(const Row<T>& row, const T* cotangent, int64_t n) {
    Elementwise<T>(n, [n, row, cotangent](auto at) {
      const auto add = [&](T* sum, const auto& term) { at.Set(sum, at[sum] + term); };
      const auto r = at[row.gates], q_n = at[row.gates + 3 * n];
      const auto dz_n = TanhSlope(at[row.gates + 2 * n]) * at[cotangent + 2 * n];
      const auto dz_u = SigmoidSlope(at[row.gates + n]) * at[cotangent + n];
      const auto dz_r = SigmoidSlope(r) * (at[cotangent] + q_n * dz_n);
      add(row.z, dz_r);
      add(row.z + n, dz_u);
      add(row.z + 2 * n, dz_n);
      add(row.q, dz_r);
      add(row.q + n, dz_u);
      add(row.q + 2 * n, r * dz_n + at[cotangent + 3 * n]);
    });
  }

  // With y' = y (1 - y) and n the candidate, this differentiates bar_h dh in r, u, n, q_n and
  // h_prev, taken as independent. sum_r and sum_u are the tangents of z + q for those gates.
  //   sum_n = dz_n + r' sum_r q_n + r dq_n
  //   dh = u dh_prev + (h_prev - n) u' sum_u + (1 - u) (1 - n^2) sum_n
  static void Curve(const Row<T>& row, const Curvature<T>& out, int64_t n) {
    Elementwise<T>(n, [n, row, out](auto at) {
      const auto r = at[row.gates], u = at[row.gates + n];
      const auto candidate = at[row.gates + 2 * n], q_n = at[row.gates + 3 * n];
      const auto sum_r = at[row.z] + at[row.q], sum_u = at[row.z + n] + at[row.q + n];
      const auto dr = SigmoidSlope(r) * sum_r, du = SigmoidSlope(u) * sum_u;
      const auto dq_n = at[row.q + 2 * n], sum_n = at[row.z + 2 * n] + dr * q_n + r * dq_n;
      const auto bar_h = at[out.bar_h], bar_sum_n = bar_h * (T(1) - u) * TanhSlope(candidate);
      const auto through_slope = (at[row.h_prev] - candidate) * (T(1) - T(2) * u) * sum_u;
      at.Set(out.gates, bar_sum_n * ((T(1) - T(2) * r) * sum_r * q_n + dq_n));
      at.Set(out.gates + n, bar_h * (at[row.h] + through_slope - TanhSlope(candidate) * sum_n));
      at.Set(out.gates + 2 * n, bar_h * (T(2) * (u - T(1)) * candidate * sum_n - du));
      at.Set(out.gates + 3 * n, bar_sum_n * dr);
      at.Set(out.state_now, T(0));
      at.Set(out.state_prev, bar_h * du);
    });
  }
};

struct TanhUnit {
  template <typename B>
  static JAXRNN_INLINE B Value(const B& z) {
    return Tanh(z);
  }
  template <typename B>
  static JAXRNN_INLINE B TimesSlope(const B& d, const B& h) {
    return TanhSlope(h) * d;
  }
  template <typename B>
  static JAXRNN_INLINE B TimesSlopeOfSlope(const B& d, const B& h) {
    return B(-2) * h * d;
  }
};

struct ReluUnit {
  template <typename T, int N>
  static JAXRNN_INLINE Bundle<T, N> Value(const Bundle<T, N>& z) {
    return z.Map([](Vector<T> v) { return v < 0 ? Vector<T>{} : v; });  // keeps NaN
  }
  template <typename T>
  static JAXRNN_INLINE Bundle<T, 1> TimesSlope(const Bundle<T, 1>& d, const Bundle<T, 1>& h) {
    return d.Map([&](Vector<T> v) { return h.parts[0] > 0 ? v : Vector<T>{}; });
  }
  template <typename B>
  static JAXRNN_INLINE B TimesSlopeOfSlope(const B&, const B&) {
    return B(0);
  }
};

// The simple RNN h = f(z). `Unit` gives f, and its derivatives in terms of h.
template <typename T, typename Unit>
struct SimpleCell {
  static void Forward(const Row<T>& row, int64_t n) {
    Elementwise<T, kInterleave>(n, [row](auto at) { at.Set(row.h, Unit::Value(at[row.z])); });
  }

  static void Tangent(const Row<T>& row, int64_t n) {
    Elementwise<T>(n,
                   [row](auto at) { at.Set(row.h, Unit::TimesSlope(at[row.z], at[row.h_now])); });
  }

  static void Adjoint(const Row<T>& row, int64_t n) {
    Elementwise<T>(n, [row](auto at) {
      at.Set(row.z, Unit::TimesSlope(at[row.h], at[row.h_now]));
      at.Set(row.h, T(0));
    });
  }

  static constexpr decltype(CellKernels<T>::pull_gates) PullGates = nullptr;

  // This differentiates bar_h slope(h) dz in h.
  static void Curve(const Row<T>& row, const Curvature<T>& out, int64_t n) {
    Elementwise<T>(n, [row, out](auto at) {
      at.Set(out.state_now, Unit::TimesSlopeOfSlope(at[out.bar_h] * at[row.z], at[row.h_now]));
      at.Set(out.state_prev, T(0));
    });
  }
};

template <typename T>
struct Algebra<Cell::kTanh, T> : SimpleCell<T, TanhUnit> {};

template <typename T>
struct Algebra<Cell::kRelu, T> : SimpleCell<T, ReluUnit> {};

}  // namespace
}  // namespace jaxrnn::cpu
