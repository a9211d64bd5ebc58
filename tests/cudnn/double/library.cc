// cuDNN's RNN calls and the driver's copies on host memory, with the quirks that docs/cudnn.md
// lists. It shares no declaration with the code under test.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "ledger.h"
#include "maths.h"

using namespace fake;

namespace fake {

enum Status { kOk = 0, kBadParam = 2000, kNotSupported = 3000, kInternalError = 4000 };
enum Algorithm { kStandard = 0, kPersistStatic = 1, kSmallH = 3 };
enum Math { kDefaultMath, kTensorOpMath, kConvertingMath, kFmaMath };

struct Handle {
  long long device;
  void* stream;
};
struct Dropout {
  bool set;
};
struct Tensor {
  int type;
  std::vector<int> sizes;
};
struct Data {
  int type;
  size_t steps, width;
  std::vector<int> lengths;
  bool fills;
};
struct Rnn {
  Net net;
  int algorithm, math;
  bool padded;
};

// What a reserve stands for. The reserve itself holds an index into `records`, over and over.
struct Record {
  int algorithm;
  std::vector<int> lengths;
  Signals inputs;
  Vector dw;  // once BackwardData has overwritten the reserve
};
std::vector<Record> records;

thread_local const char* last_error = "";
thread_local std::vector<std::function<void()>> pending_copies;

#define REQUIRE(condition, status) \
  if (!(condition)) return last_error = "violated: " #condition, status
#define ENTER()     \
  Lock lock(mutex); \
  if (Fails(__func__)) return last_error = "injected", kInternalError
#define PASS_ON(call) \
  if (int status = (call)) return status

size_t SizeOf(int type) { return type == kDouble ? 8 : type == kFloat ? 4 : 2; }

double FromBits(uint16_t bits, Type type) {
  const int fraction = type == kHalf ? 10 : 7, top = 0x7fff >> fraction, one = 1 << fraction;
  const int exponent = bits >> fraction & top, low = bits & (one - 1);
  const double size = exponent == top ? (low ? NAN : INFINITY)
                                      : std::ldexp(low + (exponent ? one : 0),
                                                   std::max(exponent, 1) - top / 2 - fraction);
  return bits >> 15 ? -size : size;
}

// Positive values are in the order of their bits, so a binary search finds them.
uint16_t ToBits(double value, Type type) {
  if (std::isnan(value)) return 0x7fff;
  const double size = std::abs(Round(value, type));
  uint16_t bits = 0;
  for (uint16_t bit = 0x4000; bit; bit >>= 1) {
    if (FromBits(bits | bit, type) <= size) bits |= bit;
  }
  return bits | (value < 0 ? 0x8000 : 0);
}

// Null reads as zeros.
Vector Read(const void* memory, size_t count, Type type) {
  Vector values(count);
  for (size_t n = 0; memory && n < count; ++n) {
    values[n] = type == kDouble  ? static_cast<const double*>(memory)[n]
                : type == kFloat ? static_cast<const float*>(memory)[n]
                                 : FromBits(static_cast<const uint16_t*>(memory)[n], type);
  }
  return values;
}

void Write(const Vector& values, Type type, void* memory) {
  for (size_t n = 0; memory && n < values.size(); ++n) {
    if (type == kDouble) static_cast<double*>(memory)[n] = values[n];
    if (type == kFloat) static_cast<float*>(memory)[n] = values[n];
    if (SizeOf(type) == 2) static_cast<uint16_t*>(memory)[n] = ToBits(values[n], type);
  }
}

Signals ReadSignals(const Net& net, const Data& data, const void* sequence, const void* h,
                    const void* c) {
  const size_t batch = data.lengths.size(), rows = net.passes() * batch;
  return {Read(sequence, data.steps * batch * data.width, net.type),
          Read(h, rows * net.output, net.type), Read(c, rows * net.hidden, net.type)};
}

void WriteSignals(const Net& net, const Signals& signals, void* sequence, void* h, void* c) {
  Write(signals.sequence, net.type, sequence);
  Write(signals.h, net.type, h);
  Write(signals.c, net.type, net.cell == kLstm ? c : nullptr);
}

bool Same(const Vector& a, const Vector& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0;
}

// As cuDNN 9.19 reports them, but for its alignment.
size_t ReserveBytes(const Rnn& rnn, const Data& x) {
  const Net& n = rnn.net;
  const size_t saved = n.cell == kLstm ? 5 : n.cell == kGru ? 6 : 1;
  const size_t values = n.passes() * (saved * n.hidden + (n.projects() ? n.hidden + n.output : 0)) +
                        (n.passes() - n.directions) * n.hidden;
  const size_t steps = std::accumulate(x.lengths.begin(), x.lengths.end(), size_t{0});
  return steps * values * SizeOf(n.type) + 256 + ledger["extra_reserve_bytes"];
}

size_t WorkspaceBytes(const Data& x, bool training) {
  return 64 * x.lengths.size() * (1 + training);
}

void Stamp(Record record, void* reserve, size_t bytes) {
  std::fill_n(static_cast<uint32_t*>(reserve), bytes / 4, records.size());
  records.push_back(std::move(record));
}

int Look(const Rnn& rnn, const Data& x, const void* reserve, size_t bytes, Record& record) {
  REQUIRE(reserve && bytes >= ReserveBytes(rnn, x), kBadParam);
  const auto* words = static_cast<const uint32_t*>(reserve);
  const std::ptrdiff_t count = ReserveBytes(rnn, x) / 4;
  REQUIRE(words[0] < records.size() && std::count(words, words + count, words[0]) == count,
          kBadParam);
  record = records[words[0]];
  REQUIRE(record.algorithm == rnn.algorithm && record.lengths == x.lengths, kBadParam);
  return kOk;
}

int CheckState(const Net& net, const Data& x, const Tensor& state, size_t width) {
  const std::vector<int> sizes = {int(net.passes()), int(x.lengths.size()), int(width)};
  REQUIRE(state.type == net.type && state.sizes == sizes, kBadParam);
  return kOk;
}

// What the three calls that compute have in common.
int Begin(const std::string& phase, const Handle& handle, const Rnn& rnn, const int* device_lengths,
          const Data& x, const Data& y, const Tensor& h, size_t weight_bytes, bool training,
          size_t workspace_bytes, void* workspace) {
  const Net& net = rnn.net;
  const bool ragged = *std::min_element(x.lengths.begin(), x.lengths.end()) < int(x.steps);
  REQUIRE(handle.device == ledger["device"], kBadParam);
  REQUIRE(handle.stream == reinterpret_cast<void*>(ledger["stream"] + 1), kBadParam);
  REQUIRE(x.type == net.type && y.type == net.type && x.width == net.input, kBadParam);
  REQUIRE(y.width == net.directions * net.output && y.steps == x.steps, kBadParam);
  REQUIRE(x.lengths == y.lengths && rnn.padded && (y.fills || !ragged), kBadParam);
  REQUIRE(!device_lengths || std::equal(x.lengths.begin(), x.lengths.end(), device_lengths),
          kBadParam);
  PASS_ON(CheckState(net, x, h, net.output));
  REQUIRE(weight_bytes >= net.weights() * SizeOf(net.type), kBadParam);
  REQUIRE(workspace && workspace_bytes >= WorkspaceBytes(x, training), kBadParam);
  // The persistent algorithms accept any descriptors, and refuse only now.
  REQUIRE(rnn.algorithm == kStandard || !ragged, kNotSupported);
  REQUIRE(rnn.algorithm != kSmallH || net.hidden < (net.gates() > 1 ? 256 : 512), kNotSupported);
  REQUIRE(!ledger["refuse " + phase + " " + std::to_string(rnn.algorithm)], kNotSupported);
  std::memset(workspace, 0xff, workspace_bytes);
  ledger[phase + " algorithm"] = rnn.algorithm;
  ledger[phase + " math"] = rnn.math;
  ledger[phase + " type"] = net.type;
  ledger[phase + " rows"] = x.lengths.size();
  return kOk;
}

}  // namespace fake

#define DESCRIPTOR(Name, Struct)                            \
  EXPORT int cudnnCreate##Name##Descriptor(Struct** desc) { \
    ENTER();                                                \
    *desc = new Struct();                                   \
    ++ledger["live descriptors"];                           \
    return kOk;                                             \
  }                                                         \
  EXPORT int cudnnDestroy##Name##Descriptor(Struct* desc) { \
    Lock lock(mutex);                                       \
    delete desc;                                            \
    --ledger["live descriptors"];                           \
    return kOk;                                             \
  }

DESCRIPTOR(Dropout, Dropout)
DESCRIPTOR(Tensor, Tensor)
DESCRIPTOR(RNNData, Data)
DESCRIPTOR(RNN, Rnn)

EXPORT size_t cudnnGetVersion() {
  Lock lock(mutex);
  return ledger["version"] ? ledger["version"] : 91900;
}

EXPORT const char* cudnnGetErrorString(int status) {
  if (status == kBadParam) return "CUDNN_STATUS_BAD_PARAM";
  return status == kNotSupported ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_INTERNAL_ERROR";
}

EXPORT void cudnnGetLastErrorString(char* text, size_t size) {
  std::snprintf(text, size, "%s", last_error);
}

EXPORT int cudnnCreate(Handle** handle) {
  ENTER();
  *handle = new Handle{ledger["device"], nullptr};
  ++ledger["live handles"];
  return kOk;
}

EXPORT int cudnnSetStream(Handle* handle, void* stream) {
  ENTER();
  handle->stream = stream;
  return kOk;
}

EXPORT int cudnnSetDropoutDescriptor(Dropout* desc, Handle* handle, float rate, void*, size_t,
                                     unsigned long long) {
  ENTER();
  REQUIRE(handle && rate == 0, kBadParam);
  desc->set = true;
  return kOk;
}

EXPORT int cudnnSetTensorNdDescriptor(Tensor* desc, int type, int rank, const int* sizes,
                                      const int* strides) {
  ENTER();
  REQUIRE(rank >= 2 && rank <= 8, kNotSupported);
  long long count = 1;
  for (int axis = rank; axis-- > 0; count *= sizes[axis]) {
    REQUIRE(sizes[axis] > 0 && strides[axis] == count, kBadParam);
  }
  REQUIRE(count < (1LL << 31), kNotSupported);
  *desc = {type, {sizes, sizes + rank}};
  return kOk;
}

EXPORT int cudnnSetRNNDataDescriptor(Data* desc, int type, int layout, int steps, int batch,
                                     int width, const int* lengths, void* fill) {
  ENTER();
  REQUIRE(layout == 0 && steps <= 65535, kNotSupported);
  REQUIRE(steps > 0 && batch > 0 && width > 0, kBadParam);
  for (int b = 0; b < batch; ++b) REQUIRE(lengths[b] >= 0 && lengths[b] <= steps, kBadParam);
  const bool fills = fill && Read(fill, 1, Type(type))[0] == 0;
  *desc = {type, size_t(steps), size_t(width), {lengths, lengths + batch}, fills};
  return kOk;
}

EXPORT int cudnnSetRNNDescriptor_v8(Rnn* desc, int algorithm, int cell, int bias, int bidirectional,
                                    int input_mode, int type, int sums, int math, int input,
                                    int hidden, int output, int layers, Dropout* dropout,
                                    uint32_t flags) {
  ENTER();
  REQUIRE(input > 0 && hidden > 0 && output > 0 && layers > 0, kBadParam);
  REQUIRE(!dropout || dropout->set, kBadParam);
  REQUIRE(bias == 2 && input_mode == 0 && output <= hidden, kNotSupported);
  REQUIRE(output == hidden || (cell == kLstm && algorithm == kStandard), kNotSupported);
  REQUIRE(type != kDouble || algorithm == kStandard, kNotSupported);
  REQUIRE(sums == (type == kDouble ? kDouble : kFloat), kNotSupported);
  const Net net{Cell(cell),
                Type(type),
                size_t(input),
                size_t(hidden),
                size_t(output),
                size_t(layers),
                size_t(1 + bidirectional)};
  *desc = {net, algorithm, math, flags == 1};
  return kOk;
}

EXPORT int cudnnGetRNNTempSpaceSizes(Handle*, Rnn* rnn, int training, Data* x, size_t* workspace,
                                     size_t* reserve) {
  ENTER();
  *workspace = WorkspaceBytes(*x, training);
  *reserve = training ? ReserveBytes(*rnn, *x) : 0;
  return kOk;
}

EXPORT int cudnnGetRNNWeightSpaceSize(Handle*, Rnn* rnn, size_t* bytes) {
  ENTER();
  *bytes = rnn->net.weights() * SizeOf(rnn->net.type) + ledger["extra_weight_bytes"];
  return kOk;
}

EXPORT int cudnnGetRNNWeightParams(Handle*, Rnn* rnn, int pass, size_t, char* w, int id, Tensor*,
                                   void** matrix, Tensor*, void** bias) {
  ENTER();
  const Net& n = rnn->net;
  const size_t part = id, G = n.gates(), size = SizeOf(n.type);
  REQUIRE(size_t(pass) < n.passes() && part < 2 * G + n.projects(), kBadParam);
  const size_t offset = part < G ? n.InputMatrix(pass) + part * n.hidden * n.Width(pass)
                                 : n.RecurrentMatrix(pass) + (part - G) * n.hidden * n.output;
  *matrix = w + (offset + ledger["shift_matrices"]) * size;
  *bias = part == 2 * G ? nullptr
                        : w + (n.Bias(pass) + part * n.hidden + ledger["shift_biases"]) * size;
  return kOk;
}

EXPORT int cudnnRNNForward(Handle* handle, Rnn* rnn, int training, const int* device_lengths,
                           Data* x_desc, const void* x, Data* y_desc, void* y, Tensor* h_desc,
                           const void* hx, void* hy, Tensor* c_desc, const void* cx, void* cy,
                           size_t weight_bytes, const void* w, size_t workspace_bytes,
                           void* workspace, size_t reserve_bytes, void* reserve) {
  ENTER();
  const Net& net = rnn->net;
  PASS_ON(Begin("forward", *handle, *rnn, device_lengths, *x_desc, *y_desc, *h_desc, weight_bytes,
                training, workspace_bytes, workspace));
  if (net.cell == kLstm) PASS_ON(CheckState(net, *x_desc, *c_desc, net.hidden));
  REQUIRE(!training || (reserve && reserve_bytes >= ReserveBytes(*rnn, *x_desc)), kBadParam);
  const Signals inputs = ReadSignals(net, *x_desc, x, hx, cx);
  const Tape tape(net, x_desc->steps, x_desc->lengths, Read(w, net.weights(), net.type), inputs);
  WriteSignals(net, tape.out, y, hy, cy);
  ledger["training"] = training;
  if (training)
    Stamp({rnn->algorithm, x_desc->lengths, inputs, {}}, reserve, ReserveBytes(*rnn, *x_desc));
  return kOk;
}

EXPORT int cudnnRNNBackwardData_v8(Handle* handle, Rnn* rnn, const int* device_lengths,
                                   Data* y_desc, const void* y, const void* dy, Data* x_desc,
                                   void* dx, Tensor* h_desc, const void* hx, const void* dhy,
                                   void* dhx, Tensor* c_desc, const void* cx, const void* dcy,
                                   void* dcx, size_t weight_bytes, const void* w,
                                   size_t workspace_bytes, void* workspace, size_t reserve_bytes,
                                   void* reserve) {
  ENTER();
  const Net& net = rnn->net;
  PASS_ON(Begin("backward", *handle, *rnn, device_lengths, *x_desc, *y_desc, *h_desc, weight_bytes,
                true, workspace_bytes, workspace));
  if (net.cell == kLstm) PASS_ON(CheckState(net, *x_desc, *c_desc, net.hidden));
  Record record;
  PASS_ON(Look(*rnn, *x_desc, reserve, reserve_bytes, record));
  const Signals given = ReadSignals(net, *y_desc, y, hx, cx);
  REQUIRE(Same(given.h, record.inputs.h) && Same(given.c, record.inputs.c), kBadParam);
  // The quirk: a second call on one reserve gives wrong gradients and no error.
  if (!record.dw.empty()) {
    for (double& value : record.inputs.sequence) value += 1;
  }
  const Tape tape(net, x_desc->steps, x_desc->lengths, Read(w, net.weights(), net.type),
                  record.inputs);
  for (size_t n = 0; record.dw.empty() && n < given.sequence.size(); ++n) {
    const double expected = tape.out.sequence[n];
    REQUIRE(!(std::abs(given.sequence[n] - expected) > 0.05 * (1 + std::abs(expected))), kBadParam);
  }
  record.dw.assign(net.weights(), 0);
  WriteSignals(net, tape.Backward(ReadSignals(net, *y_desc, dy, dhy, dcy), record.dw), dx, dhx,
               dcx);
  Stamp(record, reserve, ReserveBytes(*rnn, *x_desc));
  return kOk;
}

EXPORT int cudnnRNNBackwardWeights_v8(Handle* handle, Rnn* rnn, int mode, const int* device_lengths,
                                      Data* x_desc, const void* x, Tensor* h_desc, const void* hx,
                                      Data* y_desc, const void* y, size_t weight_bytes, void* dw,
                                      size_t workspace_bytes, void* workspace, size_t reserve_bytes,
                                      void* reserve) {
  ENTER();
  const Net& net = rnn->net;
  REQUIRE(mode == 0, kNotSupported);  // it can only add
  PASS_ON(Begin("weights", *handle, *rnn, device_lengths, *x_desc, *y_desc, *h_desc, weight_bytes,
                true, workspace_bytes, workspace));
  Record record;
  PASS_ON(Look(*rnn, *x_desc, reserve, reserve_bytes, record));
  REQUIRE(y && !record.dw.empty(), kBadParam);  // BackwardData comes first
  Vector sum = Read(dw, net.weights(), net.type);
  for (size_t n = 0; n < sum.size(); ++n) sum[n] += record.dw[n];
  // With the wrong x or h, cuDNN would give wrong values and no error.
  const Signals given = ReadSignals(net, *x_desc, x, hx, nullptr);
  if (!Same(given.sequence, record.inputs.sequence) || !Same(given.h, record.inputs.h)) {
    sum.assign(sum.size(), NAN);
  }
  Write(sum, net.type, dw);
  return kOk;
}

EXPORT int cuGetErrorString(int, const char** text) {
  *text = last_error;
  return kOk;
}

EXPORT int cuMemsetD8Async(void* memory, unsigned char value, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(stream == reinterpret_cast<void*>(ledger["stream"] + 1), kBadParam);
  std::memset(memory, value, bytes);
  return kOk;
}

// The values arrive only once the stream has been waited for.
EXPORT int cuMemcpyDtoHAsync_v2(void* host, const void* device, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(stream == reinterpret_cast<void*>(ledger["stream"] + 1), kBadParam);
  pending_copies.push_back([=] { std::memcpy(host, device, bytes); });
  return kOk;
}

EXPORT int cuStreamSynchronize(void*) {
  const auto copies = std::exchange(pending_copies, {});
  ENTER();
  for (const auto& copy : copies) copy();
  return kOk;
}
