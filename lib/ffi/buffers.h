// Finds a custom call's buffers by name, and checks their types and shapes. Nothing here reads a
// buffer's contents, so it serves any platform.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/errors.h"

namespace jaxrnn::buffers {

using Shape = std::vector<int64_t>;
using Slot = std::optional<ffi::AnyBuffer>;

// Removes the first word from a text, and returns it.
inline std::string_view TakeWord(std::string_view& text) {
  size_t size = 0;  // a word is too short for `memchr`
  while (size < text.size() && text[size] != ' ') ++size;
  const std::string_view word = text.substr(0, size);
  text.remove_prefix(std::min(text.size(), word.size() + 1));
  return word;
}

inline std::vector<std::string_view> Words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) words.push_back(TakeWord(text));
  return words;
}

inline size_t CountWords(std::string_view text) {
  return text.empty() ? 0 : 1 + std::count(text.begin(), text.end() - 1, ' ');
}

// Sets an enumerator from its name, and returns whether `names` has that name. `names` must be in
// the enumeration's order.
template <typename Names, typename Enum>
bool Parse(const Names& names, std::string_view name, Enum& value) {
  const auto found = std::find(std::begin(names), std::end(names), name);
  if (found == std::end(names)) return false;
  value = static_cast<Enum>(found - std::begin(names));
  return true;
}

// The attributes `operands` and `results` name the buffers present, in order and between spaces.
// This puts each in `*find_slot(is_result, name)`, which is null for a name that is not allowed.
template <typename FindSlot>
ffi::Error FillSlots(ffi::RemainingArgs args, ffi::RemainingRets rets, std::string_view operands,
                     std::string_view results, FindSlot find_slot) {
  if (CountWords(operands) != args.size()) {
    return Invalid("operands must name every operand: got ", args.size(), " for \"", operands,
                   "\"");
  }
  if (CountWords(results) != rets.size()) {
    return Invalid("results must name every result: got ", rets.size(), " for \"", results, "\"");
  }
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string_view name = TakeWord(operands);
    Slot* slot = find_slot(/*is_result=*/false, name);
    if (!slot || *slot) return Invalid(name, " is repeated, or no operand of this target");
    auto buffer = args.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return buffer.error();
    *slot = *buffer;
  }
  for (size_t i = 0; i < rets.size(); ++i) {
    const std::string_view name = TakeWord(results);
    Slot* slot = find_slot(/*is_result=*/true, name);
    if (!slot || *slot) return Invalid(name, " is repeated, or no result of this target");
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

inline std::string Describe(ffi::DataType type) {
  constexpr std::pair<ffi::DataType, const char*> kNames[] = {
      {ffi::F64, "float64"}, {ffi::F32, "float32"}, {ffi::F16, "float16"}, {ffi::BF16, "bfloat16"},
      {ffi::S32, "int32"},   {ffi::S8, "int8"},     {ffi::U8, "uint8"}};
  for (const auto& [known, name] : kNames) {
    if (type == known) return name;
  }
  return Concat(type);
}

inline ffi::Error CheckFloats(std::string_view name, const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::F32 || type == ffi::BF16 || type == ffi::F16 || type == ffi::F64) {
    return ffi::Error::Success();
  }
  return Invalid(name, " must be float32, bfloat16, float16 or float64, got ", Describe(type));
}

// Succeeds if the buffer has this type and shape. `source` names the buffer that the type was read
// off, if there is one.
inline ffi::Error Check(std::string_view name, const ffi::AnyBuffer& buffer, ffi::DataType type,
                        const Shape& shape, std::string_view source = "") {
  if (buffer.element_type() != type) {
    const std::string rule = source.empty() ? "be" : Concat("have the type of ", source, ",");
    return Invalid(name, " must ", rule, " ", Describe(type), ", got ",
                   Describe(buffer.element_type()));
  }
  const auto sizes = buffer.dimensions();
  if (std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    return ffi::Error::Success();
  }
  return Invalid(name, " must have shape ", Describe(shape), ", got ", Describe(ShapeOf(buffer)));
}

}  // namespace jaxrnn::buffers
