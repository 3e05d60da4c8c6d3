// What crosses from Python: a pointer, a dtype, sizes and strides. Nothing here links libtorch.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define RSFAST_INLINE __host__ __device__ __forceinline__
#else
#define RSFAST_INLINE inline __attribute__((always_inline))
#endif

namespace rsfast {

using Index = int64_t;

enum class DType { kFloat32, kBFloat16, kFloat16, kInt64, kUInt8 };

struct Tensor {
  void* data = nullptr;  // null for Python's None
  DType dtype = DType::kFloat32;
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {0, 0, 0, 0};  // in elements

  template <class T = float>
  RSFAST_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

template <class T>
struct Three {
  T item[3];
};

template <class T, int Most>
struct Few {
  T item[Most];
  int count;
};

// Of a (B, C, H, W) map whose H and W merge into one stride.
inline Index position_stride(const Tensor& map) { return map.stride[map.size[3] > 1 ? 3 : 2]; }

}  // namespace rsfast
