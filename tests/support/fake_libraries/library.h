// What the doubles of both vendors' libraries share: statuses, memory, handles and reserves.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <thread>
#include <utility>

#include "host.h"
#include "ledger.h"
#include "maths.h"

// The vendor's namespace gives the statuses.
#define REQUIRE(condition, status) \
  if (!(condition)) return fake::last_error = "violated: " #condition, status
#define ENTER()                 \
  fake::Lock lock(fake::mutex); \
  if (fake::Fails(__func__)) return fake::last_error = "injected", kInternalError
#define PASS_ON(call) \
  if (int status = (call)) return status

#define DESCRIPTOR(prefix, Name, Struct)                       \
  EXPORT int prefix##Create##Name##Descriptor(Struct** desc) { \
    ENTER();                                                   \
    *desc = new Struct();                                      \
    ++ledger["live descriptors"];                              \
    return kOk;                                                \
  }                                                            \
  EXPORT int prefix##Destroy##Name##Descriptor(Struct* desc) { \
    Lock lock(mutex);                                          \
    delete desc;                                               \
    --ledger["live descriptors"];                              \
    return kOk;                                                \
  }

namespace fake {

inline thread_local const char* last_error = "";

// Belongs to the device that it was made on, and to the thread that last gave it a stream.
struct Handle {
  long long device = CurrentDevice();
  void* stream = nullptr;
  std::thread::id user;

  Handle() { ++ledger["live handles"]; }
  void SetStream(void* given) { stream = given, user = std::this_thread::get_id(); }
  bool usable() const {
    return device == CurrentDevice() && Enqueue(stream) && user == std::this_thread::get_id();
  }
};

// A copy's values arrive only once the stream has been waited for.
inline thread_local std::vector<std::function<void()>> pending_copies;

inline void StartCopy(void* host, const void* device, size_t bytes) {
  pending_copies.push_back([=] { std::memcpy(host, device, bytes); });
}

// Set by work that fails after its call has returned, which only a wait can find out.
inline thread_local bool stream_has_failed = false;

// Says whether it succeeded.
inline bool Synchronize(const char* function, void* stream) {
  const auto copies = std::exchange(pending_copies, {});
  Lock lock(mutex);
  ++ledger["syncs"];
  if (stream == MainStream()) main_stream_is_busy = false;
  if (stream == OwnStream()) own_stream_is_busy = false;
  if (std::exchange(stream_has_failed, false) || Fails(function))
    return last_error = "injected", false;
  for (const auto& copy : copies) copy();
  return true;
}

inline size_t SizeOf(int type) { return type == kDouble ? 8 : type == kFloat ? 4 : 2; }

inline double FromBits(uint16_t bits, Type type) {
  const int fraction = type == kHalf ? 10 : 7, top = 0x7fff >> fraction, one = 1 << fraction;
  const int exponent = bits >> fraction & top, low = bits & (one - 1);
  const double size = exponent == top ? (low ? NAN : INFINITY)
                                      : std::ldexp(low + (exponent ? one : 0),
                                                   std::max(exponent, 1) - top / 2 - fraction);
  return bits >> 15 ? -size : size;
}

// Positive values are in the order of their bits, so a binary search finds them.
inline uint16_t ToBits(double value, Type type) {
  if (std::isnan(value)) return 0x7fff;
  const double size = std::abs(Round(value, type));
  uint16_t bits = 0;
  for (uint16_t bit = 0x4000; bit; bit >>= 1) {
    if (FromBits(bits | bit, type) <= size) bits |= bit;
  }
  return bits | (value < 0 ? 0x8000 : 0);
}

// Null reads as zeros.
inline Vector Read(const void* memory, size_t count, Type type) {
  Vector values(count);
  for (size_t n = 0; memory && n < count; ++n) {
    values[n] = type == kDouble  ? static_cast<const double*>(memory)[n]
                : type == kFloat ? static_cast<const float*>(memory)[n]
                                 : FromBits(static_cast<const uint16_t*>(memory)[n], type);
  }
  return values;
}

inline void Write(const Vector& values, Type type, void* memory) {
  for (size_t n = 0; memory && n < values.size(); ++n) {
    if (type == kDouble) static_cast<double*>(memory)[n] = values[n];
    if (type == kFloat) static_cast<float*>(memory)[n] = values[n];
    if (SizeOf(type) == 2) static_cast<uint16_t*>(memory)[n] = ToBits(values[n], type);
  }
}

struct Sequence {
  Type type;
  size_t steps, width;
  std::vector<int> lengths;

  bool ragged() const { return *std::min_element(lengths.begin(), lengths.end()) < int(steps); }
};

inline Signals ReadSignals(const Net& net, const Sequence& data, const void* sequence,
                           const void* h, const void* c) {
  const size_t batch = data.lengths.size(), rows = net.passes() * batch;
  return {Read(sequence, data.steps * batch * data.width, net.type),
          Read(h, rows * net.output, net.type), Read(c, rows * net.hidden, net.type)};
}

inline void WriteSignals(const Net& net, const Signals& signals, void* sequence, void* h, void* c) {
  Write(signals.sequence, net.type, sequence);
  Write(signals.h, net.type, h);
  Write(signals.c, net.type, net.cell == kLstm ? c : nullptr);
}

inline bool Same(const Vector& a, const Vector& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0;
}

// What a reserve or a workspace stands for. The memory holds an index into `records`, many times.
struct Record {
  int algorithm;
  std::vector<int> lengths;
  Signals inputs;
  Vector dw;  // once the backward call for the data has run
};
inline std::vector<Record> records;

inline void Stamp(Record record, void* memory, size_t bytes) {
  std::fill_n(static_cast<uint32_t*>(memory), bytes / 4, records.size());
  records.push_back(std::move(record));
}

// Says whether the memory holds a whole stamp.
inline bool Look(const void* memory, size_t bytes, Record& record) {
  const auto* words = static_cast<const uint32_t*>(memory);
  const std::ptrdiff_t count = bytes / 4;
  if (words[0] >= records.size() || std::count(words, words + count, words[0]) != count) {
    return false;
  }
  record = records[words[0]];
  return true;
}

// The gradient of the inputs, which leaves that of the weights in the record. The quirk of both
// libraries: a second call on one reserve gives wrong gradients and no error.
inline Signals Spend(Record& record, const Net& net, const Sequence& x, const Vector& w,
                     const Signals& cotangents) {
  if (!record.dw.empty()) {
    for (double& value : record.inputs.sequence) value += 1;
  }
  record.dw.assign(net.weights(), 0);
  return Tape(net, x.steps, x.lengths, w, record.inputs).Backward(cotangents, record.dw);
}

// With the wrong x or h, a library would give wrong values and no error.
inline Vector WeightGradient(const Record& record, const Signals& given) {
  const bool right = Same(given.sequence, record.inputs.sequence) && Same(given.h, record.inputs.h);
  return right ? record.dw : Vector(record.dw.size(), NAN);
}

// `phase` is forward, backward or weights.
inline void Note(const std::string& phase, const Net& net) {
  ++ledger[phase + " calls"];
  ledger[phase + " type"] = net.type;
}

}  // namespace fake
