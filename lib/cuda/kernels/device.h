// Wraps every device instruction that the kernels use. The tests replace this file with the
// emulator's.
#pragma once

#include "cuda/kernels/plan.h"

#define JAXRNN_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

namespace jaxrnn::cuda {

struct alignas(kPacketBytes) Packet {
  unsigned word[4];
};

using Barrier = unsigned long long;

JAXRNN_INLINE int ThreadIndex() { return threadIdx.x; }
JAXRNN_INLINE int BlockIndex() { return blockIdx.x; }
JAXRNN_INLINE int BlockCount() { return gridDim.x; }

JAXRNN_INLINE Packet* SharedMemory() {
  extern __shared__ Packet memory[];
  return memory;
}

JAXRNN_INLINE unsigned SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

JAXRNN_INLINE void Assume(bool holds) { __builtin_assume(holds); }
JAXRNN_INLINE void SyncBlock() { __syncthreads(); }
JAXRNN_INLINE unsigned Shuffle(unsigned word, int lane) { return __shfl_sync(~0u, word, lane); }

// Numbers.

JAXRNN_INLINE unsigned Bits(float x) { return __float_as_uint(x); }
JAXRNN_INLINE float FromBits(unsigned bits) { return __uint_as_float(bits); }

JAXRNN_INLINE unsigned PackBf16(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

JAXRNN_INLINE unsigned PackF16(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

JAXRNN_INLINE float FromF16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

JAXRNN_INLINE unsigned RoundTf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

JAXRNN_INLINE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JAXRNN_INLINE float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Returns the GPU's approximate tanh, whose relative error is within 2^-11.
JAXRNN_INLINE float RoughTanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Defines a function that computes sums[16, 8] += a[16, k] @ b[k, 8] over a warp, in the layouts of
// PTX's `mma`.
#define JAXRNN_MMA(Name, shape, type)                                                         \
  JAXRNN_INLINE void Name(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                               \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                  \
  }
JAXRNN_MMA(MmaBf16, "m16n8k16", "bf16")
JAXRNN_MMA(MmaF16, "m16n8k16", "f16")
JAXRNN_MMA(MmaTf32, "m16n8k8", "tf32")
#undef JAXRNN_MMA

// Device memory.

template <typename T>
JAXRNN_INLINE T Load(const void* from) {
  __builtin_assume(__isGlobal(from));
  return *static_cast<const T*>(from);
}

template <typename T>
JAXRNN_INLINE void Store(void* to, T value) {
  __builtin_assume(__isGlobal(to));
  if constexpr (sizeof(T) == 8) {
    *static_cast<float2*>(to) = {value.low, value.high};  // or it becomes two stores
  } else {
    *static_cast<T*>(to) = value;
  }
}

// Starts a copy to shared memory, which only this thread may read, after `AwaitCopies`.
template <int kBytes>
JAXRNN_INLINE void CopyAsync(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(SharedAddress(to)), "l"(from),
               "n"(kBytes)
               : "memory");
}

JAXRNN_INLINE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `kPending` commits.
template <int kPending>
JAXRNN_INLINE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Stores a packet for other blocks to `Poll`. They see each half of it whole, but the halves in any
// order.
JAXRNN_INLINE void Post(Packet* to, const Packet& packet) {
  asm volatile(
      "{ .reg .b64 low, high; mov.b64 low, {%1,%2}; mov.b64 high, {%3,%4};\n"
      "st.relaxed.gpu.global.v2.b64 [%0], {low, high}; }" ::"l"(to),
      "r"(packet.word[0]), "r"(packet.word[1]), "r"(packet.word[2]), "r"(packet.word[3])
      : "memory");
}

JAXRNN_INLINE Packet Poll(const Packet* from) {
  Packet packet;
  asm volatile(
      "{ .reg .b64 low, high; ld.relaxed.gpu.global.v2.b64 {low, high}, [%4];\n"
      "mov.b64 {%0,%1}, low; mov.b64 {%2,%3}, high; }"
      : "=r"(packet.word[0]), "=r"(packet.word[1]), "=r"(packet.word[2]), "=r"(packet.word[3])
      : "l"(from)
      : "memory");
  return packet;
}

// Clusters, from Hopper on.

// Makes a barrier whose phase ends when `Expect` has been called and that many bytes have come.
JAXRNN_INLINE void InitBarrier(Barrier* barrier) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n"
      "fence.mbarrier_init.release.cluster;" ::"r"(SharedAddress(barrier))
      : "memory");
}

JAXRNN_INLINE void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

JAXRNN_INLINE void Expect(Barrier* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(barrier)),
      "r"(bytes)
      : "memory");
}

JAXRNN_INLINE bool HasEnded(Barrier* barrier, unsigned phase_parity) {
  unsigned ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(SharedAddress(barrier)), "r"(phase_parity)
      : "memory");
  return ended;
}

// Stores at `to` in another block's shared memory, and counts the bytes on its `barrier`.
JAXRNN_INLINE void SendToBlock(int rank, Packet* to, const Packet& packet, Barrier* barrier) {
  asm volatile(
      "{ .reg .b32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32\n"
      "[to], {%3,%4,%5,%6}, [barrier]; }" ::"r"(SharedAddress(to)),
      "r"(SharedAddress(barrier)), "r"(rank), "r"(packet.word[0]), "r"(packet.word[1]),
      "r"(packet.word[2]), "r"(packet.word[3])
      : "memory");
}

}  // namespace jaxrnn::cuda
