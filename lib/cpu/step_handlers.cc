// The single steps as XLA custom calls.
#include "cpu/step_handlers.h"

#include <algorithm>
#include <new>
#include <string_view>

#include "cpu/instruction_sets.h"
#include "cpu/steps.h"
#include "ffi/step_buffers.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn::cpu {
namespace {

namespace ffi = xla::ffi;

template <Cell cell, bool linear>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  std::string_view operands, std::string_view results) try {
  const InstructionSet& chosen = ChosenInstructionSet();
  if (!chosen.kernels) return ffi::Error(ffi::ErrorCode::kFailedPrecondition, chosen.unavailable);
  const auto step = ReadStepBuffers(cell, linear, args, rets, operands, results);
  if (step.has_error()) return step.error();
  RunStep(*step, *chosen.kernels, pool.num_threads(),
          [&](std::function<void()> helper) { pool.Schedule(std::move(helper)); });
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxrnn: no memory to run a step");
}

template <Cell cell, bool linear>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attr<std::string_view>("operands")
                                   .Attr<std::string_view>("results")
                                   .To(&Handle<cell, linear>)
                                   .release();
  return handler->Call(frame);
}

}  // namespace

Registrations StepHandlers() {
  return {{"jaxrnn_lstm_step_forward_v1", Entry<Cell::kLstm, false>},
          {"jaxrnn_lstm_step_linear_v1", Entry<Cell::kLstm, true>},
          {"jaxrnn_gru_step_forward_v1", Entry<Cell::kGru, false>},
          {"jaxrnn_gru_step_linear_v1", Entry<Cell::kGru, true>}};
}

}  // namespace jaxrnn::cpu
