// The transforms of Winograd's F(4x4, 3x3). In Lavin and Gray's letters, a tile of outputs is
// y = At [(G w Gt) * (Bt x B)] A: 36 products instead of 144.
//
// The points are 0, a, -a, b, -b and infinity. With these two, the error is twice the direct sum's;
// with the usual 1 and 2 it would be four times.
#pragma once

#include "cpu/gemm.h"

namespace rsfast::RSFAST_ISA::winograd {

constexpr int kSide = 4, kSpan = kSide + 2, kPoints = kSpan * kSpan;
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
// G's rows are the points' powers, over the product of their distances to the other points.
constexpr float kOver0 = 1 / (aa * bb), kOverA = 0.5f / (aa * (aa - bb)),
                kOverB = 0.5f / (bb * (bb - aa));

struct Bt {
  static constexpr int kIn = kSpan, kOut = kSpan;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to) {
    const Vec even_a = v[4] - bb * v[2], odd_a = v[3] - bb * v[1];
    const Vec even_b = v[4] - aa * v[2], odd_b = v[3] - aa * v[1];
    to[0] = aa * bb * v[0] + (v[4] - (aa + bb) * v[2]);
    to[1] = even_a + a * odd_a, to[2] = even_a - a * odd_a;
    to[3] = even_b + b * odd_b, to[4] = even_b - b * odd_b;
    to[5] = aa * bb * v[1] + (v[5] - (aa + bb) * v[3]);
  }
};
struct At {
  static constexpr int kIn = kSpan, kOut = kSide;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to) {
    const Vec even_a = v[1] + v[2], odd_a = v[1] - v[2], even_b = v[3] + v[4], odd_b = v[3] - v[4];
    to[0] = v[0] + even_a + even_b;
    to[1] = a * odd_a + b * odd_b;
    to[2] = aa * even_a + bb * even_b;
    to[3] = a * aa * odd_a + (b * bb * odd_b + v[5]);
  }
};
struct A {
  static constexpr int kIn = kSide, kOut = kSpan;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to) {
    const Vec even_a = v[0] + aa * v[2], odd_a = v[1] + aa * v[3];
    const Vec even_b = v[0] + bb * v[2], odd_b = v[1] + bb * v[3];
    to[0] = v[0];
    to[1] = even_a + a * odd_a, to[2] = even_a - a * odd_a;
    to[3] = even_b + b * odd_b, to[4] = even_b - b * odd_b;
    to[5] = v[3];
  }
};
struct G {
  static constexpr int kIn = 3, kOut = kSpan;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to) {
    const Vec even_a = kOverA * (v[0] + aa * v[2]), even_b = kOverB * (v[0] + bb * v[2]);
    to[0] = kOver0 * v[0];
    to[1] = even_a + kOverA * a * v[1], to[2] = even_a - kOverA * a * v[1];
    to[3] = even_b + kOverB * b * v[1], to[4] = even_b - kOverB * b * v[1];
    to[5] = v[2];
  }
};
struct Gt {
  static constexpr int kIn = kSpan, kOut = 3;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to) {
    const Vec even_a = kOverA * (v[1] + v[2]), even_b = kOverB * (v[3] + v[4]);
    to[0] = kOver0 * v[0] + (even_a + even_b);
    to[1] = kOverA * a * (v[1] - v[2]) + kOverB * b * (v[3] - v[4]);
    to[2] = aa * even_a + (bb * even_b + v[5]);
  }
};

// A small square of channel vectors in memory.
struct Square {
  float* data;
  Index row_stride, column_stride;

  RSFAST_INLINE float* at(int i, int j) const { return data + i * row_stride + j * column_stride; }
};

// T along the rows, then along the columns, from read(i, j) to write(i, j, vector).
template <class T, class Read, class Write>
RSFAST_INLINE void transform_square(Read&& read, Write&& write) {
  Vec half[T::kIn][T::kOut], line[kSpan], result[kSpan];
  for (int i = 0; i < T::kIn; ++i) {
    RSFAST_UNROLL for (int j = 0; j < T::kIn; ++j) line[j] = read(i, j);
    T::apply(line, half[i]);
  }
  for (int j = 0; j < T::kOut; ++j) {
    RSFAST_UNROLL for (int i = 0; i < T::kIn; ++i) line[i] = half[i][j];
    T::apply(line, result);
    RSFAST_UNROLL for (int i = 0; i < T::kOut; ++i) write(i, j, result[i]);
  }
}

// Any `bias` is added to the results.
template <class T>
RSFAST_INLINE void transform(Square from, Square to, Index channels, const float* bias = nullptr) {
  for (Index c = 0; c < channels; c += kLanes) {
    transform_square<T>([&](int i, int j) RSFAST_LAMBDA { return load(from.at(i, j) + c); },
                        [&](int i, int j, Vec v) RSFAST_LAMBDA {
                          store(to.at(i, j) + c, bias ? v + load(bias + c, channels - c) : v);
                        });
  }
}

// (rows, channels) matrices: one for each point, or more.
class Points {
 public:
  Points(Index rows, Index channels, int count = kPoints)
      : pitch_(pitch_for(channels)),
        spacing_(odd_lines(rows * pitch_)),
        data_(count * spacing_, kUnset) {}

  Rows operator[](int point) const { return {data_ + point * spacing_, pitch_}; }
  Square of_row(Index row, int first = 0) const {
    return {(*this)[first][row], kSpan * spacing_, spacing_};
  }

 private:
  const Index pitch_, spacing_;
  const Buffer<> data_;
};

}  // namespace rsfast::RSFAST_ISA::winograd
