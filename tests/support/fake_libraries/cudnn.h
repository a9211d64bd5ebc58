// What the parts of cuDNN's double share.
#pragma once

#include "library.h"

namespace fake::cudnn {

enum Status { kOk = 0, kBadParam = 2000, kNotSupported = 3000, kInternalError = 4000 };

struct Tensor {
  int type;
  std::vector<int> sizes;
};

}  // namespace fake::cudnn
