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
    unsigned mask = 0;
    RSFAST_UNROLL for (int lane = 0; lane < kLanes; ++lane) mask |= unsigned(v[lane] > limit) << lane;
    return mask;
  }

  static RSFAST_INLINE IntVec to_int(Vec v) { return __builtin_convertvector(v, IntVec); }
  static RSFAST_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }
  static RSFAST_INLINE IntVec gather(const int32_t* words, IntVec index) {
#if defined(__AVX512F__)
    return IntVec(_mm512_i32gather_epi32(__m512i(index), words, 4));
#else
    IntVec found;
    RSFAST_UNROLL for (int lane = 0; lane < kLanes; ++lane) found[lane] = words[index[lane]];
    return found;
#endif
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

  static RSFAST_INLINE void store_pixels(const Tensor& tensor, Index at, Index step, Vec (&bands)[4],
                                         Index band_count, Index count) {
    constexpr int kPixels = kLanes / 4;  // in each vector, once interleaved
    interleave(bands);
    if (step == 3 && count >= kLanes) {
      RSFAST_UNROLL for (int i = 0; i < 4; ++i) {
        store(tensor, at + 3 * kPixels * i, without_fourths(bands[i], Lanes{}), 3 * kPixels);
      }
      return;
    }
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
    while (seen < n &&
           !__atomic_compare_exchange_n(maximum, &seen, n, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }
  static RSFAST_INLINE void clear(Counter* flag) { __atomic_store_n(flag, 0, __ATOMIC_RELAXED); }

 private:
  template <int... Lane>
  static RSFAST_INLINE Vec without_fourths(Vec v, std::integer_sequence<int, Lane...>) {
    return RSFAST_SHUFFLE(v, v, ((Lane + Lane / 3) % kLanes)...);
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
