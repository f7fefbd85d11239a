/* Finds the context that a call runs in, which is its stream's, and has the kernels loaded there.
 *
 * A default stream's handle means that stream of whichever context is current. So such a call stays in the
 * thread's context, which may be a green one. Only if that is not on the tensors' device does it take the
 * device's primary context.
 *
 * Contexts are told apart by their ids, because a handle comes back after cudaDeviceReset or cuCtxDestroy,
 * with none of its modules. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

/* The driver's own numbers for these. */
enum { DEVICE_MULTIPROCESSORS = 16, DEVICE_MAJOR = 75, DEVICE_MINOR = 76 };
enum { LAST_DEFAULT_STREAM = 2, CAPTURE_RELAXED = 2, POINTER_ON_DEVICE = 3, RESOURCE_SM = 1 };
enum { MAX_DEVICES = 64 };

/* Written under the lock. Calls read `capability`, `primary` and `contexts` without it. */
typedef struct {
  int capability, handle;
  void *primary;
  context *contexts; /* the newest first */
  bool seen_primary;
} device;

static device devices[MAX_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

#define READ(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

/* Loading is no part of a stream capture, so the thread is exempted from capture's rules meanwhile. */
static fgc_status exclusively(state *s, fgc_status (*action)(state *)) {
  int mode = CAPTURE_RELAXED;
  pthread_mutex_lock(&loading);
  bool relaxed = driver.cuThreadExchangeStreamCaptureMode(&mode) == 0;
  fgc_status status = action(s);
  if (relaxed) driver.cuThreadExchangeStreamCaptureMode(&mode);
  pthread_mutex_unlock(&loading);
  return status;
}

static fgc_status query_device(const state *s) {
  device *d = &devices[s->device];
  int major, minor;
  if (d->capability) return FGC_OK;
  TRY(open_driver(s));
  CUDA(cuDeviceGet, &d->handle, s->device);
  CUDA(cuDeviceGetAttribute, &major, DEVICE_MAJOR, d->handle);
  CUDA(cuDeviceGetAttribute, &minor, DEVICE_MINOR, d->handle);
  PUBLISH(d->capability, 10 * major + minor);
  return FGC_OK;
}

static fgc_status identify(const state *s) {
  if (s->device < 0 || s->device >= MAX_DEVICES)
    return fail(s, FGC_VALUE_ERROR, "the call needs a device from 0 to %d, got %d", MAX_DEVICES - 1,
                s->device);
  if (READ(devices[s->device].capability)) return FGC_OK;
  pthread_mutex_lock(&loading);
  fgc_status status = query_device(s);
  pthread_mutex_unlock(&loading);
  return status;
}

int fgc_capability(int device) {
  fgc_call unread;
  return identify(&(state){.call = &unread, .device = device}) == FGC_OK ? devices[device].capability : 0;
}

static fgc_status retain_primary(state *s) {
  device *d = &devices[s->device];
  void *primary;
  CUDA(cuDevicePrimaryCtxRetain, &primary, d->handle);
  PUBLISH(d->primary, primary);
  return FGC_OK;
}

/* Null unless the context is alive, is on the call's device and has been recorded. */
static context *recorded(const state *s, void *handle) {
  uint64_t id;
  if (!handle || driver.cuCtxGetId(handle, &id)) return NULL;
  context *c = READ(devices[s->device].contexts);
  while (c && c->id != id) c = c->next;
  return c;
}

/* A program that has only contexts of its own is spared the memory of a primary one. */
static fgc_status is_primary(state *s, void *handle, bool *answer) {
  device *d = &devices[s->device];
  unsigned flags;
  int active;
  CUDA(cuDevicePrimaryCtxGetState, d->handle, &flags, &active);
  if (active) TRY(retain_primary(s));
  *answer = active && handle == d->primary;
  return FGC_OK;
}

/* Gives the current context a record, which lasts as long as the process. */
static fgc_status record_context(state *s) {
  device *d = &devices[s->device];
  void *handle;
  int its_device;
  bool primary;
  CUDA(cuCtxGetCurrent, &handle);
  if ((s->context = recorded(s, handle))) return FGC_OK;
  context found = {.next = d->contexts};
  if (driver.cuCtxGetId(handle, &found.id))
    return fail(s, FGC_DRIVER_ERROR, "the call needs a live CUDA context, got one that was reset or destroyed, "
                                     "and with it the memory of its tensors");
  CUDA(cuCtxGetDevice, &its_device);
  if (its_device != d->handle)
    return fail(s, FGC_VALUE_ERROR, "the stream needs to be on device %d, as the tensors are, got device %d",
                s->device, its_device);
  TRY(is_primary(s, handle, &primary));
  CUDA(cuDeviceGetAttribute, &found.multiprocessors, DEVICE_MULTIPROCESSORS, d->handle);
  if (!primary && driver.cuCtxGetDevResource) {
    device_resource share = {0};
    CUDA(cuCtxGetDevResource, handle, &share, RESOURCE_SM);
    found.multiprocessors = share.multiprocessors;
  }
  found.checks_memory = !primary || d->seen_primary;
  if (!(s->context = calloc(1, sizeof found + plan.kernel_count * sizeof *found.kernels)))
    return fail(s, FGC_DRIVER_ERROR, "the host is out of memory");
  *s->context = found;
  d->seen_primary |= primary;
  PUBLISH(d->contexts, s->context);
  return FGC_OK;
}

static fgc_status prepare_context(state *s) {
  TRY(record_context(s));
  if (s->context->ready) return FGC_OK;
  TRY(load_kernels(s, s->context));
  PUBLISH(s->context->ready, true);
  return FGC_OK;
}

/* Under capture, memory that the graph allocates is not mapped yet. */
static fgc_status check_memory(const state *s) {
  for (int i = 0; i < plan.tensor_count; i++) {
    const buffer *x = &s->buffers[i];
    uint64_t mapped;
    int capturing = 0;
    if (plan.buffers[i].rank < 0 || !x->count) continue;
    if (driver.cuPointerGetAttribute(&mapped, POINTER_ON_DEVICE, x->address) == 0) continue;
    if (driver.cuStreamIsCapturing(s->call->stream, &capturing) == 0 && capturing) continue;
    return fail(s, FGC_VALUE_ERROR,
                "%s needs memory that the stream's context can reach, got 0x%" PRIx64
                ", which is another context's or was freed by a reset of the device",
                plan.buffers[i].label, x->address);
  }
  return FGC_OK;
}

static fgc_status run_in_current(state *s, fgc_status (*action)(const state *)) {
  if (!s->context || !READ(s->context->ready)) TRY(exclusively(s, prepare_context));
  if (s->context->checks_memory) TRY(check_memory(s));
  return action(s);
}

/* Also sets the call's record of the context, if there is one yet. */
static fgc_status choose_context(state *s, void *current, void **chosen) {
  device *d = &devices[s->device];
  int its_device;
  if ((uintptr_t)s->call->stream > LAST_DEFAULT_STREAM) {
    CUDA(cuStreamGetCtx, s->call->stream, chosen);
  } else {
    *chosen = current;
    if ((s->context = recorded(s, current))) return FGC_OK;
    if (current && driver.cuCtxGetDevice(&its_device) == 0 && its_device == d->handle) return FGC_OK;
    if (!READ(d->primary)) TRY(exclusively(s, retain_primary));
    *chosen = READ(d->primary);
  }
  s->context = recorded(s, *chosen);
  return FGC_OK;
}

fgc_status with_context(state *s, fgc_status (*action)(const state *)) {
  TRY(identify(s));
  if (devices[s->device].capability != plan.capability)
    return fail(s, FGC_DRIVER_ERROR, FGC_WRONG_GPU, plan.arch, s->device, devices[s->device].capability);
  void *current, *chosen;
  CUDA(cuCtxGetCurrent, &current);
  TRY(choose_context(s, current, &chosen));
  if (chosen == current) return run_in_current(s, action);
  CUDA(cuCtxPushCurrent_v2, chosen);
  fgc_status status = run_in_current(s, action);
  driver.cuCtxPopCurrent_v2(&chosen);
  return status;
}
