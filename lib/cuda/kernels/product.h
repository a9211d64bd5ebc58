// Multiplies a tile of rows by w_hh, across the blocks of a team. plan.h defines the terms.
//
// All threads call `Begin`, the cell threads with their operand. Later all call `Finish`, which
// gives the cell threads their sums. The exchange between the blocks happens in between.
#pragma once

#include "cuda/kernels/exchange.h"
#include "cuda/kernels/matrix.h"

namespace jaxrnn::cuda {

// The parts that `Gather` and `Scatter` share.
class ProductBase {
 public:
  JAXRNN_INLINE explicit ProductBase(const Arguments& arguments) : exchange(arguments) {}

  BlockWeights matrix;
  Exchange exchange;

 protected:
  // Returns the buffer in which the cell threads and the product hand each other this turn's data.
  // There are two, since a fast warp may write the next while a slow one reads this.
  JAXRNN_INLINE Packet* NextHandoff() {
    turn_ ^= 1;
    return SharedMemory() + kLayout.handoffs_at + turn_ * kLayout.handoff;
  }

  // Returns the pair with zeros for units beyond H. Their weights are zero, but that would not stop
  // a NaN.
  static JAXRNN_INLINE Pair WithoutPadding(Pair pair) {
    if (kHidden % kUnits == 0) return pair;
    return {Unit() < kHidden ? pair.low : 0, Unit() + 1 < kHidden ? pair.high : 0};
  }

  // Writes this thread's pair into the product's operand, at depth `k` of its row.
  static JAXRNN_INLINE void PutOperand(Packet* operand, unsigned k, Pair pair) {
    Packet* packet = operand + OperandSlot(k / kLayout.per_packet, RowInTile());
    reinterpret_cast<Operand::Packed*>(packet)[k % kLayout.per_packet / 2] =
        Operand::Pack(WithoutPadding(pair));
  }

  // Returns the total of this thread's `kParts` partial sums of one output. The order is fixed, so
  // that runs repeat to the bit.
  template <int kParts, int kOutputs>
  static JAXRNN_INLINE Pair AddParts(const Packet* parts, int output) {
    constexpr int kChains = kParts >= 8 ? 4 : 1;
    const Pair* first = reinterpret_cast<const Pair*>(parts + SumsSlot(output, RowInTile() / 2));
    Pair chains[kChains];
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const Pair part = first[i * kOutputs * kTileRows / 2 + RowInTile() % 2];
      chains[i % kChains] = i < kChains ? part : chains[i % kChains] + part;
    }
#pragma unroll
    for (int i = 1; i < kChains; ++i) chains[0] = chains[0] + chains[i];
    return chains[0];
  }

 private:
  int turn_ = 0;
};

// Computes h @ w_hh. Every block gets all of h, and multiplies it into its own units' sums.
class Gather : public ProductBase {
 public:
  using ProductBase::ProductBase;

  JAXRNN_INLINE void Begin(Message message, const Pair (&h)[kMaxParts]) {
    if (!IsCellThread()) return;
    if constexpr (kRoute == Route::kBlock) {
      PutOperand(message.Inbox(), Unit(), h[0]);
    } else {
      // Each lane that gave to a packet gets a copy, and they share out the blocks.
      constexpr int kCopies = kLayout.per_packet / 2;
      constexpr int kTargets = kRoute == Route::kCluster ? kLayout.blocks : 1;
      const Pair own = WithoutPadding(h[0]);
      const Packet packet = Assemble(Operand::Pack(own), own);
      const int slot = OperandSlot(Unit() / kLayout.per_packet, RowInTile());
#pragma unroll
      for (int first = 0; first < kTargets; first += kCopies) {
        const int rank = first + Lane() / 2 % kCopies;
        if (rank < kTargets) exchange.Send(message, rank, slot, packet);
      }
    }
  }

  JAXRNN_INLINE void Finish(Message message, Pair (&sums)[kMaxParts]) {
    Packet* parts = NextHandoff();
    matrix.Multiply(exchange.Receive(message),
                    [=](int split, int output, int row_pair, const Packet& packet) {
                      parts[split * 2 * kLayout.outputs + SumsSlot(output, row_pair)] = packet;
                    });
    exchange.Prefetch(message.Next());
    SyncBlock();
    if (!IsCellThread()) return;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      sums[gate] = AddParts<kPlan.splits, kLayout.outputs>(parts, gate * kUnits + UnitInBlock());
    }
  }

 private:
  // These collect a whole packet from the neighbouring lanes' pairs, in 32 bits or in 16.
  static JAXRNN_INLINE Packet Assemble(Pair pair, Pair) {
    const int first = Lane() & ~2;
    return {Shuffle(Bits(pair.low), first), Shuffle(Bits(pair.high), first),
            Shuffle(Bits(pair.low), first + 2), Shuffle(Bits(pair.high), first + 2)};
  }

  static JAXRNN_INLINE Packet Assemble(unsigned word, Pair exact) {
    if (kRoute == Route::kMemory && UnitInBlock() % 4 == 0 && word % 2 == 1) {
      // The tag will take this number's last bit. Rounding to an even neighbour leaves no bias.
      const float rounded = Operand::Widen(static_cast<unsigned short>(word));
      word += (rounded > 0 ? exact.low > rounded : exact.low < rounded) ? 1 : -1;
    }
    const int first = Lane() & ~6;
    return {Shuffle(word, first), Shuffle(word, first + 2), Shuffle(word, first + 4),
            Shuffle(word, first + 6)};
  }
};

// Computes dz @ w_hh.T. A block multiplies its own units' dz into a part of every unit's dh, and
// sends each part to that unit's block. This moves less than gathering dz would.
class Scatter : public ProductBase {
 public:
  using ProductBase::ProductBase;

  JAXRNN_INLINE void Begin(Message message, const Pair (&dz)[kMaxParts]) {
    Packet* operand = NextHandoff();
    if (IsCellThread()) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        PutOperand(operand, gate * kUnits + UnitInBlock(), dz[gate]);
      }
    }
    SyncBlock();
    matrix.Multiply(operand, [&](int split, unsigned output, int row_pair, const Packet& packet) {
      const int part = Rank() * kPlan.splits + split;
      exchange.Send(message, output / kUnits,
                    part * 2 * kUnits + SumsSlot(output % kUnits, row_pair), packet);
    });
  }

  JAXRNN_INLINE void Finish(Message message, Pair (&dh)[kMaxParts]) {
    const Packet* parts = exchange.Receive(message);
    exchange.Prefetch(message.Next());
    if (IsCellThread())
      dh[0] = AddParts<kLayout.inbox / (2 * kUnits), kUnits>(parts, UnitInBlock());
  }
};

}  // namespace jaxrnn::cuda
