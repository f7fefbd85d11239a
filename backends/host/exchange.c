#include "exchange.h"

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

int describe_handles(fgc_exchange *exchange) {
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

FGC_EXPORT int fgc_describe(fgc_exchange *exchange) { return describe_handles(exchange); }
