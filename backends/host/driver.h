/* The CUDA driver, which is opened at the first launch, and what its two users share. */
#ifndef FGC_DRIVER_H
#define FGC_DRIVER_H

#include "host.h"

typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  launch_attribute *attributes;
  unsigned attribute_count;
} launch_config;

/* CUdevResource, when it describes SMs. */
typedef struct {
  _Alignas(8) char header[96];
  unsigned multiprocessors;
  char rest[44];
} device_resource;

/* Every driver from CUDA 12.0 on has these. */
#define DRIVER_FUNCTIONS(F)                                                                    \
  F(cuInit, unsigned)                                                                          \
  F(cuGetErrorString, int, const char **)                                                      \
  F(cuDeviceGet, int *, int)                                                                   \
  F(cuDeviceGetAttribute, int *, int, int)                                                     \
  F(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                                        \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                    \
  F(cuCtxGetCurrent, void **)                                                                  \
  F(cuCtxGetDevice, int *)                                                                     \
  F(cuCtxGetId, void *, uint64_t *)                                                            \
  F(cuCtxPushCurrent_v2, void *)                                                               \
  F(cuCtxPopCurrent_v2, void **)                                                               \
  F(cuStreamGetCtx, void *, void **)                                                           \
  F(cuStreamIsCapturing, void *, int *)                                                        \
  F(cuPointerGetAttribute, void *, int, uint64_t)                                              \
  F(cuThreadExchangeStreamCaptureMode, int *)                                                  \
  F(cuModuleLoadData, void **, const void *)                                                   \
  F(cuModuleGetFunction, void **, void *, const char *)                                        \
  F(cuFuncSetAttribute, void *, int, int)                                                      \
  F(cuOccupancyMaxActiveClusters, int *, void *, const launch_config *)                        \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)                   \
  F(cuTensorMapEncodeTiled, void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, \
    const uint32_t *, const uint32_t *, int, int, int, int)                                    \
  F(cuLaunchKernelEx, const launch_config *, void *, void **, void **)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
  DRIVER_FUNCTIONS(DECLARE)
  DECLARE(cuCtxGetDevResource, void *, device_resource *, int) /* null before green contexts came, in 12.4 */
} driver_functions;

extern driver_functions driver;

#define CUDA(name, ...)                               \
  do {                                                \
    int code_ = driver.name(__VA_ARGS__);             \
    if (code_) return driver_failed(s, #name, code_); \
  } while (0)

/* driver.c. `open_driver` takes no lock of its own, and `load_kernels` needs `c` to be current. */
fgc_status driver_failed(const state *s, const char *function, int code);
fgc_status open_driver(const state *s);
fgc_status load_kernels(const state *s, context *c);

#endif
