// SiLU and its gradient, for results that are stored as T. They bound the speed of the kernels that
// use them, so AVX-512 has a form of its own, with a third of the instructions.
#pragma once

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

template <class T>
RSFAST_INLINE Vec sigmoid_for(Vec t) {
#if defined(__AVX512F__)
  const Vec z = t * -kLog2E, f = _mm512_reduce_ps(z, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  if constexpr (std::is_same_v<T, BFloat16>) {  // to 1.5e-4, a twenty-fifth of its rounding error
    const Vec p = ((f * 0.0770679509f + 0.227644002f) * f + 0.695117009f) * f + 1.f;
    return _mm512_rcp14_ps(1.f + _mm512_scalef_ps(p, z));
  } else {
    Vec p = (f * 0.00186713967f + 0.00901700998f) * f + 0.0557999277f;
    p = ((p * f + 0.240164446f) * f + 0.693151312f) * f + 1.f;
    return 1.f / (1.f + _mm512_scalef_ps(p, z));
  }
#else
  return sigmoid(t);
#endif
}

template <class T>
RSFAST_INLINE Vec silu(Vec t) {
  return t * sigmoid_for<T>(t);
}

// The gradient at the input t, from that at the output.
template <class T>
RSFAST_INLINE Vec through_silu(Vec dy, Vec t) {
  const Vec s = sigmoid_for<T>(t);
  return dy * s * (1.f + t * (1.f - s));
}

}  // namespace rsfast::RSFAST_ISA
