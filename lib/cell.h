// The standard cells. NVRTC reads this file too, so it includes nothing.
#pragma once

namespace jaxrnn {

enum class Cell { kLstm, kGru, kTanh, kRelu };

constexpr int GateCount(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

}  // namespace jaxrnn
