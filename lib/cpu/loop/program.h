// A loop's program, read from its custom call and checked against that call's buffers.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/loop/instruction.h"
#include "runtime/errors.h"

namespace jaxrnn::cpu::loop {

// When an instruction runs. Time passes in chunks of a few steps, and only `kStep` is serial.
enum Stage {
  kOpening,  // once, before all steps
  kAhead,    // on a whole chunk before its steps: what no state reaches
  kStep,
  kBehind,   // on a whole chunk after its steps: what reaches no state
  kTotals,   // after that: each `accumulate`
  kClosing,  // once, after all steps
  kStageCount
};

enum class Storage {
  kBlock,  // scratch that lasts from one product to the next
  kRow,    // scratch for each row of the batch
  kChunk,  // scratch for each row at each step of a chunk
  kOperand,
  kResult
};

// An operand or result is [*groups, steps, rows, width], where an axis of size 1 is broadcast. It
// holds floats of the program's type, or signed integers of the same size.
struct Buffer {
  bool IsScratch() const { return storage != Storage::kOperand && storage != Storage::kResult; }

  Storage storage;
  int64_t width;
  void* data = nullptr;
  const int64_t* shape = nullptr;
  int64_t step_stride = 0;
  int64_t row_stride = 0;
  unsigned stages = 0;  // a bit for each that uses it
};

struct Program {
  int64_t GroupCount() const;
  // Returns where a group's elements start in an operand or a result.
  int64_t GroupOffset(const Buffer& buffer, int64_t group) const;

  std::vector<int64_t> groups;
  int64_t steps;
  int64_t rows;
  bool reverse;
  ffi::DataType type;
  std::vector<Buffer> buffers;
  std::array<std::vector<Instruction>, kStageCount> stages;
};

constexpr bool IsProduct(Code code) {
  return code == Code::product || code == Code::product_transposed;
}

// The words are
//
//   reverse, the number of scratch buffers, the number of instructions,
//   each scratch buffer: storage, width
//   each instruction: stage, code, count, depth, and four places
//   each place: buffer, offset, stride, and from `version` 2 on, line stride
//
// Buffers are numbered from 0: operands, results, scratch. An absent place has buffer -1.
// No instruction of a program that this accepts reaches outside a buffer, or writes to an operand.
ffi::Error Read(int version, ffi::Span<const int64_t> words, ffi::RemainingArgs operands,
                ffi::RemainingRets results, Program& program);

}  // namespace jaxrnn::cpu::loop
