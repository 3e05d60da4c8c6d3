// How EMA's groups lie in float32 scratch.
//
// A row of 20 positions fills only 20 of 32 lanes. So on small maps N = 4 groups are interleaved,
// position by position, and worked on as one; otherwise N is 1. A value that each group has once
// is an `Each<N>`.
#pragma once

#include "cpu/kernels.h"
#include "cpu/prefetcher.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {

constexpr int kTaps = 9;
constexpr int kBandRows = 32;  // columns are walked this many rows at a time, to stay in L1
constexpr int kBlockRows = kLanes == 16 ? 4 : 2;  // rows of the convolution held in registers

typedef float Quad __attribute__((vector_size(16)));

template <int N>
using Each = std::conditional_t<N == 1, float, Quad>;

// Each group's value, at all of that group's lanes.
RSFAST_INLINE Vec spread(float value) { return splat(value); }
RSFAST_INLINE Vec spread(Quad values) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xffff, values);
#elif defined(__AVX2__)
  return _mm256_set_m128(values, values);
#else
  return values;
#endif
}

// The sum of each group's lanes.
template <int N>
RSFAST_INLINE Each<N> gather(Vec v) {
  v = fold_lanes<N>(v);
  if constexpr (N == 1) {
    return v[0];
  } else {
    return Quad{v[0], v[1], v[2], v[3]};
  }
}

// A plane has whole vectors in each row, and zeros in its spare lanes and above and below it.
// A strip has a value for each row, padded to whole vectors, then one for each column.
// Sizes are in floats, and so is a column's `at`.
template <int N>
struct EmaShape {
  static constexpr int kPositions = kLanes / N;  // in a vector

  Index channels, height, width;  // of one group
  Index pitch, plane, columns_at, strip, taps;
  float area;
  Prefetcher& ahead;  // takes a step with each column that is walked

  EmaShape(const Tensor& x, Index group_channels, Prefetcher& prefetcher)
      : channels(group_channels),
        height(x.size[2]),
        width(x.size[3]),
        pitch(round_up(width * N)),
        plane(odd_lines((round_up(height, kBlockRows) + 2) * pitch)),
        columns_at(round_up(height * N)),
        strip(columns_at + pitch),
        taps(round_up(channels * kTaps * N)),
        area(float(height * width)),
        ahead(prefetcher) {}

  static RSFAST_INLINE Each<N>* entries(float* p) { return reinterpret_cast<Each<N>*>(p); }

  // A tap that looks up never reads the last row, one that looks down the first, and so on.
  // The middle taps read every row, or every column.
  RSFAST_INLINE Index unread_row(int tap) const { return tap / 3 == 0 ? height - 1 : 0; }
  RSFAST_INLINE Index unread_column(int tap) const { return tap % 3 == 0 ? width - 1 : 0; }

  Index columns_in_a_pass() const {
    return channels * divide_up(height, kBandRows) * pitch / kLanes;
  }

  // Calls body(first_row, last_row, at) for each vector-wide column of each band.
  template <class Body>
  RSFAST_INLINE void for_each_column(Body&& body) const {
    for (Index top = 0; top < height; top += kBandRows) {
      for (Index at = 0; at < pitch; at += kLanes) {
        ahead.step();
        body(top, lesser(top + kBandRows, height), at);
      }
    }
  }

  // Row and column sums of value(row, at), which must be zero in spare lanes.
  template <class Value>
  RSFAST_INLINE void sum_strips(float* sums, Value&& value) const {
    Vec rows[kBandRows];
    for_each_column([&](Index top, Index bottom, Index at) RSFAST_LAMBDA {
      const Index count = bottom - top;
      Vec column = top ? load(sums + columns_at + at) : Vec{};
      for (Index i = 0; i < count; ++i) {
        const Vec v = value(top + i, at);
        rows[i] = at ? rows[i] + v : v;
        column += v;
      }
      store(sums + columns_at + at, column);
      for (Index i = 0; at + kLanes == pitch && i < count; i += kPositions) {
        Vec block[kPositions];
        RSFAST_UNROLL for (int j = 0; j < kPositions; ++j) {
          block[j] = i + j < count ? rows[i + j] : Vec{};
        }
        store(sums + (top + i) * N, sum_each<N>(block));
      }
    });
  }

  // Divides a strip's row entries by the width and its column entries by the height.
  RSFAST_INLINE void average(float* values) const {
    const float per_row = 1.f / float(width), per_column = 1.f / float(height);
    for (Index i = 0; i < strip; i += kLanes) {
      store(values + i, load(values + i) * (i < columns_at ? per_row : per_column));
    }
  }
};

// A plane with zeros on all four sides, for reads that are shifted sideways.
class FramedPlane {
 public:
  template <int N>
  explicit FramedPlane(const EmaShape<N>& s)
      : pitch(s.pitch + kLanes), data_((round_up(s.height, kBlockRows) + 3) * pitch) {}
  RSFAST_INLINE float* at(Index h, Index i) const { return data_ + (h + 1) * pitch + kLanes + i; }
  const Index pitch;

 private:
  Buffer<> data_;
};

}  // namespace rsfast::RSFAST_ISA
