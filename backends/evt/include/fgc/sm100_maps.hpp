// Has CuTe encode its tensor maps through a workaround for a fault in Blackwell's drivers. It has never run on hardware.
//
// Some drivers set bit 85 of the map of a tensor that has gaps and spans under 128 KiB, and TMA may then fault. The bit
// must be clear for any tensor that small. CUTLASS clears it from 4.3.4 on, and only under drivers up to CUDA 13.1.
#pragma once

#ifdef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#error "include fgc's headers before CUTLASS's, or CuTe's tensor maps lack a workaround that Blackwell needs"
#endif

#include <cstdint>

#include <cutlass/cuda_host_adapter.hpp>

namespace fgc::sm100::driver {

inline int element_bits(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B: case CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B: return 4;
    case CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B: return 6;
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 8;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16: case CU_TENSOR_MAP_DATA_TYPE_FLOAT16: case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 16;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64: case CU_TENSOR_MAP_DATA_TYPE_INT64: case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 64;
    default: return 32;
  }
}

template <class... Rest>
CUresult call_cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                     cuuint64_t const* sizes, cuuint64_t const* strides, Rest... rest) {
  CUresult result = cutlass::call_cuTensorMapEncodeTiled(map, type, rank, address, sizes, strides, rest...);
  uint64_t span = (sizes[0] * element_bits(type) + 7) / 8;
  for (cuuint32_t d = 1; d < rank; d++) span += (sizes[d] - 1) * strides[d - 1];
  if (span < 128 * 1024) map->opaque[85 / 64] &= ~(uint64_t(1) << 85 % 64);
  return result;
}

using cutlass::call_cuTensorMapEncodeIm2col;

}  // namespace fgc::sm100::driver

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) ::fgc::sm100::driver::call_##function
