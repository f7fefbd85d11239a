/* What decides a call's variant, and how well this variant suits it. */
#include <math.h>

#include "host.h"

enum { TRANSPOSED_BITS = 30, KEY_BITS = 56 };

/* A variant serves the sizes that it was tuned for, and those within this factor, whatever its estimate. */
static const double TUNED_REACH = 1.1;
/* Factors on the estimate for each operand that lies the other way, and for any other unlike layout. */
static const double TRANSPOSED_FACTOR = 1.5, UNLIKE_FACTOR = 1.02;

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 29;
}

void identify_call(const state *s) {
  fgc_call *call = s->call;
  call->layouts = check_layouts(s);
  uint64_t hash = mix(1, call->layouts);
  for (int i = 0; i < plan.binding_count; i++) {
    int64_t size = s->sizes[plan.bindings[i].size];
    hash = mix(hash, size);
    if (call->sizes) call->sizes[i] = size;
  }
  call->wanted = mix(hash, 0) >> (64 - KEY_BITS);
}

/* The factor by which the size that differs most is from that of the nearest tuned shape. */
static double distance_from_tuned(const state *s) {
  double nearest = INFINITY;
  const int64_t *tuned = plan.tuned_sizes;
  for (int shape = 0; shape < plan.tuned_count; shape++) {
    double furthest = 1;
    for (int i = 0; i < plan.binding_count; i++) {
      double ratio = (double)larger(s->sizes[plan.bindings[i].size], 1) / *tuned++;
      furthest = fmax(furthest, fmax(ratio, 1 / ratio));
    }
    nearest = fmin(nearest, furthest);
  }
  return nearest;
}

double rank_variant(const state *s) {
  uint64_t unlike = s->call->layouts ^ plan.layouts;
  double distance = distance_from_tuned(s), copies = 0, copied_bytes = 0;
  if (!unlike && distance <= TUNED_REACH) return -1 / distance;
  for (const placement *place = s->places; place < s->places + plan.view_count; place++)
    if (place->kind == COPIED) copies++, copied_bytes += place->temporary_bytes;
  int transposed = __builtin_popcountll(unlike % (1 << TRANSPOSED_BITS));
  double factor = pow(TRANSPOSED_FACTOR, transposed) * pow(UNLIKE_FACTOR, __builtin_popcountll(unlike));
  return (1 + plan_cycles(s->sizes, copies, copied_bytes)) * factor;
}
