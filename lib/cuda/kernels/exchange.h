// Passes each step's results between the blocks of a team, by one of three routes. plan.h defines
// the terms. Each route is a class with `Send`, `Prefetch`, `Receive` and `Close`.
//
// Each tile has its own numbered messages, and each block sends a part of every message to every
// block. Two inboxes are enough: a block sends its part of message n + 2 only once it has all of
// n + 1, and every block sent its part of that after a `SyncBlock` that followed its reading of n.
//
// Nobody waits for a block that is not running, since a cluster is scheduled whole and the route
// through device memory takes a cooperative launch. No wait depends on the values sent.
#pragma once

#include "cuda/kernels/team.h"

namespace jaxrnn::cuda {

// Names one message of one tile. Messages alternate between two boxes, and the lap tells a message
// from the last one in the same box.
struct Message {
  int tile;
  unsigned number;

  // A block receives the tiles' messages in this order, from one job into the next.
  JAXRNN_INLINE Message Next() const {
    return tile + 1 < kTileCount ? Message{tile + 1, number} : Message{0, number + 1};
  }
  JAXRNN_INLINE unsigned Box() const { return number % 2; }
  JAXRNN_INLINE unsigned Lap() const { return number / 2 % 2; }
  JAXRNN_INLINE Packet* Inbox() const {
    return TileMemory(tile) + kLayout.cell_threads + Box() * kLayout.inbox;
  }
};

// The route for a team of one block, which needs only its own shared memory.
struct BlockExchange {
  JAXRNN_INLINE explicit BlockExchange(const Arguments&) { SyncBlock(); }

  JAXRNN_INLINE void Send(Message message, int, int slot, const Packet& packet) const {
    message.Inbox()[slot] = packet;
  }

  JAXRNN_INLINE void Prefetch(Message) const {}

  JAXRNN_INLINE const Packet* Receive(Message message) const {
    SyncBlock();
    return message.Inbox();
  }

  JAXRNN_INLINE void Close() const {}
};

// The route for a thread-block cluster, whose blocks store into each other's shared memory.
struct ClusterExchange {
  JAXRNN_INLINE explicit ClusterExchange(const Arguments&) {
    if (ThreadIndex() < 2 * kTileCount) InitBarrier(Barriers() + ThreadIndex());
    SyncCluster();
  }

  JAXRNN_INLINE void Send(Message message, int rank, int slot, const Packet& packet) const {
    SendToBlock(rank, message.Inbox() + slot, packet, BarrierOf(message));
  }

  JAXRNN_INLINE void Prefetch(Message) const {}

  JAXRNN_INLINE const Packet* Receive(Message message) const {
    if (ThreadIndex() == kThreads - 1) {
      Expect(BarrierOf(message), kLayout.message * kPacketBytes);
    }
    while (!HasEnded(BarrierOf(message), message.Lap())) {
    }
    return message.Inbox();
  }

  // No block may leave while its packets are in flight.
  JAXRNN_INLINE void Close() const { SyncCluster(); }

 private:
  static JAXRNN_INLINE Barrier* Barriers() { return reinterpret_cast<Barrier*>(SharedMemory()); }
  static JAXRNN_INLINE Barrier* BarrierOf(Message message) {
    return Barriers() + 2 * message.tile + message.Box();
  }
};

// The route through mailboxes in device memory, which the receivers poll.
//
// The lowest bit of each half of a packet tells this lap of the mailbox from the last. A packet is
// thus its own flag, which saves a fence and a round trip at every step.
//
// A thread may poll for message n of a tile as soon as it has had n - 2, since from then until it
// has had n the mailbox holds one of the two. So with several tiles, each first poll starts a turn
// early and travels while the block works.
struct MemoryExchange {
  JAXRNN_INLINE explicit MemoryExchange(const Arguments& arguments)
      : mailboxes_(static_cast<Packet*>(arguments.mailboxes) +
                   Index{Team()} * kTileCount * 2 * kLayout.mailbox) {
    SyncBlock();
    Prefetch({0, 0});
  }

  JAXRNN_INLINE void Send(Message message, int rank, int slot, const Packet& packet) const {
    Post(Mailbox(message, rank) + slot, Tagged(packet, message.Lap()));
  }

  // Starts the first poll for a message. It must precede the `Receive` of each message.
  JAXRNN_INLINE void Prefetch(Message message) {
    if (kPrefetches) PollAll(message);
  }

  // Waits for a message, and returns it in shared memory. The caller must have passed a `SyncBlock`
  // since it read the last message.
  JAXRNN_INLINE const Packet* Receive(Message message) {
    if (!kPrefetches || IsStale(message)) {
      do {
        PollAll(message);
      } while (IsStale(message));
    }
    Packet* inbox = SharedMemory() + kLayout.inbox_at;
    if constexpr (kOnward) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (HasPacket(i)) inbox[i * kPollers + ThreadIndex()] = Tagged(packets_[i], 0);
      }
    } else if (HasPacket(0)) {
      inbox[ThreadIndex()] = Total();
    }
    SyncBlock();
    return inbox;
  }

  JAXRNN_INLINE void Close() const {}

 private:
  static constexpr int kPollers = kLayout.pollers, kEach = CeilDiv(kLayout.message, kPollers);
  // The further terms of a second derivative leave no registers for prefetching.
  static constexpr bool kHasOneTerm = kPlan.variant.absent >> (kOnward ? kInH : kInZ) & 1;
  static constexpr bool kPrefetches = kTileCount > 1 && kHasOneTerm;

  // Returns whether this thread polls an `i`th packet of the message.
  static JAXRNN_INLINE bool HasPacket(int i) {
    const int threads = i < kLayout.message / kPollers ? kPollers : kLayout.message % kPollers;
    return threads == kThreads || ThreadIndex() < threads;
  }

  JAXRNN_INLINE void PollAll(Message message) {
    const Packet* from = Mailbox(message, Rank()) + ThreadIndex();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (HasPacket(i)) packets_[i] = Poll(from + i * kPollers);
    }
  }

  // Returns whether any of the polled packets is still that of the previous lap.
  JAXRNN_INLINE bool IsStale(Message message) const {
    unsigned stale = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (!HasPacket(i)) continue;
      stale |= (packets_[i].word[0] ^ message.Lap()) | (packets_[i].word[2] ^ message.Lap());
    }
    return stale & 1;
  }

  // Returns the sum of this thread's packets, which are parts of the same four sums. The order is
  // fixed, whatever their arrival.
  JAXRNN_INLINE Packet Total() const {
    Packet total = Tagged(packets_[0], 0);
#pragma unroll
    for (int i = 1; i < kEach; ++i) {
      if (!HasPacket(i)) continue;
      const Packet part = Tagged(packets_[i], 0);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        total.word[k] = Bits(FromBits(total.word[k]) + FromBits(part.word[k]));
      }
    }
    return total;
  }

  // Returns the packet with the lowest bit of each half set to `tag`.
  static JAXRNN_INLINE Packet Tagged(const Packet& packet, unsigned tag) {
    return {(packet.word[0] & ~1u) | tag, packet.word[1], (packet.word[2] & ~1u) | tag,
            packet.word[3]};
  }

  // Returns the mailbox from which block `rank` reads a message. Forward and tangent sweeps send
  // the same to everyone, so their blocks share one.
  JAXRNN_INLINE Packet* Mailbox(Message message, int rank) const {
    return mailboxes_ + (2 * message.tile + message.Box()) * kLayout.mailbox +
           (kOnward ? 0 : rank * kLayout.message);
  }

  Packet* mailboxes_;
  Packet packets_[kEach];
};

using Exchange = Choose<kRoute == Route::kBlock, BlockExchange,
                        Choose<kRoute == Route::kCluster, ClusterExchange, MemoryExchange>>;

}  // namespace jaxrnn::cuda
