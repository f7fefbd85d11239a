/* The mock driver, with what cuda-bindings needs to time kernels: memory, graphs and a clock of its own.
 *
 * A kernel's name is kernel_BEHAVIOUR_MICROSECONDS. It multiplies its first two tensor maps, which hold
 * K-major bf16, into the third. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define cuLaunchKernelEx checked_launch
#define cuDeviceGetAttribute basic_attribute
#define cuPointerGetAttribute basic_pointer_attribute
#include "libcuda.c"
#undef cuPointerGetAttribute
#undef cuLaunchKernelEx
#undef cuDeviceGetAttribute

enum { OUT_OF_MEMORY = 2, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, SMALL_ROWS = 400 };

typedef struct {
  double microseconds;
  int hangs;
} graph;

static graph *captured;
static double now;
static int ruined;

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
  char newer[128];
  if (version >= 12080 && !strcmp(name, "cuEventElapsedTime")) return *found = NULL, 0; /* as before 12.8 */
  snprintf(newer, sizeof newer, "%s_v2", name);
  void *self = dlopen("libcuda.so.1", RTLD_NOW);
  if (!(*found = dlsym(self, newer))) *found = dlsym(self, name);
  return *found ? 0 : NOT_FOUND;
}

int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Mock %d", device), 0; }

int cuDeviceGetAttribute(int *value, int which, int device) {
  static const int figures[] = {[13] = 1980000, [36] = 2619000, [37] = 5120, [38] = 50 << 20};
  return which <= 38 && figures[which] ? (*value = figures[which], 0) : basic_attribute(value, which, device);
}

static int usable(void) { return fault_of(contexts[depth]) ?: ruined ? ILLEGAL_ADDRESS : 0; }
static int uncaptured(void) { return captured ? CAPTURE_UNSUPPORTED : usable(); }

int cuMemAlloc(void **memory, size_t size) {
  return size >> 32 || posix_memalign(memory, 512, size) ? OUT_OF_MEMORY : uncaptured();
}
int free_count;
int cuMemFree(void *memory) { return free_count++, free(memory), uncaptured(); }

/* After a reset, every address belongs to some new allocation. */
int cuPointerGetAttribute(int64_t *value, int which, int64_t address) {
  return which == 7 ? (*value = address + resets[0], 0) : basic_pointer_attribute(value, which, address);
}
int cuMemcpyHtoD(void *to, void *from, size_t size) { return memcpy(to, from, size), uncaptured(); }
int cuMemcpyDtoH(void *to, void *from, size_t size) { return memcpy(to, from, size), uncaptured(); }
int cuMemsetD8(void *to, unsigned char byte, size_t size) { return memset(to, byte, size), uncaptured(); }
int cuCtxSynchronize(void) { return uncaptured(); }
int cuStreamSynchronize(void *stream) { return uncaptured(); }
int cuStreamCreate(intptr_t *stream, unsigned flags) { return *stream = 77, usable(); }
int cuStreamDestroy(void *stream) { return usable(); }

int cuStreamBeginCapture(void *stream, int mode) { return captured = calloc(1, sizeof(graph)), usable(); }
int cuStreamEndCapture(void *stream, graph **g) { return *g = captured, captured = NULL, usable(); }
int cuGraphInstantiateWithFlags(graph **replay, graph *g, uint64_t flags) {
  return *replay = memcpy(malloc(sizeof *g), g, sizeof *g), usable();
}
int cuGraphExecDestroy(graph *replay) { return free(replay), usable(); }
int cuGraphDestroy(graph *g) { return free(g), usable(); }
int cuGraphLaunch(graph *replay, void *stream) {
  while (replay->hangs) pause();
  return now += replay->microseconds, uncaptured();
}

int cuEventCreate(double **event, unsigned flags) { return *event = malloc(sizeof(double)), usable(); }
int cuEventDestroy(double *event) { return free(event), usable(); }
int cuEventRecord(double *event, void *stream) { return *event = now, usable(); }
int cuEventSynchronize(double *event) { return usable(); }
int cuEventElapsedTime(float *ms, double *start, double *end) { return *ms = (*end - *start) / 1e3, usable(); }

static uint16_t *row(const int64_t *map, int64_t i) { return (uint16_t *)(map[0] + i * map[9]); }

static float widened(uint16_t half) {
  union { uint32_t bits; float value; } word = {(uint32_t)half << 16};
  return word.value;
}

static void multiply(const int64_t *a, const int64_t *b, const int64_t *y, int64_t rows) {
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < b[5]; j++) {
      union { float value; uint32_t bits; } sum = {0};
      for (int64_t k = 0; k < a[4]; k++) sum.value += widened(row(a, i)[k]) * widened(row(b, j)[k]);
      row(y, i)[j] = (sum.bits + 0x7FFF + (sum.bits >> 16 & 1)) >> 16;
    }
}

int cuLaunchKernelEx(const config *c, function *f, void **parameters, void **extra) {
  char behaviour[32];
  int microseconds, status = (recording = 0, checked_launch(c, f, parameters, extra));
  if (status || sscanf(f->name, "kernel_%[a-z]_%d", behaviour, &microseconds) != 2) return INVALID_VALUE;
#define IS(name) !strcmp(behaviour, name)
  if (captured) {
    captured->microseconds += microseconds;
    captured->hangs |= IS("racy");
    return c->stream == (void *)77 ? 0 : CAPTURE_UNSUPPORTED;
  }
  const int64_t *words = parameters[0], rows = words[5];
  if (IS("copy")) return copy(words);
  while (IS("hangs")) pause();
  if (IS("crashes")) _exit(1);
  ruined |= IS("faults");
  multiply(words, words + 16, words + 32, IS("stops") && rows > SMALL_ROWS ? rows - 1 : rows);
  if (IS("wrong")) row(words + 32, 0)[0] += 0x100;
  return 0;
}
