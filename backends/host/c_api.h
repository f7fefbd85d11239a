/* The body of the C API, which the source that c_api.py generates includes after the public header.
 * It turns sizes, offsets and strides into a call of `fgc_run`, and finds the device. */
#ifndef FGC_C_API_H
#define FGC_C_API_H

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

#include "c_api_parts.h"
#include "host.h"

enum { POINTER_DEVICE_ORDINAL = 9 }; /* the driver's own number */

/* An argument or a result. A host scalar's data is its value. */
typedef struct {
  const void *data;
  int64_t offset;
  const int64_t *strides;
} api_tensor;

typedef struct {
  const int64_t *sizes;      /* one for each of the plan's bindings */
  const api_tensor *tensors; /* the arguments, then the results */
  int64_t swizzle;
} api_arguments;

static struct {
  int (*cuInit)(unsigned);
  int (*cuGetErrorString)(int, const char **);
  int (*cuPointerGetAttribute)(void *, int, uint64_t);
  int (*cuStreamIsCapturing)(void *, int *);
  int (*cuCtxGetDevice)(int *);
  char fault[512];
} cuda;

static void open_cuda(void) {
  void *library = dlopen(plan.driver, RTLD_NOW);
#define FIND(name) (cuda.name = dlsym(library, #name))
  if (!(library && FIND(cuInit) && FIND(cuGetErrorString) && FIND(cuPointerGetAttribute) &&
        FIND(cuStreamIsCapturing) && FIND(cuCtxGetDevice))) {
    snprintf(cuda.fault, sizeof cuda.fault, "cannot load the CUDA driver: %s", dlerror());
    return;
  }
  int code = cuda.cuInit(0);
  if (!code) return;
  const char *text = NULL;
  cuda.cuGetErrorString(code, &text);
  snprintf(cuda.fault, sizeof cuda.fault, "cuInit failed: %s (CUDA error %d)", text ? text : "unknown", code);
}

/* Under capture, memory that the graph allocates has no device yet, so the current context's stands in. */
static fgc_status device_of(const state *s, const char *label, uint64_t address, int *device) {
  int capturing = 0;
  if (cuda.cuPointerGetAttribute(device, POINTER_DEVICE_ORDINAL, address) == 0) return FGC_OK;
  if (cuda.cuStreamIsCapturing(s->call->stream, &capturing) == 0 && capturing &&
      cuda.cuCtxGetDevice(device) == 0)
    return FGC_OK;
  return fail(s, FGC_VALUE_ERROR, "%s needs CUDA memory, got 0x%" PRIx64 ", which the driver does not know",
              label, address);
}

/* Checks memory against the device of `*first`, or makes it the first. */
static fgc_status join_device(state *s, const char *label, uint64_t address, const char **first) {
  int device;
  TRY(device_of(s, label, address, &device));
  if (!*first) *first = label, s->device = device;
  if (device == s->device) return FGC_OK;
  return fail(s, FGC_VALUE_ERROR, "%s needs to be on device %d, as %s is, got device %d", label, s->device,
              *first, device);
}

static bool has_device_memory(const fgc_tensor *t) {
  for (int axis = 0; axis < t->rank; axis++)
    if (!t->shape[axis]) return false;
  return t->device_type == FGC_CUDA;
}

static fgc_status find_device(state *s) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_cuda);
  if (cuda.fault[0]) return fail(s, FGC_DRIVER_ERROR, "%s", cuda.fault);
  fgc_call *call = s->call;
  const char *first = NULL;
  for (int i = 0; i < plan.tensor_count; i++) {
    const fgc_tensor *t = &call->tensors[i];
    if (has_device_memory(t))
      TRY(join_device(s, plan.buffers[i].label, (uintptr_t)t->data + t->byte_offset, &first));
  }
  if (call->workspace_needed) TRY(join_device(s, "the workspace", (uintptr_t)call->workspace, &first));
  for (int i = 0; i < plan.tensor_count; i++) call->tensors[i].device_id = s->device;
  return FGC_OK;
}

/* `fgc_run` reads the sizes back from the shapes, so each shape must hold its size exactly. */
static fgc_status evaluate_sizes(const state *s, const int64_t *given) {
  for (int i = 0; i < plan.binding_count; i++) {
    const plan_binding *b = &plan.bindings[i];
    const char *name = plan.size_texts[b->size];
    int64_t most = (INT64_MAX - 1) / b->denominator;
    if (given[i] < 0 || given[i] > most)
      return fail(s, FGC_VALUE_ERROR, "the call needs %s to be from 0 to %" PRId64 ", got %" PRId64, name,
                  most, given[i]);
    if (given[i] % b->numerator)
      return fail(s, FGC_VALUE_ERROR, "the call needs %s to be a multiple of %" PRId64 ", got %" PRId64, name,
                  b->numerator, given[i]);
    s->sizes[b->size] = given[i];
  }
  plan_evaluate(s->sizes);
  return FGC_OK;
}

static fgc_status describe_tensors(const state *s, const api_tensor *given, int64_t *shapes) {
  for (int i = 0; i < plan.tensor_count; i++) {
    const plan_buffer *b = &plan.buffers[i];
    int64_t bytes;
    if (__builtin_mul_overflow(given[i].offset, b->bits / 8, &bytes))
      return fail(s, FGC_VALUE_ERROR, "%s needs an offset whose bytes fit in 64 bits, got %" PRId64, b->label,
                  given[i].offset);
    s->call->tensors[i] = (fgc_tensor){
        .data = (void *)given[i].data,
        .device_type = b->rank < 0 ? FGC_CPU : FGC_CUDA,
        .rank = larger(b->rank, 0),
        .code = b->code,
        .bits = b->bits,
        .lanes = 1,
        .shape = shapes,
        .strides = given[i].strides,
        .byte_offset = bytes,
    };
    for (int axis = 0; axis < b->rank; axis++) *shapes++ = s->sizes[b->shape[axis]];
  }
  return FGC_OK;
}

/* Checks the call and launches nothing, because no call fits a workspace of -1 bytes.
 * Gives FGC_NEED_WORKSPACE if there is work to do, and FGC_OK if there is none. */
static fgc_status rehearse(fgc_call *call) {
  call->workspace = (void *)FGC_WORKSPACE_ALIGNMENT;
  call->workspace_bytes = -1;
  return fgc_run(call);
}

static fgc_status launch_call(state *s, const api_request *request) {
  fgc_call *call = s->call;
  int64_t needed = call->workspace_needed;
  if (needed && !request->workspace)
    return fail(s, FGC_NEED_WORKSPACE, "the workspace needs %" PRId64 " bytes, got a null pointer", needed);
  if (needed > request->workspace_bytes)
    return fail(s, FGC_NEED_WORKSPACE, "the workspace needs %" PRId64 " bytes, got %" PRId64, needed,
                request->workspace_bytes);
  call->workspace = request->workspace;
  call->workspace_bytes = request->workspace_bytes;
  call->stream = request->stream;
  TRY(find_device(s));
  int found = request->unserved ? fgc_capability(s->device) : 0;
  if (found && found != plan.capability) {
    *request->unserved = (api_gpu){s->device, found};
    return FGC_DRIVER_ERROR;
  }
  return fgc_run(call);
}

static fgc_status serve(fgc_call *call, const api_arguments *arguments, const api_request *request) {
  int64_t sizes[plan.size_count + 1], shapes[plan.total_rank + 1];
  state s = {.call = call, .sizes = sizes};
  if (request->query && !request->needed)
    return fail(&s, FGC_VALUE_ERROR, "the query needs a place for the size, got a null pointer");
  if (!arguments) return fail(&s, FGC_VALUE_ERROR, "the call needs its arguments, got a null pointer");
  if (arguments->swizzle < 0 || arguments->swizzle > INT32_MAX)
    return fail(&s, FGC_VALUE_ERROR, "the call needs a swizzle from 0 to %d, got %" PRId64, INT32_MAX,
                arguments->swizzle);
  if (request->workspace_bytes < 0)
    return fail(&s, FGC_VALUE_ERROR, "the workspace needs a size of 0 or more, got %" PRId64,
                request->workspace_bytes);
  call->swizzle = arguments->swizzle;
  TRY(evaluate_sizes(&s, arguments->sizes));
  TRY(describe_tensors(&s, arguments->tensors, shapes));
  if (request->offer && request->offer->ranks) call->variant = FGC_RANK;
  fgc_status status = rehearse(call);
  if (status != FGC_OK && status != FGC_NEED_WORKSPACE && status != FGC_OTHER_VARIANT) return status;
  if (request->offer) request->offer->key = call->wanted, request->offer->rank = call->rank;
  if (request->query) *request->needed = call->workspace_needed;
  return request->query || status == FGC_OK ? FGC_OK : launch_call(&s, request);
}

static fgc_api_status api_call(const api_arguments *arguments, const api_request *request) {
  fgc_tensor tensors[plan.tensor_count];
  fgc_call call = {.tensors = tensors, .count = plan.tensor_count, .variant = FGC_ANY_VARIANT};
  fgc_status status = serve(&call, arguments, request);
  fgc_api_status result = {FGC_API_OK, ""};
  if (status == FGC_OK) return result;
  result.code = status == FGC_NEED_WORKSPACE ? FGC_API_WORKSPACE_TOO_SMALL
                : status == FGC_DRIVER_ERROR ? FGC_API_DRIVER_ERROR
                                             : FGC_API_INVALID_ARGUMENT;
  snprintf(result.message, sizeof result.message, "%s", call.message);
  return result;
}

#endif
