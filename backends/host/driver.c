/* The CUDA driver, opened at the first launch: contexts, modules, tensor maps and launches. */
#include <dlfcn.h>
#include <pthread.h>

#include "host.h"

/* The driver's own numbers for these. */
enum { DEVICE_MULTIPROCESSORS = 16, DEVICE_MAJOR = 75, DEVICE_MINOR = 76 };
enum { FUNCTION_MAX_DYNAMIC_SHARED = 8, FUNCTION_NON_PORTABLE_CLUSTER = 14, PORTABLE_CLUSTER = 8 };
enum { LAUNCH_CLUSTER = 4, LAUNCH_PROGRAMMATIC_SERIALIZATION = 6 };
enum { MAP_UINT8 = 0, MAP_UINT16 = 1, MAP_UINT32 = 2, MAP_UINT64 = 4, MAP_TFLOAT32 = 11 };
enum { INTERLEAVE_NONE = 0, L2_PROMOTION_128B = 2, FILL_ZERO = 0, CAPTURE_RELAXED = 2 };
enum { SM_THREADS = 2048 };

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

#define DRIVER_FUNCTIONS(F)                                                                    \
  F(cuInit, unsigned)                                                                          \
  F(cuGetErrorString, int, const char **)                                                      \
  F(cuDeviceGet, int *, int)                                                                   \
  F(cuDeviceGetAttribute, int *, int, int)                                                     \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                    \
  F(cuCtxGetCurrent, void **)                                                                  \
  F(cuCtxPushCurrent_v2, void *)                                                               \
  F(cuCtxPopCurrent_v2, void **)                                                               \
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
static struct {
  DRIVER_FUNCTIONS(DECLARE)
} driver;

#define CUDA(name, ...)                               \
  do {                                                \
    int code_ = driver.name(__VA_ARGS__);             \
    if (code_) return driver_failed(s, #name, code_); \
  } while (0)

typedef struct {
  void *context;
  int multiprocessors, capability;
  bool ready; /* once set, the device and its kernels never change, and need no lock */
} device;

static device devices[MAX_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static fgc_status driver_failed(const state *s, const char *function, int code) {
  const char *text = NULL;
  driver.cuGetErrorString(code, &text);
  return fail(s, FGC_DRIVER_ERROR, "%s failed: %s (CUDA error %d)", function, text ? text : "unknown", code);
}

static fgc_status open_driver(const state *s) {
  static bool opened;
  if (opened) return FGC_OK;
  void *library = dlopen(plan.driver, RTLD_NOW);
  if (!library) return fail(s, FGC_DRIVER_ERROR, "cannot load the CUDA driver: %s", dlerror());
#define RESOLVE(name, ...)                    \
  if (!(driver.name = dlsym(library, #name))) \
    return fail(s, FGC_DRIVER_ERROR, "the CUDA driver is too old: it has no %s", #name);
  DRIVER_FUNCTIONS(RESOLVE)
  CUDA(cuInit, 0);
  opened = true;
  return FGC_OK;
}

static fgc_status in_context(const state *s, fgc_status (*action)(const state *)) {
  void *current, *primary = devices[s->device].context;
  CUDA(cuCtxGetCurrent, &current);
  if (current == primary) return action(s);
  CUDA(cuCtxPushCurrent_v2, primary);
  fgc_status status = action(s);
  driver.cuCtxPopCurrent_v2(&primary);
  return status;
}

static launch_config configure(const plan_kernel *kernel, int64_t clusters, launch_attribute *attributes) {
  launch_config config = {
      {clusters * kernel->cluster, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, NULL, attributes, 0};
  if (kernel->cluster > 1)
    attributes[config.attribute_count++] = (launch_attribute){LAUNCH_CLUSTER, {kernel->cluster, 1, 1}};
  return config;
}

static fgc_status load_kernel(const state *s, const plan_kernel *kernel) {
  void *module, *function;
  int resident;
  CUDA(cuModuleLoadData, &module, kernel->cubin);
  CUDA(cuModuleGetFunction, &function, module, kernel->name);
  if (kernel->shared_bytes)
    CUDA(cuFuncSetAttribute, function, FUNCTION_MAX_DYNAMIC_SHARED, kernel->shared_bytes);
  if (kernel->cluster > PORTABLE_CLUSTER)
    CUDA(cuFuncSetAttribute, function, FUNCTION_NON_PORTABLE_CLUSTER, 1);
  if (kernel->cluster > 1) {
    launch_attribute attribute;
    launch_config config = configure(kernel, devices[s->device].multiprocessors, &attribute);
    CUDA(cuOccupancyMaxActiveClusters, &resident, function, &config);
  } else {
    CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, function, kernel->threads,
         kernel->shared_bytes);
    resident *= devices[s->device].multiprocessors;
  }
  if (resident < 1)
    return fail(s, FGC_DRIVER_ERROR,
                "device %d cannot hold a cluster of %d x %d threads with %d shared bytes each", s->device,
                kernel->cluster, kernel->threads, kernel->shared_bytes);
  kernel->loaded[s->device] = (loaded_kernel){function, resident};
  return FGC_OK;
}

static fgc_status load_kernels(const state *s) {
  for (const plan_kernel *kernel = plan.kernels; kernel < plan.kernels + plan.kernel_count; kernel++)
    if (kernel->start)
      kernel->loaded[s->device].resident = devices[s->device].multiprocessors * SM_THREADS / kernel->threads;
    else if (!kernel->loaded[s->device].function)
      TRY(load_kernel(s, kernel));
  return FGC_OK;
}

static fgc_status identify(const state *s) {
  if (devices[s->device].capability) return FGC_OK;
  int handle, major, minor;
  TRY(open_driver(s));
  CUDA(cuDeviceGet, &handle, s->device);
  CUDA(cuDeviceGetAttribute, &major, DEVICE_MAJOR, handle);
  CUDA(cuDeviceGetAttribute, &minor, DEVICE_MINOR, handle);
  __atomic_store_n(&devices[s->device].capability, 10 * major + minor, __ATOMIC_RELAXED);
  return FGC_OK;
}

int fgc_capability(int device) {
  if (device < 0 || device >= MAX_DEVICES) return 0;
  if (!__atomic_load_n(&devices[device].capability, __ATOMIC_RELAXED)) {
    fgc_call unread;
    pthread_mutex_lock(&loading);
    identify(&(state){.call = &unread, .device = device});
    pthread_mutex_unlock(&loading);
  }
  return __atomic_load_n(&devices[device].capability, __ATOMIC_RELAXED);
}

static fgc_status open_device(const state *s) {
  device *d = &devices[s->device];
  int handle;
  CUDA(cuDeviceGet, &handle, s->device);
  CUDA(cuDeviceGetAttribute, &d->multiprocessors, DEVICE_MULTIPROCESSORS, handle);
  if (!d->context) CUDA(cuDevicePrimaryCtxRetain, &d->context, handle);
  return in_context(s, load_kernels);
}

/* Loading is no part of a stream capture, so the thread is exempted from capture's rules meanwhile. */
static fgc_status prepare_device(const state *s) {
  if (devices[s->device].ready) return FGC_OK;
  TRY(identify(s));
  if (devices[s->device].capability != plan.capability)
    return fail(s, FGC_DRIVER_ERROR, FGC_WRONG_GPU, plan.arch, s->device, devices[s->device].capability);
  int mode = CAPTURE_RELAXED;
  bool relaxed = driver.cuThreadExchangeStreamCaptureMode(&mode) == 0;
  fgc_status status = open_device(s);
  if (relaxed) driver.cuThreadExchangeStreamCaptureMode(&mode);
  __atomic_store_n(&devices[s->device].ready, status == FGC_OK, __ATOMIC_RELEASE);
  return status;
}

/* Runs `action` in the device's primary context, with the kernels loaded. */
fgc_status with_device(state *s, fgc_status (*action)(const state *)) {
  if (s->device < 0 || s->device >= MAX_DEVICES)
    return fail(s, FGC_VALUE_ERROR, "the call needs a device from 0 to %d, got %d", MAX_DEVICES - 1,
                s->device);
  if (!__atomic_load_n(&devices[s->device].ready, __ATOMIC_ACQUIRE)) {
    pthread_mutex_lock(&loading);
    fgc_status status = prepare_device(s);
    pthread_mutex_unlock(&loading);
    TRY(status);
  }
  s->multiprocessors = devices[s->device].multiprocessors;
  return in_context(s, action);
}

fgc_status encode_view(const state *s, const plan_view *view, const placement *place, uint64_t address,
                       void *map) {
  static const int types[] = {[1] = MAP_UINT8, [2] = MAP_UINT16, [4] = MAP_UINT32, [8] = MAP_UINT64};
  const uint32_t steps[MAX_VIEW_RANK] = {1, view->row_step, 1, 1, 1};
  int type = view->tf32 ? MAP_TFLOAT32 : types[s->buffers[view->buffer].element_bytes];
  int swizzle = __builtin_ctz(view->swizzle / 16);
  CUDA(cuTensorMapEncodeTiled, map, type, view->rank, (void *)(uintptr_t)address, place->shape,
       place->strides + 1, view->box, steps, INTERLEAVE_NONE, swizzle, L2_PROMOTION_128B, FILL_ZERO);
  return FGC_OK;
}

fgc_status launch_kernel(const state *s, const plan_kernel *kernel, int64_t clusters, void *parameter) {
  if (kernel->start) {
    const char *fault = kernel->start(parameter, clusters, s->multiprocessors, s->call->stream);
    return fault ? fail(s, FGC_DRIVER_ERROR, "a kernel failed to start: %s", fault) : FGC_OK;
  }
  launch_attribute attributes[2];
  launch_config config = configure(kernel, clusters, attributes);
  config.stream = s->call->stream;
  if (plan.capability >= 90)
    attributes[config.attribute_count++] = (launch_attribute){LAUNCH_PROGRAMMATIC_SERIALIZATION, {1}};
  CUDA(cuLaunchKernelEx, &config, kernel->loaded[s->device].function, &parameter, NULL);
  return FGC_OK;
}
