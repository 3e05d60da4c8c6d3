// Matrix products on 32-bit words. A word is one float32, or two bfloat16 that are neighbours in
// the sum, which is how AVX512-BF16 multiplies them.
#pragma once

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

typedef uint32_t Word __attribute__((aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));

template <class T>
constexpr int kPerWord = 4 / sizeof(T);

RSFAST_INLINE Words& words_at(Word* p) { return *reinterpret_cast<Words*>(p); }
RSFAST_INLINE Words words_at(const Word* p) { return *reinterpret_cast<const Words*>(p); }

// The bits of up to `count` elements, then zeros.
template <class T>
RSFAST_INLINE Words load_words(const T* p, Index count) {
  if (count >= kLanes * kPerWord<T>) return *reinterpret_cast<const Words*>(p);
#if defined(__AVX512F__)
  return Words(_mm512_maskz_loadu_epi16((1u << (count * sizeof(T) / 2)) - 1, p));
#else
  if constexpr (kPerWord<T> == 1) return Words(load(p, count));
  Words words = {};
  std::memcpy(&words, p, count * sizeof(T));
  return words;
#endif
}

// Lane by lane, the words of two vectors of bfloat16 values.
RSFAST_INLINE Words pair_up(Vec first, Vec second) { return Words(first) >> 16 | Words(second); }

RSFAST_INLINE Vec multiply_add(Vec sum, Words a, Words b, float) { return sum + Vec(a) * Vec(b); }

RSFAST_INLINE Vec multiply_add(Vec sum, Words a, Words b, BFloat16) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
  return sum + Vec(a << 16) * Vec(b << 16) + Vec(a & 0xffff0000) * Vec(b & 0xffff0000);
#endif
}

// sums (Height x Vectors) += a (Height x depth) b (depth x Vectors), where b is dense.
template <class T, int RowStride, int DepthStride, int Height, int Vectors>
RSFAST_INLINE void accumulate(Vec (&sums)[Height][Vectors], const Word* a, const Word* b,
                              Index depth) {
  const Word* const end = b + depth * Vectors * kLanes;
  do {
    Words right[Vectors];
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = words_at(b + v * kLanes);
    RSFAST_UNROLL for (int r = 0; r < Height; ++r) {
      const Words left = Words{} + a[r * RowStride];
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = multiply_add(sums[r][v], left, right[v], T{});
      }
    }
    a += DepthStride;
  } while ((b += Vectors * kLanes) != end);
}

}  // namespace rsfast::RSFAST_ISA
