/* Decides whether TMA can take a view where it lies, and copies those that it must take but cannot. */
#include "host.h"

enum { TMA_ALIGNMENT = 16, CACHE_LINE = 128 };
static const int64_t TMA_STRIDE_LIMIT = (int64_t)1 << 40;

/* A dimension of a view in the caller's memory. Its stride, in bytes, counts only if it is regular. */
typedef struct {
  int64_t size, stride;
  bool regular;
} run;

static int64_t piece_stride(const state *s, const plan_view *view, const plan_piece *piece) {
  const buffer *x = &s->buffers[view->buffer];
  return s->sizes[piece->step] * x->strides[piece->axis] * x->element_bytes;
}

/* Fills `runs` and returns the address of the view's first element. */
static uint64_t measure(const state *s, const plan_view *view, run *runs) {
  for (int d = 0; d < view->rank; d++) runs[d] = (run){1, 0, true};
  for (const plan_piece *piece = view->pieces; piece < view->pieces + view->piece_count; piece++) {
    run *r = &runs[piece->dim];
    int64_t size = s->sizes[piece->size], stride = piece_stride(s, view, piece);
    if (size == 1) continue;
    if (r->size == 1) r->stride = stride;
    r->regular &= stride == r->stride * r->size;
    r->size = size_mul(r->size, size);
  }
  const buffer *x = &s->buffers[view->buffer];
  uint64_t address = x->address;
  for (int axis = 0; axis < x->rank; axis++)
    address += s->sizes[view->origin[axis]] * x->strides[axis] * x->element_bytes;
  return address;
}

static bool is_empty(const plan_view *view, const run *runs) {
  for (int d = 0; d < view->rank; d++)
    if (runs[d].size == 0) return true;
  return false;
}

/* Whether TMA can take the view with dimension `inner` as the contiguous one. */
static bool fits_tma(const state *s, const plan_view *view, uint64_t address, const run *runs, int inner) {
  int element_bytes = s->buffers[view->buffer].element_bytes;
  if (address % TMA_ALIGNMENT) return false;
  /* A store moves whole 16-byte units, so a row that ends inside one would run past its end. */
  if ((view->written || view->optional) && runs[inner].size * element_bytes % TMA_ALIGNMENT) return false;
  for (int d = 0; d < view->rank; d++) {
    run r = runs[d];
    if (r.size == 1) continue;
    if (!r.regular) return false;
    if (d == inner ? r.stride != element_bytes
                   : r.stride < 0 || r.stride >= TMA_STRIDE_LIMIT || r.stride % TMA_ALIGNMENT)
      return false;
  }
  return true;
}

static void place_view(const state *s, const plan_view *view, const run *runs, placement *place) {
  place->kind = is_empty(view, runs) ? EMPTY : fits_tma(s, view, place->address, runs, 0) ? DIRECT : COPIED;
  place->temporary_bytes = 0;
  place->rows = view->rank > 1 ? runs[1].size : 1;
  for (int d = 0; d < view->rank; d++) {
    place->shape[d] = place->kind == EMPTY ? 1 : runs[d].size;
    place->strides[d] = place->shape[d] == 1 ? TMA_ALIGNMENT : runs[d].stride;
  }
  if (place->kind != DIRECT && view->optional) place->kind = UNMAPPED;
  if (place->kind == DIRECT || place->kind == UNMAPPED) return;

  place->strides[0] = s->buffers[view->buffer].element_bytes;
  int64_t bytes = size_mul(place->shape[0], place->strides[0]);
  bytes = round_up(bytes, bytes > CACHE_LINE ? CACHE_LINE : TMA_ALIGNMENT);
  for (int d = 1; d < view->rank; d++) {
    if (place->strides[d] == 0 && runs[d].regular) continue; /* a broadcast stays one */
    place->strides[d] = bytes;
    bytes = size_mul(bytes, place->shape[d]);
  }
  place->temporary_bytes = round_up(bytes, FGC_WORKSPACE_ALIGNMENT);
}

void place_views(const state *s) {
  placement *place = s->places;
  EACH_LAUNCH (launch) {
    for (const plan_view *view = launch->views; view < launch->views + launch->view_count; view++, place++) {
      run runs[MAX_VIEW_RANK];
      place->address = measure(s, view, runs);
      place_view(s, view, runs, place);
    }
  }
}

/* The bits of the variant that the call's layouts want. The checks that share a bit vote on it. */
int64_t check_layouts(const state *s) {
  int votes[64] = {0};
  bool fits[plan.layout_check_count + 1][2];
  int64_t bits = 0;
  for (int i = 0; i < plan.layout_check_count; i++) {
    const plan_layout_check *check = &plan.layout_checks[i];
    run runs[MAX_VIEW_RANK];
    uint64_t address = measure(s, &check->view, runs);
    fits[i][0] = fits[i][1] = is_empty(&check->view, runs);
    if (fits[i][0]) continue;
    int merits[2];
    for (int d = 0; d < 2; d++) {
      fits[i][d] = (d == 0 || check->transposes) && fits_tma(s, &check->view, address, runs, d);
      bool contiguous = runs[d].size == 1 || runs[d].stride == s->buffers[check->view.buffer].element_bytes;
      merits[d] = 2 * fits[i][d] + contiguous;
    }
    int bit = check->transposed_bit;
    if (bit < 0) continue;
    votes[bit] += merits[1] - merits[0];
    bits = (bits & ~((int64_t)1 << bit)) | (int64_t)(votes[bit] > 0) << bit;
  }
  for (int i = 0; i < plan.layout_check_count; i++) {
    const plan_layout_check *check = &plan.layout_checks[i];
    bool transposed = check->transposes && check->transposed_bit >= 0 && votes[check->transposed_bit] > 0;
    if (check->unaligned_bit >= 0 && !fits[i][transposed]) bits |= (int64_t)1 << check->unaligned_bit;
  }
  return bits;
}

/* Copies a view into its temporary, or `back` out of it. */
fgc_status copy_view(const state *s, const plan_view *view, const placement *place, uint64_t temporary,
                     bool back) {
  copy_dim dims[view->piece_count + 1];
  int64_t next[MAX_VIEW_RANK];
  for (int d = 0; d < view->rank; d++) next[d] = place->strides[d];
  for (int i = 0; i < view->piece_count; i++) {
    const plan_piece *piece = &view->pieces[i];
    int64_t outside = piece_stride(s, view, piece), inside = next[piece->dim];
    int64_t size = inside ? s->sizes[piece->size] : 1;
    dims[i] = back ? (copy_dim){size, inside, outside} : (copy_dim){size, outside, inside};
    next[piece->dim] *= size;
  }
  uint64_t source = back ? temporary : place->address;
  uint64_t destination = back ? place->address : temporary;
  return launch_copy(s, source, destination, s->buffers[view->buffer].element_bytes, dims, view->piece_count);
}
