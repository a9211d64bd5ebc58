#include "cpu/loop/program.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "ffi/buffers.h"

namespace jaxrnn::cpu::loop {
namespace {

constexpr int64_t kHeaderWords = 3, kScratchWords = 2, kLeadingWords = 4, kPlaces = 4;
// These keep every product of sizes within 64 bits.
constexpr int64_t kMostItems = 1 << 16, kWidest = 1 << 24, kLongestAxis = int64_t{1} << 31;

#define JAXRNN_OPERANDS(name, operands) operands,
constexpr int kOperandCounts[] = {JAXRNN_LOOP_CODES(JAXRNN_OPERANDS)};

constexpr bool Within(int64_t value, int64_t low, int64_t high) {
  return low <= value && value <= high;
}

ffi::Error AddBuffer(const ffi::AnyBuffer& given, Storage storage, Program& program,
                     buffers::Shape& sizes) {
  const auto shape = given.dimensions();
  const size_t number = program.buffers.size();
  if (number == 0) {
    if (shape.size() < 3) return Invalid("a loop's buffers must have at least three axes");
    program.type = given.element_type();
    sizes.assign(shape.size() - 1, 1);
  }
  const ffi::DataType type = given.element_type();
  const ffi::DataType integer = program.type == ffi::F32 ? ffi::S32 : ffi::S64;
  if ((type != program.type && type != integer) ||
      (program.type != ffi::F32 && program.type != ffi::F64)) {
    return Invalid("a loop's buffers must be all float32 and int32 or all float64 and int64, got ",
                   buffers::Describe(type), " for buffer ", number);
  }
  bool fits = shape.size() == sizes.size() + 1;
  for (size_t axis = 0; fits && axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) sizes[axis] = shape[axis];
    fits = Within(shape[axis], 1, kLongestAxis) && (shape[axis] == 1 || shape[axis] == sizes[axis]);
  }
  if (!fits) {
    return Invalid("buffer ", number, " of a loop must broadcast to ", buffers::Describe(sizes),
                   " but for its last axis, got ", buffers::Describe(buffers::ShapeOf(given)));
  }
  const int64_t width = shape.back(), rows = shape[shape.size() - 2],
                steps = shape[shape.size() - 3];
  program.buffers.push_back({storage, width, given.untyped_data(), shape.begin(),
                             steps > 1 ? rows * width : 0, rows > 1 ? width : 0});
  return ffi::Error::Success();
}

ffi::Error ReadBuffers(ffi::RemainingArgs operands, ffi::RemainingRets results, Program& program) {
  if (results.size() == 0) return Invalid("a loop must have a result");
  buffers::Shape sizes;
  for (size_t n = 0; n < operands.size(); ++n) {
    const auto operand = operands.get<ffi::AnyBuffer>(n);
    if (operand.has_error()) return operand.error();
    JAXRNN_TRY(AddBuffer(*operand, Storage::kOperand, program, sizes));
  }
  for (size_t n = 0; n < results.size(); ++n) {
    auto result = results.get<ffi::AnyBuffer>(n);
    if (result.has_error()) return result.error();
    JAXRNN_TRY(AddBuffer(**result, Storage::kResult, program, sizes));
  }
  program.groups.assign(sizes.begin(), sizes.end() - 2);
  program.steps = sizes[sizes.size() - 2];
  program.rows = sizes.back();
  for (size_t n = operands.size(); n < program.buffers.size(); ++n) {
    const Buffer& result = program.buffers[n];
    if (result.width == 0 ||
        !std::equal(program.groups.begin(), program.groups.end(), result.shape)) {
      return Invalid("buffer ", n,
                     " of a loop is a result, so it must have elements for every group");
    }
  }
  return ffi::Error::Success();
}

// Returns how many lines, and how many elements of each, an instruction touches at its place n.
// A lookup may read further lines of its table, but keeps within the buffer by itself.
std::pair<int64_t, int64_t> Extent(const Instruction& instruction, int n) {
  const auto& [code, count, depth, at] = instruction;
  switch (code) {
    case Code::product:
    case Code::product_transposed:
      return {1, n == 1 ? depth : n == 2 ? depth * count : count};
    case Code::accumulate:
      return {1, n == 1 ? depth : n == 0 ? depth * count : count};
    case Code::sum:
    case Code::largest:
    case Code::argmax:
    case Code::dot:
      return {depth, n == 0 ? 1 : count};
    case Code::sum_of_lines:
      return {n == 0 ? 1 : depth, count};
    case Code::lookup:
      return {n == 2 ? 1 : depth, n == 1 ? 1 : count};
    default:
      return {depth, count};
  }
}

bool HasValidStrides(const Instruction& instruction, int n) {
  const Code code = instruction.code;
  const Place& place = instruction.at[n];
  const bool is_contiguous = n == 0 || IsProduct(code) || code == Code::accumulate ||
                             code == Code::sum || code == Code::largest || code == Code::argmax ||
                             code == Code::dot || code == Code::lookup;
  // Lines that are written must not overlap, which also bounds the work by the buffer's size.
  const auto [lines, length] = Extent(instruction, n);
  int64_t least = n == 0 && lines > 1 ? length : -kLongestAxis;
  if (code == Code::lookup && n == 2) least = 1;
  if (!Within(place.line_stride, least, kLongestAxis)) return false;
  if (is_contiguous) return place.stride == 1;
  return code == Code::copy ? Within(place.stride, -kLongestAxis, kLongestAxis)
                            : Within(place.stride, 0, 1);
}

// Returns what is wrong with an instruction's place n, or null if nothing is.
const char* Fault(const Program& program, const Instruction& instruction, int n) {
  const Code code = instruction.code;
  const Place& place = instruction.at[n];
  const bool is_absent = place.buffer == -1, accumulates = code == Code::accumulate;
  if (n > kOperandCounts[static_cast<int>(code)]) return is_absent ? nullptr : "is one too many";
  if (is_absent && IsProduct(code) && n == 3) return nullptr;
  if (!Within(place.buffer, 0, program.buffers.size() - 1)) return "names no buffer";

  const Buffer& buffer = program.buffers[place.buffer];
  const bool multiplies = IsProduct(code) || accumulates;
  const bool is_matrix = multiplies && n == (accumulates ? 0 : 2);
  if (!HasValidStrides(instruction, n)) return "has a wrong stride";
  if (n == 0 && buffer.storage == Storage::kOperand) return "writes to an operand";
  if (multiplies && buffer.storage == Storage::kBlock) return "lasts only between products";
  if (is_matrix && (buffer.storage != (accumulates ? Storage::kResult : Storage::kOperand) ||
                    buffer.step_stride || buffer.row_stride)) {
    return "is no matrix for all steps and rows";
  }
  const auto [lines, length] = Extent(instruction, n);
  const int64_t down = (lines - 1) * place.line_stride, along = (length - 1) * place.stride;
  const int64_t before = std::min<int64_t>(down, 0) + std::min<int64_t>(along, 0);
  const int64_t after = down + along - before;
  const bool is_inside = Within(place.offset, -before, buffer.width - 1 - after);
  return is_inside ? nullptr : "reaches outside its buffer";
}

ffi::Error AddInstruction(const int64_t* words, int64_t place_words, int64_t number,
                          Program& program) {
  const int64_t stage = words[0], code = words[1];
  if (!Within(stage, 0, kStageCount - 1) || !Within(code, 0, std::size(kOperandCounts) - 1) ||
      !Within(words[2], 1, kWidest) || !Within(words[3], 1, kWidest) ||
      (Code(code) == Code::accumulate) != (stage == kTotals)) {
    return Invalid("instruction ", number, " of the program has a wrong stage, code or size");
  }
  Instruction instruction{Code(code), words[2], words[3], {}};
  for (int n = 0; n < kPlaces; ++n) {
    const int64_t* const place = words + kLeadingWords + n * place_words;
    instruction.at[n] = {place[0], place[1], place[2], place_words > 3 ? place[3] : 0};
    if (const char* fault = Fault(program, instruction, n)) {
      return Invalid("place ", n, " of instruction ", number, " of the program ", fault);
    }
    if (instruction.at[n].buffer >= 0)
      program.buffers[instruction.at[n].buffer].stages |= 1 << stage;
  }
  program.stages[stage].push_back(instruction);
  return ffi::Error::Success();
}

}  // namespace

int64_t Program::GroupCount() const {
  int64_t count = 1;
  for (int64_t size : groups) count *= size;
  return count;
}

int64_t Program::GroupOffset(const Buffer& buffer, int64_t group) const {
  const int64_t rank = groups.size();
  int64_t offset = 0, stride = buffer.width * buffer.shape[rank] * buffer.shape[rank + 1];
  for (int64_t axis = rank - 1; axis >= 0; stride *= buffer.shape[axis--]) {
    offset += group % groups[axis] % buffer.shape[axis] * stride;
    group /= groups[axis];
  }
  return offset;
}

ffi::Error Read(int version, ffi::Span<const int64_t> words, ffi::RemainingArgs operands,
                ffi::RemainingRets results, Program& program) {
  const int64_t length = words.size(), place_words = version == 1 ? 3 : 4;
  const int64_t instruction_words = kLeadingWords + kPlaces * place_words;
  if (length < kHeaderWords || !Within(words[0], 0, 1) || !Within(words[1], 0, kMostItems) ||
      !Within(words[2], 0, kMostItems) ||
      length != kHeaderWords + words[1] * kScratchWords + words[2] * instruction_words) {
    return Invalid("the program's header is wrong, or does not fit its ", length, " words");
  }
  program.reverse = words[0];
  JAXRNN_TRY(ReadBuffers(operands, results, program));
  const int64_t* next = words.begin() + kHeaderWords;
  for (int64_t n = 0; n < words[1]; ++n, next += kScratchWords) {
    if (!Within(next[0], 0, static_cast<int>(Storage::kChunk)) || !Within(next[1], 1, kWidest)) {
      return Invalid("scratch buffer ", n, " of the program has a wrong storage or width");
    }
    program.buffers.push_back({Storage(next[0]), next[1]});
  }
  for (int64_t n = 0; n < words[2]; ++n, next += instruction_words)
    JAXRNN_TRY(AddInstruction(next, place_words, n, program));
  return ffi::Error::Success();
}

}  // namespace jaxrnn::cpu::loop
