// What the doubles of the driver and of NCCL share.

#include <cuda.h>

typedef CUstream cudaStream_t;
typedef CUevent cudaEvent_t;

char *on_host(const void *address);
int is_on_device(const void *address);
int has_context(void);
// Copies the argument.
void enqueue(CUstream stream, void (*run)(void *), const void *argument, size_t bytes);
