/* The usual call from Python, as a built-in function: PyTorch's own tensors, on the current stream, with sizes
 * and layouts that have been seen before. It saves the microseconds of Python and ctypes in runtime/kernel.py,
 * which serves every other call, and words every refusal. runtime/quick_call.py sets it up.
 *
 * Python's functions are weak symbols, so that the library builds without its headers and loads without it. */
#include <math.h>
#include <stddef.h>

#include "exchange.h"

typedef struct object object;
#define PYTHON extern __attribute__((weak, visibility("default")))
PYTHON object *PyTuple_New(ptrdiff_t), *PyTuple_GetItem(object *, ptrdiff_t), *PyList_AsTuple(object *);
PYTHON object *PyObject_Type(object *), *PyObject_GetAttr(object *, object *), *PyDict_GetItem(object *, object *);
PYTHON object *PyObject_Vectorcall(object *, object *const *, size_t, object *);
PYTHON object *PyLong_FromLongLong(long long), *PyBytes_FromStringAndSize(const char *, ptrdiff_t);
PYTHON ptrdiff_t PyTuple_Size(object *);
PYTHON int PyTuple_SetItem(object *, ptrdiff_t, object *);
PYTHON long long PyLong_AsLongLongAndOverflow(object *, int *);
PYTHON double PyFloat_AsDouble(object *);
PYTHON void *PyLong_AsVoidPtr(object *), *PyEval_SaveThread(void);
PYTHON void PyEval_RestoreThread(void *), PyErr_Clear(void), Py_IncRef(object *), Py_DecRef(object *);

typedef fgc_status entry(fgc_call *);
enum { CODE_FLOAT = 2, DEVICE_BITS = 6 };

/* Only a thread that holds the GIL touches it. */
typedef struct {
  const fgc_framework *framework;
  entry *run; /* of the variant that the last call took */
  int64_t wanted, device;
  object *none, *yes, *no, *tuple, *list, *float_type, *int_type, *bool_type, *tensor, *parameter;
  object *requires_grad, *is_neg, *is_grad_enabled; /* only the libraries of earlier releases use `is_neg` */
  object *empty, *empty_keywords, *dtypes; /* `dtypes` has one for each result, and then the workspace's */
  object *entries;                         /* by `wanted` and device, the address of a variant's `fgc_run` */
  object *warn, *fail;
  bool (*is_negated)(const void *tensor); /* what `Tensor.is_neg` calls, after it releases the GIL */
} quick_call;

/* One call. It owns a reference to each of `results`, and to `workspace`. */
typedef struct {
  quick_call *q;
  fgc_call call;
  void **handles;
  object **results, *workspace;
  enum { UNUSUAL, DONE, RAISED } outcome;
} attempt;

static int first_tensor(void) {
  int index = 0;
  while (plan.buffers[index].rank < 0) index++;
  return index;
}

static bool is_instance(object *value, object *type) {
  object *its = PyObject_Type(value);
  Py_DecRef(its);
  return its == type;
}

/* Takes the reference to `answer`, which is null after an exception. */
static bool is_false(const quick_call *q, object *answer) {
  if (!answer) PyErr_Clear();
  Py_DecRef(answer);
  return answer == q->no;
}

static bool is_usual_tensor(const quick_call *q, object *value) {
  return (is_instance(value, q->tensor) || is_instance(value, q->parameter)) &&
         !q->is_negated((char *)value + q->framework->inset) &&
         (is_false(q, PyObject_GetAttr(value, q->requires_grad)) ||
          is_false(q, PyObject_Vectorcall(q->is_grad_enabled, NULL, 0, NULL)));
}

/* `word` receives the value, in its low end. */
static bool describe_scalar(const quick_call *q, object *value, const plan_buffer *b, int64_t *word, fgc_tensor *t) {
  *t = (fgc_tensor){.data = word, .device_type = FGC_CPU, .code = b->code, .bits = b->bits, .lanes = 1};
  if (b->code == CODE_FLOAT) {
    if (!is_instance(value, q->float_type)) return false;
    double wide = PyFloat_AsDouble(value);
    float narrow = wide;
    __builtin_memcpy(word, &narrow, sizeof narrow);
    return isfinite(narrow) || !isfinite(wide);
  }
  if (!is_instance(value, q->int_type) && !is_instance(value, q->bool_type)) return false;
  int overflow;
  *word = PyLong_AsLongLongAndOverflow(value, &overflow);
  return !overflow && (b->bits == 64 || (b->bits == 32 ? *word == (int32_t)*word : *word == (*word & 1)));
}

static bool take_arguments(attempt *a, object *arguments, int64_t *scalars) {
  if (PyTuple_Size(arguments) != plan.argument_count) return false;
  for (int i = 0; i < plan.argument_count; i++) {
    object *value = PyTuple_GetItem(arguments, i);
    bool is_tensor = plan.buffers[i].rank >= 0;
    a->handles[i] = is_tensor ? value : NULL;
    if (!(is_tensor ? is_usual_tensor(a->q, value)
                    : describe_scalar(a->q, value, &plan.buffers[i], &scalars[i], &a->call.tensors[i])))
      return false;
  }
  return true;
}

static bool take_result(attempt *a, int number, object *value) {
  int index = plan.argument_count + number;
  a->call.tensors[index].rank = FGC_ABSENT;
  a->handles[index] = NULL;
  if (value == a->q->none) return true;
  Py_IncRef(a->handles[index] = a->results[number] = value);
  return is_usual_tensor(a->q, value);
}

static bool take_results(attempt *a, object *out, int count) {
  const quick_call *q = a->q;
  bool is_list = is_instance(out, q->list), taken = count == 1 || out == q->none;
  if (!is_list && !is_instance(out, q->tuple)) {
    for (int i = 0; taken && i < count; i++) taken = take_result(a, i, out);
    return taken;
  }
  object *given = is_list ? PyList_AsTuple(out) : (Py_IncRef(out), out);
  if (!given) return a->outcome = RAISED, false;
  taken = PyTuple_Size(given) == count;
  for (int i = 0; taken && i < count; i++) taken = take_result(a, i, PyTuple_GetItem(given, i));
  Py_DecRef(given);
  return taken;
}

/* Describes the tensors of `handles`, and sets the stream. */
static bool describe(const quick_call *q, fgc_call *call, void **handles) {
  int doubt = describe_handles(&(fgc_exchange){q->framework, call, handles});
  if (doubt < 0) PyErr_Clear();
  return doubt == 0;
}

/* Null after an exception. */
static object *allocate(attempt *a, const int64_t *shape, int rank, int number) {
  object *sizes = PyTuple_New(rank), *device = PyLong_FromLongLong(a->call.device), *tensor = NULL;
  bool made = sizes && device;
  for (int axis = 0; made && axis < rank; axis++) {
    object *size = PyLong_FromLongLong(shape[axis]);
    made = size && !PyTuple_SetItem(sizes, axis, size);
  }
  object *given[] = {sizes, PyTuple_GetItem(a->q->dtypes, number), device};
  if (made) tensor = PyObject_Vectorcall(a->q->empty, given, 1, a->q->empty_keywords);
  Py_DecRef(sizes), Py_DecRef(device);
  if (!tensor) a->outcome = RAISED;
  return tensor;
}

static bool allocate_results(attempt *a, int count) {
  const int64_t *shape = a->call.result_shapes;
  for (int i = 0; i < plan.argument_count; i++) a->handles[i] = NULL;
  for (int i = 0; i < count; shape += plan.buffers[plan.argument_count + i++].rank) {
    int index = plan.argument_count + i;
    if (!a->results[i] && !(a->results[i] = allocate(a, shape, plan.buffers[index].rank, i))) return false;
    if (!is_instance(a->handles[index] = a->results[i], a->q->tensor) && !is_usual_tensor(a->q, a->results[i]))
      return false;
  }
  return describe(a->q, &a->call, a->handles);
}

static bool allocate_workspace(attempt *a, int count) {
  fgc_tensor t;
  if (a->workspace || !(a->workspace = allocate(a, &a->call.workspace_needed, 1, count))) return false;
  if (!is_instance(a->workspace, a->q->tensor)) return false;
  if (!describe(a->q, &(fgc_call){.tensors = &t, .count = 1}, (void **)&a->workspace)) return false;
  a->call.workspace = (char *)t.data + t.byte_offset;
  a->call.workspace_bytes = a->call.workspace_needed;
  return true;
}

/* Null if Python has yet to choose. */
static entry *chosen_entry(attempt *a) {
  quick_call *q = a->q;
  object *key = PyLong_FromLongLong(a->call.wanted << DEVICE_BITS | a->call.device);
  if (!key) return a->outcome = RAISED, NULL;
  object *address = PyDict_GetItem(q->entries, key);
  Py_DecRef(key);
  if (!address) return NULL;
  q->wanted = a->call.variant = a->call.wanted, q->device = a->call.device;
  return q->run = (entry *)PyLong_AsVoidPtr(address);
}

static void report(attempt *a, object *callback, const void *bytes, ptrdiff_t count) {
  object *given = PyBytes_FromStringAndSize(bytes, count);
  object *answer = given ? PyObject_Vectorcall(callback, &given, 1, NULL) : NULL;
  Py_DecRef(given), Py_DecRef(answer);
  if (!answer) a->outcome = RAISED;
}

/* Supplies what the entry asks for, until it launches. */
static void launch(attempt *a, int results) {
  fgc_call *call = &a->call;
  entry *run = a->q->run;
  call->variant = call->tensors[first_tensor()].device_id == a->q->device ? a->q->wanted : FGC_NO_VARIANT;
  for (bool supplied = true; supplied;) {
    void *thread = PyEval_SaveThread(); /* a launch blocks while the GPU's queue is full */
    fgc_status status = run(call);
    PyEval_RestoreThread(thread);
    if (status == FGC_OK) a->outcome = DONE;
    if (status == FGC_OK && call->copies) report(a, a->q->warn, call->copied, plan.tensor_count);
    if (status == FGC_DRIVER_ERROR) report(a, a->q->fail, call->message, __builtin_strlen(call->message));
    supplied = status == FGC_NEED_RESULTS     ? allocate_results(a, results)
               : status == FGC_NEED_WORKSPACE ? allocate_workspace(a, results)
                                              : status == FGC_OTHER_VARIANT && (run = chosen_entry(a));
  }
}

/* Takes the references to `results`, unless it fails. */
static object *returned(object **results, int count) {
  object *all = count == 1 ? results[0] : PyTuple_New(count);
  for (int i = 0; all && i < count; results[i++] = NULL)
    if (count > 1) PyTuple_SetItem(all, i, results[i]);
  return all;
}

/* A METH_FASTCALL function of the arguments' tuple and `out`. It gives None, with nothing launched, for a call
 * that is not the usual kind. `self` is a tuple that starts with the address of a `quick_call`. */
FGC_EXPORT object *fgc_call_from_python(object *self, object *const *given, ptrdiff_t unused) {
  int count = plan.tensor_count - plan.argument_count;
  fgc_tensor tensors[plan.tensor_count];
  int64_t scalars[plan.tensor_count], shapes[plan.total_rank + 1];
  uint8_t copied[plan.tensor_count];
  void *handles[plan.tensor_count];
  object *results[count + 1], *answer = NULL;
  for (int i = 0; i < count; i++) results[i] = NULL;
  attempt a = {
      .q = PyLong_AsVoidPtr(PyTuple_GetItem(self, 0)),
      .call = {.tensors = tensors, .count = plan.tensor_count, .result_shapes = shapes, .copied = copied},
      .handles = handles,
      .results = results,
  };
  if (take_arguments(&a, given[0], scalars) && take_results(&a, given[1], count) &&
      describe(a.q, &a.call, handles) && tensors[first_tensor()].rank != FGC_ABSENT)
    launch(&a, count);
  if (a.outcome == DONE) answer = returned(results, count);
  if (a.outcome == UNUSUAL) Py_IncRef(answer = a.q->none);
  for (int i = 0; i < count; i++) Py_DecRef(results[i]);
  Py_DecRef(a.workspace);
  return answer;
}
