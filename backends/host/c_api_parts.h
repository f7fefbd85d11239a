/* What a C library of several architectures shares with its parts, which are libraries of one each. */
#ifndef FGC_C_API_PARTS_H
#define FGC_C_API_PARTS_H

#include <stdbool.h>
#include <stdio.h>

#include "entry.h"

typedef struct {
  int device, capability;
} api_gpu;

/* What a variant says of a call, for choosing among variants. See `fgc_call`. */
typedef struct {
  bool ranks; /* whether the caller wants `rank`, which takes longer to find */
  uint64_t key;
  double rank;
} api_offer;

/* A query has somewhere to put the workspace's size, and launches nothing. */
typedef struct {
  bool query;
  int64_t *needed;
  void *workspace;
  int64_t workspace_bytes;
  void *stream;
  api_gpu *unserved; /* if not null, set where the tensors' GPU is of another architecture */
  api_offer *offer;  /* null, unless a query wants it filled */
} api_request;

typedef fgc_api_status api_part(const void *arguments, api_request request);

typedef struct {
  const char *name, *archs;
  int count;
  api_part *const *parts;
  int *latest; /* the part that last served a launch */
} api_parts;

/* A query does not know the GPU, so it gives the most that any part needs. */
static inline fgc_api_status query_parts(const api_parts *all, const void *arguments, api_request request) {
  fgc_api_status status;
  int64_t most = 0;
  for (int i = 0; i < all->count; i++) {
    status = all->parts[i](arguments, request);
    if (status.code != FGC_API_OK) return status;
    if (*request.needed > most) most = *request.needed;
  }
  *request.needed = most;
  return status;
}

static inline fgc_api_status launch_parts(const api_parts *all, const void *arguments, api_request request) {
  api_gpu gpu;
  request.unserved = &gpu;
  int first = __atomic_load_n(all->latest, __ATOMIC_RELAXED);
  for (int i = 0; i < all->count; i++) {
    int part = (first + i) % all->count;
    gpu.capability = 0;
    fgc_api_status status = all->parts[part](arguments, request);
    if (gpu.capability) continue;
    if (i) __atomic_store_n(all->latest, part, __ATOMIC_RELAXED);
    return status;
  }
  fgc_api_status status = {FGC_API_DRIVER_ERROR, ""};
  snprintf(status.message, sizeof status.message, "@%.200s: " FGC_WRONG_GPU, all->name, all->archs,
           gpu.device, gpu.capability);
  return status;
}

#endif
