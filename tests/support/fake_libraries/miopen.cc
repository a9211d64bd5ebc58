// MIOpen 3.3's RNN calls and HIP's copies on host memory, with the quirks that docs/miopen.md
// lists. It shares no declaration with the code under test.
#include <cstdio>

#include "library.h"

namespace fake::miopen {

enum Status { kOk = 0, kBadParm = 3, kInternalError = 5, kNotImplemented = 6, kUnknownError = 7 };
enum Layout { kPacked = 1, kPadded = 2 };
enum Mode { kTraining = 0, kInference = 1 };

struct Dropout {};
struct Tensor {
  Type type;
  std::vector<int> sizes;
};
struct Data : Sequence {
  int layout;
};
// The width of the input comes with each call.
struct Rnn {
  Net net;

  Net With(size_t input) const {
    Net whole = net;
    whole.input = input;
    return whole;
  }
};

int ReadType(int code, Type& type) {
  REQUIRE(code == 0 || code == 1, kBadParm);
  type = code == 0 ? kHalf : kFloat;
  return kOk;
}

// Parts 0 to G-1 of a pass multiply its input, and the next G its state.
size_t MatrixOffset(const Net& n, size_t pass, size_t part) {
  const size_t G = n.gates(), H = n.hidden, D = n.directions, d = pass % D, width = n.Width(pass);
  size_t start = 0;
  for (size_t earlier = 0; earlier < pass - d; ++earlier) start += G * H * (n.Width(earlier) + H);
  if (part < G) return start + (d * G + part) * H * width;
  return start + D * G * H * width + (d * G + part - G) * H * H;
}

size_t BiasOffset(const Net& n, size_t pass, size_t part) {
  const size_t G = n.gates(), D = n.directions, d = pass % D;
  return MatrixOffset(n, n.passes(), 0) +
         ((pass - d) * 2 * G + (part / G * D + d) * G + part % G) * n.hidden;
}

// For each weight in the order of maths.h, where MIOpen has it.
std::vector<size_t> Places(const Net& n) {
  const std::string theirs = n.cell == kLstm ? "ifog" : n.cell == kGru ? "zrn" : "h";
  const std::string ours = n.cell == kLstm ? "ifgo" : n.cell == kGru ? "rzn" : "h";
  std::vector<size_t> matrices, biases;
  for (size_t pass = 0; pass < n.passes(); ++pass) {
    for (size_t side : {0, 1}) {
      for (char gate : ours) {
        const size_t part = side * n.gates() + theirs.find(gate);
        const size_t count = n.hidden * (side ? n.hidden : n.Width(pass));
        for (size_t k = 0; k < count; ++k) matrices.push_back(MatrixOffset(n, pass, part) + k);
        for (size_t k = 0; k < n.hidden; ++k) biases.push_back(BiasOffset(n, pass, part) + k);
      }
    }
  }
  matrices.insert(matrices.end(), biases.begin(), biases.end());
  return matrices;
}

Vector ReadWeights(const Net& net, const void* w) {
  const Vector stored = Read(w, net.weights(), net.type);
  Vector ordered;
  for (size_t place : Places(net)) ordered.push_back(stored[place]);
  return ordered;
}

// Both sizes are for full rows, whatever the lengths.
size_t UnitBytes(const Net& n, const Data& x) {
  return n.passes() * x.steps * x.lengths.size() * n.hidden * SizeOf(n.type);
}

size_t Scale(const Net& n) { return n.cell == kLstm ? 6 : n.cell == kGru ? 4 : 1; }

size_t ReserveBytes(const Net& n, const Data& x) {
  const size_t units = n.cell == kLstm ? Scale(n) + 1 : 2 * Scale(n);
  return units * UnitBytes(n, x) + ledger["extra_reserve_bytes"];
}

// Padded rows are sorted and packed in the workspace, and so are two or three copies of the state.
size_t WorkspaceBytes(const Net& n, const Data& x, int mode) {
  const size_t rows = x.steps * x.lengths.size(), output = n.directions * n.hidden;
  const size_t states = (mode == kTraining ? 3 : 2) * (1 + (n.cell == kLstm)) * n.passes() *
                        x.lengths.size() * n.hidden;
  const size_t copies =
      std::max(states, 2 * rows * std::max(x.width, output)) + rows * (x.width + output);
  return Scale(n) * UnitBytes(n, x) + (x.layout == kPadded ? copies * SizeOf(n.type) : 0);
}

// With no padding marker, padding gets whatever the workspace held.
Signals WithSpoiltPadding(Signals signals, const Data& data) {
  const size_t batch = data.lengths.size();
  for (size_t n = 0; n < signals.sequence.size(); ++n) {
    const size_t row = n / data.width;
    if (int(row / batch) >= data.lengths[row % batch]) signals.sequence[n] = NAN;
  }
  return signals;
}

struct Space {
  size_t weights, workspace, reserve;
};

// What the three calls that compute have in common.
int Begin(const char* phase, const Handle& handle, const Net& net, int mode, const Data& x,
          const Data& y, const Tensor* h, const Tensor* c, const void* hx, Space bytes) {
  const std::vector<int> state = {int(net.passes()), int(x.lengths.size()), int(net.hidden)};
  REQUIRE(handle.usable(), kBadParm);
  REQUIRE(x.type == net.type && y.type == net.type && x.layout == y.layout, kBadParm);
  REQUIRE(y.width == net.directions * net.hidden && y.steps == x.steps && y.lengths == x.lengths,
          kBadParm);
  // Every cell needs the descriptor of c.
  for (const Tensor* t : {h, c}) REQUIRE(t && t->type == net.type && t->sizes == state, kBadParm);
  REQUIRE(bytes.reserve >= ReserveBytes(net, x), kUnknownError);  // in inference too
  REQUIRE(bytes.workspace >= WorkspaceBytes(net, x, mode), kUnknownError);
  REQUIRE(bytes.weights >= net.weights() * SizeOf(net.type), kUnknownError);
  // MIOpen accepts these, and computes something that we do not want.
  REQUIRE(hx && std::count(x.lengths.begin(), x.lengths.end(), 0) == 0, kNotImplemented);
  REQUIRE(x.layout == kPadded || !x.ragged(), kNotImplemented);
  Note(phase, net);
  ledger["layout"] = x.layout;
  return kOk;
}

DESCRIPTOR(miopen, Dropout, Dropout)
DESCRIPTOR(miopen, Tensor, Tensor)
DESCRIPTOR(miopen, SeqTensor, Data)

// Each call loses a dropout descriptor, even if the result is destroyed.
EXPORT int miopenCreateRNNDescriptor(Rnn** desc) {
  ENTER();
  *desc = new Rnn();
  return kOk;
}

EXPORT int miopenGetVersion(size_t* major, size_t* minor, size_t* patch) {
  Lock lock(mutex);
  const size_t version = ledger["version"] ? ledger["version"] : 30300;
  *major = version / 10000, *minor = version / 100 % 100, *patch = version % 100;
  return kOk;
}

EXPORT const char* miopenGetErrorString(int status) {
  if (status != kInternalError) std::fprintf(stderr, "MIOpen Error: %s\n", last_error);
  if (status == kBadParm) return "miopenStatusBadParm";
  return status == kInternalError ? "miopenStatusInternalError" : "miopenStatusUnknownError";
}

EXPORT int miopenCreate(Handle** handle) {
  ENTER();
  *handle = new Handle;
  return kOk;
}

EXPORT int miopenSetStream(Handle* handle, void* stream) {
  ENTER();
  handle->SetStream(stream);
  return kOk;
}

EXPORT int miopenSetTensorDescriptor(Tensor* desc, int type, int rank, const int* sizes,
                                     const int* strides) {
  ENTER();
  REQUIRE(rank > 0 && *std::min_element(sizes, sizes + rank) > 0, kBadParm);
  REQUIRE(!strides, kNotImplemented);
  desc->sizes.assign(sizes, sizes + rank);
  return ReadType(type, desc->type);
}

EXPORT int miopenSetRNNDataSeqTensorDescriptor(Data* desc, int type, int layout, int steps,
                                               int batch, int width, const int* lengths,
                                               void* marker) {
  ENTER();
  REQUIRE(steps > 0 && batch > 0 && width > 0, kBadParm);
  REQUIRE(*std::min_element(lengths, lengths + batch) >= 0, kBadParm);
  REQUIRE((layout == kPacked || layout == kPadded) && !marker, kNotImplemented);
  *desc = {{kFloat, size_t(steps), size_t(width), {lengths, lengths + batch}}, layout};
  return ReadType(type, desc->type);
}

EXPORT int miopenSetRNNDescriptor_V2(Rnn* desc, int hidden, int layers, Dropout* dropout,
                                     int input_mode, int bidirectional, int cell, int bias,
                                     int algorithm, int type) {
  ENTER();
  REQUIRE(hidden > 0 && layers > 0 && dropout && cell >= 0 && cell <= 3, kBadParm);
  REQUIRE(input_mode == 0 && bias == 1 && algorithm == 0, kNotImplemented);
  const size_t H = hidden;
  desc->net = {Cell(cell), kFloat, 0, H, H, size_t(layers), size_t(1 + bidirectional)};
  return ReadType(type, desc->net.type);
}

EXPORT int miopenGetRNNTempSpaceSizes(Handle*, Rnn* rnn, Data* x, int mode, size_t* workspace,
                                      size_t* reserve) {
  ENTER();
  REQUIRE(x->type == rnn->net.type, kBadParm);
  *workspace = WorkspaceBytes(rnn->net, *x, mode);
  if (mode == kTraining) *reserve = ReserveBytes(rnn->net, *x);  // and otherwise left alone
  return kOk;
}

EXPORT int miopenGetRNNParamsSize(Handle*, Rnn* rnn, Tensor* x, size_t* bytes, int code) {
  ENTER();
  Type type = kFloat;
  PASS_ON(ReadType(code, type));
  REQUIRE(type == rnn->net.type && x->type == type, kBadParm);
  *bytes = rnn->With(x->sizes.at(1)).weights() * SizeOf(type) + ledger["extra_weight_bytes"];
  return kOk;
}

EXPORT int miopenGetRNNLayerParamOffset(Rnn* rnn, int pass, Tensor* x, int part, Tensor* out,
                                        size_t* offset) {
  ENTER();
  REQUIRE(out, kBadParm);
  *offset = MatrixOffset(rnn->With(x->sizes.at(1)), pass, part) + ledger["shift_matrices"];
  return kOk;
}

EXPORT int miopenGetRNNLayerBiasOffset(Rnn* rnn, int pass, Tensor* x, int part, Tensor* out,
                                       size_t* offset) {
  ENTER();
  REQUIRE(out, kBadParm);
  *offset = BiasOffset(rnn->With(x->sizes.at(1)), pass, part) + ledger["shift_biases"];
  return kOk;
}

EXPORT int miopenRNNForward(Handle* handle, Rnn* rnn, int mode, Data* x_desc, const void* x,
                            Tensor* h_desc, const void* hx, void* hy, Tensor* c_desc,
                            const void* cx, void* cy, Data* y_desc, void* y, const void* w,
                            size_t weight_bytes, void* workspace, size_t workspace_bytes,
                            void* reserve, size_t reserve_bytes) {
  ENTER();
  const Net net = rnn->With(x_desc->width);
  REQUIRE(x && w && y && (reserve || mode == kInference), kBadParm);
  PASS_ON(Begin("forward", *handle, net, mode, *x_desc, *y_desc, h_desc, c_desc, hx,
                {weight_bytes, workspace_bytes, reserve_bytes}));
  std::memset(workspace, 0xff, workspace_bytes);
  const Signals inputs = ReadSignals(net, *x_desc, x, hx, cx);
  const Tape tape(net, x_desc->steps, x_desc->lengths, ReadWeights(net, w), inputs);
  WriteSignals(net, WithSpoiltPadding(tape.out, *y_desc), y, hy, cy);
  ledger["training"] = mode == kTraining;
  if (mode == kTraining) Stamp({0, x_desc->lengths, inputs, {}}, reserve, reserve_bytes);
  return kOk;
}

EXPORT int miopenRNNBackwardSeqData(Handle* handle, Rnn* rnn, Data* y_desc, const void* /*y*/,
                                    const void* dy, Tensor* h_desc, const void* hx, const void* dhy,
                                    void* dhx, Tensor* c_desc, const void* cx, const void* dcy,
                                    void* dcx, Data* x_desc, void* dx, const void* w,
                                    size_t weight_bytes, void* workspace, size_t workspace_bytes,
                                    void* reserve, size_t reserve_bytes) {
  ENTER();
  const Net net = rnn->With(x_desc->width);
  REQUIRE(dx && w && dy, kBadParm);
  PASS_ON(Begin("backward", *handle, net, kTraining, *x_desc, *y_desc, h_desc, c_desc, hx,
                {weight_bytes, workspace_bytes, reserve_bytes}));
  Record record;
  REQUIRE(Look(reserve, reserve_bytes, record) && record.lengths == x_desc->lengths, kBadParm);
  const Signals given = ReadSignals(net, *x_desc, nullptr, hx, cx);
  REQUIRE(Same(given.h, record.inputs.h) && Same(given.c, record.inputs.c), kBadParm);
  const Signals gradients =
      Spend(record, net, *x_desc, ReadWeights(net, w), ReadSignals(net, *y_desc, dy, dhy, dcy));
  WriteSignals(net, WithSpoiltPadding(gradients, *x_desc), dx, dhx, dcx);
  Stamp(record, reserve, reserve_bytes);
  Stamp(record, workspace, workspace_bytes);
  return kOk;
}

EXPORT int miopenRNNBackwardWeightsSeqTensor(Handle* handle, Rnn* rnn, Data* x_desc, const void* x,
                                             Tensor* h_desc, const void* hx, Data* y_desc,
                                             const void* /*y*/, void* dw, size_t weight_bytes,
                                             void* workspace, size_t workspace_bytes,
                                             const void* reserve, size_t reserve_bytes) {
  ENTER();
  const Net net = rnn->With(x_desc->width);
  REQUIRE(x && dw, kBadParm);
  PASS_ON(Begin("weights", *handle, net, kTraining, *x_desc, *y_desc, h_desc, h_desc, hx,
                {weight_bytes, workspace_bytes, reserve_bytes}));
  // The gates' gradients are in the workspace, where the call for the data left them.
  Record saved, left;
  REQUIRE(Look(reserve, reserve_bytes, saved) && Look(workspace, workspace_bytes, left), kBadParm);
  REQUIRE(!left.dw.empty() && Same(left.dw, saved.dw), kBadParm);
  const Vector ordered = WeightGradient(left, ReadSignals(net, *x_desc, x, hx, nullptr));
  const std::vector<size_t> places = Places(net);
  Vector stored(ordered.size());
  for (size_t n = 0; n < places.size(); ++n) stored[places[n]] = ordered[n];
  Write(stored, net.type, dw);  // whatever it held
  return kOk;
}

EXPORT const char* hipGetErrorString(int) { return last_error; }

EXPORT int hipMemcpyDtoHAsync(void* host, void* device, size_t bytes, void* stream) {
  ENTER();
  REQUIRE(Enqueue(stream), kBadParm);
  StartCopy(host, device, bytes);
  return kOk;
}

EXPORT int hipStreamSynchronize(void* stream) {
  return Synchronize(__func__, stream) ? kOk : kInternalError;
}

}  // namespace fake::miopen
