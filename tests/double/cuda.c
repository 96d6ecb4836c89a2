// A test double of the CUDA driver, compiled against its real header.
//
// Each stream is a thread that starts every piece of work a little late, so streams overtake each
// other, and a missing event gives a wrong value. Device addresses fault if the host uses them.
//
// It takes the freedoms that CUDA's manual leaves to the driver. A copy to or from pageable memory
// waits for its stream. A query or an allocation spoils another thread's capture of a graph. Loading
// a kernel waits for all streams, and holds up the driver's functions meanwhile.

#include "double.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEVICE_BIT ((size_t)1 << 62)
#define NEEDS_LOCK while (is_loading) usleep(200)
#define NEEDS_CONTEXT if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT; else NEEDS_LOCK
#define SPOILS_CAPTURE double_spoiled_captures += double_is_capturing && mode == CU_STREAM_CAPTURE_MODE_GLOBAL

typedef struct Work {
  void (*run)(void *);
  void *argument;
  struct Work *next;
} Work;

struct CUstream_st {
  Work *first, *last;
  size_t given, done;
  CUstream older;
};

// A point in a stream.
struct CUevent_st {
  CUstream stream;
  size_t count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static __thread int depth;
static __thread CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static CUstream _Atomic newest;
static _Atomic int is_loading;
static struct { size_t start, bytes; } pinned[64];
_Atomic long double_allocations, double_pins, double_host_bytes, double_failing_copies;
_Atomic long double_ignores_events, double_gate_is_shut, double_is_capturing, double_spoiled_captures;
_Atomic long double_allocated_bytes, double_device_bytes, double_host_copies, double_waits;
_Atomic long double_largest_pin, double_gpu_has_failed;

char *on_host(const void *address) { return (char *)((size_t)address & ~DEVICE_BIT); }
int is_on_device(const void *address) { return ((size_t)address & DEVICE_BIT) != 0; }
int has_context(void) { return depth > 0; }

static void *serve(void *argument) {
  CUstream stream = argument;
  for (unsigned seed = (size_t)stream;;) {
    pthread_mutex_lock(&lock);
    int was_idle = !stream->first;
    while (!stream->first) pthread_cond_wait(&changed, &lock);
    Work *work = stream->first;
    stream->first = work->next;
    pthread_mutex_unlock(&lock);
    if (was_idle) usleep(rand_r(&seed) % 1000);
    work->run(work->argument);
    free(work->argument);
    free(work);
    pthread_mutex_lock(&lock);
    stream->done++;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
  }
  return NULL;
}

CUstream double_stream(void) {
  CUstream stream = calloc(1, sizeof *stream);
  pthread_t thread;
  pthread_create(&thread, NULL, serve, stream);
  pthread_mutex_lock(&lock);
  stream->older = newest, newest = stream;
  pthread_mutex_unlock(&lock);
  return stream;
}

void enqueue(CUstream stream, void (*run)(void *), const void *argument, size_t bytes) {
  Work *work = malloc(sizeof *work);
  *work = (Work){run, memcpy(malloc(bytes + 1), argument, bytes), NULL};
  pthread_mutex_lock(&lock);
  *(stream->first ? &stream->last->next : &stream->first) = work;
  stream->last = work;
  stream->given++;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

static struct CUevent_st end_of(CUstream stream) {
  pthread_mutex_lock(&lock);
  struct CUevent_st point = {stream, stream->given};
  pthread_mutex_unlock(&lock);
  return point;
}

static int reach(struct CUevent_st point, int waits) {
  pthread_mutex_lock(&lock);
  while (waits && point.stream && point.stream->done < point.count) pthread_cond_wait(&changed, &lock);
  int reached = !point.stream || point.stream->done >= point.count;
  pthread_mutex_unlock(&lock);
  return reached;
}

static void run_wait(void *point) { reach(*(CUevent)point, 1); }

typedef struct { char *to, *from; size_t bytes; } Copy;

static void run_copy(void *argument) {
  Copy *copy = argument;
  memmove(copy->to, copy->from, copy->bytes);
}

typedef struct { _Atomic cuuint32_t *word; cuuint32_t value; } Signal;

static void run_write(void *signal) { *((Signal *)signal)->word = ((Signal *)signal)->value; }

static void run_await(void *signal) {
  while ((int32_t)(*((Signal *)signal)->word - ((Signal *)signal)->value) < 0) usleep(100);
}

static int is_pageable(size_t address) {
  int is_pinned = is_on_device((void *)address);
  pthread_mutex_lock(&lock);
  for (int at = 0; at < 64; at++) is_pinned |= address - pinned[at].start < pinned[at].bytes;
  pthread_mutex_unlock(&lock);
  return !is_pinned;
}

// Takes the entry that starts at `old`, which for a free one is 0.
static void note_pin(size_t old, size_t start, size_t bytes) {
  pthread_mutex_lock(&lock);
  int at = 0;
  while (pinned[at].start != old) if (++at == 64) abort();
  pinned[at].start = start, pinned[at].bytes = bytes;
  pthread_mutex_unlock(&lock);
  double_pins += start ? 1 : -1;
}

// Its size lies before each allocation, so that it can be spoiled when it is freed.
size_t double_allocate(size_t bytes) {
  size_t *block = malloc(bytes + 16);
  *block = bytes;
  return (size_t)memset(block + 2, 0xab, bytes) | DEVICE_BIT;
}

static void run_free(void *argument) {
  size_t *start = (size_t *)on_host(*(void **)argument);
  explicit_bzero(start, start[-2]);
  free(start - 2);
  double_allocations--;
}

// What a test uses in place of its own kernels.

static void run_kernel(void *microseconds) {
  usleep(*(int *)microseconds);
  while (double_gate_is_shut) usleep(1000);
}

void double_kernel(CUstream stream, int microseconds) {
  enqueue(stream, run_kernel, &microseconds, sizeof microseconds);
}

void double_copy(CUstream stream, void *to, void *from, size_t bytes) {
  enqueue(stream, run_copy, &(Copy){on_host(to), on_host(from), bytes}, sizeof(Copy));
}

void double_follow(CUstream stream, CUstream earlier) {
  struct CUevent_st point = end_of(earlier);
  enqueue(stream, run_wait, &point, sizeof point);
}

void double_synchronize(CUstream stream) { reach(end_of(stream), 1); }

int double_is_idle(CUstream stream) { return reach(end_of(stream), 0); }

static void run_spoil(void *copy) { memset(((Copy *)copy)->to, 0xcd, ((Copy *)copy)->bytes); }

void double_spoil(CUstream stream, void *start, size_t bytes) {
  enqueue(stream, run_spoil, &(Copy){on_host(start), NULL, bytes}, sizeof(Copy));
}

CUevent double_record(CUstream stream) {
  CUevent point = malloc(sizeof *point);
  *point = end_of(stream);
  return point;
}

void double_wait(CUstream stream, CUevent point) { enqueue(stream, run_wait, point, sizeof *point); }

void double_load_kernel(void) {
  is_loading = 1;
  for (CUstream stream = newest; stream; stream = stream->older) double_synchronize(stream);
  is_loading = 0;
}

// The driver's own functions.

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return ordinal < 16 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  memset(uuid, device, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(size_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  depth += context != NULL;
  return context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
  CUstreamCaptureMode old = mode;
  mode = *other, *other = old;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = (CUcontext)(size_t)depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  NEEDS_CONTEXT;
  *least = 0, *greatest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  NEEDS_CONTEXT;
  *stream = double_stream();
  return flags == CU_STREAM_NON_BLOCKING && priority == -5 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamDestroy(CUstream stream) { return stream ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE; }

CUresult cuStreamSynchronize(CUstream stream) {
  NEEDS_CONTEXT;
  SPOILS_CAPTURE;
  double_waits++;
  double_synchronize(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  NEEDS_CONTEXT;
  if (flags || !is_on_device((void *)word)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, run_write, &(Signal){(void *)on_host((void *)word), value}, sizeof(Signal));
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  NEEDS_CONTEXT;
  if (flags != CU_STREAM_WAIT_VALUE_GEQ || !is_on_device((void *)word)) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, run_await, &(Signal){(void *)on_host((void *)word), value}, sizeof(Signal));
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = stream ? CU_STREAM_CAPTURE_STATUS_NONE : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  NEEDS_CONTEXT;
  enqueue(stream, run_wait, event, sizeof *event);
  return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  NEEDS_CONTEXT;
  *event = calloc(1, sizeof **event);
  return flags == CU_EVENT_DISABLE_TIMING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  NEEDS_CONTEXT;
  if (!double_ignores_events) *event = end_of(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  NEEDS_LOCK;
  SPOILS_CAPTURE;
  if (double_gpu_has_failed) return CUDA_ERROR_LAUNCH_FAILED;
  return reach(*event, 0) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  SPOILS_CAPTURE;
  double_waits++;
  reach(*event, 1);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  NEEDS_LOCK;
  free(event);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  NEEDS_CONTEXT;
  if (double_failing_copies) return CUDA_ERROR_ILLEGAL_ADDRESS;
  int has_host = !is_on_device((void *)(to & from));
  *(has_host ? &double_host_bytes : &double_device_bytes) += bytes;
  double_host_copies += has_host;
  double_copy(stream, (void *)to, (void *)from, bytes);
  if (is_pageable(to) || is_pageable(from)) double_synchronize(stream);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
  NEEDS_CONTEXT;
  *address = double_allocate(bytes);
  SPOILS_CAPTURE;
  double_allocations++;
  double_allocated_bytes += bytes;
  return stream && bytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  NEEDS_CONTEXT;
  enqueue(stream, run_free, &address, sizeof address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) {
  NEEDS_CONTEXT;
  if (((size_t)start | bytes) % 4096 || flags != CU_MEMHOSTREGISTER_PORTABLE) return CUDA_ERROR_INVALID_VALUE;
  SPOILS_CAPTURE;
  if (double_largest_pin && bytes > (size_t)double_largest_pin) return CUDA_ERROR_OUT_OF_MEMORY;
  note_pin(0, (size_t)start, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
  NEEDS_CONTEXT;
  SPOILS_CAPTURE;
  if (!(flags & CU_MEMHOSTALLOC_DEVICEMAP)) return CUDA_ERROR_INVALID_VALUE;
  *start = on_host((void *)double_allocate(bytes));
  note_pin(0, (size_t)*start, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *start, unsigned flags) {
  NEEDS_CONTEXT;
  *address = (size_t)start | DEVICE_BIT;
  return flags || is_pageable((size_t)start) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
  NEEDS_CONTEXT;
  note_pin((size_t)start, 0, 0);
  free((size_t *)start - 2);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
  // This faults if the memory has been unmapped first.
  (void)*(volatile char *)start;
  note_pin((size_t)start, 0, 0);
  return CUDA_SUCCESS;
}
