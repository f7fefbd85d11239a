/* Binds the sizes and checks each tensor against its type. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "host.h"

enum { CODE_FLOAT4 = 17 };

static const char *element_name(const fgc_tensor *t, char text[static 32]) {
  static const char *const families[] = {[0] = "i", [1] = "ui", [2] = "f", [4] = "bf", [5] = "complex"};
  static const char *const names[] = {
      [6] = "i1",          [7] = "f8E3M4",  [8] = "f8E4M3",      [9] = "f8E4M3B11FNUZ", [10] = "f8E4M3FN",
      [11] = "f8E4M3FNUZ", [12] = "f8E5M2", [13] = "f8E5M2FNUZ", [14] = "f8E8M0FNU",    [17] = "f4E2M1FN"};
  int length;
  if (t->code < 6 && families[t->code])
    length = snprintf(text, 32, "%s%d", families[t->code], t->bits);
  else if (t->code < 18 && names[t->code])
    length = snprintf(text, 32, "%s", names[t->code]);
  else
    length = snprintf(text, 32, "DLPack type %d", t->code);
  if (t->lanes != 1) snprintf(text + length, 32 - length, " x%d", t->lanes);
  return text;
}

static bool has_element(const fgc_tensor *t, const plan_buffer *b) {
  if (b->packed && t->code == CODE_FLOAT4) return t->bits == 4 && t->lanes == 2;
  return t->code == b->code && t->bits == b->bits && t->lanes == 1;
}

static fgc_status check_device(state *s, const fgc_tensor *t, const plan_buffer *b, int *first) {
  if (t->device_type == FGC_CPU)
    return fail(s, FGC_VALUE_ERROR, "%s needs a tensor on a CUDA device, got one on the CPU", b->label);
  if (t->device_type != FGC_CUDA && t->device_type != FGC_CUDA_MANAGED)
    return fail(s, FGC_VALUE_ERROR, "%s needs a tensor on a CUDA device, got DLPack device type %d", b->label,
                t->device_type);
  if (*first < 0) {
    *first = b - plan.buffers;
    s->call->device = s->device = t->device_id;
  }
  if (t->device_id != s->device)
    return fail(s, FGC_VALUE_ERROR, "%s needs to be on device %d, as %s is, got device %d", b->label,
                s->device, plan.buffers[*first].label, t->device_id);
  return FGC_OK;
}

static fgc_status check_types(state *s) {
  int first = -1;
  for (int i = 0; i < plan.tensor_count; i++) {
    const fgc_tensor *t = &s->call->tensors[i];
    const plan_buffer *b = &plan.buffers[i];
    char text[32];
    if (t->rank == FGC_ABSENT && i >= plan.argument_count) continue;
    if (b->rank >= 0)
      TRY(check_device(s, t, b, &first));
    else if (t->device_type != FGC_CPU || t->rank != 0 || !t->data)
      return fail(s, FGC_TYPE_ERROR, "%s needs a number (%s), got a tensor", b->label, b->type);
    if (!has_element(t, b))
      return fail(s, FGC_TYPE_ERROR, "%s needs %s%s, got elements of %s", b->label, b->type,
                  b->packed ? " with two elements to a byte" : "", element_name(t, text));
    if (b->rank >= 0 && t->rank != b->rank)
      return fail(s, FGC_VALUE_ERROR, "%s needs rank %d (%s), got rank %d", b->label, b->rank, b->type,
                  t->rank);
    for (int axis = 0; axis < t->rank; axis++)
      if (t->shape[axis] < 0)
        return fail(s, FGC_VALUE_ERROR, "%s needs sizes of 0 or more, got %" PRId64 " along axis %d",
                    b->label, t->shape[axis], axis);
  }
  return FGC_OK;
}

fgc_status check_conditions(const state *s, const plan_condition *conditions, int count) {
  for (const plan_condition *c = conditions; c < conditions + count; c++) {
    int64_t size = s->sizes[c->size], other = s->sizes[c->other];
    bool holds = c->kind == AT_MOST ? size <= other : size == size_div(size, other) * other;
    if (!holds)
      return fail(s, FGC_VALUE_ERROR, "%s needs %s to be %s %" PRId64 ", got %" PRId64,
                  c->buffer < 0 ? "the call" : plan.buffers[c->buffer].label, c->text,
                  c->kind == AT_MOST ? "at most" : "a multiple of", other, size);
  }
  return FGC_OK;
}

static fgc_status bind_sizes(const state *s) {
  for (const plan_binding *b = plan.bindings; b < plan.bindings + plan.binding_count; b++) {
    const plan_buffer *source = &plan.buffers[b->buffer];
    int64_t extent = s->call->tensors[b->buffer].shape[b->axis];
    int64_t scaled = size_mul(extent, b->numerator);
    if (b->denominator != 1 && scaled % b->denominator)
      return fail(s, FGC_VALUE_ERROR, "%s needs a multiple of %" PRId64 " along axis %d (%s), got %" PRId64,
                  source->label, b->denominator, b->axis, source->type, extent);
    s->sizes[b->size] = b->denominator == 1 ? scaled : scaled / b->denominator;
  }
  plan_evaluate(s->sizes);
  return check_conditions(s, plan.conditions, plan.condition_count);
}

static fgc_status wrong_size(const state *s, const plan_buffer *b, int axis, int64_t got) {
  slot size = b->shape[axis];
  const char *text = plan.size_texts[size], *origin = "";
  bool literal = !text[strspn(text, "0123456789")];
  for (int i = 0; i < plan.binding_count; i++)
    if (plan.bindings[i].size == size) origin = plan.buffers[plan.bindings[i].buffer].label;
  return fail(s, FGC_VALUE_ERROR, "%s needs %s%s%" PRId64 "%s along axis %d%s%s%s, got %" PRId64, b->label,
              literal ? "" : text, literal ? "" : " = ", s->sizes[size],
              b->packed && axis == b->rank - 1 ? " bytes" : "", axis, *origin ? ", as " : "", origin,
              *origin ? " has" : "", got);
}

/* Gives the buffer its shape and row-major strides, kept in `scratch`. */
static void shape_buffer(const state *s, int index, int64_t *scratch) {
  const plan_buffer *b = &plan.buffers[index];
  buffer *x = &s->buffers[index];
  int rank = larger(b->rank, 0);
  *x = (buffer){0, rank, b->bits / 8, 1, scratch, scratch + rank};
  for (int axis = rank - 1; axis >= 0; axis--) {
    x->shape[axis] = s->sizes[b->shape[axis]];
    x->strides[axis] = x->count;
    x->count = size_mul(x->count, x->shape[axis]);
  }
}

static fgc_status bind_buffer(const state *s, int index) {
  const fgc_tensor *t = &s->call->tensors[index];
  const plan_buffer *b = &plan.buffers[index];
  buffer *x = &s->buffers[index];
  for (int axis = 0; axis < x->rank; axis++) {
    if (t->shape[axis] != x->shape[axis]) return wrong_size(s, b, axis, t->shape[axis]);
    if (t->strides) x->strides[axis] = t->strides[axis];
  }
  x->address = (uintptr_t)t->data + t->byte_offset;
  if (x->count && !t->data)
    return fail(s, FGC_VALUE_ERROR, "%s needs memory for %" PRId64 " elements, got a null pointer", b->label,
                x->count);
  if (x->count && x->address & (x->element_bytes - 1))
    return fail(s, FGC_VALUE_ERROR, "%s needs an address that is a multiple of %d, got 0x%" PRIx64, b->label,
                x->element_bytes, x->address);
  return FGC_OK;
}

static void report_result_shapes(const state *s) {
  int64_t *next = s->call->result_shapes;
  for (int i = plan.argument_count; next && i < plan.tensor_count; i++)
    for (int axis = 0; axis < s->buffers[i].rank; axis++) *next++ = s->buffers[i].shape[axis];
}

fgc_status bind_tensors(state *s, int64_t *scratch) {
  if (s->call->count != plan.tensor_count)
    return fail(s, FGC_TYPE_ERROR, "the call needs %d arguments and %d results, got %" PRId64 " in all",
                plan.argument_count, plan.tensor_count - plan.argument_count, s->call->count);
  TRY(check_types(s));
  TRY(bind_sizes(s));
  bool complete = true;
  for (int i = 0; i < plan.buffer_count; i++) {
    shape_buffer(s, i, scratch);
    scratch += 2 * s->buffers[i].rank;
    if (i >= plan.tensor_count) continue;
    if (s->call->tensors[i].rank == FGC_ABSENT)
      complete = false;
    else
      TRY(bind_buffer(s, i));
  }
  report_result_shapes(s);
  return complete ? FGC_OK : FGC_NEED_RESULTS;
}
