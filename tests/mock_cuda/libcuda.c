/* A stand-in for the CUDA driver. It holds callers to the documented rules, records tensor maps and
 * launches, and carries out the copy kernel on host memory. A "cubin" is just its kernel's name. */
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { INVALID_HANDLE = 400, CONTEXT_IS_DESTROYED = 709, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900 };
enum { DEVICES = 5, MULTIPROCESSORS = 132, MAX_LAUNCHES = 4096, PARAMETER_WORDS = 512 };
static const int capabilities[DEVICES] = {90, 90, 80, 120, 75};

typedef struct {
  int id;
  char padding[4];
  unsigned value[16];
} attribute;

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  attribute *attributes;
  unsigned count;
} config;

typedef struct {
  char name[32];
  int64_t context_id, shared_limit;
} function;

struct {
  char name[32];
  int64_t context, stream, grid, block, shared, cluster, serialized;
  int64_t words[PARAMETER_WORDS];
} launches[MAX_LAUNCHES];

int launch_count, module_count, capturing, started, recording = 1, driver_version = 13000;
static function functions[4096];
static __thread int64_t contexts[8];
static __thread int depth, capture_mode;

int cuInit(unsigned flags) { return started = 1, flags; }
int cuDeviceGetCount(int *count) { return *count = DEVICES, started ? 0 : NOT_INITIALIZED; }
int cuGetErrorString(int code, const char **text) {
  return *text = code == 1 ? "invalid argument" : "error", 0;
}
int cuDeviceGet(int *device, int ordinal) {
  return *device = ordinal, ordinal < DEVICES ? 0 : INVALID_DEVICE;
}
int cuDriverGetVersion(int *version) { return *version = driver_version, 0; }

/* A context's handle is 100 + its device for a primary one, and 1000 * its SMs more for any other. A stream's
 * is a number under 2^32, plus 2^32 times its context if that is not the first device's primary one. */
static int64_t resets[DEVICES], inactive[DEVICES];
static int device_of(int64_t context) { return context % 100; }
static int64_t id_of(int64_t context) { return context + (resets[device_of(context)] << 32); }
static int fault_of(int64_t context) {
  return context < 100 ? INVALID_CONTEXT : inactive[device_of(context)] ? CONTEXT_IS_DESTROYED : 0;
}

int cuDevicePrimaryCtxRetain(int64_t *context, int device) {
  return device < DEVICES ? (inactive[device] = 0, *context = 100 + device, 0) : INVALID_DEVICE;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return *active = !inactive[device], 0;
}
int cuDevicePrimaryCtxReset(int device) { return resets[device]++, inactive[device] = 1, 0; }
int cuCtxGetCurrent(int64_t *context) { return *context = contexts[depth], 0; }
int cuCtxPushCurrent_v2(int64_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(int64_t *context) { return *context = contexts[depth--], 0; }

int cuCtxGetDevice(int *device) {
  return fault_of(contexts[depth]) ?: (*device = device_of(contexts[depth]), 0);
}
int cuCtxGetId(int64_t context, int64_t *id) {
  context = context ?: contexts[depth];
  return fault_of(context) ?: (*id = id_of(context), 0);
}
int cuCtxGetDevResource(int64_t context, unsigned *resource, int type) {
  return resource[24] = context / 1000 ?: MULTIPROCESSORS, type == 1 ? 0 : INVALID_VALUE;
}
int cuStreamGetCtx(int64_t stream, int64_t *context) {
  return fault_of(*context = stream <= 2 ? contexts[depth] : stream >> 32 ?: 100);
}
int cuStreamIsCapturing(void *stream, int *status) { return *status = capturing, 0; }

/* All memory is on `pointer_device`, apart from one address on the next device and one on the host. */
int64_t pointer_device, next_device_address, host_address;
int cuPointerGetAttribute(void *value, int which, int64_t address) {
  if (address == host_address) return INVALID_VALUE;
  if (which == 3) return *(int64_t *)value = address, fault_of(contexts[depth]);
  return *(int *)value = pointer_device + (address == next_device_address), which == 9 ? 0 : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int which, int device) {
  int capability = capabilities[device];
  *value = which == 16 ? MULTIPROCESSORS : which == 75 ? capability / 10 : capability % 10;
  return which == 16 || which == 75 || which == 76 ? 0 : INVALID_VALUE;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
  int old = capture_mode;
  capture_mode = *mode;
  return *mode = old, 0;
}

int cuModuleLoadData(function **module, const char *image) {
  if (fault_of(contexts[depth])) return fault_of(contexts[depth]);
  if (capturing && capture_mode != 2) return CAPTURE_UNSUPPORTED;
  *module = &functions[__atomic_fetch_add(&module_count, 1, __ATOMIC_RELAXED)];
  **module = (function){.context_id = id_of(contexts[depth]), .shared_limit = 48 * 1024};
  strcpy((*module)->name, image);
  return 0;
}

int cuModuleGetFunction(function **f, function *module, const char *name) {
  return *f = module, strcmp(name, module->name) ? INVALID_VALUE : 0;
}

int cuFuncSetAttribute(function *f, int which, int value) {
  if (which == 8) f->shared_limit = value;
  return 0;
}

static int64_t attribute_value(const config *c, int id, int64_t otherwise) {
  for (unsigned i = 0; i < c->count; i++)
    if (c->attributes[i].id == id) return c->attributes[i].value[0];
  return otherwise;
}

int cuOccupancyMaxActiveClusters(int *clusters, function *f, const config *c) {
  *clusters = 128 / attribute_value(c, 4, 1);
  return c->shared > f->shared_limit || c->grid[0] % attribute_value(c, 4, 1) ? INVALID_VALUE : 0;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, function *f, int threads, size_t shared) {
  return *blocks = (int64_t)shared > f->shared_limit ? 0 : shared ? 1 : 2048 / threads, 0;
}

int64_t map_bits; /* set in each map's second word */

/* The map's words are its address, type, rank, swizzle, five sizes, four strides, what a box takes,
 * and the step between its rows. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                           int interleave, int swizzle, int promotion, int fill) {
  if (!contexts[depth]) return INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || !address || address % 16 || rank < 1 || rank > 5 || interleave || fill ||
      promotion < 2 || promotion > 3)
    return INVALID_VALUE;
  memset(map, 0, 128);
  map[0] = address, map[1] = type | map_bits, map[2] = rank, map[3] = swizzle;
  for (uint32_t d = 0; d < rank; d++) {
    if (!shape[d] || shape[d] > 1ull << 32 || !box[d] || box[d] > 256 || !steps[d] || steps[d] > 8)
      return INVALID_VALUE;
    if (d && (strides[d - 1] % 16 || strides[d - 1] >= 1ull << 40)) return INVALID_VALUE;
    map[4 + d] = shape[d];
    if (d) map[8 + d] = strides[d - 1];
    ((uint32_t *)(map + 13))[d] = box[d] / steps[d];
  }
  ((uint32_t *)(map + 13))[5] = rank > 1 ? steps[1] : 1;
  return 0;
}

static int copy(const int64_t *words) {
  int64_t bytes = words[2], rank = words[4];
  if (rank < 1 || rank > 12) return INVALID_VALUE;
  for (int64_t i = 0; i < words[3]; i++) {
    int64_t source = words[0], destination = words[1], rest = i;
    for (const int64_t *dim = words + 5; dim < words + 5 + 3 * rank; dim += 3) {
      source += rest % dim[0] * dim[1];
      destination += rest % dim[0] * dim[2];
      rest /= dim[0];
    }
    if (source % bytes || destination % bytes) return INVALID_VALUE;
    if (words[0])
      memcpy((void *)destination, (void *)source, bytes);
    else
      memset((void *)destination, 0, bytes);
  }
  return 0;
}

int (*run_kernel)(const void *launched); /* if set, carries out every kernel but the copy */

int cuLaunchKernelEx(const config *c, function *f, void **parameters, void **extra) {
  int64_t context;
  if (cuStreamGetCtx((intptr_t)c->stream, &context) || id_of(context) != f->context_id) return INVALID_HANDLE;
  int64_t cluster = attribute_value(c, 4, 1);
  if (extra || !c->grid[0] || c->grid[0] % cluster || c->shared > f->shared_limit) return INVALID_VALUE;
  if (capabilities[device_of(context)] < 90 && c->count) return NOT_SUPPORTED;
  if (!recording) return 0;
  __typeof__(&launches[0]) l =
      &launches[__atomic_fetch_add(&launch_count, 1, __ATOMIC_RELAXED) % MAX_LAUNCHES];
  strcpy(l->name, f->name);
  l->context = context, l->stream = (intptr_t)c->stream, l->grid = c->grid[0], l->block = c->block[0];
  l->shared = c->shared, l->cluster = cluster, l->serialized = attribute_value(c, 6, 0);
  memcpy(l->words, parameters[0], sizeof l->words); /* past the parameter lies more of the caller's stack */
  return !strcmp(f->name, "copy") ? copy(l->words) : run_kernel ? run_kernel(l) : 0;
}

/* A DLPack exchange table that passes another one's CPU tensors off as CUDA tensors on stream 77. */
typedef int describer(void *, int32_t *);
static describer *describe_really;
static int describe(void *handle, int32_t *tensor) {
  int status = describe_really(handle, tensor);
  tensor[2] = 2, tensor[3] = 0;
  return status;
}
static int current_stream(int32_t type, int32_t device, int64_t *stream) {
  return *stream = 77, type - 2 + device;
}

void **disguise(void **table) {
  static void *disguised[7];
  memcpy(disguised, table, sizeof disguised);
  describe_really = table[5];
  disguised[5] = describe, disguised[6] = current_stream;
  return disguised;
}
