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

enum class DType { kFloat32, kBFloat16, kFloat16, kInt64 };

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

}  // namespace rsfast
