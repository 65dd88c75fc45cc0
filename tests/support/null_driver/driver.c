// The CUDA functions whose results PyTorch needs. __init__.py generates a stub that returns success for the others.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VERSION 13000
#define MEMORY_BYTES (32ul << 30)

static void *create_handle(void) {
    return calloc(1, 64);
}
#define DEFINE_CREATE(name)        \
    int name(void **handle) {      \
        *handle = create_handle(); \
        return 0;                  \
    }

// The device: an H100.

static const struct cudaDeviceProp PROPERTIES = {
    .name = "null driver",
    .major = 9,
    .minor = 0,
    .multiProcessorCount = 132,
    .totalGlobalMem = MEMORY_BYTES,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .l2CacheSize = 1 << 20,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {0x7fffffff, 65535, 65535},
};

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = PROPERTIES;
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = PROPERTIES.major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = PROPERTIES.minor; break;
        case cudaDevAttrMultiProcessorCount: *value = PROPERTIES.multiProcessorCount; break;
        case cudaDevAttrWarpSize: *value = PROPERTIES.warpSize; break;
        case cudaDevAttrMaxThreadsPerBlock: *value = PROPERTIES.maxThreadsPerBlock; break;
        case cudaDevAttrMaxThreadsPerMultiProcessor: *value = PROPERTIES.maxThreadsPerMultiProcessor; break;
        case cudaDevAttrMaxRegistersPerBlock: *value = PROPERTIES.regsPerBlock; break;
        case cudaDevAttrMaxRegistersPerMultiprocessor: *value = PROPERTIES.regsPerMultiprocessor; break;
        case cudaDevAttrMaxSharedMemoryPerBlock: *value = PROPERTIES.sharedMemPerBlock; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = PROPERTIES.sharedMemPerBlockOptin; break;
        case cudaDevAttrClockRate: *value = 1980000; break;
        case cudaDevAttrMemoryClockRate: *value = 2619000; break;
        case cudaDevAttrGlobalMemoryBusWidth: *value = 5120; break;
        default: *value = 0;
    }
    return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return cudaDeviceGetAttribute(value, attribute, device);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return 0;
}
cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return 0;
}
cudaError_t cudaDriverGetVersion(int *version) {
    *version = VERSION;
    return 0;
}
cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = VERSION;
    return 0;
}
const char *cudaGetErrorString(cudaError_t error) {
    return "an error of the null driver";
}
CUresult cuDriverGetVersion(int *version) {
    *version = VERSION;
    return 0;
}
CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = 0;
    return index ? CUDA_ERROR_INVALID_DEVICE : 0;
}
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "%s", PROPERTIES.name);
    return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&PROPERTIES;
    return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return cuCtxGetCurrent(context);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}

// NVIDIA's libraries request the driver's private functions, but work without them.
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    return CUDA_ERROR_NOT_FOUND;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return 0;
}

// Streams and captures. A call that would invalidate a real capture invalidates this one.

static struct {
    cudaStream_t stream;
    size_t launches;
    int has_failed;
} capture;
static __thread enum cudaStreamCaptureMode capture_mode;

static cudaError_t reject_in_capture(const char *call) {
    if (!capture.stream) return 0;
    fprintf(stderr, "null driver: %s during a capture, from\n", call);
    void *callers[12];
    backtrace_symbols_fd(callers, backtrace(callers, 12), STDERR_FILENO);
    capture.has_failed = 1;
    return cudaErrorStreamCaptureUnsupported;
}

// PyTorch switches its thread to relaxed capture mode around safe calls, such as its own allocations.
static cudaError_t reject_in_strict_capture(const char *call) {
    return capture_mode == cudaStreamCaptureModeRelaxed ? 0 : reject_in_capture(call);
}

static cudaError_t record_launch(cudaStream_t stream) {
    capture.launches++;
    return stream == capture.stream ? 0 : reject_in_strict_capture("a launch on another stream");
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capture.stream = stream;
    capture.launches = capture.has_failed = 0;
    return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture.stream = NULL;
    *graph = create_handle();
    return capture.has_failed ? cudaErrorStreamCaptureInvalidated : 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = stream && stream == capture.stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    if (id) *id = 1;
    if (graph) *graph = (cudaGraph_t)&capture;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = capture.launches;
    return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = create_handle();
    return 0;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = create_handle();
    return 0;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = create_handle();
    return 0;
}
cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = create_handle();
    return 0;
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    *ms = 50;  // a long time ends autotuning early
    return 0;
}
cudaError_t cudaDeviceSynchronize(void) {
    return reject_in_capture(__func__);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return reject_in_capture(__func__);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    return reject_in_strict_capture(__func__);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return stream == capture.stream ? reject_in_capture(__func__) : reject_in_strict_capture(__func__);
}

// Device memory is host memory, and is never freed.

cudaError_t cudaMalloc(void **memory, size_t size) {
    const size_t alignment = 512;
    *memory = (void *)(((size_t)calloc(size + alignment, 1) + alignment) / alignment * alignment);
    return reject_in_strict_capture(__func__);
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    return cudaMalloc(memory, size);
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = *total = MEMORY_BYTES;
    return 0;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
    memmove(target, source, size);
    return reject_in_capture(__func__);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    memmove(target, source, size);
    return kind == cudaMemcpyDeviceToDevice ? record_launch(stream) : reject_in_capture("a copy to or from the host");
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice, .devicePointer = (void *)address};
    return 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = address;
    return 0;
}

// Triton's kernels, which use the driver API.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = create_handle();
    return reject_in_capture(__func__);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return access(path, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : cuModuleLoadData(module, NULL);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = create_handle();
    return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                  : 0;
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments, void **extra) {
    int fits = x && y && z && y <= PROPERTIES.maxGridSize[1] && z <= PROPERTIES.maxGridSize[2];
    return fits ? record_launch(stream) : CUDA_ERROR_INVALID_VALUE;
}

// PyTorch's own kernels, which use the code that nvcc generates for `<<<...>>>`.

static __thread cudaStream_t configured_stream;

void **__cudaRegisterFatBinary(void *binary) {
    return create_handle();
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configured_stream = stream;
    return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *stream = configured_stream;
    return 0;
}
int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return record_launch(stream);
}
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    return record_launch(stream);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
    *blocks = 2;
    return 0;
}

// cuBLAS and cuDNN. Every algorithm query returns one algorithm, which needs no workspace.

DEFINE_CREATE(cublasCreate_v2)
DEFINE_CREATE(cublasLtCreate)
DEFINE_CREATE(cudnnCreate)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int requested, void *results, int *count) {
    *count = 1;
    return 0;
}

typedef struct {
    int algorithm, status;
    float ms;
    size_t workspace;
    int determinism, math_type, reserved[3];
} Algorithm;

static int write_algorithm(int *count, Algorithm *algorithms) {
    *count = 1;
    algorithms[0] = (Algorithm){.determinism = 1, .math_type = 3};  // CUDNN_FMA_MATH, which also suits true FP32
    return 0;
}

#define DEFINE_ALGORITHM_QUERIES(pass)                                                                            \
    int cudnnGetConvolution##pass##Algorithm_v7(void *handle, void *a, void *b, void *convolution, void *c,       \
                                                int requested, int *count, Algorithm *algorithms) {               \
        return write_algorithm(count, algorithms);                                                                \
    }                                                                                                             \
    int cudnnFindConvolution##pass##AlgorithmEx(void *handle, void *a, void *a_data, void *b, void *b_data,       \
                                                void *convolution, void *c, void *c_data, int requested,          \
                                                int *count, Algorithm *algorithms) {                              \
        return write_algorithm(count, algorithms);                                                                \
    }                                                                                                             \
    int cudnnGetConvolution##pass##WorkspaceSize(void *handle, void *a, void *b, void *convolution, void *c,      \
                                                 int algorithm, size_t *bytes) {                                  \
        *bytes = 0;                                                                                               \
        return 0;                                                                                                 \
    }
DEFINE_ALGORITHM_QUERIES(Forward)
DEFINE_ALGORITHM_QUERIES(BackwardData)
DEFINE_ALGORITHM_QUERIES(BackwardFilter)
