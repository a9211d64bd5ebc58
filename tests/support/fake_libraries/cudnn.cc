// cuDNN's RNN calls on host memory, with the quirks that docs/cudnn.md lists. It shares no
// declaration with the code under test.
#include "cudnn.h"

#include <cstdio>
#include <numeric>

namespace fake::cudnn {

enum Algorithm { kStandard = 0, kPersistStatic = 1, kSmallH = 3 };
enum Math { kDefaultMath, kTensorOpMath, kConvertingMath, kFmaMath };

struct Dropout {
  bool set;
};
struct Data : Sequence {
  bool fills, padded;
};
struct Rnn {
  Net net;
  int algorithm, math;
  bool padded;
};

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

int ReadReserve(const Rnn& rnn, const Data& x, const void* reserve, size_t bytes, Record& record) {
  REQUIRE(reserve && bytes >= ReserveBytes(rnn, x), kBadParam);
  REQUIRE(Look(reserve, ReserveBytes(rnn, x), record), kBadParam);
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
  REQUIRE(handle.usable(), kBadParam);
  REQUIRE(x.type == net.type && y.type == net.type && x.width == net.input, kBadParam);
  REQUIRE(y.width == net.directions * net.output && y.steps == x.steps, kBadParam);
  REQUIRE(x.lengths == y.lengths && (y.fills || !x.ragged()), kBadParam);
  REQUIRE(x.padded == y.padded && (rnn.padded || !x.padded), kBadParam);
  REQUIRE(!device_lengths || std::equal(x.lengths.begin(), x.lengths.end(), device_lengths),
          kBadParam);
  PASS_ON(CheckState(net, x, h, net.output));
  REQUIRE(weight_bytes >= net.weights() * SizeOf(net.type), kBadParam);
  REQUIRE(workspace && workspace_bytes >= WorkspaceBytes(x, training), kBadParam);
  // The persistent algorithms accept any descriptors, and refuse only now.
  REQUIRE(rnn.algorithm == kStandard || !x.ragged(), kNotSupported);
  REQUIRE(rnn.algorithm != kSmallH || net.hidden < (net.gates() > 1 ? 256 : 512), kNotSupported);
  REQUIRE(!ledger["refuse " + phase + " " + std::to_string(rnn.algorithm)], kNotSupported);
  stream_has_failed |= ledger["fail late " + phase + " " + std::to_string(rnn.algorithm)] != 0;
  std::memset(workspace, 0xff, workspace_bytes);
  ledger[phase + " algorithm"] = rnn.algorithm;
  ledger[phase + " padded"] = x.padded + rnn.padded;
  ledger[phase + " math"] = rnn.math;
  Note(phase, net);
  return kOk;
}

// Writes one result, unless a setting such as "wrong dx 1" says that this algorithm spoils it: by
// a fifth, which zeros would hide, or by not writing it.
void Deliver(const std::string& name, const Rnn& rnn, Vector values, void* memory) {
  const std::string which = " " + name + " " + std::to_string(rnn.algorithm);
  if (ledger["wrong" + which]) {
    for (double& value : values) value *= 1.2;
  }
  if (!ledger["unwritten" + which]) Write(values, rnn.net.type, memory);
}

// Under the setting "runs nothing" all results are zeros, on which every algorithm agrees.
int WriteZeros(const Net& net, const Data& data, void* sequence, void* h, void* c) {
  const size_t row_bytes = data.lengths.size() * SizeOf(net.type);
  std::memset(sequence, 0, data.steps * data.width * row_bytes);
  if (h) std::memset(h, 0, net.passes() * net.output * row_bytes);
  if (c && net.cell == kLstm) std::memset(c, 0, net.passes() * net.hidden * row_bytes);
  return kOk;
}

DESCRIPTOR(cudnn, Dropout, Dropout)
DESCRIPTOR(cudnn, Tensor, Tensor)
DESCRIPTOR(cudnn, RNNData, Data)
DESCRIPTOR(cudnn, RNN, Rnn)

EXPORT size_t cudnnGetVersion() {
  Lock lock(mutex);
  return ledger["version"] ? ledger["version"] : 91900;
}

// XLA asks for the version in this way: the major, minor and patch numbers are properties 0 to 2.
EXPORT int cudnnGetProperty(int property, int* value) {
  const size_t version = cudnnGetVersion();
  *value = property == 0 ? version / 10000 : property == 1 ? version / 100 % 100 : version % 100;
  return kOk;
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
  *handle = new Handle;
  return kOk;
}

EXPORT int cudnnDestroy(Handle* handle) {
  ENTER();
  delete handle;
  return kOk;
}

EXPORT int cudnnSetStream(Handle* handle, void* stream) {
  ENTER();
  handle->SetStream(stream);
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
  REQUIRE((layout == 0 || layout == 1) && steps <= 65535, kNotSupported);
  REQUIRE(steps > 0 && batch > 0 && width > 0, kBadParam);
  for (int b = 0; b < batch; ++b) REQUIRE(lengths[b] >= 0 && lengths[b] <= steps, kBadParam);
  const bool fills = fill && Read(fill, 1, Type(type))[0] == 0;
  *desc = {
      {Type(type), size_t(steps), size_t(width), {lengths, lengths + batch}}, fills, layout == 0};
  // Packed, ragged rows would have no gaps between them, which the caller's arrays have.
  REQUIRE(desc->padded || !desc->ragged(), kBadParam);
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
  if (ledger["runs nothing"]) return WriteZeros(net, *y_desc, y, hy, cy);
  const Signals inputs = ReadSignals(net, *x_desc, x, hx, cx);
  const Tape tape(net, x_desc->steps, x_desc->lengths, Read(w, net.weights(), net.type), inputs);
  Deliver("y", *rnn, tape.out.sequence, y);
  Deliver("h", *rnn, tape.out.h, hy);
  if (net.cell == kLstm) Deliver("c", *rnn, tape.out.c, cy);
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
  if (ledger["runs nothing"]) return WriteZeros(net, *x_desc, dx, dhx, dcx);
  Record record;
  PASS_ON(ReadReserve(*rnn, *x_desc, reserve, reserve_bytes, record));
  const Signals given = ReadSignals(net, *y_desc, y, hx, cx);
  REQUIRE(Same(given.h, record.inputs.h) && Same(given.c, record.inputs.c), kBadParam);
  const Vector weights = Read(w, net.weights(), net.type);
  const Tape tape(net, x_desc->steps, x_desc->lengths, weights, record.inputs);
  for (size_t n = 0; record.dw.empty() && n < given.sequence.size(); ++n) {
    const double expected = tape.out.sequence[n];
    REQUIRE(!(std::abs(given.sequence[n] - expected) > 0.05 * (1 + std::abs(expected))), kBadParam);
  }
  const Signals cotangents = ReadSignals(net, *y_desc, dy, dhy, dcy);
  const Signals gradients = Spend(record, net, *x_desc, weights, cotangents);
  Deliver("dx", *rnn, gradients.sequence, dx);
  Deliver("dh0", *rnn, gradients.h, dhx);
  if (net.cell == kLstm) Deliver("dc0", *rnn, gradients.c, dcx);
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
  if (ledger["runs nothing"]) return kOk;
  Record record;
  PASS_ON(ReadReserve(*rnn, *x_desc, reserve, reserve_bytes, record));
  REQUIRE(y && !record.dw.empty(), kBadParam);  // BackwardData comes first
  Vector sum = Read(dw, net.weights(), net.type);
  const Vector added = WeightGradient(record, ReadSignals(net, *x_desc, x, hx, nullptr));
  for (size_t n = 0; n < sum.size(); ++n) sum[n] += added[n];
  Deliver("dw", *rnn, sum, dw);
  return kOk;
}

}  // namespace fake::cudnn
