// Loads a cell thread's inputs from device memory, and stores its results there. plan.h defines the
// terms.
#pragma once

#include "cuda/kernels/team.h"

namespace jaxrnn::cuda {

// Only float32 buffers may have an odd width, and their pairs are not aligned.
constexpr bool kOddWidth = kHidden % 2 == 1;

// Returns where this thread's pair of units lies in one part of one row of a buffer [rows, parts,
// H].
template <typename Type>
JAXRNN_INLINE auto* Address(void* buffer, Index row, int parts, int part) {
  static_assert(!kOddWidth || sizeof(typename Type::Single) == 4);
  return static_cast<typename Type::Single*>(buffer) + (row * parts * kHidden + Unit()) +
         part * kHidden;
}

// Loads this thread's pair from a float32 buffer. An absent buffer reads as zero.
JAXRNN_INLINE Pair LoadFloats(void* buffer, Index row, int parts = 1, int part = 0) {
  if (!buffer) return 0.f;
  const float* from = Address<F32>(buffer, row, parts, part);
  if (!kOddWidth) return Load<Pair>(from);
  return {Load<float>(from), Unit() + 1 < kHidden ? Load<float>(from + 1) : 0};
}

// Stores this thread's pair in each part of a row, unless the buffer is absent.
template <typename Type, int kParts>
JAXRNN_INLINE void StoreParts(void* buffer, Index row, const Pair* pairs) {
  if (!buffer) return;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    auto* to = Address<Type>(buffer, row, kParts, part);
    if (kOddWidth) {
      Store(to, pairs[part].low);
      if (Unit() + 1 < kHidden) Store(to + 1, pairs[part].high);
    } else {
      Store(to, Type::Pack(pairs[part]));
    }
  }
}

// A turn is one step of one tile. The steps count in the sweep's own order.
struct Turn {
  int step, tile;
  Index row;  // this thread's, in a sequence
};

// A job is the rows that a team carries through all steps: some tiles of one group.
class Job {
 public:
  static JAXRNN_INLINE Index Count(const Arguments& a) { return a.groups * PerGroup(a); }

  JAXRNN_INLINE Job(const Arguments& a, Index number)
      : a_(a),
        group_(number / PerGroup(a)),
        first_row_(number % PerGroup(a) * kTileCount * kTileRows + RowInTile()) {
    const bool has_unit = IsCellThread() && (kHidden % kUnits == 0 || Unit() < kHidden);
    const Index tiles = CeilDiv<Index>(a.batch - first_row_, kTileRows);
    tiles_with_row_ = !has_unit ? 0 : tiles < kMaxTiles ? tiles : kMaxTiles;
  }

  JAXRNN_INLINE Index group() const { return group_; }

  // Returns whether this thread has anything in the tile but padding.
  JAXRNN_INLINE bool Has(int tile) const { return tile < tiles_with_row_; }

  // Returns this thread's row in a buffer that has no time axis, such as the initial state.
  JAXRNN_INLINE Index EdgeRow(int tile) const {
    return group_ * a_.batch + first_row_ + tile * kTileRows;
  }

  JAXRNN_INLINE Turn FirstTurn() const {
    return {0, 0, (group_ * a_.steps + (Descends() ? a_.steps - 1 : 0)) * a_.batch + first_row_};
  }

  JAXRNN_INLINE Turn After(Turn turn) const {
    if (kTileCount > 1 && turn.tile + 1 < kTileCount) {
      return {turn.step, turn.tile + 1, turn.row + kTileRows};
    }
    const Index to_next_step = (Descends() ? -a_.batch : a_.batch) - (kTileCount - 1) * kTileRows;
    return {turn.step + 1, 0, turn.row + to_next_step};
  }

  // `HasNoPast` returns whether the forward sweep began at this step. If it did not, `PastRow`
  // returns this thread's row at the step that the forward sweep took before.
  JAXRNN_INLINE bool HasNoPast(Turn turn) const {
    return turn.step == (kOnward ? 0 : a_.steps - 1);
  }
  JAXRNN_INLINE Index PastRow(Turn turn) const {
    return turn.row + (a_.reverse ? a_.batch : -a_.batch);
  }

 private:
  static JAXRNN_INLINE Index PerGroup(const Arguments& a) {
    return CeilDiv<Index>(a.batch, kTileCount * kTileRows);
  }
  // Returns whether the sweep takes the steps from the last index to the first.
  JAXRNN_INLINE bool Descends() const { return (a_.reverse != 0) == kOnward; }

  const Arguments& a_;
  Index group_, first_row_;
  int tiles_with_row_;
};

// All that a cell thread reads from device memory for one turn.
struct Inputs {
  Terms<Pair> terms;  // to add at this step
  Residuals<Pair> residuals;
  decltype(CellAlgebra::Linearise({})) slopes;  // left for the step to derive
  int flags;
  bool is_padding;
};

// Prefetches a cell thread's inputs. A load from device memory takes longer than a step, so each
// thread copies its inputs some turns ahead, into a ring of its own in shared memory, where they
// take no registers.
class Feed {
 public:
  JAXRNN_INLINE Feed(const Arguments& a, const Job& job)
      : a_(a), job_(job), next_(job.FirstTurn()) {
#pragma unroll 1
    for (int i = 0; i < kPlan.ahead; ++i) Fetch();
  }

  // Starts the copies for one more turn. It follows each `Read`, and reuses that place in the ring.
  JAXRNN_INLINE void Fetch() {
    if (next_.step < a_.steps && job_.Has(next_.tile)) {
      if (a_.flags) CopyAsync<4>(Slot(0), static_cast<int*>(a_.flags) + next_.row);
      Inputs unused;
      ForEachStream(unused, [&](auto type, int slot, Pair&, void* buffer, int parts, int part,
                                bool is_past) {
        using Type = decltype(type);
        if (!buffer || (is_past && job_.HasNoPast(next_))) return;
        auto* from = Address<Type>(buffer, is_past ? job_.PastRow(next_) : next_.row, parts, part);
        if (kOddWidth) {
          CopyAsync<4>(&Slot(slot)->low, from);
          if (Unit() + 1 < kHidden) CopyAsync<4>(&Slot(slot)->high, from + 1);
        } else {
          CopyAsync<sizeof(typename Type::Packed)>(Slot(slot), from);
        }
      });
    }
    CommitCopies();
    next_ = job_.After(next_);
    place_ = place_ == (kPlan.ahead - 1) * kPlace ? 0 : place_ + kPlace;
  }

  // Waits for a turn's inputs, and returns them. Padding reads whatever the ring holds, which is
  // harmless because its rows share no sum with real ones.
  JAXRNN_INLINE Inputs Read(Turn turn) const {
    AwaitCopies<kPlan.ahead - 1>();
    Inputs inputs{};
    inputs.flags = a_.flags ? *reinterpret_cast<const int*>(Slot(0)) : 0;
    inputs.is_padding = !job_.Has(turn.tile);
    ForEachStream(inputs, [&](auto type, int slot, Pair& pair, void* buffer, int, int, bool) {
      using Type = decltype(type);
      const auto* packed = reinterpret_cast<const typename Type::Packed*>(Slot(slot));
      pair = buffer ? Type::Unpack(*packed) : Pair(-0.f);  // adding +0 would take an instruction
    });
    if (kReadsPast && job_.HasNoPast(turn) && job_.Has(turn.tile)) {
      inputs.residuals.previous_state = LoadFloats(a_.first_state, job_.EdgeRow(turn.tile));
    }
    return inputs;
  }

 private:
  static constexpr int kPlace = kLayout.streams * kLayout.cell_threads;  // pairs for one turn
  static constexpr bool kReadsNewState = ReadsNewState(kTraits);
  static constexpr bool kIsLinear = kKind != SweepKind::kForward,
                        kReadsPast = kIsLinear && kTraits.saved;

  JAXRNN_INLINE Pair* Slot(int slot) const {
    Pair* own = reinterpret_cast<Pair*>(SharedMemory() + kLayout.feed_at) + ThreadIndex();
    return own + place_ + slot * kLayout.cell_threads;
  }

  // Calls `visit` for each pair that a turn loads, with its slot in the ring. Slot 0 has the flags.
  // The count must agree with `Layout::streams`.
  template <typename Visit>
  JAXRNN_INLINE void ForEachStream(Inputs& inputs, Visit visit) const {
    int slot = 1;
    const auto stream = [&](auto type, Pair* pairs, void* buffer, int parts, bool is_past = false) {
#pragma unroll
      for (int i = 0; i < parts; ++i) visit(type, slot++, pairs[i], buffer, parts, i, is_past);
    };
    using State = Choose<kTraits.reads_c, F32, Types::Value>;
    stream(Types::Term{}, inputs.terms.z, a_.in.z, kGates);
    if (!kIsLinear) return;
    stream(Types::Term{}, &inputs.terms.h, a_.in.h, 1);
    if (kTraits.has_q) stream(Types::Term{}, inputs.terms.q, a_.in.q, kGates);
    if (kTraits.has_c) stream(F32{}, &inputs.terms.c, a_.in.c, 1);
    if (kReadsNewState) stream(State{}, &inputs.residuals.state, a_.states, 1);
    if (!kReadsPast) return;
    stream(State{}, &inputs.residuals.previous_state, a_.states, 1, /*is_past=*/true);
    stream(Types::Gate{}, inputs.residuals.gates, a_.gates, kTraits.saved);
  }

  const Arguments& a_;
  const Job& job_;
  Turn next_;
  unsigned place_ = 0;
};

}  // namespace jaxrnn::cuda
