// An engine that overwrites its one buffer straight after each call of the header.
#include <cuda_fp16.h>
#include <stdio.h>

#include "layerdiff.h"

#define CHECK(call)                                                          \
    if (cudaError_t status = (call)) {                                       \
        fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorString(status)); \
        return 1;                                                            \
    }

enum { ROWS = 8, WIDTH = 4096, STEPS = 40, HUGE_ROWS = 128 };

__global__ void fill(float *buffer, float base, long long delay) {
    for (long long start = clock64(); clock64() - start < delay;) {}
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    buffer[index] = base + index;
}

__global__ void fill_halves(__half *buffer) { buffer[threadIdx.x] = __float2half(threadIdx.x); }

extern "C" void record_on_host(const char *name);  // compiled as C, with no CUDA

int main() {
    float *buffer;
    cudaStream_t stream, other;
    const int32_t ids[ROWS] = {1, 2, 3, 4, 5, 6, 7, 8};
    CHECK(cudaMalloc(&buffer, sizeof(float) * HUGE_ROWS * WIDTH));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    auto compute = [&](float base, int rows = ROWS, long long delay = 0) {
        fill<<<rows * WIDTH / 256, 256, 0, stream>>>(buffer, base, delay);
    };
    auto overwrite = [&] { return cudaMemsetAsync(buffer, 0xFF, sizeof(float) * HUGE_ROWS * WIDTH, stream); };
    layerdiff_begin_call(ids, ROWS);

    for (int step = 0; step < STEPS; step++) {
        compute(1e5f * step, ROWS, step == 1 ? 400000000 : 0);
        layerdiff_cuda_rows("out", step, buffer, LAYERDIFF_F32, ROWS, WIDTH, stream);
        if (step == 1) printf("returned before the kernel ended: %d\n", cudaStreamQuery(stream) == cudaErrorNotReady);
        CHECK(overwrite());
        if (step == 2) record_on_host("between");
    }

    const int64_t shape[3] = {ROWS, 4, 16}, heads_first[3] = {16, ROWS * 16, 1}, padded[3] = {WIDTH, 32, 2};
    compute(0);
    layerdiff_cuda_record("heads_first", LAYERDIFF_NO_LAYER, buffer, LAYERDIFF_F32, 3, shape, heads_first, NULL, stream);
    layerdiff_cuda_record("padded", LAYERDIFF_NO_LAYER, buffer, LAYERDIFF_F32, 3, shape, padded, NULL, stream);
    fill_halves<<<1, ROWS * 32, 0, stream>>>((__half *)buffer);
    layerdiff_cuda_rows("halves", LAYERDIFF_NO_LAYER, buffer, LAYERDIFF_F16, ROWS, 32, stream);
    compute(0, HUGE_ROWS);
    layerdiff_cuda_rows("weights.huge", LAYERDIFF_NO_LAYER, buffer, LAYERDIFF_F32, HUGE_ROWS, WIDTH, stream);
    CHECK(overwrite());

    // A copy waits on one stream while another is captured. Neither recording nor flushing may break the graph.
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    layerdiff_cuda_rows("before_graph", LAYERDIFF_NO_LAYER, buffer + WIDTH, LAYERDIFF_I32, ROWS, 1, stream);
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaStreamBeginCapture(other, cudaStreamCaptureModeGlobal));
    fill<<<ROWS * WIDTH / 256, 256, 0, other>>>(buffer, 7, 0);
    layerdiff_cuda_rows("in_graph", LAYERDIFF_NO_LAYER, buffer, LAYERDIFF_F32, ROWS, WIDTH, other);
    layerdiff_flush();
    CHECK(cudaStreamEndCapture(other, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph, 0));
    CHECK(cudaGraphLaunch(executable, other));
    layerdiff_cuda_rows("after_graph", LAYERDIFF_NO_LAYER, buffer, LAYERDIFF_F32, ROWS, WIDTH, other);
    CHECK(cudaMemsetAsync(buffer, 0xFF, sizeof(float) * ROWS * WIDTH, other));
    CHECK(cudaGetLastError());
    return 0;  // with a copy still waiting
}
