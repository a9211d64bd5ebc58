// The standard cells, and the flags of a step. NVRTC reads this file too, so it includes nothing.
#pragma once

namespace jaxrnn {

enum class Cell { kLstm, kGru, kTanh, kRelu };
constexpr int kCellCount = 4;
constexpr const char* kCellNames[kCellCount] = {"lstm", "gru", "tanh", "relu"};

constexpr int kSkip = 1, kReset = 2;  // the bits of jaxrnn/_flags.py

constexpr int GateCount(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

}  // namespace jaxrnn
