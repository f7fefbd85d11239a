/* Describes a framework's tensors through its DLPack exchange table, which is several times faster than
 * reading their attributes. The tensors are opaque handles here, and the entry does not depend on this. */
#include <stdbool.h>

#include "plan.h"

/* The layout of DLPack's DLPackExchangeAPI, version 1. */
typedef struct {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*describe)(void *handle, fgc_tensor *tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} exchange_table;

/* What the caller knows of a framework. DLPack does not say how much memory lies behind a tensor, so the
 * last two do. They take a pointer that is `inset` bytes into a handle, and return 0 on success. */
typedef struct {
  exchange_table table;
  int64_t inset;
  int (*storage_bytes)(void *tensor, int64_t *bytes);
  int (*storage_offset)(void *tensor, int64_t *elements);
} fgc_framework;

typedef struct {
  const fgc_framework *framework;
  fgc_call *call;
  void **handles;   /* one for each of the call's tensors; null ones are left alone */
  int64_t position; /* the handle that the framework refused */
} fgc_exchange;

static bool lies_in_storage(const fgc_framework *framework, void *handle, const fgc_tensor *t) {
  int64_t bytes, offset, element_bytes = t->bits * t->lanes / 8;
  void *tensor = (char *)handle + framework->inset;
  if (!t->strides || framework->storage_bytes(tensor, &bytes) || framework->storage_offset(tensor, &offset))
    return false;
  int64_t end = offset + 1;
  for (int axis = 0; axis < t->rank; axis++) {
    if (!t->shape[axis]) return true;
    end = size_add(end, size_mul(t->shape[axis] - 1, t->strides[axis]));
  }
  uint64_t start = (uintptr_t)t->data + t->byte_offset - offset * element_bytes;
  return start && size_mul(end, element_bytes) <= bytes;
}

/* Also sets the call's stream to the framework's current one. Returns -1 if the framework refuses a tensor,
 * 0 if each lies in its storage, and 1 if the caller has to look into that. */
FGC_EXPORT int fgc_describe(fgc_exchange *exchange) {
  const fgc_framework *framework = exchange->framework;
  fgc_call *call = exchange->call;
  int device = -1;
  bool doubtful = false;
  call->stream = 0;
  for (int64_t i = 0; i < call->count; i++) {
    if (!exchange->handles[i]) continue;
    fgc_tensor *tensor = &call->tensors[i];
    exchange->position = i;
    if (framework->table.describe(exchange->handles[i], tensor)) return -1;
    doubtful |= !lies_in_storage(framework, exchange->handles[i], tensor);
    if (device < 0 && tensor->device_type == FGC_CUDA) device = tensor->device_id;
  }
  if (device >= 0 && framework->table.current_stream(FGC_CUDA, device, &call->stream)) return -1;
  return doubtful;
}
