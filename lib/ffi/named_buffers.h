// Holds the optional buffers of a sweep or a single step. In a derivative, a buffer goes by the
// prefix of its role and then its name, as in "bar_h". cpu/handlers.cc derives the roles.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "ffi/buffers.h"

namespace jaxrnn {

enum Role {
  kResidual,           // fixes a linear map; also any operand of a forward call
  kLinearInput,        // a tangent or a cotangent, which the map is applied to
  kEarlierCotangent,   // what the first derivative found, within a second
  kResult,             // this role and the next are results
  kResidualCotangent,  // within a second derivative
  kRoleCount
};

// A set of names, with one bit for each index into a table of them.
using NameSet = uint32_t;

template <typename... Names>
constexpr NameSet SetOf(Names... names) {
  return ((NameSet{1} << names) | ...);
}

// A signature is a set of names for each role.
using Signature = std::array<NameSet, kRoleCount>;

// The buffers of one call, by role and name. `linear` says that the call is a derivative, whose
// names have prefixes.
template <int kNameCount>
class NamedBuffers {
 public:
  using Names = std::array<std::string_view, kNameCount>;

  NamedBuffers(const Names& names, bool linear) : names_(names), linear_(linear) {}

  // Puts each buffer in its slot, and fails on any name that the signature does not allow.
  ffi::Error Fill(const Signature& allowed, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  std::string_view operands, std::string_view results) {
    const auto find = [&](bool is_result, std::string_view word) -> buffers::Slot* {
      for (int role = is_result ? kResult : 0; role < (is_result ? kRoleCount : kResult); ++role) {
        const std::string_view prefix = Prefix(role);
        if (!IsSame(word.substr(0, prefix.size()), prefix)) continue;
        for (NameSet left = allowed[role]; left; left &= left - 1) {
          const int name = __builtin_ctz(left);
          if (!IsSame(word.substr(prefix.size()), names_[name])) continue;
          present_[role] |= SetOf(name);
          return &slots_[role][name];
        }
      }
      return nullptr;
    };
    return buffers::FillSlots(args, rets, operands, results, find);
  }

  // Fails unless every buffer of the signature is present.
  ffi::Error Require(const Signature& required) const {
    for (int role = 0; role < kRoleCount; ++role) {
      const NameSet missing = required[role] & ~Present(role);
      if (missing) return Invalid(Word(role, __builtin_ctz(missing)), " is missing");
    }
    return ffi::Error::Success();
  }

  // Calls visit(role, name) for each buffer, until it gives an error.
  template <typename Visit>
  ffi::Error ForEach(Visit visit) const {
    for (int role = 0; role < kRoleCount; ++role) {
      for (NameSet left = present_[role]; left; left &= left - 1) {
        JAXRNN_TRY(visit(role, __builtin_ctz(left)));
      }
    }
    return ffi::Error::Success();
  }

  // Succeeds if a buffer that is present has this type and shape. `source` is the name that the
  // type was read off, if there is one.
  ffi::Error Check(int role, int name, ffi::DataType type, const int64_t* shape, size_t rank,
                   std::string_view source) const {
    const ffi::AnyBuffer& buffer = *slots_[role][name];
    const auto given = buffer.dimensions();
    bool fits = buffer.element_type() == type && given.size() == rank;
    for (size_t axis = 0; fits && axis < rank; ++axis) fits = given[axis] == shape[axis];
    if (fits) return ffi::Error::Success();
    return buffers::Check(Word(role, name), buffer, type, {shape, shape + rank}, source);
  }

  NameSet Present(int role) const { return present_[role]; }

  const buffers::Slot& operator()(int role, int name) const { return slots_[role][name]; }

  // Returns a buffer's address, or null if it is absent.
  template <typename T = void>
  T* Data(int role, int name) const {
    return slots_[role][name] ? static_cast<T*>(slots_[role][name]->untyped_data()) : nullptr;
  }

 private:
  // Compares two short names. A call of `memcmp` would take longer.
  static bool IsSame(std::string_view a, std::string_view b) {
    if (a.size() != b.size()) return false;
    for (size_t i = a.size(); i--;) {
      if (a[i] != b[i]) return false;
    }
    return true;
  }

  // Returns the prefix of a role's names. Exported programs hold these, so they cannot change.
  std::string_view Prefix(int role) const {
    static constexpr std::string_view kPrefixes[kRoleCount] = {"", "d", "bar_", "d", "moved_"};
    return linear_ ? kPrefixes[role] : "";
  }

  std::string Word(int role, int name) const {
    return std::string(Prefix(role)).append(names_[name]);
  }

  const Names& names_;
  bool linear_;
  Signature present_ = {};
  buffers::Slot slots_[kRoleCount][kNameCount];
};

}  // namespace jaxrnn
