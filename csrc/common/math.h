// Branch-free elementary functions. `F` is float in a CUDA thread and a vector of floats on the
// CPU, so both run the same arithmetic. libm would stop vectorisation and fast-math loses NaN;
// every function here passes NaN on.
#pragma once

#include "common/tensor.h"

namespace rsfast {

template <class F>
struct IntegerLanes {
  using type = decltype(F{} < F{});  // comparing vectors gives int32 lanes
};
template <>
struct IntegerLanes<float> {
  using type = int32_t;
};

template <class To, class From>
RSFAST_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class F>
RSFAST_INLINE F filled(float value) {
  return value - F{};  // unlike `+`, exact for -0, so it compiles to a bare broadcast
}

// The result is NaN where `x` is.
template <class F>
RSFAST_INLINE F at_least(F x, F low) {
  return low > x ? low : x;
}
template <class F>
RSFAST_INLINE F at_most(F x, F high) {
  return high < x ? high : x;
}

template <class F>
RSFAST_INLINE F absolute(F x) {
  return bits_as<F>(bits_as<typename IntegerLanes<F>::type>(x) & 0x7fffffff);
}

RSFAST_INLINE float not_a_number() { return bits_as<float>(0x7fc00000); }

// a x b, which the compiler may not fuse into a later sum.
template <class F>
RSFAST_INLINE F rounded_product(F a, F b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  F product = a * b;
  asm("" : "+m"(product));
  return product;
#endif
}

constexpr float kLog2E = 1.44269504089f;
constexpr float kPi = 3.14159265359f;

// Adding this rounds a small float to an integer, which lands in the low bits of the sum.
constexpr float kRounder = 12582912.f;

// 2^x, to 2 ulp. Exactly 0 from -126.5 down and infinite from 127.5 up.
template <class F>
RSFAST_INLINE F pow2(F x) {
  using Int = typename IntegerLanes<F>::type;
  x = at_most(at_least(x, filled<F>(-127.f)), filled<F>(128.f));
  const F biased = x + (kRounder + 127.f);
  const F f = x - (biased - (kRounder + 127.f));  // in -0.5..0.5
  F p = f * 1.32764717e-3f + 9.67554133e-3f;
  p = p * f + 5.55071327e-2f;
  p = p * f + 2.40221197e-1f;
  p = p * f + 6.93146967e-1f;
  p = p * f + 1.f;
  return p * bits_as<F>((bits_as<Int>(biased) & 0xff) << 23);
}

template <class F>
RSFAST_INLINE F sigmoid(F x) {
  return 1.f / (1.f + pow2(x * -kLog2E));
}

// ln(1 + e^x), as accurate far below zero as near it.
template <class F>
RSFAST_INLINE F softplus(F x) {
  const F e = pow2(absolute(x) * -kLog2E), s = e / (2.f + e), z = s * s;  // ln(1 + e) = 2 atanh(s)
  F series = (z * (1.f / 13) + 1.f / 11) * z + 1.f / 9;
  series = (((series * z + 1.f / 7) * z + 1.f / 5) * z + 1.f / 3) * z + 1.f;
  return at_least(x, F{}) + 2.f * s * series;
}

// log2(x) for normal, positive x.
template <class F>
RSFAST_INLINE F logarithm2(F x) {
  using Int = typename IntegerLanes<F>::type;
  const Int bits = bits_as<Int>(x);
  const Int exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa in sqrt(1/2)..sqrt(2)
  const F mantissa = bits_as<F>(bits - exponent * (1 << 23));
  const F s = (mantissa - 1.f) / (mantissa + 1.f), z = s * s;  // ln(mantissa) = 2 atanh(s)
  const F series = ((z * (1.f / 7) + 1.f / 5) * z + 1.f / 3) * z + 1.f;
  const F whole = bits_as<F>(exponent + bits_as<int32_t>(kRounder)) - kRounder;
  return x == x ? whole + series * s * (2 * kLog2E) : x;
}

// x^exponent for x >= 0 and exponent >= 0, with 0^0 = 1.
template <class F>
RSFAST_INLINE F power(F x, float exponent) {
  const F of_zero = filled<F>(exponent == 0.f ? 1.f : 0.f);
  return x < 1e-37f ? of_zero : pow2(logarithm2(x) * exponent);
}

// atan(y / x) in -pi/2..pi/2, and 0 for 0 / 0.
template <class F>
RSFAST_INLINE F atan_of_ratio(F y, F x) {
  const F rise = absolute(y), run = absolute(x);
  const auto steep = rise > run;
  const F small = steep ? run : rise, large = steep ? rise : run;
  // Past tan(pi/8), turn by pi/4, so that the Taylor series converges fast.
  const auto turned = small > large * 0.41421356f;
  const F t = (turned ? small - large : small) /
              at_least(turned ? small + large : large, filled<F>(1e-37f));
  const F z = t * t;
  F series = z * (-1.f / 15) + 1.f / 13;
  series = series * z - 1.f / 11;
  series = series * z + 1.f / 9;
  series = series * z - 1.f / 7;
  series = series * z + 1.f / 5;
  series = series * z - 1.f / 3;
  F angle = series * z * t + t + (turned ? filled<F>(kPi / 4) : F{});
  angle = steep ? kPi / 2 - angle : angle;
  angle = y < 0.f ? -angle : angle;
  return x < 0.f ? -angle : angle;
}

}  // namespace rsfast
