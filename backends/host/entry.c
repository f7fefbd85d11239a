/* One call, from its checks to its launches. All of its state is on the stack.
 *
 * The workspace holds the plan's own buffers, and after them the temporaries of one launch at a time. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "host.h"

enum { MAP_WORDS = 16 };

fgc_status fail(const state *s, fgc_status status, const char *format, ...) {
  char *message = s->call->message;
  int length = snprintf(message, sizeof s->call->message, "@%.200s: ", plan.name);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, sizeof s->call->message - length, format, arguments);
  va_end(arguments);
  return status;
}

static bool has_work(const state *s, const plan_launch *launch) { return s->sizes[launch->work] > 0; }

/* `check_overlap` has seen to it that tensors with one address are the same. */
static bool is_in_place(const state *s, const plan_launch *launch) {
  return launch->only_copies && s->buffers[launch->buffers[0]].address == s->buffers[launch->buffers[1]].address;
}

static bool needs_zeros(const state *s, const plan_padding *padding) {
  int64_t count = s->buffers[padding->buffer].count;
  return s->sizes[padding->written] < size_mul(count, plan.buffers[padding->buffer].packed ? 2 : 1);
}

/* Gives the plan's own buffers their addresses, and returns the bytes that they take. */
static int64_t lay_out_buffers(const state *s) {
  int64_t bytes = 0;
  for (buffer *x = s->buffers + plan.tensor_count; x < s->buffers + plan.buffer_count; x++) {
    x->address = (uintptr_t)s->call->workspace + bytes;
    bytes = size_add(bytes, round_up(size_mul(x->count, x->element_bytes), FGC_WORKSPACE_ALIGNMENT));
  }
  return bytes;
}

/* The bytes that a launch's temporaries take. Reports the tensors that they stand in for. */
static int64_t count_temporaries(const state *s, const plan_launch *launch) {
  int64_t bytes = 0;
  const placement *place = s->places + launch->first_view;
  for (const plan_view *view = launch->views; view < launch->views + launch->view_count; view++, place++) {
    bytes = size_add(bytes, place->temporary_bytes);
    if (place->kind != COPIED || view->buffer >= plan.tensor_count) continue;
    s->call->copies++;
    if (s->call->copied) s->call->copied[view->buffer] = 1;
  }
  return bytes;
}

static fgc_status check_workspace(const state *s) {
  fgc_call *call = s->call;
  if ((uintptr_t)call->workspace % FGC_WORKSPACE_ALIGNMENT)
    return fail(s, FGC_VALUE_ERROR, "the workspace needs an address that is a multiple of %d, got %p",
                FGC_WORKSPACE_ALIGNMENT, call->workspace);
  if (call->copied) memset(call->copied, 0, plan.tensor_count);
  int64_t temporaries = 0;
  EACH_LAUNCH (launch) {
    if (has_work(s, launch)) temporaries = larger(temporaries, count_temporaries(s, launch));
  }
  call->workspace_needed = size_add(s->buffer_bytes, temporaries);
  return call->workspace_needed > (call->workspace ? call->workspace_bytes : 0) ? FGC_NEED_WORKSPACE : FGC_OK;
}

static fgc_status fill_with_zeros(const state *s, const buffer *x) {
  copy_dim dims[x->rank + 1];
  for (int axis = 0; axis < x->rank; axis++)
    dims[axis] = (copy_dim){x->shape[axis], 0, x->strides[axis] * x->element_bytes};
  return launch_copy(s, 0, x->address, x->element_bytes, dims, x->rank);
}

/* Writes the words that follow the tensor maps into zeroed memory. */
static void write_words(const state *s, const plan_launch *launch, uint64_t *word) {
  for (int i = 0; i < launch->size_count; i++) *word++ = s->sizes[launch->sizes[i]];
  for (int i = 0; i < launch->buffer_count; i++) {
    const buffer *x = &s->buffers[launch->buffers[i]];
    if (plan.buffers[launch->buffers[i]].rank < 0)
      memcpy(word++, (const void *)(uintptr_t)x->address, x->element_bytes);
    else
      *word++ = x->address;
    for (int axis = 0; axis < x->rank; axis++) *word++ = x->strides[axis];
  }
  *word = s->call->swizzle;
}

static void describe_view(const plan_view *view, const placement *place, uint64_t address, uint64_t *words) {
  words[0] = address;
  memcpy(words + 1, place->shape, view->rank * sizeof *words);
  memcpy(words + 1 + MAX_VIEW_RANK, place->strides, view->rank * sizeof *words);
}

static fgc_status run_launch(const state *s, const plan_launch *launch, uint64_t free_space) {
  _Alignas(128) uint64_t parameter[MAP_WORDS * (launch->view_count + launch->word_count / MAP_WORDS + 1)];
  memset(parameter, 0, sizeof parameter);
  write_words(s, launch, parameter + MAP_WORDS * launch->view_count);

  const placement *places = s->places + launch->first_view;
  uint64_t addresses[launch->view_count + 1];
  for (int i = 0; i < launch->view_count; i++) {
    const plan_view *view = &launch->views[i];
    addresses[i] = places[i].kind == DIRECT ? places[i].address : free_space;
    free_space += places[i].temporary_bytes;
    if (launch->kernel->start)
      describe_view(view, &places[i], addresses[i], parameter + MAP_WORDS * i);
    else if (places[i].kind != UNMAPPED)
      TRY(encode_view(s, view, &places[i], addresses[i], parameter + MAP_WORDS * i));
    if (places[i].kind == COPIED && (!view->written || view->added))
      TRY(copy_view(s, view, &places[i], addresses[i], false));
  }

  int64_t clusters = size_mul(s->sizes[launch->work], larger(s->sizes[launch->spread], 1));
  clusters = smaller(clusters, smaller(launch->most_clusters, loaded_in(s, launch->kernel)->resident));
  TRY(launch_kernel(s, launch->kernel, clusters, parameter));

  for (int i = 0; i < launch->view_count; i++)
    if (places[i].kind == COPIED && launch->views[i].written)
      TRY(copy_view(s, &launch->views[i], &places[i], addresses[i], true));
  return FGC_OK;
}

static fgc_status run_launches(const state *s) {
  uint64_t free_space = (uintptr_t)s->call->workspace + s->buffer_bytes;
  for (const plan_padding *padding = plan.paddings; padding < plan.paddings + plan.padding_count; padding++)
    if (needs_zeros(s, padding)) TRY(fill_with_zeros(s, &s->buffers[padding->buffer]));
  EACH_LAUNCH (launch) {
    if (has_work(s, launch) && !is_in_place(s, launch)) TRY(run_launch(s, launch, free_space));
  }
  return FGC_OK;
}

fgc_status fgc_run(fgc_call *call) {
  int64_t sizes[plan.size_count + 1], scratch[2 * plan.total_rank + 1];
  buffer buffers[plan.buffer_count + 1];
  placement places[plan.view_count + 1];
  state s = {.call = call, .sizes = sizes, .buffers = buffers, .places = places};
  call->copies = call->workspace_needed = call->device = 0;

  fgc_status bound = bind_tensors(&s, scratch);
  if (bound != FGC_OK && bound != FGC_NEED_RESULTS) return bound;
  bool busy = false;
  EACH_LAUNCH (launch) {
    if (!has_work(&s, launch)) continue;
    TRY(check_conditions(&s, launch->limits, launch->limit_count));
    busy = true;
  }
  TRY(bound);
  TRY(check_overlap(&s));

  for (int i = 0; i < plan.padding_count; i++) busy |= needs_zeros(&s, &plan.paddings[i]);
  call->wanted = call->variant;
  if (!busy) return FGC_OK;

  s.buffer_bytes = lay_out_buffers(&s);
  identify_call(&s);
  bool ranks = call->variant == FGC_RANK;
  if (!ranks && call->variant != FGC_ANY_VARIANT && call->variant != call->wanted) return FGC_OTHER_VARIANT;
  place_views(&s);
  fgc_status fits = check_workspace(&s);
  if (ranks) return call->rank = rank_variant(&s), FGC_OTHER_VARIANT;
  TRY(fits);
  return with_context(&s, run_launches);
}
