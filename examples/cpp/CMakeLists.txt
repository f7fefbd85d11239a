# fgc build examples/bias_gelu.mlir -o build/bias_gelu
# cmake -S examples/cpp -B build/cpp -DFGC_KERNEL_DIR=build/bias_gelu
# cmake --build build/cpp && build/cpp/bias_gelu
cmake_minimum_required(VERSION 3.17)
project(bias_gelu LANGUAGES CXX)

set(FGC_KERNEL_DIR "" CACHE PATH "The folder that `fgc build examples/bias_gelu.mlir` wrote")
if(NOT EXISTS "${FGC_KERNEL_DIR}/fgc_bias_gelu.h")
  message(FATAL_ERROR "Set FGC_KERNEL_DIR to the folder that `fgc build examples/bias_gelu.mlir` wrote")
endif()

find_package(CUDAToolkit REQUIRED)

add_library(fgc::bias_gelu SHARED IMPORTED)
set_target_properties(fgc::bias_gelu PROPERTIES
  IMPORTED_LOCATION "${FGC_KERNEL_DIR}/libfgc_bias_gelu.so"
  IMPORTED_NO_SONAME TRUE
  INTERFACE_INCLUDE_DIRECTORIES "${FGC_KERNEL_DIR}")

add_executable(bias_gelu bias_gelu.cpp)
target_compile_features(bias_gelu PRIVATE cxx_std_17)
target_link_libraries(bias_gelu PRIVATE fgc::bias_gelu CUDA::cudart)
