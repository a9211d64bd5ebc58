// Reads the buffers of a sweep's custom call, and checks each against the call's signature.
//
// The attributes are `cell`, `format`, `reverse`, and the buffers' names in `operands` and
// `results`. A tangent or a cotangent has a "d" before its name. The products with x and w_ih are
// left to XLA, so the forward sweep takes z.
//
// w_hh, b_z and b_q may have size 1 along any number of the first and the last group axes, and
// those groups then share them.
#pragma once

#include <string_view>

#include "cuda/api.h"
#include "cuda/kernels/plan.h"

namespace jaxrnn::cuda {

// Sets the variant's cell and format from their names.
ffi::Error ParseVariant(std::string_view cell, std::string_view format, Variant& variant);

// Checks every buffer, and sets the rest of the variant, and the sizes and buffers in `arguments`.
ffi::Error ReadSweepCall(ffi::RemainingArgs args, ffi::RemainingRets rets,
                         std::string_view operands, std::string_view results, Variant& variant,
                         Arguments& arguments);

}  // namespace jaxrnn::cuda
