/* What the parts of the native entry share. */
#ifndef FGC_HOST_H
#define FGC_HOST_H

#include <stdbool.h>
#include <stddef.h>

#include "plan.h"

#define TRY(expression)                    \
  do {                                     \
    fgc_status status_ = (expression);     \
    if (status_ != FGC_OK) return status_; \
  } while (0)

/* A buffer of the plan as one call has it. A host scalar's address is that of its value. */
typedef struct {
  uint64_t address;
  int rank, element_bytes;
  int64_t count;
  int64_t *shape, *strides; /* in elements */
} buffer;

/* One dimension of a strided copy. Strides are in bytes. */
typedef struct {
  int64_t size, source, destination;
} copy_dim;

/* A view as TMA takes it: in its buffer, or in a temporary. Strides are in bytes. */
typedef struct {
  enum { DIRECT, COPIED, EMPTY, UNMAPPED } kind;
  uint64_t address; /* of the view's origin in its buffer */
  int64_t temporary_bytes;
  int64_t rows; /* the second dimension's size, which `shape` lacks if the view is empty */
  uint64_t shape[MAX_VIEW_RANK], strides[MAX_VIEW_RANK];
} placement;

typedef struct {
  void *function; /* set once the kernel is loaded */
  int resident;   /* how many clusters the context holds at once */
} loaded_kernel;

/* A CUDA context that calls have run in. Once it is `ready` it never changes, and needs no lock. */
typedef struct context {
  struct context *next;
  uint64_t id;
  int multiprocessors; /* a green context has only some of the device's */
  bool checks_memory;  /* a tensor may be another context's, or from before a reset */
  bool ready;
  loaded_kernel kernels[]; /* one for each of the plan's */
} context;

typedef struct {
  fgc_call *call;
  int64_t *sizes;
  buffer *buffers;
  placement *places;    /* for the views of every launch in turn */
  int64_t buffer_bytes; /* what the plan's own buffers take of the workspace */
  int device;
  context *context; /* known only once the call launches */
} state;

static inline const loaded_kernel *loaded_in(const state *s, const plan_kernel *kernel) {
  return &s->context->kernels[kernel - plan.kernels];
}

#define EACH_LAUNCH(launch) \
  for (const plan_launch *launch = plan.launches; launch < plan.launches + plan.launch_count; launch++)

static inline int64_t round_up(int64_t n, int64_t multiple) {
  return size_mul(size_ceildiv(n, multiple), multiple);
}

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* entry.c */
__attribute__((format(printf, 3, 4), cold)) fgc_status fail(const state *s, fgc_status status,
                                                            const char *format, ...);

/* arguments.c */
fgc_status bind_tensors(state *s, int64_t *scratch);
fgc_status check_conditions(const state *s, const plan_condition *conditions, int count);

/* overlap.c */
fgc_status check_overlap(const state *s);

/* views.c */
int64_t check_layouts(const state *s);
void place_views(const state *s);
fgc_status copy_view(const state *s, const plan_view *view, const placement *place, uint64_t temporary,
                     bool back);

/* ranking.c. A variant is ranked once its views are placed. */
void identify_call(const state *s);
double rank_variant(const state *s);

/* copy.c. A source of 0 fills with zeros. Reorders `dims`. */
fgc_status launch_copy(const state *s, uint64_t source, uint64_t destination, int element_bytes,
                       copy_dim *dims, int rank);

/* contexts.c. Runs `action` in the context of the call's stream, with the kernels loaded. */
fgc_status with_context(state *s, fgc_status (*action)(const state *));

/* driver.c */
fgc_status encode_view(const state *s, const plan_view *view, const placement *place, uint64_t address,
                       void *map);
fgc_status launch_kernel(const state *s, const plan_kernel *kernel, int64_t clusters, void *parameter);

#endif
