// One vector type and its loads, stores and shuffles. Every file in cpu/ is compiled once per
// instruction set, into the namespace RSFAST_ISA. Those files keep to their own types: a standard
// container would be shared between the builds, and the linker might keep the AVX-512 copy.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <cstring>
#include <utility>

#include "common/team.h"

namespace rsfast::RSFAST_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t BitsVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t ShortVec __attribute__((vector_size(2 * kLanes), aligned(2)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
RSFAST_INLINE void with_element_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step = kLanes) { return divide_up(n, step) * step; }

RSFAST_INLINE Vec splat(float value) { return filled<Vec>(value); }

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
RSFAST_INLINE IntVec lane_numbers(std::integer_sequence<int, Lane...>) {
  return IntVec{Lane...};
}

// `v` with the lanes from `count` on set to zero.
RSFAST_INLINE Vec first_lanes(Vec v, Index count) {
  return lane_numbers(Lanes{}) < int32_t(lesser(count, kLanes)) ? v : Vec{};
}

// ---- 16-bit floats, rounding to nearest even

RSFAST_INLINE BitsVec widen(ShortVec v) {
#if defined(__AVX512F__)
  return BitsVec(_mm512_cvtepu16_epi32(__m256i(v)));
#elif defined(__AVX2__)
  return BitsVec(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, BitsVec);
#endif
}

RSFAST_INLINE ShortVec narrow(BitsVec v) {
#if defined(__AVX512F__)
  return ShortVec(_mm512_cvtepi32_epi16(__m512i(v)));
#elif defined(__AVX2__)
  return ShortVec(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                   _mm256_extracti128_si256(__m256i(v), 1)));
#else
  return __builtin_convertvector(v, ShortVec);
#endif
}

RSFAST_INLINE Vec decode(ShortVec v, BFloat16) { return Vec(widen(v) << 16); }

RSFAST_INLINE ShortVec encode(Vec v, BFloat16) {
#if defined(__AVX512BF16__)
  return ShortVec(_mm512_cvtneps_pbh(v));  // values under 2^-126 become 0
#else
  const BitsVec bits = BitsVec(v), rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(v == v ? rounded : BitsVec{} + 0x7fc0);
#endif
}

RSFAST_INLINE Vec decode(ShortVec v, Float16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(v));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(v));
#else
  const BitsVec bits = widen(v), magnitude = (bits & 0x7fff) << 13;
  const BitsVec subnormal = BitsVec(Vec(magnitude + (113u << 23)) - 0x1p-14f);
  const BitsVec finite = IntVec(magnitude) < (1 << 23) ? subnormal : magnitude + (112u << 23);
  const BitsVec value = IntVec(magnitude) >= (31 << 23) ? magnitude | (255u << 23) : finite;
  return Vec(value | (bits & 0x8000) << 16);
#endif
}

RSFAST_INLINE ShortVec encode(Vec v, Float16) {
#if defined(__AVX512F__)
  return ShortVec(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return ShortVec(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec size = absolute(v);
  const BitsVec bits = BitsVec(size);
  const BitsVec normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const BitsVec subnormal = BitsVec(size + 0.5f) & 0x7ff;  // 0.5's ulp is the subnormal step
  const BitsVec finite = size < 0x1p-14f ? subnormal : normal;
  const BitsVec beyond = v == v ? BitsVec{} + 0x7c00 : BitsVec{} + 0x7e00;
  return narrow((size < 65536.f ? finite : beyond) | (BitsVec(v) >> 16 & 0x8000));
#endif
}

// ---- Loads and stores. With a `count`, only that many elements are touched; other lanes read 0.

RSFAST_INLINE Vec load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
RSFAST_INLINE void store(float* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }
RSFAST_INLINE void add_to(float* p, Vec v) { store(p, load(p) + v); }

template <class T>
RSFAST_INLINE Vec load(const T* p) {
  return decode(*reinterpret_cast<const ShortVec*>(p), T{});
}
template <class T>
RSFAST_INLINE void store(T* p, Vec v) {
  *reinterpret_cast<ShortVec*>(p) = encode(v, T{});
}

template <class T>
RSFAST_INLINE Vec load(const T* p, Index count) {
  if (count >= kLanes) return load(p);
#if defined(__AVX512F__)
  const __mmask16 mask = __mmask16((1u << count) - 1);
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, p);
  } else {
    return decode(ShortVec(_mm256_maskz_loadu_epi16(mask, p)), T{});
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(p, __m256i(lane_numbers(Lanes{}) < int32_t(count)));
  }
#endif
  T padded[kLanes] = {};
  RSFAST_UNROLL for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) padded[i] = p[i];
  }
  return load(padded);
#endif
}

template <class T>
RSFAST_INLINE void store(T* p, Vec v, Index count) {
  if (count >= kLanes) return store(p, v);
#if defined(__AVX512F__)
  const __mmask16 mask = __mmask16((1u << count) - 1);
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(p, mask, v);
  } else {
    _mm256_mask_storeu_epi16(p, mask, __m256i(encode(v, T{})));
  }
#else
  T padded[kLanes];
  store(padded, v);
  RSFAST_UNROLL for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) p[i] = padded[i];
  }
#endif
}

// Stores past the caches, where a vector fills a cache line and so need not read it first. Other
// threads see such stores after finish_streaming().
template <class T>
RSFAST_INLINE void stream(T* p, Vec v, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    if (count >= kLanes && reinterpret_cast<uintptr_t>(p) % 64 == 0) return _mm512_stream_ps(p, v);
  }
#endif
  store(p, v, count);
}

RSFAST_INLINE void finish_streaming() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

// ---- Across lanes

#if defined(__clang__)
#define RSFAST_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define RSFAST_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, IntVec{__VA_ARGS__})
#endif

// Seen as a matrix of two rows, swaps the off-diagonal blocks of `Block` lanes.
template <int Block, int... Lane>
RSFAST_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec first = RSFAST_SHUFFLE(a, b, (Lane & Block ? kLanes + Lane - Block : Lane)...);
  b = RSFAST_SHUFFLE(a, b, (Lane & Block ? kLanes + Lane : Lane + Block)...);
  a = first;
}

// Every Step-th lane from the first, then from the second, and so on.
template <int Step, int... Lane>
RSFAST_INLINE Vec deal(Vec v, std::integer_sequence<int, Lane...>) {
  return RSFAST_SHUFFLE(v, v, (Lane * Step % kLanes + Lane * Step / kLanes)...);
}

// Transposes each square of Rows x Rows elements in `rows`, where an element is `Width` lanes.
template <int Width = 1, int Rows, int Block = Rows / 2>
RSFAST_INLINE void transpose(Vec (&rows)[Rows]) {
  if constexpr (Block > 0) {
    RSFAST_UNROLL for (int i = 0; i < Rows; ++i) {
      if (!(i & Block)) swap_blocks<Block * Width>(rows[i], rows[i + Block], Lanes{});
    }
    transpose<Width, Rows, Block / 2>(rows);
  }
}

// Four vectors a, b, c, d become a0 b0 c0 d0 a1 b1 ..., and back.
RSFAST_INLINE void interleave(Vec (&v)[4]) {
  RSFAST_UNROLL for (Vec& row : v) row = deal<kLanes / 4>(row, Lanes{});
  transpose(v);
}
RSFAST_INLINE void deinterleave(Vec (&v)[4]) {
  transpose(v);
  RSFAST_UNROLL for (Vec& row : v) row = deal<4>(row, Lanes{});
}

// Element i of the result is the sum of rows[i]'s elements, which are `Width` lanes each.
// Overwrites the kLanes / Width rows.
template <int Width, int Block = kLanes / 2>
RSFAST_INLINE Vec sum_each(Vec* rows) {
  if constexpr (Block >= Width) {
    RSFAST_UNROLL for (int i = 0; i < Block / Width; ++i) {
      Vec a = rows[i], b = rows[i + Block / Width];
      swap_blocks<Block>(a, b, Lanes{});
      rows[i] = a + b;
    }
    return sum_each<Width, Block / 2>(rows);
  }
  return rows[0];
}

// The sum of v's elements, in every element.
template <int Width, int Block = kLanes / 2>
RSFAST_INLINE Vec fold_lanes(Vec v) {
  if constexpr (Block >= Width) {
    Vec other = v;
    swap_blocks<Block>(v, other, Lanes{});
    return fold_lanes<Width, Block / 2>(v + other);
  }
  return v;
}

RSFAST_INLINE float sum_lanes(Vec v) { return fold_lanes<1>(v)[0]; }

// The largest lane, in every lane.
template <int Block = kLanes / 2>
RSFAST_INLINE Vec largest_lane(Vec v) {
  Vec other = v;
  swap_blocks<Block>(v, other, Lanes{});
  if constexpr (Block > 1) {
    return largest_lane<Block / 2>(at_least(v, other));
  } else {
    return at_least(v, other);
  }
}

// ---- Whole arrays of float

RSFAST_INLINE float dot(const float* a, const float* b, Index count) {
  Vec total = {};
  for (Index i = 0; i < count; i += kLanes)
    total += load(a + i, count - i) * load(b + i, count - i);
  return sum_lanes(total);
}

// to += scale * from
RSFAST_INLINE void add_scaled(float* to, float scale, const float* from, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    store(to + i, load(to + i, count - i) + scale * load(from + i, count - i), count - i);
  }
}

}  // namespace rsfast::RSFAST_ISA
