/* Launches the strided copy kernel on the simplest description of a copy. */
#include <stdlib.h>

#include "host.h"

enum { COPY_RANK = 12, ELEMENTS_PER_CTA = 1024, CTAS_PER_SM = 8 };

typedef struct {
  _Alignas(64) uint64_t source;
  uint64_t destination;
  int64_t element_bytes, count, rank;
  copy_dim dims[COPY_RANK];
} copy_parameter;

/* Orders the dimensions as the destination does, drops those of size 1 and merges the contiguous. */
static int simplify(copy_dim *dims, int rank) {
  for (int i = 1; i < rank; i++)
    for (int j = i; j > 0 && llabs(dims[j].destination) < llabs(dims[j - 1].destination); j--) {
      copy_dim faster = dims[j];
      dims[j] = dims[j - 1];
      dims[j - 1] = faster;
    }
  int kept = 0;
  for (int i = 0; i < rank; i++) {
    if (dims[i].size == 1) continue;
    copy_dim *last = kept ? &dims[kept - 1] : NULL;
    if (last && dims[i].source == last->source * last->size &&
        dims[i].destination == last->destination * last->size)
      last->size *= dims[i].size;
    else
      dims[kept++] = dims[i];
  }
  return kept;
}

/* Moves two neighbours as one element for as long as alignment allows. */
static void widen(copy_parameter *p) {
  copy_dim *inner = &p->dims[0];
  uint64_t offsets = p->source | p->destination;
  for (int i = 1; i < p->rank; i++) offsets |= p->dims[i].source | p->dims[i].destination;
  while (p->element_bytes < 8 && inner->size % 2 == 0 && offsets % (2 * p->element_bytes) == 0 &&
         inner->destination == p->element_bytes && (!p->source || inner->source == p->element_bytes)) {
    *inner = (copy_dim){inner->size / 2, inner->source * 2, inner->destination * 2};
    p->element_bytes *= 2;
  }
}

fgc_status launch_copy(const state *s, uint64_t source, uint64_t destination, int element_bytes,
                       copy_dim *dims, int rank) {
  rank = simplify(dims, rank);
  if (rank > COPY_RANK) {
    copy_dim outer = dims[rank - 1];
    for (int64_t i = 0; i < outer.size; i++)
      TRY(launch_copy(s, source + i * outer.source, destination + i * outer.destination, element_bytes, dims,
                      rank - 1));
    return FGC_OK;
  }
  copy_parameter p = {source, destination, element_bytes, 1, larger(rank, 1), {{0}}};
  for (int i = 0; i < COPY_RANK; i++) p.dims[i] = i < rank ? dims[i] : (copy_dim){1, 0, 0};
  widen(&p);
  for (int i = 0; i < rank; i++) p.count *= p.dims[i].size;
  int64_t ctas = size_ceildiv(p.count, ELEMENTS_PER_CTA);
  int64_t most = CTAS_PER_SM * s->context->multiprocessors;
  return launch_kernel(s, &plan.kernels[0], smaller(ctas, most), &p);
}
