// How a team's blocks hand each other packets.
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

struct Message {
  int tile;
  unsigned number;

  JAXRNN_INLINE unsigned Box() const { return number % 2; }
  JAXRNN_INLINE unsigned Lap() const { return number / 2 % 2; }
  JAXRNN_INLINE Packet* Inbox() const {
    return TileMemory(tile) + kLayout.cell_threads + Box() * kLayout.inbox;
  }
};

struct BlockExchange {
  JAXRNN_INLINE explicit BlockExchange(const Arguments&) { SyncBlock(); }

  JAXRNN_INLINE void Send(Message message, int, int slot, const Packet& packet) const {
    message.Inbox()[slot] = packet;
  }

  JAXRNN_INLINE const Packet* Receive(Message message) const {
    SyncBlock();
    return message.Inbox();
  }

  JAXRNN_INLINE void Close() const {}
};

struct ClusterExchange {
  JAXRNN_INLINE explicit ClusterExchange(const Arguments&) {
    if (ThreadIndex() < 2 * kMaxTiles) InitBarrier(Barriers() + ThreadIndex());
    SyncCluster();
  }

  JAXRNN_INLINE void Send(Message message, int rank, int slot, const Packet& packet) const {
    SendToBlock(rank, message.Inbox() + slot, packet, BarrierOf(message));
  }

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

// The lowest bit of each half of a packet tells this lap of the mailbox from the last. A packet is
// thus its own flag, which saves a fence and a round trip at every step.
struct MemoryExchange {
  JAXRNN_INLINE explicit MemoryExchange(const Arguments& arguments)
      : mailboxes_(static_cast<Packet*>(arguments.mailboxes) +
                   Index{Team()} * arguments.tiles * 2 * kLayout.mailbox) {
    SyncBlock();
  }

  JAXRNN_INLINE void Send(Message message, int rank, int slot, const Packet& packet) const {
    Post(Mailbox(message, rank) + slot, Tagged(packet, message.Lap()));
  }

  // The caller has passed a `SyncBlock` since it read the last message.
  JAXRNN_INLINE const Packet* Receive(Message message) const {
    constexpr int kEach = CeilDiv(kLayout.message, kThreads);
    const Packet* from = Mailbox(message, Rank()) + ThreadIndex();
    Packet packets[kEach];
    for (unsigned stale = 1; stale & 1;) {
      stale = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (!HasPacket(i)) continue;
        packets[i] = Poll(from + i * kThreads);
        stale |= (packets[i].word[0] ^ message.Lap()) | (packets[i].word[2] ^ message.Lap());
      }
    }
    Packet* inbox = SharedMemory() + kLayout.inbox_at;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (HasPacket(i)) inbox[i * kThreads + ThreadIndex()] = Tagged(packets[i], 0);
    }
    SyncBlock();
    return inbox;
  }

  JAXRNN_INLINE void Close() const {}

 private:
  static JAXRNN_INLINE bool HasPacket(int i) {
    return i < kLayout.message / kThreads || ThreadIndex() < kLayout.message % kThreads;
  }

  static JAXRNN_INLINE Packet Tagged(const Packet& packet, unsigned tag) {
    return {(packet.word[0] & ~1u) | tag, packet.word[1], (packet.word[2] & ~1u) | tag,
            packet.word[3]};
  }

  // Onward sweeps send the same to everyone, so their blocks share a mailbox.
  JAXRNN_INLINE Packet* Mailbox(Message message, int rank) const {
    return mailboxes_ + (2 * message.tile + message.Box()) * kLayout.mailbox +
           (kOnward ? 0 : rank * kLayout.message);
  }

  Packet* mailboxes_;
};

using Exchange = Choose<kRoute == Route::kBlock, BlockExchange,
                        Choose<kRoute == Route::kCluster, ClusterExchange, MemoryExchange>>;

}  // namespace jaxrnn::cuda
