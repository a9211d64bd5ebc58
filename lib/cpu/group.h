// Where the rows of one set of weights lie in a sweep's buffers.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "cpu/products.h"
#include "cpu/sweeps.h"

namespace jaxrnn::cpu {

// Where the data of one row of the batch at one step lies.
struct RowPosition {
  int64_t member;
  int64_t in_state;        // among that member's rows of a first or last state
  int64_t in_sequence;     // among its rows of a time-major sequence
  int64_t in_given_order;  // among its rows of x, z and h, which may have batch axes before time
};

// Numbers a sweep's groups. Where the groups along one axis share both matrices, it merges them
// into one group, so that all their rows take part in the same products. They are then called that
// group's members.
template <typename T>
class Groups {
 public:
  explicit Groups(const Sweep<T>& sweep) : s_(sweep) {
    const AxisSet candidates = s_.sharing.residuals[kWih] & s_.sharing.residuals[kWhh];
    if (!candidates || SumsOverRows()) return;
    int64_t inner = 1;
    for (int axis = s_.sharing.rank - 1; axis >= 0; inner *= s_.sharing.shape[axis--]) {
      if (candidates >> axis & 1 && s_.sharing.shape[axis] > members_) {
        members_ = s_.sharing.shape[axis];
        member_distance_ = inner;
      }
    }
  }

  int64_t members() const { return members_; }

  Sizes sizes() const {
    Sizes n = s_.sizes;
    if (members_ > 1) n.groups /= members_, n.batch *= members_;
    return n;
  }

  // Returns whether a result is the gradient of a weight or a bias.
  bool SumsOverRows() const {
    for (Name name : {kWih, kWhh, kBz, kBq}) {
      if (s_.results[name] || s_.residual_cotangents[name]) return true;
    }
    return false;
  }

  // Returns the index of a group's first member in a buffer that lacks the `shared` axes.
  int64_t Start(int64_t group, AxisSet shared) const {
    if (members_ > 1) group += group / member_distance_ * member_distance_ * (members_ - 1);
    return shared ? Index(group, shared) : group;
  }

  // Returns how far that index moves from one member to the next.
  int64_t MemberStride(AxisSet shared) const {
    return members_ > 1 ? Index(member_distance_, shared) : 0;
  }

 private:
  int64_t Index(int64_t group, AxisSet shared) const {
    const Sharing& sharing = s_.sharing;
    int64_t index = 0, stride = 1;
    for (int axis = sharing.rank - 1; axis >= 0; --axis) {
      const int64_t size = sharing.shape[axis], position = axis ? group % size : group;
      if (axis) group /= size;
      if (shared >> axis & 1) continue;
      index += position * stride;
      stride *= size;
    }
    return index;
  }

  const Sweep<T>& s_;
  int64_t members_ = 1;
  int64_t member_distance_ = 1;
};

// A group's part of each buffer of one role.
template <typename T>
class GroupBuffers {
 public:
  using Buffers = std::array<T*, kNameCount>;

  // Points at the first group, until `MoveTo` chooses another.
  template <typename Number>
  GroupBuffers(const Buffers& buffers, const Sharing::Axes& shared, const Sizes& n,
               const Groups<Number>& groups)
      : whole_(buffers), shared_(shared), data_(buffers) {
    for (int name = 0; name < kNameCount; ++name) {
      if (!data_[name]) continue;
      present_ |= 1 << name;
      widths_[name] = n.Width(Name(name));
      sizes_[name] = n.Rows(Name(name)) * widths_[name];
      member_strides_[name] = groups.MemberStride(shared[name]) * sizes_[name];
    }
  }

  template <typename Number>
  void MoveTo(const Groups<Number>& groups, int64_t group) {
    for (uint32_t left = present_; left; left &= left - 1) {
      const int name = __builtin_ctz(left);
      data_[name] = whole_[name] + groups.Start(group, shared_[name]) * sizes_[name];
    }
  }

  // Returns the first member's first row, or null for an absent buffer.
  T* operator[](Name name) const { return data_[name]; }

  // Returns the row at a position, or null for an absent buffer. For a bias it returns the one that
  // serves that row.
  __attribute__((always_inline)) T* operator()(Name name, const RowPosition& at) const {
    if (!data_[name]) return nullptr;
    const int64_t in_sequence = IsInGivenOrder(name) ? at.in_given_order : at.in_sequence;
    const int64_t row = name < kX ? 0 : name < kH0 ? in_sequence : at.in_state;
    return data_[name] + at.member * member_strides_[name] + row * widths_[name];
  }

  bool VariesByMember(Name name) const { return data_[name] && member_strides_[name]; }

 private:
  const Buffers& whole_;
  const Sharing::Axes& shared_;
  Buffers data_;
  uint32_t present_ = 0;
  std::array<int64_t, kNameCount> widths_, sizes_, member_strides_;  // of those present
};

// A block of one group's rows, which it numbers from zero.
template <typename T>
class Group {
 public:
  Group(const Sweep<T>& s, const Groups<T>& groups)
      : residuals(s.residuals, s.sharing.residuals, s.sizes, groups),
        inputs(s.inputs, s.sharing.inputs, s.sizes, groups),
        cotangents(s.cotangents, s.sharing.cotangents, s.sizes, groups),
        results(s.results, kUnshared, s.sizes, groups),
        residual_cotangents(s.residual_cotangents, kUnshared, s.sizes, groups),
        narrow(s.narrow),
        s_(s),
        groups_(groups),
        n_(s.sizes),
        has_members_(groups.members() > 1),
        behind_time_(s.ahead_of_time > 1 ? n_.batch / s.ahead_of_time : n_.batch),
        flags_(s.flags),
        flags_stride_(groups.MemberStride(s.sharing.flags) * n_.Rows(kX)) {}

  void MoveTo(int64_t group, Range rows) {
    rows_ = rows;
    if (std::exchange(group_, group) == group) return;
    for (auto* buffers : {&residuals, &inputs, &cotangents}) buffers->MoveTo(groups_, group);
    for (auto* buffers : {&results, &residual_cotangents}) buffers->MoveTo(groups_, group);
    for (Name name : {kWih, kWhh}) {
      if (!narrow[name]) continue;
      const int64_t start = groups_.Start(group, s_.sharing.residuals[name]);
      narrow[name] = s_.narrow[name] + start * n_.Rows(name) * n_.columns;
    }
    if (flags_) flags_ = s_.flags + groups_.Start(group, s_.sharing.flags) * n_.Rows(kX);
  }

  int64_t rows() const { return rows_.size(); }

  __attribute__((always_inline)) RowPosition At(int64_t t, int64_t b) const {
    b += rows_.begin;
    if (!has_members_ && behind_time_ == n_.batch)
      return {0, b, t * n_.batch + b, t * n_.batch + b};
    const int64_t member = has_members_ ? Quotient(b, n_.batch) : 0;
    b -= member * n_.batch;
    const int64_t ahead = Quotient(b, behind_time_);
    return {member, b, t * n_.batch + b, (ahead * (n_.steps - 1) + t) * behind_time_ + b};
  }

  int8_t Flags(const RowPosition& at) const {
    return flags_ ? flags_[at.member * flags_stride_ + at.in_sequence] : 0;
  }

  bool Skips(const RowPosition& at) const { return Flags(at) & kSkip; }

  // Returns how many of these rows do not skip step `t`.
  int64_t CountLiveRows(int64_t t) const {
    int64_t skipped = 0;
    if (has_members_) {
      for (int64_t b = 0; b < rows(); ++b) skipped += Skips(At(t, b));
    } else if (flags_) {  // These flags are adjacent, and the compiler can read many at once.
      const int8_t* const flags = flags_ + t * n_.batch;
      for (int64_t b = rows_.begin; b < rows_.end; ++b) skipped += flags[b] & kSkip;
    }
    return rows() - skipped;
  }

  // Returns whether any of these rows skips any step. Padding is usually at the end.
  bool HasSkips() const {
    for (int64_t t = n_.steps - 1; flags_ && t >= 0; --t) {
      if (CountLiveRows(t) < rows()) return true;
    }
    return false;
  }

  // Returns whether these rows of a sequence lie one after another, over that many steps.
  bool IsDense(Name name, int64_t steps) const {
    const bool is_time_major = behind_time_ == n_.batch || !IsInGivenOrder(name);
    return !has_members_ && is_time_major && (steps == 1 || rows() == n_.batch);
  }

  GroupBuffers<const T> residuals, inputs, cotangents;
  GroupBuffers<T> results, residual_cotangents;
  std::array<const uint16_t*, 2> narrow;

 private:
  // Returns a / b. The usual cases avoid the division, which is slow.
  static int64_t Quotient(int64_t a, int64_t b) { return a < b ? 0 : b == 1 ? a : a / b; }

  static constexpr Sharing::Axes kUnshared = {};

  const Sweep<T>& s_;
  const Groups<T>& groups_;
  const Sizes& n_;
  const bool has_members_;
  const int64_t behind_time_;  // the product of the batch axes that x, z and h have after T
  int64_t group_ = 0;
  Range rows_ = {};
  const int8_t* flags_;
  const int64_t flags_stride_;
};

}  // namespace jaxrnn::cpu
