// What the parts of the stand-in's driver share. Device memory is host memory, and all work runs at
// once, in the order of the calls. Settings and counts are in the fakes' ledger.
#pragma once

#include <cuda.h>

#include <functional>
#include <string>
#include <vector>

#include "emulated_gpu/launch.h"
#include "fake_libraries/ledger.h"

namespace stand_in {

using Work = std::function<CUresult()>;

}  // namespace stand_in

struct CUctx_st {
  CUdevice device;
};

struct CUstream_st {
  CUcontext context;
  CUgraph capture = nullptr;  // where its work goes while it is being captured
};

namespace stand_in {

// Returns an entry of the ledger, for callers that do not hold its lock.
inline long long Setting(const char* name) {
  fake::Lock lock(fake::mutex);
  return fake::ledger[name];
}

// Returns this thread's context, or null.
CUcontext CurrentContext();

// Returns the number by which the machine knows a device, whichever devices the process can see.
int PhysicalNumber(CUdevice device);

// Between these two calls a module's variable counts as an allocation on the current device.
void AddAllocation(CUdeviceptr address, size_t bytes);
void RemoveAllocation(CUdeviceptr address);

// Returns every allocation on a device, the largest first, since the emulator searches in order.
std::vector<emulator::Region> MemoryOf(CUdevice device);

// Runs the work now, or adds it to the graph that the stream is being captured into.
CUresult Submit(CUstream stream, Work work);

Work Copy(void* to, const void* from, size_t bytes);
Work Fill(CUdeviceptr to, unsigned value, unsigned value_bytes, size_t count);

struct Dimensions {
  unsigned grid[3], block[3];
};

// Returns a launch of one of XLA's kernels, with its own copy of the parameters.
Work XlaLaunch(CUfunction function, Dimensions dimensions, void** parameters);

// Appends a line to the file that STAND_IN_LOG names, after this process's number.
void Log(const std::string& line);

}  // namespace stand_in
