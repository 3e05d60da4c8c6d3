// What may follow a batch norm. Each gives its value at t, and the gradient at t from that at its
// output. NaN fails every comparison, and so passes through.
#pragma once

#include "cpu/kernels.h"
#include "cpu/silu.h"

namespace rsfast::RSFAST_ISA {

template <class T>
struct Silu {
  RSFAST_INLINE Vec operator()(Vec t) const { return silu<T>(t); }
  RSFAST_INLINE Vec gradient(Vec dy, Vec t) const { return through_silu<T>(dy, t); }
};

// ReLU, its leaky and capped forms, and the identity.
struct Ramp {
  Vec slope, floor, ceiling;

  RSFAST_INLINE Vec operator()(Vec t) const {
    t = t < floor ? floor : t;
    t = t > ceiling ? ceiling : t;
    return t < 0.f ? slope * t : t;
  }
  RSFAST_INLINE Vec gradient(Vec dy, Vec t) const {
    const Vec d = t <= 0.f ? slope * dy : dy;
    return (t <= floor) | (t >= ceiling) ? Vec{} : d;
  }
};

struct Hardswish {
  RSFAST_INLINE Vec operator()(Vec t) const {
    const Vec gate = t <= -3.f ? Vec{} : t * (1.f / 6) + 0.5f;
    return t >= 3.f ? t : t * gate;
  }
  RSFAST_INLINE Vec gradient(Vec dy, Vec t) const {
    const Vec d = t <= -3.f ? Vec{} : dy * (t * (1.f / 3) + 0.5f);
    return t >= 3.f ? dy : d;
  }
};

struct Identity {
  RSFAST_INLINE Vec gradient(Vec dy, Vec) const { return dy; }
};

// Calls body(element, function).
template <class Body>
RSFAST_INLINE void with_activation(DType dtype, const Activation& a, Body&& body) {
  with_element_type(dtype, [&](auto element) {
    switch (a.family) {
      case Activation::kSilu:
        return body(element, Silu<decltype(element)>{});
      case Activation::kHardswish:
        return body(element, Hardswish{});
      default:
        return body(element, Ramp{splat(a.slope), splat(a.floor), splat(a.ceiling)});
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
