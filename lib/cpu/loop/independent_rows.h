// Runs a program that has no matrix products. Its rows then share nothing, so a thread takes a few
// of them through all the steps, and their states never leave its cache.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/loop/program.h"
#include "cpu/schedule.h"
#include "runtime/caches.h"
#include "runtime/scratch.h"

namespace jaxrnn::cpu::loop {

inline bool HasIndependentRows(const Program& program) {
  const auto multiplies = [](const Instruction& each) { return IsProduct(each.code); };
  for (Stage stage : {kOpening, kStep, kClosing}) {
    const std::vector<Instruction>& code = program.stages[stage];
    if (std::any_of(code.begin(), code.end(), multiplies)) return false;
  }
  return program.stages[kAhead].empty() && program.stages[kBehind].empty() &&
         program.stages[kTotals].empty();
}

template <typename T>
class IndependentRows {
 public:
  IndependentRows(const Program& program, Interpreter<T> interpreter)
      : program_(program), interpret_(interpreter) {
    for (const Buffer& buffer : program.buffers) {
      if (buffer.IsScratch()) scratch_width_ += Padded(buffer.width);
    }
  }

  void Run(Team& team) const {
    // The rows of a block share the cost of decoding each instruction. Their scratch may fill half
    // of the first-level cache.
    constexpr int64_t kMostRows = 16;
    const int64_t groups = program_.GroupCount();
    const int64_t fitting = Caches().level1 / 2 / sizeof(T) / (scratch_width_ + 1);
    const int64_t share = CeilDiv(program_.rows, CeilDiv(team.size(), groups));
    const int64_t block_rows = std::clamp<int64_t>(std::min(fitting, share), 1, kMostRows);
    const int64_t blocks = CeilDiv(program_.rows, block_rows);
    const auto run = [&](Range some, Team&) {
      const ScratchRows<T> scratch(block_rows, scratch_width_);
      std::vector<Rows<T>> buffers(program_.buffers.size());
      for (int64_t n = some.begin; n < some.end; ++n) {
        const int64_t first = n % blocks * block_rows;
        RunBlock(n / blocks, {first, std::min(first + block_rows, program_.rows)}, scratch,
                 buffers);
      }
    };
    RunIndependentLoops(groups * blocks, /*are_single_steps=*/false, team, run);
  }

  // Returns how many threads can have rows of their own.
  int64_t MostThreads() const { return program_.GroupCount() * program_.rows; }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(T);
  static constexpr int64_t kStepsAhead = 3;

  static int64_t Padded(int64_t width) { return CeilDiv(width, kLine) * kLine; }

  // The processor follows a long run of memory by itself, but not short ones that lie a step apart
  // or come in reverse. GCC deletes a call of a function that only prefetches, unless it is
  // inlined.
  __attribute__((always_inline)) static void Prefetch(const T* first, const Rows<T>& buffer,
                                                      int64_t rows) {
    constexpr int64_t kShortRun = 2048 / sizeof(T);
    const int64_t count = std::min((rows - 1) * buffer.stride + buffer.width, kShortRun);
    for (int64_t n = 0; n < count; n += kLine) __builtin_prefetch(first + n, 0, /*locality=*/2);
  }

  void RunBlock(int64_t group, Range rows, const ScratchRows<T>& scratch,
                std::vector<Rows<T>>& buffers) const {
    const int64_t first_step = program_.reverse ? program_.steps - 1 : 0;
    int64_t taken = 0;
    for (size_t n = 0; n < buffers.size(); ++n) {
      const Buffer& buffer = program_.buffers[n];
      if (buffer.IsScratch()) {
        buffers[n] = {scratch[0] + taken, scratch.stride(), 0, buffer.width};
        taken += Padded(buffer.width);
      } else {
        T* const data = static_cast<T*>(buffer.data) + program_.GroupOffset(buffer, group) +
                        first_step * buffer.step_stride + rows.begin * buffer.row_stride;
        buffers[n] = {data, buffer.row_stride, 0, buffer.width};
      }
    }
    const auto execute = [&](Stage stage) {
      const std::vector<Instruction>& code = program_.stages[stage];
      interpret_(code.data(), code.data() + code.size(), buffers.data(), rows.size(), rows.size());
    };
    execute(kOpening);
    execute(kStep);
    for (int64_t done = 1; done < program_.steps; ++done) {
      for (size_t n = 0; n < buffers.size(); ++n) {
        const int64_t stride = program_.buffers[n].step_stride;
        if (stride == 0) continue;
        const int64_t advance = program_.reverse ? -stride : stride;
        buffers[n].data += advance;
        if (done + kStepsAhead < program_.steps)
          Prefetch(buffers[n].data + kStepsAhead * advance, buffers[n], rows.size());
      }
      execute(kStep);
    }
    execute(kClosing);
  }

  const Program& program_;
  const Interpreter<T> interpret_;
  int64_t scratch_width_ = 0;
};

}  // namespace jaxrnn::cpu::loop
