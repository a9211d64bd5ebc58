// Named, optional buffers of a custom call, and the checks of their types and shapes.
//
// The attributes `operands` and `results` name the buffers present, in order and separated by
// spaces. Nothing here reads a buffer's contents, so it serves any platform.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/errors.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn::buffers {

namespace ffi = xla::ffi;
using Shape = std::vector<int64_t>;
using Slot = std::optional<ffi::AnyBuffer>;

inline std::vector<std::string_view> Words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(text.size(), words.back().size() + 1));
  }
  return words;
}

// Sets an enumerator from its name, if `names`, which is in the enumeration's order, has it.
template <typename Names, typename Enum>
bool Parse(const Names& names, std::string_view name, Enum& value) {
  const auto found = std::find(std::begin(names), std::end(names), name);
  if (found == std::end(names)) return false;
  value = static_cast<Enum>(found - std::begin(names));
  return true;
}

// Puts each buffer in `*find_slot(is_result, name)`, which is null for a name that is not allowed.
template <typename FindSlot>
ffi::Error FillSlots(ffi::RemainingArgs args, ffi::RemainingRets rets, std::string_view operands,
                     std::string_view results, FindSlot find_slot) {
  const std::vector<std::string_view> inputs = Words(operands), outputs = Words(results);
  if (inputs.size() != args.size()) return Invalid("operands must name every operand");
  if (outputs.size() != rets.size()) return Invalid("results must name every result");
  for (size_t i = 0; i < inputs.size(); ++i) {
    Slot* slot = find_slot(/*is_result=*/false, inputs[i]);
    if (!slot || *slot) return Invalid(inputs[i], " is repeated, or no operand of this target");
    auto buffer = args.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return buffer.error();
    *slot = *buffer;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    Slot* slot = find_slot(/*is_result=*/true, outputs[i]);
    if (!slot || *slot) return Invalid(outputs[i], " is repeated, or no result of this target");
    auto buffer = rets.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return buffer.error();
    *slot = **buffer;
  }
  return ffi::Error::Success();
}

inline Shape ShapeOf(const ffi::AnyBuffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

inline std::string Describe(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// `type_rule` ends the sentence "NAME must ...", as in "be int8".
inline ffi::Error Check(std::string_view name, const ffi::AnyBuffer& buffer, ffi::DataType type,
                        std::string_view type_rule, const Shape& shape) {
  if (buffer.element_type() != type) return Invalid(name, " must " + std::string(type_rule));
  const auto sizes = buffer.dimensions();
  if (std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()))
    return ffi::Error::Success();
  return Invalid(name,
                 " must have shape " + Describe(shape) + ", got " + Describe(ShapeOf(buffer)));
}

}  // namespace jaxrnn::buffers
