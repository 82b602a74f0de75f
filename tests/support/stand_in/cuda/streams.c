/* Streams, events and graphs. All work is done when its call returns, so events measure the host's time.

Capture keeps the rule that most often breaks a real one: nothing may wait for a stream that is captured.
*/
#include "stand_in.h"

#include <stdlib.h>
#include <time.h>

struct CUstream_st {
    cudaGraph_t capture; /* Null unless it is being captured. */
    struct CUstream_st *next;
};

struct CUevent_st {
    double milliseconds;
    cudaGraph_t capture; /* That of the stream on which it was recorded. */
};

static struct CUstream_st *all_streams;
static __thread cudaGraph_t open_capture;

static cudaGraph_t capture_of(cudaStream_t stream) {
    bool is_built_in = stream == NULL || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
    return is_built_in ? NULL : stream->capture;
}

bool is_capturing(cudaStream_t stream) { return capture_of(stream) != NULL; }

/* Streams */

cudaError_t cudaStreamCreate(cudaStream_t *result) {
    cudaStream_t stream = calloc(1, sizeof *stream);
    stream->next = __atomic_exchange_n(&all_streams, stream, __ATOMIC_SEQ_CST);
    *result = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return (CUresult)cudaStreamCreate(stream); }

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data, unsigned flags) {
    callback(stream, CUDA_SUCCESS, data);
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return is_capturing(stream) ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    return open_capture ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

/* Events */

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    event->capture = capture_of(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = end->milliseconds - start->milliseconds;
    return cudaSuccess;
}

static bool is_in_open_capture(cudaEvent_t event) { return open_capture && event->capture == open_capture; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return is_in_open_capture(event) ? fail(cudaErrorCapturedEvent) : cudaSuccess;
}

/* A stream that waits for a captured event joins the capture. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (stream && is_in_open_capture(event)) stream->capture = open_capture;
    return cudaSuccess;
}

/* Graphs */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (!stream || is_capturing(stream)) return fail(cudaErrorIllegalState);
    stream->capture = open_capture = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t *graph) {
    if (!is_capturing(origin)) return fail(cudaErrorIllegalState);
    *graph = origin->capture;
    for (cudaStream_t stream = all_streams; stream; stream = stream->next) {
        if (stream->capture == *graph) stream->capture = NULL;
    }
    open_capture = NULL;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, const cudaGraphEdgeData **edges,
                                     size_t *dependency_count) {
    if (id) *id = (uintptr_t)capture_of(stream);
    if (graph) *graph = capture_of(stream);
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* torch warns of a graph that has no nodes. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    if (nodes) nodes[0] = new_handle();
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = new_handle();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}
