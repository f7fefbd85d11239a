/* The tables that are generated for each variant. They mirror the classes of plan.py. */
#ifndef FGC_PLAN_H
#define FGC_PLAN_H

#include "entry.h"

enum { MAX_VIEW_RANK = 5 };

/* An index into the call's sizes, which `plan_evaluate` fills. */
typedef int slot;

typedef struct {
  const char *label, *type;
  uint8_t code, bits;
  int packed; /* two 4-bit elements to a byte */
  int rank;   /* -1 for a host scalar */
  const slot *shape;
} plan_buffer;

/* sizes[size] = tensors[buffer].shape[axis] * numerator / denominator */
typedef struct {
  slot size;
  int buffer, axis;
  int64_t numerator, denominator;
} plan_binding;

typedef struct {
  enum { MULTIPLE_OF, AT_MOST } kind;
  slot size, other;
  const char *text;
  int buffer; /* the argument to blame, or -1 */
} plan_condition;

typedef struct {
  int dim, axis;
  slot step, size;
} plan_piece;

typedef struct {
  int buffer, rank, written, tf32, clipped, shortened, added, optional, l2_promotion, swizzle, row_step;
  uint32_t box[MAX_VIEW_RANK];
  const slot *origin;
  int piece_count;
  const plan_piece *pieces; /* by dimension, and fastest first within one */
} plan_view;

typedef struct {
  plan_view view;
  int transposed_bit, unaligned_bit; /* in the variant's layouts, or -1 for none */
  int transposes;                    /* whether a variant can take the view with its other axis contiguous */
} plan_layout_check;

/* A kernel is a cubin, or host code that starts it on a stream and returns null or why it could not. */
typedef struct {
  const char *name;
  const void *cubin;
  const char *(*start)(const void *parameter, int64_t clusters, int multiprocessors, void *stream);
  int threads, cluster, shared_bytes;
} plan_kernel;

typedef struct {
  const plan_kernel *kernel;
  slot work, spread;
  int most_clusters, only_copies;
  int first_view; /* how many views the launches before it have */
  int view_count, size_count, buffer_count, word_count, limit_count;
  const plan_view *views;
  const slot *sizes;
  const int *buffers;
  const plan_condition *limits;
} plan_launch;

typedef struct {
  int buffer;
  slot written;
} plan_padding;

typedef struct {
  int result, argument;
} plan_alias;

typedef struct {
  const char *name, *arch, *driver;
  int capability; /* 10 * major + minor */
  int argument_count, tensor_count, buffer_count, total_rank, size_count, view_count;
  int binding_count, condition_count, in_place_count, padding_count, launch_count, kernel_count;
  int layout_check_count, tuned_count;
  int64_t layouts;            /* of the calls that the variant is meant for */
  const int64_t *tuned_sizes; /* for each tuned shape, one for each binding */
  const plan_buffer *buffers;
  const char *const *size_texts;
  const plan_binding *bindings;
  const plan_condition *conditions;
  const plan_alias *in_place;
  const plan_padding *paddings;
  const plan_launch *launches;
  const plan_layout_check *layout_checks;
  const plan_kernel *kernels; /* the copy kernel comes first */
} plan_tables;

extern const plan_tables plan;

/* Declares `name` as the bytes of a file. */
#define EMBED(name, file)                                                                     \
  __asm__(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" file "\"\n.popsection"); \
  extern const char name[] __attribute__((visibility("hidden")))

/* Computes every other size from those that the arguments bind. */
void plan_evaluate(int64_t *sizes);
/* The cost model's estimate of a call. */
double plan_cycles(const int64_t *sizes, double copies, double copied_bytes);

/* Sizes saturate, so that one which overflows fails a check instead of passing as a small one. */
static inline int64_t size_mul(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

static inline int64_t size_add(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? INT64_MAX : sum;
}

static inline int64_t size_div(int64_t a, int64_t b) { return b ? a / b : 0; }
static inline int64_t size_ceildiv(int64_t a, int64_t b) { return b ? a / b + (a % b > 0) : 0; }

#endif
