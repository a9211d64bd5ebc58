// Which of the algorithms that Python prefers this card and this cuDNN will run.
#pragma once

#include <string_view>
#include <vector>

#include "cudnn/network.h"

namespace jaxrnn::cudnn {

// `names` holds any of "persist_static" and "small_h", separated by spaces.
ffi::Error ParseAlgorithms(std::string_view names, std::vector<Algorithm>& algorithms);

// The first of `preferred` that works, or else the standard algorithm. The answer for a plan never
// changes, so a backward call reads the reserve with the algorithm that wrote it.
ffi::Error ChooseAlgorithm(Device& device, const Plan& plan, std::vector<Algorithm> preferred,
                           const void* w, Algorithm& chosen);

}  // namespace jaxrnn::cudnn
