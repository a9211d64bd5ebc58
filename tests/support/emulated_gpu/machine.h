// The emulator: a GPU in software. It runs each thread as a fiber, in a hostile order, delivers
// every asynchronous copy late, and reports bad addresses, misused barriers and deadlocks.
#pragma once

#pragma GCC visibility push(default)

namespace emulator {

enum class Operand { kBf16, kF16, kTf32 };

// For the running thread.
int ThreadIndex();
int BlockIndex();
int BlockCount();
void* SharedMemory();
void Assume(bool holds);
void SyncBlock();
void SyncCluster();
unsigned Shuffle(unsigned word, int lane);
void Mma(Operand operand, float* sums, const unsigned* a, const unsigned* b);

unsigned short Round(Operand operand, float x);
float FromF16(unsigned short bits);

void Load(void* to, const void* from, int bytes);
void Store(void* to, const void* from, int bytes);
void CopyAsync(void* to, const void* from, int bytes);
void CommitCopies();
void AwaitCopies(int pending);
void Post(void* to, const void* packet);
void Poll(void* packet, const void* from);

void InitBarrier(void* barrier);
void Expect(void* barrier, int bytes);
bool HasEnded(void* barrier, unsigned phase_parity);
void SendToBlock(int rank, void* to, const void* packet, void* barrier);

}  // namespace emulator

#pragma GCC visibility pop
