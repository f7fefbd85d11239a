/* Opens the CUDA driver, loads kernels, encodes tensor maps and launches. */
#include "driver.h"

#include <dlfcn.h>

/* The driver's own numbers for these. */
enum { FUNCTION_MAX_DYNAMIC_SHARED = 8, FUNCTION_NON_PORTABLE_CLUSTER = 14, PORTABLE_CLUSTER = 8 };
enum { LAUNCH_CLUSTER = 4, LAUNCH_PROGRAMMATIC_SERIALIZATION = 6 };
enum { MAP_UINT8 = 0, MAP_UINT16 = 1, MAP_UINT32 = 2, MAP_UINT64 = 4, MAP_FLOAT32 = 7, MAP_TFLOAT32 = 11 };
enum { INTERLEAVE_NONE = 0, L2_PROMOTION_128B = 2, L2_PROMOTION_256B = 3, FILL_ZERO = 0 };
enum { SM_THREADS = 2048 };

driver_functions driver;

fgc_status driver_failed(const state *s, const char *function, int code) {
  const char *text = NULL;
  driver.cuGetErrorString(code, &text);
  return fail(s, FGC_DRIVER_ERROR, "%s failed: %s (CUDA error %d)", function, text ? text : "unknown", code);
}

fgc_status open_driver(const state *s) {
  static bool opened;
  if (opened) return FGC_OK;
  void *library = dlopen(plan.driver, RTLD_NOW);
  if (!library) return fail(s, FGC_DRIVER_ERROR, "cannot load the CUDA driver: %s", dlerror());
#define RESOLVE(name, ...)                    \
  if (!(driver.name = dlsym(library, #name))) \
    return fail(s, FGC_DRIVER_ERROR, "the CUDA driver needs to be for CUDA 12.0 or later: it has no %s", #name);
  DRIVER_FUNCTIONS(RESOLVE)
  driver.cuCtxGetDevResource = dlsym(library, "cuCtxGetDevResource");
  CUDA(cuInit, 0);
  opened = true;
  return FGC_OK;
}

static launch_config configure(const plan_kernel *kernel, int64_t clusters, launch_attribute *attributes) {
  launch_config config = {
      {clusters * kernel->cluster, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, NULL, attributes, 0};
  if (kernel->cluster > 1)
    attributes[config.attribute_count++] = (launch_attribute){LAUNCH_CLUSTER, {kernel->cluster, 1, 1}};
  return config;
}

static fgc_status load_kernel(const state *s, const plan_kernel *kernel, void **function) {
  void *module, *loaded;
  CUDA(cuModuleLoadData, &module, kernel->cubin);
  CUDA(cuModuleGetFunction, &loaded, module, kernel->name);
  if (kernel->shared_bytes) CUDA(cuFuncSetAttribute, loaded, FUNCTION_MAX_DYNAMIC_SHARED, kernel->shared_bytes);
  if (kernel->cluster > PORTABLE_CLUSTER) CUDA(cuFuncSetAttribute, loaded, FUNCTION_NON_PORTABLE_CLUSTER, 1);
  *function = loaded;
  return FGC_OK;
}

/* The driver's count of clusters knows how SMs are grouped, but is documented for the whole device. */
static fgc_status count_resident(const state *s, const plan_kernel *kernel, int multiprocessors,
                                 loaded_kernel *loaded) {
  int ctas_per_sm, clusters = INT32_MAX;
  CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &ctas_per_sm, loaded->function, kernel->threads,
       kernel->shared_bytes);
  if (kernel->cluster > 1) {
    launch_attribute attribute;
    launch_config config = configure(kernel, multiprocessors, &attribute);
    CUDA(cuOccupancyMaxActiveClusters, &clusters, loaded->function, &config);
  }
  loaded->resident = smaller(clusters, ctas_per_sm * multiprocessors / kernel->cluster);
  if (loaded->resident > 0) return FGC_OK;
  return fail(s, FGC_DRIVER_ERROR,
              "the %d SMs that this context has of device %d cannot hold a cluster of %d x %d threads with %d "
              "shared bytes each",
              multiprocessors, s->device, kernel->cluster, kernel->threads, kernel->shared_bytes);
}

fgc_status load_kernels(const state *s, context *c) {
  for (int i = 0; i < plan.kernel_count; i++) {
    const plan_kernel *kernel = &plan.kernels[i];
    loaded_kernel *loaded = &c->kernels[i];
    if (kernel->start) {
      loaded->resident = c->multiprocessors * SM_THREADS / kernel->threads;
      continue;
    }
    if (!loaded->function) TRY(load_kernel(s, kernel, &loaded->function));
    TRY(count_resident(s, kernel, c->multiprocessors, loaded));
  }
  return FGC_OK;
}

/* On Blackwell, some drivers set bit 85 of the map of a tensor that has gaps and spans under 128 KiB, and
 * TMA may then fault. The bit must be clear for any tensor that small. This has never run on that hardware. */
static void mend_small_map(const plan_view *view, const placement *place, int element_bytes, uint64_t *map) {
  int64_t span = size_mul(place->shape[0], element_bytes);
  for (int d = 1; d < view->rank; d++) span = size_add(span, size_mul(place->shape[d] - 1, place->strides[d]));
  if (span < 128 * 1024) map[85 / 64] &= ~((uint64_t)1 << 85 % 64);
}

/* Gives a clipped view its further dimension. plan.py explains it. */
static void slide_rows(plan_view *view, placement *place, uint64_t *address) {
  int last = view->rank++;
  view->box[last] = 1;
  place->shape[last] = place->shape[1] + 1;
  place->strides[last] = place->strides[1];
  place->shape[1] = view->box[1];
  *address -= view->box[1] * place->strides[1];
}

fgc_status encode_view(const state *s, const plan_view *planned, const placement *placed, uint64_t address,
                       void *map) {
  static const int types[] = {[1] = MAP_UINT8, [2] = MAP_UINT16, [4] = MAP_UINT32, [8] = MAP_UINT64};
  plan_view adjusted = *planned, *view = &adjusted;
  placement moved = *placed, *place = &moved;
  if (view->clipped) slide_rows(view, place, &address);
  if (view->shortened) view->box[1] = larger(smaller(view->box[1], place->rows), 1);
  const uint32_t steps[MAX_VIEW_RANK] = {1, view->row_step, 1, 1, 1};
  int element_bytes = s->buffers[view->buffer].element_bytes;
  if (view->optional) place->shape[0] = place->shape[0] * element_bytes / 4, element_bytes = 4;
  int type = view->tf32 ? MAP_TFLOAT32 : view->added ? MAP_FLOAT32 : types[element_bytes];
  int swizzle = __builtin_ctz(view->swizzle / 16);
  int promotion = view->l2_promotion == 256 ? L2_PROMOTION_256B : L2_PROMOTION_128B;
  CUDA(cuTensorMapEncodeTiled, map, type, view->rank, (void *)(uintptr_t)address, place->shape,
       place->strides + 1, view->box, steps, INTERLEAVE_NONE, swizzle, promotion, FILL_ZERO);
  if (plan.capability >= 100) mend_small_map(view, place, element_bytes, map);
  return FGC_OK;
}

fgc_status launch_kernel(const state *s, const plan_kernel *kernel, int64_t clusters, void *parameter) {
  if (kernel->start) {
    const char *fault = kernel->start(parameter, clusters, s->context->multiprocessors, s->call->stream);
    return fault ? fail(s, FGC_DRIVER_ERROR, "a kernel failed to start: %s", fault) : FGC_OK;
  }
  launch_attribute attributes[2];
  launch_config config = configure(kernel, clusters, attributes);
  config.stream = s->call->stream;
  if (plan.capability >= 90)
    attributes[config.attribute_count++] = (launch_attribute){LAUNCH_PROGRAMMATIC_SERIALIZATION, {1}};
  CUDA(cuLaunchKernelEx, &config, loaded_in(s, kernel)->function, &parameter, NULL);
  return FGC_OK;
}
