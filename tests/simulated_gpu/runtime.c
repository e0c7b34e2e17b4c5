// The CUDA runtime and driver calls that torch makes, for two devices in host memory.
// Calls complete synchronously and in order, except copies to pinned memory. No kernel can run.
// Success is 0 for every call, so calls without an effect are aliases of one no-op function.

#include <cuda_runtime_api.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_BYTES (80ull << 30)
#define POISON_BYTE 0xFF  // NaN in every float type, and -1 in every integer type
#define NO_OP(name) __asm__(".globl " #name "\n.type " #name ", @function\n.set " #name ", return_success");

__attribute__((used)) static int return_success(void) { return 0; }

NO_OP(cudaGetLastError) NO_OP(cudaPeekAtLastError)
NO_OP(cudaStreamWaitEvent) NO_OP(cudaStreamDestroy) NO_OP(cudaEventDestroy)
NO_OP(cudaGraphDestroy) NO_OP(cudaGraphExecDestroy) NO_OP(cudaGraphLaunch)
NO_OP(cudaThreadExchangeStreamCaptureMode) NO_OP(cudaFreeHost)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *create_handle(void) { return calloc(1, sizeof(long)); }

// Devices

static __thread int current_device;

cudaError_t cudaGetDeviceCount(int *count) { return *count = 2, 0; }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, 0; }
cudaError_t cudaSetDevice(int device) { return current_device = device, 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) { return *value = 0, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = 1, 0; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Simulated GPU", .major = 9, .totalGlobalMem = DEVICE_BYTES, .multiProcessorCount = 2,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048};
  return 0;
}

// Memory

static size_t used_bytes;
static struct Pinned { char *start; size_t size; struct Pinned *next; } *pinned;

static int is_pinned(const void *address) {
  for (struct Pinned *block = pinned; block; block = block->next)
    if ((size_t)((char *)address - block->start) < block->size) return 1;
  return 0;
}

cudaError_t cudaMalloc(void **address, size_t size) {
  memset(*address = aligned_alloc(512, size), POISON_BYTE, size);
  return used_bytes += malloc_usable_size(*address), 0;
}

cudaError_t cudaFree(void *address) { return used_bytes -= malloc_usable_size(address), free(address), 0; }
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) { return *free_bytes = (*total = DEVICE_BYTES) - used_bytes, 0; }

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  struct Pinned *block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (struct Pinned){*address = aligned_alloc(512, size), size, pinned};
  pinned = block;
  return pthread_mutex_unlock(&lock);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  *attributes = (struct cudaPointerAttributes){.type = is_pinned(address) ? cudaMemoryTypeHost : 0};
  return 0;
}

// Synchronization. A copy to pinned memory completes only here, so an early read gives NaN.

static struct Copy { void *target; size_t size; struct Copy *next; char bytes[]; } *in_flight, **queue_tail = &in_flight;
static long started_count, completed_count;  // an event stores started_count when it is recorded
static cudaStream_t capture_stream;
static __thread int is_capturing;

static cudaError_t complete_copies(long copy_count) {
  if (is_capturing) return cudaErrorStreamCaptureUnsupported;
  pthread_mutex_lock(&lock);
  for (struct Copy *copy; completed_count < copy_count && (copy = in_flight); completed_count++, free(copy)) {
    memcpy(copy->target, copy->bytes, copy->size);
    in_flight = copy->next;
  }
  if (!in_flight) queue_tail = &in_flight;
  return pthread_mutex_unlock(&lock);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToHost || !is_pinned(target)) return memmove(target, source, size), 0;
  struct Copy *copy = malloc(sizeof *copy + size);
  *copy = (struct Copy){target, size};
  memcpy(copy->bytes, source, size);
  memset(target, POISON_BYTE, size);
  pthread_mutex_lock(&lock);
  *queue_tail = copy;
  queue_tail = &copy->next, started_count++;
  return pthread_mutex_unlock(&lock);
}

cudaError_t cudaDeviceSynchronize(void) { return complete_copies(started_count); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return complete_copies(started_count); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return complete_copies(started_count); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return *(long *)event = started_count, 0; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return complete_copies(*(long *)event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return is_capturing ? 0 : complete_copies(*(long *)event); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) { return *milliseconds = 0, 0; }

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return *stream = create_handle(), 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return *event = create_handle(), 0; }

// Graphs. launches.py records and replays their kernels.

static unsigned long long capture_count;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return capture_stream = stream, is_capturing = 1, capture_count++, 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  return capture_stream = NULL, is_capturing = 0, *graph = create_handle(), 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return *status = capture_stream && stream == capture_stream, 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
    cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = capture_count;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, 0; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *run, cudaGraph_t graph, unsigned long long flags) { return *run = create_handle(), 0; }
