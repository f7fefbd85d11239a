/* The native entry of one compiled variant. */
#ifndef FGC_ENTRY_H
#define FGC_ENTRY_H

#include <stdint.h>

#define FGC_EXPORT __attribute__((visibility("default")))

/* A message's format. It takes the architectures that a library has, a device and its capability. */
#define FGC_WRONG_GPU                                                                            \
  "the kernel needs an %s GPU, got device %d, which is sm_%d: build it on this machine with no " \
  "architecture named, or add this GPU's with --arch"

enum { FGC_CPU = 1, FGC_CUDA = 2, FGC_CUDA_MANAGED = 13 };
enum { FGC_ABSENT = -1, FGC_WORKSPACE_ALIGNMENT = 256 };
enum { FGC_ANY_VARIANT = -1, FGC_NO_VARIANT = -2, FGC_RANK = -3 };

/* Laid out as DLPack's DLTensor. A host scalar is a tensor of rank 0 on the CPU. */
typedef struct {
  void *data;
  int32_t device_type, device_id;
  int32_t rank; /* FGC_ABSENT for a result whose shape the caller asks for */
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape;
  const int64_t *strides; /* in elements; null means row-major */
  uint64_t byte_offset;
} fgc_tensor;

typedef struct {
  /* Given by the caller. */
  fgc_tensor *tensors; /* the arguments, then the results */
  int64_t count;
  void *stream;
  void *workspace;
  int64_t workspace_bytes;
  /* The `wanted` of the calls that this variant was chosen for, or FGC_ANY_VARIANT. Any other call is not
   * launched. FGC_NO_VARIANT launches none, and nor does FGC_RANK, which reports `rank` and the workspace. */
  int64_t variant;
  int64_t swizzle; /* how many clusters' rows of tiles are swept together, or 0 for the schedule's */

  /* Reported by the entry. Any array may be null. */
  int64_t *result_shapes; /* every result's sizes, one after the other */
  uint8_t *copied;        /* set to 1 for each tensor that goes through a temporary */
  int64_t copies;
  int64_t workspace_needed;
  int64_t wanted; /* a 56-bit hash of `sizes` and `layouts`, which decide the call's variant */
  int64_t device;
  char message[1024];
  int64_t *sizes;  /* those that the arguments bind */
  int64_t layouts; /* the bits of variant.py */
  double rank;     /* of the variants that a kernel holds, that with the least should run the call */
} fgc_call;

/* Only FGC_OK and FGC_DRIVER_ERROR can follow a launch. Errors fill `message`. */
typedef enum {
  FGC_OK,
  FGC_NEED_RESULTS,   /* see `result_shapes` and `device` */
  FGC_OTHER_VARIANT,  /* see `wanted` */
  FGC_NEED_WORKSPACE, /* see `workspace_needed` */
  FGC_TYPE_ERROR,
  FGC_VALUE_ERROR,
  FGC_DRIVER_ERROR,
} fgc_status;

/* Checks the call and queues its kernels on the stream. Any thread may call it at any time. */
FGC_EXPORT fgc_status fgc_run(fgc_call *call);

/* A device's compute capability as 10 * major + minor, or 0 if the driver cannot tell. */
FGC_EXPORT int fgc_capability(int device);

/* The variant and its signature, as JSON. */
FGC_EXPORT extern const char fgc_description[];

#endif
