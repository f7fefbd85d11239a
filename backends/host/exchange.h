/* Describes a framework's tensors through its DLPack exchange table, which is several times faster than
 * reading their attributes. The tensors are opaque handles here, and the entry does not depend on this. */
#ifndef FGC_EXCHANGE_H
#define FGC_EXCHANGE_H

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

/* Also sets the call's stream to the framework's current one. Returns -1 if the framework refuses a tensor,
 * 0 if each lies in its storage, and 1 if the caller has to look into that. */
int describe_handles(fgc_exchange *exchange);

#endif
