// The team of common/team.h as half a warp, and its runner.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/launchers.h"

namespace rsfast::cuda {

constexpr int kThreads = 128;

__device__ __forceinline__ Index thread_index() {
  return Index(blockIdx.x) * kThreads + threadIdx.x;
}

// Calls body(pointer) with the tensor's data in its own type.
template <class Body>
__device__ __forceinline__ void with_data(const Tensor& tensor, Body body) {
  if (tensor.dtype == DType::kFloat32) {
    body(tensor.as<float>());
  } else if (tensor.dtype == DType::kBFloat16) {
    body(tensor.as<__nv_bfloat16>());
  } else {
    body(tensor.as<__half>());
  }
}

struct Team {
  static constexpr int kSize = 16;
  using F = float;
  using Int = int32_t;

  static RSFAST_TEAM float lanes() { return float(own_lane()); }
  template <class Body>
  static RSFAST_TEAM void each_lane(Body&& body) {
    body(own_lane());
  }
  static RSFAST_TEAM float own(float v, int) { return v; }
  static RSFAST_TEAM void set(float& v, int, float value) { v = value; }
  static RSFAST_TEAM bool leads() { return own_lane() == 0; }

  static RSFAST_TEAM float lane(float v, int index) {
    return __shfl_sync(members(), v, index, kSize);
  }
  static RSFAST_TEAM float sum(float v) {
    RSFAST_UNROLL for (int gap = kSize / 2; gap; gap /= 2) v += __shfl_xor_sync(members(), v, gap);
    return v;
  }
  static RSFAST_TEAM float largest(float v) {
    RSFAST_UNROLL for (int gap = kSize / 2; gap; gap /= 2) {
      v = fmaxf(v, __shfl_xor_sync(members(), v, gap));
    }
    return v;
  }
  static RSFAST_TEAM unsigned lanes_above(float v, float limit) {
    return (__ballot_sync(members(), v > limit) & members()) >> (threadIdx.x & kSize);
  }

  static RSFAST_TEAM int32_t to_int(float v) { return int32_t(v); }
  static RSFAST_TEAM float to_float(int32_t v) { return float(v); }
  static RSFAST_TEAM void gather_square(const int32_t* words, int32_t index, int right, int below,
                                        int32_t (&corners)[4]) {
    RSFAST_UNROLL for (int i = 0; i < 4; ++i) corners[i] =
        words[index + i % 2 * right + i / 2 * below];
  }

  static RSFAST_TEAM float element(const Tensor& tensor, Index at) {
    float value;
    with_data(tensor, [&](auto* data) { value = float(data[at]); });
    return value;
  }
  static RSFAST_TEAM float load(const Tensor& tensor, Index at, Index count) {
    return own_lane() < count ? element(tensor, at + own_lane()) : 0.f;
  }
  static RSFAST_TEAM void store(const Tensor& tensor, Index at, float v, Index count) {
    if (own_lane() < count) with_data(tensor, [&](auto* data) { data[at + own_lane()] = v; });
  }
  template <int Bands>
  static RSFAST_TEAM void store_pixels(const Tensor& tensor, Index at, Index step,
                                       float (&bands)[Bands], Index band_count, Index count) {
    RSFAST_UNROLL for (int band = 0; band < Bands; ++band) {
      if (own_lane() >= count || band >= band_count) continue;
      with_data(tensor, [&](auto* data) { data[at + own_lane() * step + band] = bands[band]; });
    }
  }

  static RSFAST_TEAM void prefetch(const int32_t*, int, int) {}  // other warps hide the wait

  static RSFAST_TEAM void add(Counter* counter, Counter n) { atomicAdd(counter, n); }
  static RSFAST_TEAM void raise(Counter* maximum, Counter n) { atomicMax(maximum, n); }

 private:
  static RSFAST_TEAM int own_lane() { return threadIdx.x % kSize; }
  static RSFAST_TEAM unsigned members() { return 0xffffu << (threadIdx.x & kSize); }
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Python has made the device current. Setting it again binds its context to a new thread.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), Index threads, Stream stream, Arguments... arguments) {
  if (threads == 0) return;
  check(cudaSetDevice(stream.device));
  const unsigned blocks = unsigned((threads + kThreads - 1) / kThreads);
  kernel<<<blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  check(cudaGetLastError());
}

template <class Pass>
__global__ void __launch_bounds__(kThreads)
    pass_kernel(const __grid_constant__ Pass pass, Index tasks) {
  const Index task = thread_index() / Team::kSize;
  if (task < tasks) pass.template run<Team>(task);
}

struct Runner {
  Stream stream;

  template <class Pass>
  void run(const Pass& pass, Index tasks, Index) const {
    launch(pass_kernel<Pass>, tasks * Team::kSize, stream, pass, tasks);
  }
};

}  // namespace rsfast::cuda
