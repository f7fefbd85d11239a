/* Refuses results that share memory with another tensor, or with themselves. */
#include <stdlib.h>

#include "host.h"

/* Layouts that are not told apart in this many steps count as overlapping. */
enum { SEARCH_STEPS = 100000 };

/* The offsets `stride * i`, for i from 0 to `last`. */
typedef struct {
  int64_t stride, last;
} term;

typedef struct {
  uint64_t first, last;
} span;

static span bytes_spanned(const buffer *x) {
  span bytes = {x->address, x->address + x->element_bytes - 1};
  for (int axis = 0; axis < x->rank; axis++) {
    int64_t reach = x->strides[axis] * (x->shape[axis] - 1) * x->element_bytes;
    *(reach < 0 ? &bytes.first : &bytes.last) += reach;
  }
  return bytes;
}

/* Keeps the terms in order of stride, with one term for each stride. Returns the new count. */
static int insert_term(term *terms, int count, term t) {
  for (int i = 0; i < count; i++)
    if (terms[i].stride == t.stride) {
      terms[i].last += t.last;
      return count;
    }
  int i = count;
  for (; i > 0 && terms[i - 1].stride > t.stride; i--) terms[i] = terms[i - 1];
  terms[i] = t;
  return count + 1;
}

static int insert_buffer(term *terms, int count, const buffer *x) {
  count = insert_term(terms, count, (term){1, x->element_bytes - 1});
  for (int axis = 0; axis < x->rank; axis++)
    if (x->shape[axis] > 1 && x->strides[axis])
      count =
          insert_term(terms, count, (term){llabs(x->strides[axis]) * x->element_bytes, x->shape[axis] - 1});
  return count;
}

/* Whether one offset from each term can add up to `target`, which is at most their greatest sum `reach`. */
static bool can_sum_to(const term *terms, int count, int64_t target, int64_t reach, int *steps) {
  if (count == 0) return target == 0;
  term t = terms[count - 1];
  int64_t rest = reach - t.stride * t.last;
  for (int64_t i = smaller(t.last, target / t.stride); i >= 0 && target - i * t.stride <= rest; i--)
    if (--*steps < 0 || can_sum_to(terms, count - 1, target - i * t.stride, rest, steps)) return true;
  return false;
}

/* A byte of both is an offset up from a's first byte that meets an offset down from b's last. */
static bool share_memory(const buffer *a, const buffer *b) {
  span p = bytes_spanned(a), q = bytes_spanned(b);
  if (p.last < q.first || q.last < p.first) return false;
  term terms[a->rank + b->rank + 1];
  int count = insert_buffer(terms, insert_buffer(terms, 0, a), b), steps = SEARCH_STEPS;
  return can_sum_to(terms, count, q.last - p.first, (p.last - p.first) + (q.last - q.first), &steps);
}

/* Each axis has to step past everything that the axes of smaller stride reach. */
static bool overlaps_itself(const buffer *x) {
  for (int axis = 0; axis < x->rank; axis++) {
    int64_t stride = llabs(x->strides[axis]), reach = 0;
    for (int other = 0; other < x->rank; other++)
      if (other != axis && llabs(x->strides[other]) <= stride)
        reach += llabs(x->strides[other]) * (x->shape[other] - 1);
    if (x->shape[axis] > 1 && stride <= reach) return true;
  }
  return false;
}

static bool same_tensor(const buffer *a, const buffer *b) {
  if (a->address != b->address || a->rank != b->rank || a->element_bytes != b->element_bytes) return false;
  for (int axis = 0; axis < a->rank; axis++)
    if (a->shape[axis] != b->shape[axis] || (a->shape[axis] > 1 && a->strides[axis] != b->strides[axis]))
      return false;
  return true;
}

static bool may_be_in_place(int result, int argument) {
  for (int i = 0; i < plan.in_place_count; i++)
    if (plan.in_place[i].result == result && plan.in_place[i].argument == argument) return true;
  return false;
}

fgc_status check_overlap(const state *s) {
  for (int i = plan.argument_count; i < plan.tensor_count; i++) {
    const buffer *result = &s->buffers[i];
    const char *label = plan.buffers[i].label;
    if (!result->count) continue;
    if (overlaps_itself(result))
      return fail(s, FGC_VALUE_ERROR, "%s needs its own address for each element, got strides that overlap",
                  label);
    for (int j = 0; j < i; j++) {
      const buffer *other = &s->buffers[j];
      if (!other->count || plan.buffers[j].rank < 0) continue;
      bool in_place = may_be_in_place(i, j);
      if ((in_place && same_tensor(result, other)) || !share_memory(result, other)) continue;
      return fail(s, FGC_VALUE_ERROR, "%s needs memory of its own%s, got a tensor that overlaps %s", label,
                  in_place ? " or exactly that of its input" : "", plan.buffers[j].label);
    }
  }
  return FGC_OK;
}
