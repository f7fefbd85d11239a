/* Chooses among the variants that a C library has for one architecture. */
#ifndef FGC_C_API_VARIANTS_H
#define FGC_C_API_VARIANTS_H

#include "c_api_parts.h"

enum { REMEMBERED_CALLS = 256 };

typedef struct {
  int count;
  api_part *const *variants;
  /* Recent choices. Each word has a call's key, and in its low byte the variant's number. */
  uint64_t chosen[REMEMBERED_CALLS];
} api_variants;

/* The number of the fastest variant that needs at most `room` bytes of workspace, or -1. */
static inline int fastest(const api_variants *all, const void *arguments, int64_t room) {
  int best = -1;
  double least = 0;
  for (int i = 0; i < all->count; i++) {
    int64_t needed;
    api_offer offer = {.ranks = true};
    all->variants[i](arguments, (api_request){.query = true, .needed = &needed, .offer = &offer});
    if (needed <= room && (best < 0 || offer.rank < least)) best = i, least = offer.rank;
  }
  return best;
}

static inline fgc_api_status serve_best(api_variants *all, const void *arguments, api_request request) {
  int64_t needed;
  api_offer offer = {.ranks = false};
  api_request asked = {.query = true, .needed = &needed, .offer = &offer};
  /* Every variant refuses the same calls, so the first words the refusal. */
  if (all->count == 1 || all->variants[0](arguments, asked).code != FGC_API_OK)
    return all->variants[0](arguments, request);

  uint64_t *place = &all->chosen[offer.key % REMEMBERED_CALLS];
  uint64_t word = __atomic_load_n(place, __ATOMIC_RELAXED);
  int best = word % 256;
  if (word >> 8 != offer.key) {
    best = fastest(all, arguments, INT64_MAX);
    if (best < 256) __atomic_store_n(place, offer.key << 8 | best, __ATOMIC_RELAXED);
  }
  fgc_api_status status = all->variants[best](arguments, request);
  if (status.code != FGC_API_WORKSPACE_TOO_SMALL) return status;
  int fitting = fastest(all, arguments, request.workspace ? request.workspace_bytes : 0);
  return fitting < 0 ? status : all->variants[fitting](arguments, request);
}

#endif
