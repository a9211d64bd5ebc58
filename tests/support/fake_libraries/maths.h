// An RNN and its gradient as plain loops in double precision, on cuDNN's weight layout.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace fake {

using Vector = std::vector<double>;

// The numbers are cuDNN's, and those of the cells MIOpen's too.
enum Cell { kRelu, kTanh, kLstm, kGru };
enum Type { kFloat = 0, kDouble = 1, kHalf = 2, kBfloat16 = 9 };

inline double Round(double value, Type type) {
  if (type == kDouble || !std::isfinite(value)) return value;
  if (type == kFloat) return static_cast<float>(value);
  int exponent;
  std::frexp(value, &exponent);
  const int unit = type == kHalf ? std::max(exponent - 11, -24) : exponent - 8;
  return std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
}

struct Net {
  Cell cell;
  Type type;
  size_t input, hidden, output, layers, directions;

  size_t gates() const { return cell == kLstm ? 4 : cell == kGru ? 3 : 1; }
  size_t rows() const { return gates() * hidden; }
  size_t passes() const { return layers * directions; }
  bool projects() const { return output != hidden; }
  size_t Width(size_t pass) const { return pass < directions ? input : directions * output; }

  size_t InputMatrix(size_t pass) const {
    return pass == 0 ? 0 : Projection(pass - 1) + (projects() ? output * hidden : 0);
  }
  size_t RecurrentMatrix(size_t pass) const { return InputMatrix(pass) + rows() * Width(pass); }
  size_t Projection(size_t pass) const { return RecurrentMatrix(pass) + rows() * output; }
  size_t Bias(size_t pass) const { return InputMatrix(passes()) + 2 * rows() * pass; }
  size_t weights() const { return Bias(passes()); }
};

// A sequence with a state: a call's inputs, its outputs, or the gradient of either.
struct Signals {
  Vector sequence, h, c;
};

// Runs forward when it is made, and keeps every step for `Backward`.
class Tape {
 public:
  Tape(const Net& net, size_t steps, const std::vector<int>& lengths, const Vector& w,
       const Signals& inputs)
      : out(inputs), net_(net), steps_(steps), lengths_(lengths), w_(w) {
    const size_t batch = lengths.size(), P = net.output, H = net.hidden;
    for (size_t layer = 0; layer < net.layers; ++layer) {
      Vector y(steps * batch * net.directions * P);
      for (size_t d = 0; d < net.directions; ++d) {
        const size_t pass = layer * net.directions + d, I = net.Width(pass);
        for (size_t b = 0; b < batch; ++b) {
          const size_t row = pass * batch + b;
          Vector h = Slice(out.h, row, P), c = Slice(out.c, row, H);
          for (int n = 0; n < lengths[b]; ++n) {
            const size_t at = (d == 0 ? n : lengths[b] - 1 - n) * batch + b;
            tape_.push_back(Advance(pass, Slice(out.sequence, at, I), h, c));
            Put(h, at * net.directions + d, y);
          }
          // The quirk: an empty row ends with a zero state, not with the one that it was given.
          Put(lengths[b] ? h : Vector(P), row, out.h);
          Put(lengths[b] ? c : Vector(H), row, out.c);
        }
      }
      out.sequence = y;
    }
  }

  // From the gradient of the outputs to that of the inputs. Adds to `dw`.
  Signals Backward(Signals g, Vector& dw) const {
    const size_t batch = lengths_.size(), P = net_.output, H = net_.hidden;
    size_t next = tape_.size();
    for (size_t layer = net_.layers; layer-- > 0;) {
      const size_t I = net_.Width(layer * net_.directions);
      Vector dx(steps_ * batch * I);
      for (size_t d = net_.directions; d-- > 0;) {
        const size_t pass = layer * net_.directions + d;
        for (size_t b = batch; b-- > 0;) {
          const size_t row = pass * batch + b;
          Vector dh = Slice(g.h, row, P), dc = Slice(g.c, row, H);
          for (int n = lengths_[b]; n-- > 0;) {
            const size_t at = (d == 0 ? n : lengths_[b] - 1 - n) * batch + b;
            for (size_t j = 0; j < P; ++j) dh[j] += g.sequence[(at * net_.directions + d) * P + j];
            Retreat(pass, tape_[--next], dh, dc, &dx[at * I], dw);
          }
          Put(lengths_[b] ? dh : Vector(P), row, g.h);
          Put(lengths_[b] ? dc : Vector(H), row, g.c);
        }
      }
      g.sequence = dx;
    }
    return g;
  }

  Signals out;

 private:
  struct Step {
    Vector x, h_prev, c_prev, from_h, gates, c, unprojected;
  };

  static Vector Slice(const Vector& all, size_t index, size_t width) {
    return Vector(all.begin() + index * width, all.begin() + (index + 1) * width);
  }
  static void Put(const Vector& part, size_t index, Vector& all) {
    std::copy(part.begin(), part.end(), all.begin() + index * part.size());
  }
  static double Sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

  Vector Product(size_t matrix, size_t rows, const Vector& v) const {
    Vector sum(rows);
    for (size_t i = 0; i < rows; ++i) {
      for (size_t j = 0; j < v.size(); ++j) sum[i] += w_[matrix + i * v.size() + j] * v[j];
    }
    return sum;
  }

  void ProductBackward(size_t matrix, const Vector& v, const Vector& d_sum, double* dv,
                       Vector& dw) const {
    for (size_t i = 0; i < d_sum.size(); ++i) {
      for (size_t j = 0; j < v.size(); ++j) {
        dv[j] += w_[matrix + i * v.size() + j] * d_sum[i];
        dw[matrix + i * v.size() + j] += v[j] * d_sum[i];
      }
    }
  }

  Step Advance(size_t pass, const Vector& x, Vector& h, Vector& c) const {
    const size_t H = net_.hidden, rows = net_.rows(), bias = net_.Bias(pass);
    Vector a = Product(net_.InputMatrix(pass), rows, x);
    Vector u = Product(net_.RecurrentMatrix(pass), rows, h);
    for (size_t i = 0; i < rows; ++i) a[i] += w_[bias + i], u[i] += w_[bias + rows + i];
    Step s{x, h, c, u, Vector(rows), Vector(H), Vector(H)};
    for (size_t j = 0; j < H; ++j) {
      auto sum = [&](size_t k) { return a[k * H + j] + u[k * H + j]; };
      auto gate = [&](size_t k) -> double& { return s.gates[k * H + j]; };
      if (net_.cell == kLstm) {
        for (size_t k : {0, 1, 3}) gate(k) = Sigmoid(sum(k));
        gate(2) = std::tanh(sum(2));
        s.c[j] = gate(1) * c[j] + gate(0) * gate(2);
        s.unprojected[j] = gate(3) * std::tanh(s.c[j]);
      } else if (net_.cell == kGru) {
        for (size_t k : {0, 1}) gate(k) = Sigmoid(sum(k));
        gate(2) = std::tanh(a[2 * H + j] + gate(0) * u[2 * H + j]);
        s.unprojected[j] = (1 - gate(1)) * gate(2) + gate(1) * h[j];
      } else {
        s.unprojected[j] = net_.cell == kTanh ? std::tanh(sum(0)) : std::max(sum(0), 0.0);
      }
    }
    h = net_.projects() ? Product(net_.Projection(pass), net_.output, s.unprojected)
                        : s.unprojected;
    c = s.c;
    // The state goes from step to step in the call's own type.
    for (Vector* part : {&h, &c}) {
      for (double& value : *part) value = Round(value, net_.type);
    }
    return s;
  }

  void Retreat(size_t pass, const Step& s, Vector& dh, Vector& dc, double* dx, Vector& dw) const {
    const size_t H = net_.hidden, rows = net_.rows(), bias = net_.Bias(pass);
    Vector dm = net_.projects() ? Vector(H) : dh, da(rows), du(rows), dh_prev(net_.output);
    if (net_.projects()) ProductBackward(net_.Projection(pass), s.unprojected, dh, dm.data(), dw);
    for (size_t j = 0; j < H; ++j) {
      auto gate = [&](size_t k) { return s.gates[k * H + j]; };
      auto slope = [&](size_t k) {
        return k == 2 ? 1 - gate(k) * gate(k) : gate(k) * (1 - gate(k));
      };
      auto set = [&](size_t k, double value) { da[k * H + j] = du[k * H + j] = value; };
      if (net_.cell == kLstm) {
        const double t = std::tanh(s.c[j]), total = dc[j] + dm[j] * gate(3) * (1 - t * t);
        set(0, total * gate(2) * slope(0));
        set(1, total * s.c_prev[j] * slope(1));
        set(2, total * gate(0) * slope(2));
        set(3, dm[j] * t * slope(3));
        dc[j] = total * gate(1);
      } else if (net_.cell == kGru) {
        const double dn = dm[j] * (1 - gate(1)) * slope(2);
        set(0, dn * s.from_h[2 * H + j] * slope(0));
        set(1, dm[j] * (s.h_prev[j] - gate(2)) * slope(1));
        da[2 * H + j] = dn, du[2 * H + j] = dn * gate(0);
        dh_prev[j] = dm[j] * gate(1);
      } else {
        const double m = s.unprojected[j];
        set(0, dm[j] * (net_.cell == kTanh ? 1 - m * m : m > 0));
      }
    }
    ProductBackward(net_.InputMatrix(pass), s.x, da, dx, dw);
    ProductBackward(net_.RecurrentMatrix(pass), s.h_prev, du, dh_prev.data(), dw);
    for (size_t i = 0; i < rows; ++i) dw[bias + i] += da[i], dw[bias + rows + i] += du[i];
    dh = dh_prev;
  }

  Net net_;
  size_t steps_;
  std::vector<int> lengths_;
  Vector w_;
  std::vector<Step> tape_;
};

}  // namespace fake
