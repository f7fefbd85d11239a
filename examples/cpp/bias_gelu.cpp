// Runs the kernel of examples/bias_gelu.mlir, y = gelu(x wᵀ + b), and checks every element.
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "fgc_bias_gelu.h"

namespace {

constexpr int64_t M = 300, N = 520, K = 136;

using Bf16 = uint16_t;  // the high half of a float

float to_float(Bf16 value) {
  uint32_t bits = uint32_t{value} << 16;
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

// Multiples of 1/16 up to 1/2, which bf16 holds and f32 sums exactly.
std::vector<Bf16> random_values(int64_t count, std::mt19937 &generator) {
  std::vector<Bf16> values(count);
  for (Bf16 &value : values) {
    float number = std::uniform_int_distribution(-8, 8)(generator) / 16.0f;
    uint32_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    value = bits >> 16;
  }
  return values;
}

[[noreturn]] void fail(const char *message) {
  std::fprintf(stderr, "error: %s\n", message);
  std::exit(EXIT_FAILURE);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

void check(const fgc_api_status &status) {
  if (status.code != FGC_API_OK) fail(status.message);
}

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) {
    if (bytes) check(cudaMalloc(&data_, bytes));
  }
  DeviceMemory(const std::vector<Bf16> &values, cudaStream_t stream)
      : DeviceMemory(values.size() * sizeof(Bf16)) {
    size_t bytes = values.size() * sizeof(Bf16);
    check(cudaMemcpyAsync(data_, values.data(), bytes, cudaMemcpyHostToDevice, stream));
  }
  DeviceMemory(const DeviceMemory &) = delete;
  DeviceMemory &operator=(const DeviceMemory &) = delete;
  ~DeviceMemory() { cudaFree(data_); }

  void *data() const { return data_; }

 private:
  void *data_ = nullptr;
};

std::vector<Bf16> bias_gelu(const std::vector<Bf16> &x, const std::vector<Bf16> &w,
                            const std::vector<Bf16> &b) {
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  std::vector<Bf16> y(M * N, 0xFFFF);  // NaN, so that an element which is not written shows
  DeviceMemory device_x(x, stream), device_w(w, stream), device_b(b, stream), device_y(y, stream);

  fgc_bias_gelu_arguments arguments = {};
  arguments.size_M = M;
  arguments.size_N = N;
  arguments.size_K = K;
  arguments.arg_x = {device_x.data(), 0, {K, 1}};  // the data, an offset and the strides
  arguments.arg_w = {device_w.data(), 0, {K, 1}};
  arguments.arg_b = {device_b.data(), 0, {1}};
  arguments.result_0 = {device_y.data(), 0, {N, 1}};

  int64_t bytes;
  check(fgc_bias_gelu_workspace_size(&arguments, &bytes));
  DeviceMemory workspace(bytes);
  check(fgc_bias_gelu_launch(&arguments, workspace.data(), bytes, stream));

  check(cudaMemcpyAsync(y.data(), device_y.data(), y.size() * sizeof(Bf16), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
  return y;
}

double gelu(double z) { return z / 2 * (1 + std::tanh(0.7978845608028654 * (z + 0.044715 * z * z * z))); }

}  // namespace

int main() {
  std::mt19937 generator(0);
  std::vector<Bf16> x = random_values(M * K, generator), w = random_values(N * K, generator);
  std::vector<Bf16> b = random_values(N, generator);
  std::vector<Bf16> y = bias_gelu(x, w, b);

  long wrong = 0;
  for (long m = 0; m < M; m++) {
    for (long n = 0; n < N; n++) {
      double z = to_float(b[n]);
      for (long k = 0; k < K; k++) z += to_float(x[m * K + k]) * to_float(w[n * K + k]);
      double expected = gelu(z), got = to_float(y[m * N + n]);
      // One step of bf16, and room for the approximate tanh of --fast-math.
      if (std::abs(got - expected) <= std::abs(expected) / 128 + std::abs(z) / 2048) continue;
      if (wrong++ < 10) std::fprintf(stderr, "y[%ld, %ld] is %g, and should be %g\n", m, n, got, expected);
    }
  }
  std::printf("%ld of %zu elements are wrong\n", wrong, y.size());
  return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
