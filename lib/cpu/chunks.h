// The division of a loop's steps into chunks, which pass through the pipeline of schedule.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/ranges.h"

namespace jaxrnn::cpu {

// Chunks are numbered in the order in which they run, so those of a descending loop start at the
// last step. They set the order of the sums over time, such as the weight gradients. Their
// boundaries must therefore never depend on the number of threads.
class Chunks {
 public:
  // Returns the steps in a chunk that has enough rows (steps times batch) for an efficient
  // product, yet leaves a short loop enough chunks to overlap.
  static int64_t UsualLength(int64_t steps, int64_t batch) {
    constexpr int64_t kFewestRows = 32, kMostRows = 128, kChunksToOverlap = 8;
    if (steps == 1) return 1;  // a single step is short enough to notice a division
    const int64_t rows = std::clamp(steps * batch / kChunksToOverlap, kFewestRows, kMostRows);
    return std::clamp<int64_t>(rows / batch, 1, steps);
  }

  // Makes chunks of `length` steps each. The last may be shorter.
  Chunks(int64_t steps, int64_t length, bool descends)
      : steps_(steps),
        longest_(length),
        count_(length == 1 ? steps : CeilDiv(steps, length)),
        descends_(descends) {}

  // Makes chunks of any lengths: `ends[n]` steps have run when chunk n is done.
  Chunks(std::vector<int64_t> ends, bool descends)
      : steps_(ends.back()), count_(ends.size()), descends_(descends), ends_(std::move(ends)) {
    for (int64_t chunk = 0; chunk < count_; ++chunk) {
      longest_ = std::max(longest_, Times(chunk).size());
    }
  }

  int64_t count() const { return count_; }
  int64_t longest() const { return longest_; }  // in steps
  bool Exists(int64_t chunk) const { return 0 <= chunk && chunk < count_; }

  // Returns the times of a chunk's steps.
  Range Times(int64_t chunk) const {
    const int64_t begin = StepsBefore(chunk), end = StepsBefore(chunk + 1);
    return descends_ ? Range{steps_ - end, steps_ - begin} : Range{begin, end};
  }

  // Calls body(t) for each step of a chunk, in the order in which they run.
  template <typename Body>
  void ForEachStep(int64_t chunk, const Body& body) const {
    const Range times = Times(chunk);
    for (int64_t n = 0; n < times.size(); ++n)
      body(descends_ ? times.end - 1 - n : times.begin + n);
  }

 private:
  int64_t StepsBefore(int64_t chunk) const {
    if (ends_.empty()) return std::min(steps_, chunk * longest_);
    return chunk ? ends_[chunk - 1] : 0;
  }

  int64_t steps_;
  int64_t longest_ = 0;
  int64_t count_;
  bool descends_;
  std::vector<int64_t> ends_;  // empty if the chunks have one length
};

}  // namespace jaxrnn::cpu
