// Everything about N groups but their planes. Both passes start from this description, so the
// forward pass saves nothing. docs/ops.md derives the formulas.
#pragma once

#include "cpu/ema_planes.h"
#include "cpu/gemm.h"

namespace rsfast::RSFAST_ISA {

template <class F>
void softmax(const F* from, Index count, F* to) {
  F peak = from[0], total = {};
  for (Index i = 1; i < count; ++i) peak = at_least(peak, from[i]);
  for (Index i = 0; i < count; ++i) total += to[i] = pow2((from[i] - peak) * kLog2E);
  for (Index i = 0; i < count; ++i) to[i] *= 1.f / total;
}

template <int N>
class EmaGroup {
 public:
  using F = Each<N>;

  EmaGroup(const EmaShape<N>& shape, const EmaParameters& parameters, float epsilon)
      : s(shape), p(parameters), eps(epsilon) {
    const Index row = s.channels * kTaps;
    softmax(p.norm_bias.as(), s.channels, static_cast<float*>(conv_mix));
    merged_bias = dot(conv_mix, p.conv_bias.as(), s.channels);
    for (Index o = 0; o < s.channels; ++o) {
      const float* weights = p.conv_weight.as() + o * row;
      add_scaled(merged_weight, conv_mix[o], weights, row);
      for (Index i = 0; i < row; ++i)
        s.entries(conv_weight + o * s.taps)[i] = filled<F>(weights[i]);
    }
  }

  // Fills the second set of members from the groups' planes.
  void describe(float* x) {
    pool(x);
    gate();
    measure(x);
    attend(x);
  }

  RSFAST_INLINE const F* row_gates(Index c) const { return s.entries(gates + c * s.strip); }
  RSFAST_INLINE Vec column_gates(Index c, Index at) const {
    return load(gates + c * s.strip + s.columns_at + at);
  }
  // What the centred, gated map is multiplied by in z.
  RSFAST_INLINE F scale(Index c) const { return norm_mix[c] * p.norm_weight.as()[c] * rstd[c]; }

  const EmaShape<N> s;
  const EmaParameters& p;
  const float eps;

  // The same for every group.
  Buffer<> conv_weight{s.channels * s.taps};   // each weight N times over
  Buffer<> conv_mix{s.channels};               // softmax(norm_bias)
  Buffer<> merged_weight{s.channels * kTaps};  // the 3x3 convolution, merged by conv_mix
  float merged_bias;

  Buffer<> means{s.channels * s.strip};          // strips of x
  Buffer<> gates{s.channels * s.strip};          // sigmoid(conv1x1) of those
  Buffer<F> mean{s.channels}, rstd{s.channels};  // of the gated map, x * row gate * column gate
  Buffer<F> drift{s.channels};                   // its true mean less `mean`, which is rounded
  Buffer<> tap_means{s.taps};                    // (channels, 9): the mean of what each tap reads
  Buffer<F> norm_mix{s.channels};                // softmax of the 3x3 convolution's means
  Buffer<> attention{s.plane};                   // sigmoid(z)

 private:
  void pool(float* x) {
    const Index pitch = s.pitch;
    for (Index c = 0; c < s.channels; ++c, x += s.plane) {
      float* sums = means + c * s.strip;
      s.sum_strips(sums, [&](Index h, Index at) RSFAST_LAMBDA { return load(x + h * pitch + at); });
      Vec partial = {};
      for (Index at = 0; at < pitch; at += kLanes) partial += load(sums + s.columns_at + at);
      const F total = gather<N>(partial);
      RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        const Index h = s.unread_row(tap), w = s.unread_column(tap);
        F sum = total;
        if (tap / 3 != 1) sum -= s.entries(sums)[h];
        if (tap % 3 != 1) sum -= s.entries(sums + s.columns_at)[w];
        if (tap / 3 != 1 && tap % 3 != 1) sum += s.entries(x + h * pitch)[w];
        s.entries(tap_means)[c * kTaps + tap] = sum * (1.f / s.area);
      }
      s.average(sums);
    }
    for (Index o = 0; o < s.channels; ++o) {
      Vec sum = {};
      for (Index i = 0; i < s.taps; i += kLanes) {
        sum += load(conv_weight + o * s.taps + i) * load(tap_means + i);
      }
      norm_mix[o] = p.conv_bias.as()[o] + gather<N>(sum);
    }
    softmax<F>(norm_mix, s.channels, norm_mix);
  }

  void gate() {
    const Index k = s.channels;
    gemm({p.strip_weight.as(), k, 1}, {means, s.strip}, {gates, s.strip}, k, s.strip, k, false);
    for (Index o = 0; o < k; ++o) {
      const Vec bias = splat(p.strip_bias.as()[o]);
      for (Index i = o * s.strip; i < (o + 1) * s.strip; i += kLanes) {
        store(gates + i, sigmoid(load(gates + i) + bias));
      }
    }
  }

  // The mean, then the variance about it: activations far from zero keep their accuracy.
  void measure(const float* x) {
    const Index pitch = s.pitch;
    for (Index c = 0; c < s.channels; ++c, x += s.plane) {
      const F* rows = row_gates(c);
      Vec total = {}, deviations = {}, squares = {};
      s.for_each_column([&](Index top, Index bottom, Index at) RSFAST_LAMBDA {
        Vec sum = {};
        for (Index h = top; h < bottom; ++h) sum += load(x + h * pitch + at) * spread(rows[h]);
        total += sum * column_gates(c, at);
      });
      const Vec centre = spread(mean[c] = gather<N>(total) / s.area);
      s.for_each_column([&](Index top, Index bottom, Index at) RSFAST_LAMBDA {
        const Vec column = column_gates(c, at);
        Vec plain = {}, sum = {};
        for (Index h = top; h < bottom; ++h) {
          const Vec deviation = load(x + h * pitch + at) * spread(rows[h]) * column - centre;
          plain += deviation;
          sum += deviation * deviation;
        }
        deviations += first_lanes(plain, s.width * N - at);
        squares += first_lanes(sum, s.width * N - at);
      });
      drift[c] = gather<N>(deviations) / s.area;
      rstd[c] = gather<N>(squares) / s.area + eps;
    }
    float* values = reinterpret_cast<float*>(&rstd[0]);
    for (Index i = 0; i < s.channels * N; ++i) values[i] = 1.f / __builtin_sqrtf(values[i]);
  }

  // The convolution's three columns of taps are summed apart, so that every load of x is aligned.
  // They are shifted into place once, for all the channels together.
  void attend(const float* x) {
    const Index pitch = s.pitch;
    F constant = filled<F>(merged_bias);
    for (Index c = 0; c < s.channels; ++c) constant += norm_mix[c] * p.norm_bias.as()[c];
    for (Index top = 0; top < s.height; top += kBlockRows) {
      for (Index at = 0; at < pitch; at += kLanes) {
        Vec sums[kBlockRows][3] = {};
        for (Index c = 0; c < s.channels; ++c) {
          const float* above = x + c * s.plane + (top - 1) * pitch + at;
          const float* taps = merged_weight + c * kTaps;
          const Vec column = column_gates(c, at), centre = spread(mean[c]),
                    factor = spread(scale(c));
          Vec values[kBlockRows + 2];
          RSFAST_UNROLL for (int r = 0; r < kBlockRows + 2; ++r) {
            values[r] = load(above + r * pitch);
          }
          RSFAST_UNROLL for (int r = 0; r < kBlockRows; ++r) {
            RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
              sums[r][tap % 3] += taps[tap] * values[r + tap / 3];
            }
            sums[r][1] +=
                factor * (values[r + 1] * spread(row_gates(c)[top + r]) * column - centre);
          }
        }
        RSFAST_UNROLL for (int r = 0; r < kBlockRows; ++r) {
          store(left_.at(top + r, at), sums[r][0]);
          store(attention + (top + r) * pitch + at, sums[r][1] + spread(constant));
          store(right_.at(top + r, at), sums[r][2]);
        }
      }
    }
    for (Index h = 0; h < s.height; ++h) {
      for (Index at = 0; at < pitch; at += kLanes) {
        float* z = attention + h * pitch + at;
        store(z, sigmoid(load(z) + load(left_.at(h, at - N)) + load(right_.at(h, at + N))));
      }
    }
  }

  FramedPlane left_{s}, right_{s};  // what each position sends to its right and left neighbour
};

}  // namespace rsfast::RSFAST_ISA
