// The part of the CUDA runtime that torch calls, over the CPU's memory.
// It also keeps what the checks need: the bounds of allocations, and the order of streams.
#include <driver_types.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define OK return cudaSuccess
#define PAGE 4096
#define STREAMS 256
#define CAPACITY (16UL << 30)

// Each function holds the lock until it returns, as autograd has threads of its own.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)

// ---- The order of streams, as vector clocks

// How many operations of each stream are known to have finished.
typedef struct { long finished[STREAMS]; } Clock;
typedef struct { Clock clock; double milliseconds; } Event;
// One operation. All zeros stands for none.
typedef struct { long stream, count; } Moment;

static Clock clocks[STREAMS], cpu_clock;
static long streams_made;

// The default stream is 0. The others' handles are aligned like pointers, which torch relies on.
static long number_of(cudaStream_t stream) { return (long)stream / PAGE; }

static void merge(Clock *into, const Clock *from) {
  for (int at = 0; at <= streams_made; at++)
    if (into->finished[at] < from->finished[at]) into->finished[at] = from->finished[at];
}

static int has_waited_for(long stream, Moment moment) {
  return clocks[stream].finished[moment.stream] >= moment.count ||
         cpu_clock.finished[moment.stream] >= moment.count;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  LOCKED;
  if (streams_made + 1 == STREAMS) return cudaErrorMemoryAllocation;
  *stream = (cudaStream_t)(++streams_made * PAGE);
  OK;
}

cudaError_t cudaEventCreateWithFlags(Event **event, unsigned flags) {
  *event = calloc(1, sizeof(Event));
  OK;
}

cudaError_t cudaEventRecord(Event *event, cudaStream_t stream) {
  LOCKED;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = (Event){clocks[number_of(stream)], now.tv_sec * 1e3 + now.tv_nsec / 1e6};
  OK;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = end->milliseconds - start->milliseconds;
  OK;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, Event *event) {
  LOCKED;
  merge(&clocks[number_of(stream)], &event->clock);
  OK;
}

static cudaError_t cpu_waits_for(const Clock *clock) {
  LOCKED;
  merge(&cpu_clock, clock);
  OK;
}

cudaError_t cudaDeviceSynchronize(void) {
  for (int at = 0; at <= streams_made; at++) cpu_waits_for(&clocks[at]);
  OK;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) { return cpu_waits_for(&clocks[number_of(s)]); }
cudaError_t cudaEventSynchronize(Event *event) { return cpu_waits_for(&event->clock); }
cudaError_t cudaEventRecordWithFlags(Event *e, cudaStream_t s) { return cudaEventRecord(e, s); }
cudaError_t cudaEventDestroy(Event *event) { free(event); OK; }
cudaError_t cudaEventQuery(Event *event) { OK; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { OK; }

// ---- Memory

typedef struct {
  long home;             // the stream that it was allocated on, or -1 if that is not known
  Moment write, access;  // the latest of each
  Moment visit;          // the latest kernel on another stream than its home
  int is_recorded;       // by record_stream()
} History;

// An allocation has whole pages and an unused one after them. No address is ever used again, so a
// stale pointer is always caught.
const size_t arena_size = 1UL << 39;
char *arena;
size_t *ends;  // for each page, the offset at which its allocation ends, or 0 if it has none
size_t allocated, peak;
// Allocations that torch's caching allocator could have handed out while a kernel still used them.
size_t early_frees;
static History **histories;  // for each page
static char *pinned;
static size_t arena_top = PAGE, pinned_top;

static void *reserve(size_t size) {
  return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

__attribute__((constructor)) static void reserve_all(void) {
  arena = reserve(arena_size);
  pinned = reserve(arena_size);
  ends = reserve(arena_size / PAGE * sizeof *ends);
  histories = reserve(arena_size / PAGE * sizeof *histories);
}

static size_t pages_for(size_t size) { return (size + PAGE - 1) / PAGE; }
static int is_in(const char *region, const char *p) { return p >= region && p < region + arena_size; }
static History *history_of(char *p) { return is_in(arena, p) ? histories[(p - arena) / PAGE] : 0; }

static void mark_pages(size_t start, size_t size, size_t end, History *history) {
  for (size_t page = start / PAGE; page < pages_for(start + size); page++)
    ends[page] = end, histories[page] = history;
}

cudaError_t cudaMalloc(char **pointer, size_t size) {
  LOCKED;
  *pointer = 0;
  if (!size) OK;
  if (allocated + size > CAPACITY || arena_top + size > arena_size) return cudaErrorMemoryAllocation;
  History *history = calloc(1, sizeof(History));
  history->home = -1;
  mark_pages(arena_top, size, arena_top + size, history);
  *pointer = memset(arena + arena_top, 0xFF, size);  // NaN, in every floating-point type
  arena_top += (pages_for(size) + 1) * PAGE;
  allocated += size;
  if (peak < allocated) peak = allocated;
  OK;
}

cudaError_t cudaFree(char *pointer) {
  LOCKED;
  History *history = history_of(pointer);
  if (!history) return pointer ? cudaErrorInvalidValue : cudaSuccess;
  if (history->home >= 0 && !history->is_recorded)
    early_frees += !has_waited_for(history->home, history->visit);
  size_t start = pointer - arena, size = ends[start / PAGE] - start;
  mark_pages(start, size, 0, 0);
  madvise(pointer, pages_for(size) * PAGE, MADV_DONTNEED);
  free(history);
  allocated -= size;
  OK;
}

// torch keeps pinned memory for later, so this need not be given back.
cudaError_t cudaHostAlloc(char **pointer, size_t size) {
  LOCKED;
  *pointer = pinned + pinned_top;
  pinned_top += pages_for(size) * PAGE;
  OK;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const char *p) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (is_in(arena, p)) attributes->type = cudaMemoryTypeDevice;
  if (is_in(pinned, p)) attributes->type = cudaMemoryTypeHost;
  OK;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = CAPACITY - allocated, *total = CAPACITY;
  OK;
}

cudaError_t cudaFreeHost(void *pointer) { OK; }
cudaError_t cudaMemcpy(void *to, const void *from, size_t size) { memmove(to, from, size); OK; }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size) { memmove(to, from, size); OK; }
cudaError_t cudaMemsetAsync(void *to, int byte, size_t size) { memset(to, byte, size); OK; }

// ---- What the Python side reports

void note_allocation(char *pointer, cudaStream_t stream) {
  LOCKED;
  History *history = history_of(pointer);
  if (history && history->home < 0) history->home = number_of(stream);
}

void note_record_stream(char *pointer) {
  LOCKED;
  History *history = history_of(pointer);
  if (history) history->is_recorded = 1;
}

// Returns whether the stream has waited for the earlier access that this one conflicts with.
int note_access(char *pointer, cudaStream_t handle, int writes, int by_kernel) {
  LOCKED;
  History *history = history_of(pointer);
  if (!history) return 1;
  long stream = number_of(handle);
  int is_ordered = has_waited_for(stream, history->write) &&
                   (!writes || has_waited_for(stream, history->access));
  history->access = (Moment){stream, ++clocks[stream].finished[stream]};
  if (writes) history->write = history->access;
  if (by_kernel && stream != history->home) history->visit = history->access;
  return is_ordered;
}

// ---- The device

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  int sm = atoi(getenv("SIMULATED_SM"));
  *properties = (struct cudaDeviceProp){
      .name = "Simulated device", .major = sm / 10, .minor = sm % 10, .totalGlobalMem = CAPACITY,
      .multiProcessorCount = 64, .warpSize = 32, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1536};
  OK;
}

// A compiled CUDA kernel cannot run here, and torch raises the error that its launch leaves.
static __thread cudaError_t last_error;
cudaError_t cudaLaunchKernel(void) { return last_error = cudaErrorNoKernelImageForDevice; }
cudaError_t cudaLaunchKernelExC(void) { return cudaLaunchKernel(); }
cudaError_t __cudaPushCallConfiguration(void) { return cudaLaunchKernel(); }  // for f<<<...>>>()
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int *count) { *count = 1; OK; }
cudaError_t cudaGetDevice(int *device) { *device = 0; OK; }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int *value) { *value = 0; OK; }
cudaError_t cudaDriverGetVersion(int *version) { *version = 13000; OK; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -1; OK; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, int *status) { *status = 0; OK; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, int *status) { *status = 0; OK; }
cudaError_t cudaThreadExchangeStreamCaptureMode(void) { OK; }

// CUDA 12's names.
cudaError_t cudaGetDeviceProperties_v2(void *p, int at) { return cudaGetDeviceProperties(p, at); }
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, int *status) { *status = 0; OK; }

// The driver.
int cuInit(unsigned flags) { return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = 1;
  return 0;
}
