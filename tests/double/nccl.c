// A test double of NCCL, compiled against its real header, so it reads every constant and structure
// as the real one would. Ranks meet through files in the job's folder.
//
// It is as strict as NCCL's manual: a communicator must not block, a group reaches its stream only
// while it is polled, and an operation waits for its partners until it is aborted. An abort
// waits for the operations that are on a stream.

#include "double.h"

#include <fcntl.h>
#include <nccl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RANKS = 16, GROUP = 256 };
typedef enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SEND, RECV } Kind;

typedef struct {
  Kind kind;
  const char *from;
  char *to;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int other;
  ncclComm_t comm;
  cudaStream_t stream;
} Call;

struct ncclComm {
  ncclUniqueId id;
  int rank, size, polls, is_set_up, waiting;
  _Atomic int is_aborted, unfinished;
  long collectives, sent[RANKS], received[RANKS];
  Call group[GROUP];
};

static __thread Call group[GROUP];
static __thread int grouped = -1;
_Atomic long double_nccl_calls, double_nccl_launches, double_communicators, double_signal_in_nccl;

static size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: case ncclUint8: return 1;
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: abort();
  }
}

#define COMBINE(T) \
  for (T *a = (T *)into, *b = (T *)from; a < (T *)into + count; a++, b++) \
    *a = op == ncclProd ? *a * *b : op == ncclMin ? (*b < *a ? *b : *a) \
       : op == ncclMax ? (*b > *a ? *b : *a) : *a + *b / (T)(op == ncclAvg ? ranks : 1); \
  break

// As NCCL's own minimum and maximum do, these drop a NaN.
static void combine(char *into, const char *from, size_t count, ncclDataType_t type, ncclRedOp_t op, int ranks) {
  switch (type) {
    case ncclInt8: COMBINE(int8_t);
    case ncclUint8: COMBINE(uint8_t);
    case ncclInt32: COMBINE(int32_t);
    case ncclUint32: COMBINE(uint32_t);
    case ncclInt64: COMBINE(int64_t);
    case ncclUint64: COMBINE(uint64_t);
    case ncclFloat16: COMBINE(_Float16);
    case ncclFloat32: COMBINE(float);
    case ncclFloat64: COMBINE(double);
    default:
      for (size_t at = 0; at < count; at++) {
        uint32_t a = ((uint16_t *)into)[at] << 16, b = ((uint16_t *)from)[at] << 16;
        combine((char *)&a, (char *)&b, 1, ncclFloat32, op, ranks);
        ((uint16_t *)into)[at] = (a + 0x7fff + (a >> 16 & 1)) >> 16;
      }
  }
}

static char *name(char *path, ncclComm_t comm, long number, int from, int to) {
  sprintf(path, "%s/%ld-%d-%d", comm->id.internal, number, from, to);
  return path;
}

static void post(ncclComm_t comm, long number, int to, const char *data, size_t bytes) {
  char path[256], draft[260];
  sprintf(draft, "%s~", name(path, comm, number, comm->rank, to));
  int file = creat(draft, 0600);
  if (write(file, data, bytes) != (ssize_t)bytes || close(file) || rename(draft, path)) abort();
}

// A size that differs from the sender's is fatal.
static void fetch(ncclComm_t comm, long number, int from, char *data, size_t bytes) {
  char path[256];
  int file;
  while ((file = open(name(path, comm, number, from, comm->rank), O_RDONLY)) < 0) {
    if (comm->is_aborted) return;
    usleep(300);
  }
  if (read(file, data, bytes) != (ssize_t)bytes || read(file, path, 1) || close(file)) abort();
  unlink(name(path, comm, number, from, comm->rank));
}

static void operate(Call c) {
  ncclComm_t comm = c.comm;
  size_t bytes = c.count * size_of(c.type);
  if (c.kind == SEND) return post(comm, -++comm->sent[c.other], c.other, c.from, bytes);
  if (c.kind == RECV) return fetch(comm, -++comm->received[c.other], c.other, c.to, bytes);
  long number = ++comm->collectives;
  for (int to = 0; to < comm->size; to++)
    if (c.kind == BROADCAST ? comm->rank == c.other : c.kind != REDUCE || to == c.other)
      post(comm, number, to, c.from + (c.kind == REDUCE_SCATTER) * to * bytes, bytes);
  if (c.kind == BROADCAST) return fetch(comm, number, c.other, c.to, bytes);
  if (c.kind == REDUCE && comm->rank != c.other) return;
  char *part = calloc(1, bytes);
  if (c.op == ncclAvg) memset(c.to, 0, bytes);
  for (int from = 0; from < comm->size; from++) {
    int is_copied = c.kind == ALL_GATHER || (from == 0 && c.op != ncclAvg);
    fetch(comm, number, from, is_copied ? c.to + from * bytes : part, bytes);
    if (!is_copied) combine(c.to, part, c.count, c.type, c.op, comm->size);
  }
  free(part);
}

static void run(void *call) {
  operate(*(Call *)call);
  ((Call *)call)->comm->unfinished--;
}

static ncclResult_t add(Call call) {
  if (grouped < 0 || grouped == GROUP || !call.comm->is_set_up || call.comm->waiting || !has_context())
    return ncclInvalidUsage;
  if ((call.kind != RECV && !is_on_device(call.from)) || (call.kind != SEND && !is_on_device(call.to)))
    return ncclInvalidArgument;
  call.from = on_host(call.from), call.to = on_host(call.to);
  group[grouped++] = call;
  double_nccl_calls++;
  return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) {
  char *claimed = getenv("DOUBLE_NCCL_VERSION");
  *version = claimed ? atoi(claimed) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) { return result == ncclInvalidUsage ? "invalid usage" : "invalid argument"; }
const char *ncclGetLastError(ncclComm_t comm) { return comm ? "" : "from the double"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  snprintf(id->internal, sizeof *id, "%s-nccl-XXXXXX", getenv("PACELINE_SOCKET"));
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  ncclConfig_t expected = NCCL_CONFIG_INITIALIZER;
  expected.size = offsetof(ncclConfig_t, commName), expected.version = NCCL_VERSION(2, 26, 0), expected.blocking = 0;
  size_t gap = offsetof(ncclConfig_t, maxCTAs) + sizeof(int), rest = offsetof(ncclConfig_t, netName);
  if (memcmp(config, &expected, gap) || memcmp((char *)config + rest, (char *)&expected + rest, expected.size - rest))
    return ncclInvalidArgument;
  if (!has_context()) return ncclInvalidUsage;
  ncclComm_t comm = *made = calloc(1, sizeof *comm);
  comm->id = id, comm->rank = rank, comm->size = size;
  post(comm, 0, -1, "", 0);
  double_communicators++;
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  char path[256];
  *state = ncclInProgress;
  for (int rank = 0; !comm->is_set_up && rank < comm->size; rank++)
    if (access(name(path, comm, 0, rank, -1), F_OK)) return ncclSuccess;
  comm->is_set_up = 1;
  if (comm->waiting && ++comm->polls % 3) return ncclSuccess;
  comm->unfinished += comm->waiting;
  for (int at = 0; at < comm->waiting; at++) enqueue(comm->group[at].stream, run, &comm->group[at], sizeof(Call));
  double_nccl_launches += comm->waiting;
  comm->waiting = 0;
  *state = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->is_aborted = 1;
  while (comm->unfinished) usleep(200);
  double_communicators--;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return grouped++ == -1 ? ncclSuccess : ncclInvalidUsage; }

ncclResult_t ncclGroupEnd(void) {
  // A test's stand-in for a rank that stops, or dies, just before its kernel starts.
  if (double_signal_in_nccl) raise(double_signal_in_nccl);
  int count = grouped;
  grouped = -1;
  if (count <= 0) return count ? ncclInvalidUsage : ncclSuccess;
  memcpy(group[0].comm->group, group, sizeof group);
  group[0].comm->waiting = count;
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){ALL_REDUCE, from, to, count, type, op, 0, comm, stream});
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){REDUCE, from, to, count, type, op, root, comm, stream});
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){REDUCE_SCATTER, from, to, count, type, op, 0, comm, stream});
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){ALL_GATHER, from, to, count, type, ncclSum, 0, comm, stream});
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){BROADCAST, from, to, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){SEND, from, NULL, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add((Call){RECV, NULL, to, count, type, ncclSum, peer, comm, stream});
}
