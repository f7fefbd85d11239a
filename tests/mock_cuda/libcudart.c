/* A stand-in for the CUDA runtime under CUTLASS's host code. It records tensor maps and the last launch. */
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, CLUSTER_DIMENSION = 4, PACKED_4_BITS = 13, MAP_MARK = 0x70614d };

typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} attribute;

typedef struct {
  unsigned grid[3], block[3];
  size_t shared;
  int64_t stream;
  attribute *attributes;
  unsigned count;
} config;

/* Each map is its address, type, rank, five sizes and four strides. */
int64_t maps[64][12], map_count, refused_maps;
/* The grid, the cluster, the threads, the shared bytes and their limit, the stream, and a count. */
int64_t launched[11];
char parameter[8192], symbol[512] __attribute__((aligned(128)));

/* The map itself gets the address, a word in which the map's bit 85 is set, and a mark. */
static int encode(void *map, int type, uint32_t rank, uint64_t address, const uint64_t *shape,
                  const uint64_t *strides, const uint32_t *box) {
  int64_t *record = memset(maps[map_count++ % 64], 0, sizeof *maps);
  int valid = (uintptr_t)map % 64 == 0 && address && address % 16 == 0 && rank >= 1 && rank <= 5;
  valid &= type != PACKED_4_BITS || shape[0] % 2 == 0;
  record[0] = address, record[1] = type, record[2] = rank;
  for (uint32_t d = 0; valid && d < rank; d++) {
    valid &= shape[d] >= 1 && shape[d] <= 1ull << 32 && box[d] >= 1 && box[d] <= 256;
    record[3 + d] = shape[d];
    if (d) record[7 + d] = strides[d - 1], valid &= strides[d - 1] % 16 == 0 && strides[d - 1] < 1ull << 40;
  }
  memset(map, 0, 128);
  ((uint64_t *)map)[0] = address, ((uint64_t *)map)[1] = 1 << 21 | 1, ((uint64_t *)map)[2] = MAP_MARK;
  refused_maps += !valid;
  return valid ? 0 : INVALID_VALUE;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags,
                                     int *found) {
  return *function = encode, *found = strcmp(name, "cuTensorMapEncodeTiled");
}

int cudaFuncSetAttribute(void *kernel, int which, int value) {
  if (which == 8) launched[8] = value;
  return 0;
}

int cudaLaunchKernelExC(const config *c, void *kernel, void **parameters) {
  for (int d = 0; d < 3; d++) launched[d] = c->grid[d], launched[3 + d] = 1;
  for (attribute *each = c->attributes; each < c->attributes + c->count; each++)
    for (int d = 0; each->id == CLUSTER_DIMENSION && d < 3; d++) launched[3 + d] = each->value[d];
  launched[6] = c->block[0], launched[7] = c->shared, launched[9] = c->stream, launched[10]++;
  memcpy(parameter, parameters[0], sizeof parameter); /* past the parameter lies more of the caller's stack */
  return 0;
}

int cudaGetSymbolAddress(void **address) { return *address = symbol, 0; }
const char *cudaGetErrorString() { return "error"; }

#define IGNORED(name) \
  int64_t name() { return 0; }
IGNORED(cudaGetLastError)
IGNORED(__cudaGetKernel)
IGNORED(__cudaLaunchKernel)
IGNORED(__cudaPopCallConfiguration)
IGNORED(__cudaPushCallConfiguration)
IGNORED(__cudaRegisterFatBinary)
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaRegisterFunction)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaUnregisterFatBinary)
