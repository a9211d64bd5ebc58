// Helpers with which a back end binds its handlers and lists them for Python, which registers them
// with XLA.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "cell.h"
#include "runtime/errors.h"

namespace jaxrnn {

struct Registration {
  // Exported programs hold this name, so a change of signature needs a new version suffix.
  std::string target;
  XLA_FFI_Handler* handler;
  XLA_FFI_Handler* initialize = nullptr;  // on a GPU, before each run of the program
};

using Registrations = std::vector<Registration>;

// Returns the start of a binding whose buffers go by name, as `FillSlots` in buffers.h describes.
template <typename Context, ffi::ExecutionStage stage = ffi::ExecutionStage::kExecute>
auto BindNamedBuffers() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<Context>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("operands")
      .template Attr<std::string_view>("results");
}

// Gives `visit` each cell as a compile-time constant.
template <int index = 0, typename Visit>
void ForEachCell(Visit visit) {
  visit(std::integral_constant<Cell, static_cast<Cell>(index)>());
  if constexpr (index + 1 < kCellCount) ForEachCell<index + 1>(visit);
}

}  // namespace jaxrnn
