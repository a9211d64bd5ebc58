// A stack of layers as cuDNN's descriptors, and the calls that take them.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "cudnn/api.h"
#include "cudnn/device.h"
#include "vendor/stack.h"

namespace jaxrnn::cudnn {

struct Plan {
  vendor::Stack stack;
  bool allow_tf32;
  ForwardMode mode;
  std::vector<int32_t> lengths;
};

// Device memory. The parts of `c` are null unless the cell is an LSTM.
struct ForwardMemory {
  const void *w, *x, *h0, *c0;
  void *y, *h, *c;
  void* reserve;  // of `reserve_bytes()`; null runs inference, whatever the plan's mode
};

struct BackwardMemory {
  const void *w, *x, *h0, *c0, *y;
  const void *dy, *dh, *dc;
  void* dw;  // null if it is not wanted
  void *dx, *dh0, *dc0;
  void* reserve;  // overwritten
};

// Owns a descriptor. A failure to destroy one has no remedy and nobody to tell.
template <typename Desc>
using Owned = std::unique_ptr<std::remove_pointer_t<Desc>, Status (*)(Desc)>;

class Network {
 public:
  Network(Device& device, const Plan& plan) : device_(device), api_(device.api()), plan_(plan) {}

  // Must succeed before anything else is used.
  ffi::Error Describe(Algorithm algorithm);
  // cuDNN calls its layout opaque. This checks that it is the one that Python packs.
  ffi::Error CheckWeightLayout(const void* w) const;
  // Must succeed before `Forward` and `Backward`.
  ffi::Error AllocateWorkspace();

  size_t reserve_bytes() const { return reserve_bytes_; }

  ffi::Error Forward(const ForwardMemory& memory) const;
  ffi::Error Backward(const BackwardMemory& memory) const;

 private:
  ffi::Error DescribeSequence(int64_t width, Owned<DataDesc>& desc) const;
  ffi::Error DescribeState(int64_t width, Owned<TensorDesc>& desc) const;
  size_t weight_bytes() const { return plan_.stack.Bytes(plan_.stack.WeightCount()); }

  Device& device_;
  const Api& api_;
  const Plan& plan_;
  Owned<DropoutDesc> dropout_{nullptr, nullptr};
  Owned<RnnDesc> rnn_{nullptr, nullptr};
  Owned<DataDesc> x_{nullptr, nullptr}, y_{nullptr, nullptr};
  Owned<TensorDesc> h_{nullptr, nullptr}, c_{nullptr, nullptr};
  size_t workspace_bytes_ = 0, reserve_bytes_ = 0;
  void* workspace_ = nullptr;
};

}  // namespace jaxrnn::cudnn
