// Gives one custom call its access to the GPU: the stream, its context and the kernels loaded
// there.
#pragma once

#include <string>

#include "cuda/api.h"
#include "cuda/planner.h"

namespace jaxrnn::cuda {

// Reads from the driver the properties of a device that the planner needs.
ffi::Error DescribeGpu(const Driver& driver, int device, Gpu& gpu);

// Keeps a stream's context current from `Open` until it is destroyed.
class DeviceContext {
 public:
  explicit DeviceContext(Stream stream) : stream_(stream) {}
  ~DeviceContext();
  DeviceContext(const DeviceContext&) = delete;
  DeviceContext& operator=(const DeviceContext&) = delete;

  // Makes the stream's context current. Must succeed before anything else is used.
  ffi::Error Open();

  const Driver& driver() const { return *api_; }
  Stream stream() const { return stream_; }
  Context context() const { return context_; }
  ffi::Error Describe(Gpu& gpu) const;

  // Compiles a program once for each architecture, and loads it once for each context. It stays
  // for the life of the process, since a launch may still be waiting in a stream.
  ffi::Error Load(const std::string& program, Function& function) const;

 private:
  const Api* api_ = nullptr;
  Stream stream_;
  Context context_ = nullptr;
};

}  // namespace jaxrnn::cuda
