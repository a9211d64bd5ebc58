// The host's version of lib/cuda/kernels/device.h, over the emulator.
#pragma once

#include "cuda/kernels/plan.h"
#include "machine.h"

#define JAXRNN_KERNEL(threads)                   \
  extern "C" const int jaxrnn_threads = threads; \
  extern "C" void

namespace jaxrnn::cuda {

struct alignas(kPacketBytes) Packet {
  unsigned word[4];
};

using Barrier = unsigned long long;

using emulator::Assume;
using emulator::BlockCount, emulator::BlockIndex, emulator::ThreadIndex, emulator::SyncBlock,
    emulator::Shuffle;
using emulator::CommitCopies, emulator::FromF16;
using emulator::Expect, emulator::HasEnded, emulator::InitBarrier, emulator::SyncCluster;

inline Packet* SharedMemory() { return static_cast<Packet*>(emulator::SharedMemory()); }

inline unsigned Bits(float x) { return __builtin_bit_cast(unsigned, x); }
inline float FromBits(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned Pack(emulator::Operand type, float low, float high) {
  return emulator::Round(type, low) | unsigned{emulator::Round(type, high)} << 16;
}
inline unsigned PackBf16(float low, float high) {
  return Pack(emulator::Operand::kBf16, low, high);
}
inline unsigned PackF16(float low, float high) { return Pack(emulator::Operand::kF16, low, high); }
inline unsigned RoundTf32(float x) { return x != x ? 0x7fffffff : (Bits(x) + 0x1000) & ~0x1fff; }

inline float Exp2(float x) { return __builtin_exp2f(x); }
inline float Reciprocal(float x) { return 1 / x; }
inline float RoughTanh(float x) { return FromBits(RoundTf32(__builtin_tanhf(x))); }

#define JAXRNN_MMA(Type)                                                                    \
  inline void Mma##Type(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { \
    emulator::Mma(emulator::Operand::k##Type, sums, a, b);                                  \
  }
JAXRNN_MMA(Bf16)
JAXRNN_MMA(F16)
JAXRNN_MMA(Tf32)

template <typename T>
T Load(const void* from) {
  T value;
  emulator::Load(&value, from, sizeof(T));
  return value;
}

template <typename T>
void Store(void* to, T value) {
  emulator::Store(to, &value, sizeof(T));
}

template <int kBytes>
void CopyAsync(void* to, const void* from) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  emulator::CopyAsync(to, from, kBytes);
}

template <int kPending>
void AwaitCopies() {
  emulator::AwaitCopies(kPending);
}

inline void Post(Packet* to, const Packet& packet) { emulator::Post(to, &packet); }

inline Packet Poll(const Packet* from) {
  Packet packet;
  emulator::Poll(&packet, from);
  return packet;
}

inline void SendToBlock(int rank, Packet* to, const Packet& packet, Barrier* barrier) {
  emulator::SendToBlock(rank, to, &packet, barrier);
}

}  // namespace jaxrnn::cuda
