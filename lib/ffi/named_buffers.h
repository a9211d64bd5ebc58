// The optional buffers of a sweep or a step. One goes by its role's prefix and then its name, as in
// "bar_h". cpu/handlers.cc derives the roles.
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

using NameSet = uint32_t;

template <typename... Names>
constexpr NameSet SetOf(Names... names) {
  return ((NameSet{1} << names) | ...);
}

// Some names for each role.
using Signature = std::array<NameSet, kRoleCount>;

template <int kNameCount>
class NamedBuffers {
 public:
  using Names = std::array<std::string_view, kNameCount>;

  NamedBuffers(const Names& names, bool linear) : names_(names), linear_(linear) {}

  ffi::Error Fill(const Signature& allowed, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  std::string_view operands, std::string_view results) {
    const auto find = [&](bool is_result, std::string_view word) -> buffers::Slot* {
      for (int role = is_result ? kResult : 0; role < (is_result ? kRoleCount : kResult); ++role) {
        const std::string_view prefix = Prefix(role);
        if (word.substr(0, prefix.size()) != prefix) continue;
        for (int name = 0; name < kNameCount; ++name) {
          if ((allowed[role] & SetOf(name)) && word.substr(prefix.size()) == names_[name]) {
            return &slots_[role][name];
          }
        }
      }
      return nullptr;
    };
    return buffers::FillSlots(args, rets, operands, results, find);
  }

  ffi::Error Require(const Signature& required) const {
    for (int role = 0; role < kRoleCount; ++role) {
      const NameSet missing = required[role] & ~Present(role);
      if (missing) return Invalid(Word(role, __builtin_ctz(missing)), " is missing");
    }
    return ffi::Error::Success();
  }

  // Holds the buffers of all but the `exempt` names to `shape_of(name)`, and to one residual's
  // type.
  template <typename ShapeOf>
  ffi::Error Check(int source, ShapeOf shape_of, NameSet exempt = 0) const {
    const ffi::DataType type = slots_[kResidual][source]->element_type();
    for (int role = 0; role < kRoleCount; ++role) {
      for (int name = 0; name < kNameCount; ++name) {
        if (!slots_[role][name] || (exempt & SetOf(name))) continue;
        JAXRNN_TRY(buffers::Check(Word(role, name), *slots_[role][name], type, shape_of(name),
                                  names_[source]));
      }
    }
    return ffi::Error::Success();
  }

  NameSet Present(int role) const {
    NameSet present = 0;
    for (int name = 0; name < kNameCount; ++name) present |= slots_[role][name] ? SetOf(name) : 0;
    return present;
  }

  const buffers::Slot& operator()(int role, int name) const { return slots_[role][name]; }

  // Null for an absent buffer.
  template <typename T = void>
  T* Data(int role, int name) const {
    return slots_[role][name] ? static_cast<T*>(slots_[role][name]->untyped_data()) : nullptr;
  }

 private:
  // Exported programs hold these.
  std::string_view Prefix(int role) const {
    static constexpr std::string_view kPrefixes[kRoleCount] = {"", "d", "bar_", "d", "moved_"};
    return linear_ ? kPrefixes[role] : "";
  }

  std::string Word(int role, int name) const {
    return std::string(Prefix(role)).append(names_[name]);
  }

  const Names& names_;
  bool linear_;
  buffers::Slot slots_[kRoleCount][kNameCount];
};

}  // namespace jaxrnn
