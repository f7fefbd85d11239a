/* Describes a framework's tensors through its DLPack exchange table, which is several times faster than
 * reading their attributes. The tensors are opaque handles here, and the entry does not depend on this. */
#include "entry.h"

/* The layout of DLPack's DLPackExchangeAPI, version 1. */
typedef struct {
  uint32_t major, minor;
  void *previous, *allocate, *export_managed, *import_managed;
  int (*describe)(void *handle, fgc_tensor *tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} exchange_table;

typedef struct {
  const exchange_table *table;
  fgc_call *call;
  void **handles;   /* one for each of the call's tensors; null ones are left alone */
  int64_t position; /* the handle that the framework refused */
} fgc_exchange;

/* Also sets the call's stream to the framework's current one. Returns 0 on success. */
FGC_EXPORT int fgc_describe(fgc_exchange *exchange) {
  fgc_call *call = exchange->call;
  int device = -1;
  call->stream = 0;
  for (int64_t i = 0; i < call->count; i++) {
    if (!exchange->handles[i]) continue;
    fgc_tensor *tensor = &call->tensors[i];
    exchange->position = i;
    if (exchange->table->describe(exchange->handles[i], tensor)) return -1;
    if (device < 0 && tensor->device_type == FGC_CUDA) device = tensor->device_id;
  }
  return device < 0 ? 0 : exchange->table->current_stream(FGC_CUDA, device, &call->stream);
}
