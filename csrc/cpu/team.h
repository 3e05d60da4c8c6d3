// The team of common/team.h as the lanes of a vector, and its runner under OpenMP.
#pragma once

#include "cpu/kernels.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {

struct Team {
  static constexpr int kSize = kLanes;
  using F = Vec;
  using Int = IntVec;

  static RSFAST_INLINE Vec lanes() { return to_float(lane_numbers(Lanes{})); }
  template <class Body>
  static RSFAST_INLINE void each_lane(Body&& body) {
    for (int lane = 0; lane < kLanes; ++lane) body(lane);
  }
  static RSFAST_INLINE float own(Vec v, int lane) { return v[lane]; }
  static RSFAST_INLINE void set(Vec& v, int lane, float value) { v[lane] = value; }
  static RSFAST_INLINE bool leads() { return true; }

  static RSFAST_INLINE float lane(Vec v, int index) { return v[index]; }
  static RSFAST_INLINE float sum(Vec v) { return sum_lanes(v); }
  static RSFAST_INLINE float largest(Vec v) { return largest_lane(v)[0]; }
  static RSFAST_INLINE unsigned lanes_above(Vec v, float limit) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(v, splat(limit), _CMP_GT_OQ);
#elif defined(__AVX2__)
    return unsigned(_mm256_movemask_ps(Vec(v > limit)));
#else
    unsigned mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= unsigned(v[lane] > limit) << lane;
    return mask;
#endif
  }

  static RSFAST_INLINE IntVec to_int(Vec v) { return __builtin_convertvector(v, IntVec); }
  static RSFAST_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }
  static RSFAST_INLINE void gather_square(const int32_t* words, IntVec index, int right, int below,
                                          IntVec (&corners)[4]) {
    asm("" : "+m"(index));  // loads are cheaper than taking lanes out of a register
    const int32_t* at = reinterpret_cast<const int32_t*>(&index);
    RSFAST_UNROLL for (int row = 0; row < 2; ++row, words += below) {
      if (right == 1) {  // neighbours come in one load
        Vec a = pairs_at(words, at, std::make_integer_sequence<int, kLanes / 2>{});
        Vec b = pairs_at(words, at + 2, std::make_integer_sequence<int, kLanes / 2>{});
        corners[2 * row] = IntVec(halves<0>(a, b, Lanes{}));
        corners[2 * row + 1] = IntVec(halves<1>(a, b, Lanes{}));
      } else {
        corners[2 * row] = words_at(words, at, Lanes{});
        corners[2 * row + 1] = words_at(words + right, at, Lanes{});
      }
    }
  }

  static RSFAST_INLINE void prefetch(const int32_t* words, IntVec index, int turn) {
    __builtin_prefetch(words + index[turn & (kLanes - 1)]);
  }

  static RSFAST_INLINE Vec load(const Tensor& tensor, Index at, Index count) {
    Vec v;
    with_element_type(tensor.dtype, [&](auto element) RSFAST_LAMBDA {
      v = RSFAST_ISA::load(tensor.as<decltype(element)>() + at, count);
    });
    return v;
  }
  static RSFAST_INLINE float element(const Tensor& tensor, Index at) {
    return load(tensor, at, 1)[0];
  }
  static RSFAST_INLINE void store(const Tensor& tensor, Index at, Vec v, Index count) {
    with_element_type(tensor.dtype, [&](auto element) RSFAST_LAMBDA {
      RSFAST_ISA::store(tensor.as<decltype(element)>() + at, v, count);
    });
  }

  static RSFAST_INLINE void store_pixels(const Tensor& tensor, Index at, Index, Vec (&rgb)[3],
                                         Index, Index count) {
    const Vec mixed[] = {mix<0>(rgb, Lanes{}), mix<1>(rgb, Lanes{}), mix<2>(rgb, Lanes{})};
    with_element_type(tensor.dtype, [&](auto element) RSFAST_LAMBDA {
      auto* to = tensor.as<decltype(element)>() + at;
      if (count >= kLanes) {
        RSFAST_UNROLL for (int i = 0; i < 3; ++i) RSFAST_ISA::store(to + i * kLanes, mixed[i]);
        return;
      }
      for (int i = 0; i < 3; ++i) {
        if (3 * count > i * kLanes)
          RSFAST_ISA::store(to + i * kLanes, mixed[i], 3 * count - i * kLanes);
      }
    });
  }
  static RSFAST_INLINE void store_pixels(const Tensor& tensor, Index at, Index step,
                                         Vec (&bands)[4], Index band_count, Index count) {
    interleave(bands);
    float pixels[5 * kLanes] = {};
    std::memcpy(pixels, bands, sizeof(bands));
    for (Index i = 0; i < lesser(count, kLanes); ++i) {
      store(tensor, at + i * step, RSFAST_ISA::load(pixels + 4 * i), band_count);
    }
  }

  static RSFAST_INLINE void add(Counter* counter, Counter n) {
    __atomic_fetch_add(counter, n, __ATOMIC_RELAXED);
  }
  static RSFAST_INLINE void raise(Counter* maximum, Counter n) {
    Counter seen = __atomic_load_n(maximum, __ATOMIC_RELAXED);
    while (seen < n && !__atomic_compare_exchange_n(maximum, &seen, n, true, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED)) {
    }
  }

 private:
  template <int... Lane>
  static RSFAST_INLINE IntVec words_at(const int32_t* words, const int32_t* at,
                                       std::integer_sequence<int, Lane...>) {
    return IntVec{words[at[Lane]]...};
  }

  // For lanes 0, 1, 4, 5 ..., which is the order that `halves` undoes in one instruction.
  template <int... Pair>
  static RSFAST_INLINE Vec pairs_at(const int32_t* words, const int32_t* at,
                                    std::integer_sequence<int, Pair...>) {
    typedef double Unaligned __attribute__((aligned(4), may_alias));
    typedef double Pairs __attribute__((vector_size(sizeof(Vec))));
    return Vec(Pairs{*reinterpret_cast<const Unaligned*>(words + at[Pair / 2 * 4 + Pair % 2])...});
  }
  template <int Half, int... Lane>
  static RSFAST_INLINE Vec halves(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
    return RSFAST_SHUFFLE(a, b, (Lane / 4 * 4 + Lane % 2 * 2 + Half + (Lane & 2 ? kLanes : 0))...);
  }

  // One of the three vectors of r0 g0 b0 r1 ... Each band takes one shuffle for all three, since 3
  // shares no factor with the number of lanes.
  template <int Part, int... Lane>
  static RSFAST_INLINE Vec mix(const Vec (&rgb)[3], std::integer_sequence<int, Lane...>) {
    constexpr int kThird = 11;  // 3 x 11 = 1 modulo 4, 8 and 16
    const Vec r = RSFAST_SHUFFLE(rgb[0], rgb[0], (Lane * kThird % kLanes)...);
    const Vec g = RSFAST_SHUFFLE(rgb[1], rgb[1], ((Lane + kLanes - 1) * kThird % kLanes)...);
    const Vec b = RSFAST_SHUFFLE(rgb[2], rgb[2], ((Lane + kLanes - 2) * kThird % kLanes)...);
    const Vec rg =
        RSFAST_SHUFFLE(r, g, ((Part * kLanes + Lane) % 3 == 1 ? kLanes + Lane : Lane)...);
    return RSFAST_SHUFFLE(rg, b, ((Part * kLanes + Lane) % 3 == 2 ? kLanes + Lane : Lane)...);
  }
};

struct Runner {
  Schedule schedule;

  template <class Pass>
  void run(const Pass& pass, Index tasks, Index work) const {
    const Index step = schedule.step;
    parallel_for(schedule.threads, tasks, work, [&](Index i) RSFAST_LAMBDA {
      pass.template run<Team>(step == 1 ? i : i * step % tasks);
    });
  }
};

}  // namespace rsfast::RSFAST_ISA
