// Holds a block's share of w_hh on chip, and multiplies a tile of rows by it. plan.h defines the
// terms.
//
// The order along the depth is free as long as both sides agree, so each lane takes whole packets.
#pragma once

#include "cuda/kernels/team.h"

namespace jaxrnn::cuda {

// These return a packet's index in shared memory. The operand lies in packets of one row, and the
// sums in packets of two outputs of two rows. The exclusive-ors spread both the writers and the
// readers over all banks.
JAXRNN_INLINE int OperandSlot(unsigned packet, int row) {
  return packet * kTileRows + (row ^ (packet % 4 * 2));
}
JAXRNN_INLINE int SumsSlot(unsigned output, int row_pair) {
  return output * 2 + (row_pair ^ (output / 4 % 4));
}

// A block's share of w_hh. Each thread keeps its fragments in registers, and any that do not fit
// there in shared memory.
class BlockWeights {
 public:
  // Loads the share of one group's w_hh from device memory.
  JAXRNN_INLINE void LoadGroup(const Arguments& arguments, Index group) {
    const auto* w_hh = static_cast<const Weight*>(arguments.w_hh) +
                       arguments.w_hh_entries.Of(group) * kHidden * kColumns;
#pragma unroll
    for (int i = 0; i < kLayout.held_fragments; ++i) {
      held_[i][0] = LoadPacket(w_hh, i, 0);
      held_[i][1] = LoadPacket(w_hh, i, 1);
    }
#pragma unroll 1
    for (int i = 0; i < 2 * kLayout.shared_fragments; ++i) {
      Overflow()[i * kThreads] = LoadPacket(w_hh, kLayout.held_fragments + i / 2, i % 2);
    }
  }

  // Calls `emit(split, output, row_pair, sums)` with this lane's part of each product.
  template <typename Emit>
  JAXRNN_INLINE void Multiply(const Packet* operand, Emit emit) const {
    Packet sums[kTiles];
    Accumulate(Operand{}, operand + Split() * kChunks * kWarp, sums);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (kHasPadding && Output(tile) >= kLayout.outputs) continue;
      emit(Split(), Output(tile), Lane() % 4, sums[tile]);
    }
  }

 private:
  using Weight = Types::Value::Single;
  static constexpr int kTiles = kLayout.warp_tiles, kChunks = kLayout.warp_chunks;
  static constexpr int kColumns = kGates * kHidden;
  static constexpr bool kHasPadding =
      kWarps / kPlan.splits * kTiles * kTileOutputs != kLayout.outputs;

  // Returns which part of the depth this warp sums over.
  static JAXRNN_INLINE int Split() { return unsigned(Warp()) % kPlan.splits; }

  // Returns the output that this lane has as the tile's upper row. The next output is its lower
  // row.
  static JAXRNN_INLINE int Output(int tile) {
    return (Warp() / kPlan.splits * kTiles + tile) * kTileOutputs + Lane() / 4 * 2;
  }

  // Returns this thread's first packet of the weights that lie in shared memory.
  static JAXRNN_INLINE Packet* Overflow() {
    return SharedMemory() + kLayout.weights_at + ThreadIndex();
  }

  JAXRNN_INLINE Packet Fragment(int tile, int chunk, int half) const {
    const int i = tile * kChunks + chunk, beyond = i - kLayout.held_fragments;
    return beyond < 0 ? held_[i][half] : Overflow()[(2 * beyond + half) * kThreads];
  }

  // Loads half of a fragment from device memory. A block has every row of w_hh, and its own units'
  // columns of each gate. The rest is zero.
  static JAXRNN_INLINE Packet LoadPacket(const Weight* w_hh, int fragment, int half) {
    constexpr int kCount = kLayout.per_packet;
    const int output = Output(fragment / kChunks) + half;
    const int k = ((Split() * kChunks + fragment % kChunks) * 4 + Lane() % 4) * kCount;
    const unsigned row = kOnward ? k : output, own = kOnward ? output : k;
    const unsigned gate = own / kUnits, unit = Rank() * kUnits + own % kUnits;
    const bool inside = gate < kGates && row < kHidden && unit < kHidden;
    const int at = row * kColumns + gate * kHidden + unit;
    Weight weights[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool within_edge = kHidden % kCount == 0 || (kOnward ? row : unit) + i < kHidden;
      if (inside && within_edge)
        weights[i] = Load<Weight>(w_hh + at + i * (kOnward ? kColumns : 1));
    }
    Packet packet;
#pragma unroll
    for (int i = 0; i < 4; ++i) packet.word[i] = Word(Operand{}, weights + i * kCount / 4);
    return packet;
  }

  template <typename Narrow>
  static JAXRNN_INLINE unsigned Word(Narrow, const Weight* two) {
    return unsigned(two[0]) | unsigned(two[1]) << 16;
  }
  static JAXRNN_INLINE unsigned Word(Tf32, const Weight* one) {
    return RoundTf32(Types::Value::Widen(*one));
  }
  static JAXRNN_INLINE unsigned Word(F32, const Weight* one) { return Bits(*one); }

  // Multiplies this warp's fragments by the operand on the tensor cores.
  template <typename Type>
  JAXRNN_INLINE void Accumulate(Type, const Packet* operand, Packet (&sums)[kTiles]) const {
    constexpr int kChains = kTiles >= 4 ? 1 : 2;  // independent sums hide the latency of an mma
    float chains[kTiles][kChains][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Packet rows = operand[chunk * kWarp + OperandSlot(Lane() % 4, Lane() / 4)];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Packet upper = Fragment(tile, chunk, 0), lower = Fragment(tile, chunk, 1);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          Type::Mma(chains[tile][i / 2 % kChains],
                    {upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]},
                    {rows.word[i], rows.word[i + 1]});
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto total = [&](int i) {
        return Bits(kChains == 1 ? chains[tile][0][i]
                                 : chains[tile][0][i] + chains[tile][kChains - 1][i]);
      };
      sums[tile] = {total(0), total(2), total(1), total(3)};
    }
  }

  // Multiplies in true float32, which tensor cores lack. The loop over rows stays rolled to keep
  // the code small.
  JAXRNN_INLINE void Accumulate(F32, const Packet* operand, Packet (&sums)[kTiles]) const {
#pragma unroll 1
    for (int row = 0; row < kTileRows; ++row) {
      float parts[kTiles][2] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Packet numbers = operand[chunk * kWarp + OperandSlot(Lane() % 4, row)];
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const Packet weights = Fragment(i / 2, chunk, i % 2);
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            parts[i / 2][i % 2] += FromBits(weights.word[k]) * FromBits(numbers.word[k]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        float sum = parts[i / 2][i % 2];
        sum += FromBits(Shuffle(Bits(sum), Lane() ^ 1));
        sum += FromBits(Shuffle(Bits(sum), Lane() ^ 2));
        if (row == Lane() % 4 * 2) sums[i / 2].word[i % 2] = Bits(sum);
        if (row == Lane() % 4 * 2 + 1) sums[i / 2].word[2 + i % 2] = Bits(sum);
      }
    }
  }

  Packet held_[kLayout.held_fragments][2];
};

}  // namespace jaxrnn::cuda
