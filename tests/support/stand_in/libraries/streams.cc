// The stand-in's streams, events and graphs. A graph runs its nodes in the order of their making,
// which is one that respects their dependencies.
#include <algorithm>
#include <chrono>
#include <utility>

#include "driver.h"
#include "fake_libraries/host.h"

struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

struct CUgraphNode_st {
  stand_in::Work work;
  CUgraphNodeType type;
  CUgraph child = nullptr;
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;
};

long long fake::CurrentDevice() { return stand_in::CurrentContext()->device; }

bool fake::Enqueue(void* stream) {
  const auto& given = *static_cast<CUstream>(stream);
  return given.context == stand_in::CurrentContext() && !given.capture;
}

namespace stand_in {
namespace {

CUresult AddNode(CUgraphNode* node, CUgraph graph, CUgraphNode_st contents) {
  graph->nodes.push_back(*node = new CUgraphNode_st(std::move(contents)));
  return CUDA_SUCCESS;
}

CUresult Replace(CUgraphNode node, Work work) {
  node->work = std::move(work);
  return CUDA_SUCCESS;
}

template <typename Parameters>
Work KernelOf(const Parameters& p) {
  return XlaLaunch(p.func,
                   {{p.gridDimX, p.gridDimY, p.gridDimZ}, {p.blockDimX, p.blockDimY, p.blockDimZ}},
                   p.kernelParams);
}

Work WorkOf(const CUDA_MEMSET_NODE_PARAMS& p) {
  return Fill(p.dst, p.value, p.elementSize, p.width);
}

Work WorkOf(const CUDA_MEMCPY3D& p) {
  return Copy(reinterpret_cast<void*>(p.dstDevice), reinterpret_cast<void*>(p.srcDevice),
              p.WidthInBytes);
}

Work WorkOf(CUgraph graph) {
  return [graph] {
    for (CUgraphNode node : graph->nodes) {
      if (CUresult status = node->work()) return status;
    }
    return CUDA_SUCCESS;
  };
}

}  // namespace

CUresult Submit(CUstream stream, Work work) {
  if (!stream || !stream->capture) return work();
  CUgraphNode node;
  return AddNode(&node, stream->capture, {std::move(work), CU_GRAPH_NODE_TYPE_KERNEL});
}

EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned) {
  *stream = new CUstream_st{CurrentContext()};
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

EXPORT CUresult cuStreamSynchronize(CUstream stream) {
  return stream && stream->capture ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream->context;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) {
  function(data);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream) {
  event->recorded = std::chrono::steady_clock::now();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode*,
                                            const CUgraphEdgeData*, size_t, CUstreamCaptureMode) {
  stream->capture = graph;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}

// A graph serves as its own executable.
EXPORT CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                            unsigned long long) {
  *executable = reinterpret_cast<CUgraphExec>(graph);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return Submit(stream, WorkOf(reinterpret_cast<CUgraph>(executable)));
}

EXPORT CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t) {
  return AddNode(node, graph, {[] { return CUDA_SUCCESS; }, CU_GRAPH_NODE_TYPE_EMPTY});
}

EXPORT CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                     const CUDA_KERNEL_NODE_PARAMS* kernel) {
  return AddNode(node, graph, {KernelOf(*kernel), CU_GRAPH_NODE_TYPE_KERNEL});
}

EXPORT CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                     const CUDA_MEMSET_NODE_PARAMS* fill, CUcontext) {
  return AddNode(node, graph, {WorkOf(*fill), CU_GRAPH_NODE_TYPE_MEMSET});
}

EXPORT CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                     const CUDA_MEMCPY3D* copy, CUcontext) {
  return AddNode(node, graph, {WorkOf(*copy), CU_GRAPH_NODE_TYPE_MEMCPY});
}

EXPORT CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*,
                                         size_t, CUgraph child) {
  return AddNode(node, graph, {WorkOf(child), CU_GRAPH_NODE_TYPE_GRAPH, child});
}

EXPORT CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*,
                               const CUgraphEdgeData*, size_t, CUgraphNodeParams* given) {
  if (given->type == CU_GRAPH_NODE_TYPE_KERNEL) {
    return AddNode(node, graph, {KernelOf(given->kernel), given->type});
  }
  if (given->type != CU_GRAPH_NODE_TYPE_GRAPH) return CUDA_ERROR_NOT_SUPPORTED;
  return cuGraphAddChildGraphNode(node, graph, nullptr, 0, given->graph.graph);
}

EXPORT CUresult cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode node,
                                               const CUDA_KERNEL_NODE_PARAMS* kernel) {
  return Replace(node, KernelOf(*kernel));
}

EXPORT CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec, CUgraphNode node,
                                               const CUDA_MEMSET_NODE_PARAMS* fill, CUcontext) {
  return Replace(node, WorkOf(*fill));
}

EXPORT CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec, CUgraphNode node,
                                               const CUDA_MEMCPY3D* copy, CUcontext) {
  return Replace(node, WorkOf(*copy));
}

EXPORT CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec, CUgraphNode node, CUgraph child) {
  return Replace(node, WorkOf(child));
}

EXPORT CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* child) {
  *child = node->child;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = node->type;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  if (nodes) std::copy(graph->nodes.begin(), graph->nodes.end(), nodes);
  *count = graph->nodes.size();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode*, size_t* count) {
  *count = !graph->nodes.empty();
  return CUDA_SUCCESS;
}

}  // namespace stand_in
