// What the entry points of the emulator's driver and of its NVRTC have in common.
#pragma once

#include "fake_libraries/host.h"
#include "fake_libraries/ledger.h"

#define EMULATOR_ENTER()        \
  fake::Lock lock(fake::mutex); \
  if (fake::Fails(__func__)) return kFailed

// What may wait for the whole GPU, or take seconds, must be over before a program's first kernel.
#define EMULATOR_ENTER_SLOW_CALL() \
  EMULATOR_ENTER();                \
  if (fake::is_executing) return kInvalid

namespace emulator {

using fake::ledger;

constexpr int kOk = 0, kInvalid = 1, kFailed = 999;

inline int Setting(const char* name, int usual) { return ledger[name] ? ledger[name] : usual; }

}  // namespace emulator
