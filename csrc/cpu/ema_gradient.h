// The gradients of N groups. u is the gated map, x * row gate * column gate.
#pragma once

#include "cpu/ema_group.h"

namespace rsfast::RSFAST_ISA {

// The parameters' gradients, in the order of EmaParameters.
struct EmaTotals {
  double *norm_weight, *norm_bias, *strip_weight, *strip_bias, *conv_weight, *conv_bias;

  EmaTotals(double* all, Index k)
      : norm_weight(all),
        norm_bias(norm_weight + k),
        strip_weight(norm_bias + k),
        strip_bias(strip_weight + k * k),
        conv_weight(strip_bias + k),
        conv_bias(conv_weight + kTaps * k * k) {}
};

template <int N>
class EmaGradient {
 public:
  using F = Each<N>;

  EmaGradient(const EmaGroup<N>& group, EmaTotals totals) : g_(group), totals_(totals) {}

  // Turns the planes of dy into those of dx. The group must have described x.
  void run(const float* x, float* gradient) {
    const Index k = s_.channels, strip = s_.strip;
    through_attention(x, gradient);
    for (Index c = 0; c < k; ++c) correlate(c, x + c * s_.plane);
    through_norm_mix();
    for (Index c = 0; c < k; ++c) through_gates(c, x + c * s_.plane);
    gemm({g_.p.strip_weight.as(), 1, k}, {d_gates_, strip}, {d_means_, strip}, k, strip, k, false);
    for (Index c = 0; c < k; ++c)
      write_input_gradient(c, x + c * s_.plane, gradient + c * s_.plane);
  }

  // The merged convolution is the same for every group, so it is taken apart once, at the end.
  void finish() {
    const Index k = s_.channels, row = k * kTaps;
    Buffer<double> d_conv_mix(k);
    double expected = 0;
    for (Index o = 0; o < k; ++o) {
      d_conv_mix[o] = g_.p.conv_bias.as()[o] * d_merged_bias_;
      for (Index i = 0; i < row; ++i) {
        d_conv_mix[o] += g_.p.conv_weight.as()[o * row + i] * d_merged_weight_[i];
        totals_.conv_weight[o * row + i] = g_.conv_mix[o] * d_merged_weight_[i] +
                                           over_groups(s_.entries(d_conv_weight_ + o * s_.taps)[i]);
      }
      totals_.conv_bias[o] += g_.conv_mix[o] * d_merged_bias_;
      expected += g_.conv_mix[o] * d_conv_mix[o];
    }
    for (Index o = 0; o < k; ++o)
      totals_.norm_bias[o] += g_.conv_mix[o] * (d_conv_mix[o] - expected);
  }

 private:
  static RSFAST_INLINE float over_groups(float v) { return v; }
  static RSFAST_INLINE float over_groups(Quad v) { return (v[0] + v[2]) + (v[1] + v[3]); }

  // du, through the norm, as a function of u and dz.
  struct NormGradient {
    Vec mean, of_dz, of_deviation, constant;
    RSFAST_INLINE Vec operator()(Vec u, Vec dz) const {
      return of_dz * dz + (of_deviation * (u - mean) + constant);
    }
  };

  RSFAST_INLINE NormGradient norm_gradient(Index c) const {
    const F share = -g_.scale(c) / s_.area, of_deviation = share * g_.rstd[c] * correlation_[c];
    return {spread(g_.mean[c]), spread(g_.scale(c)), spread(of_deviation),
            spread(share * dz_total_ - of_deviation * g_.drift[c])};
  }

  // Calls body(row, window) down a column, where window[tap] is dz at the position whose `tap`
  // reads this one.
  template <class Body>
  RSFAST_INLINE void slide_window(Index top, Index bottom, Index at, Body&& body) const {
    const Index pitch = dz_.pitch;
    const float* row = dz_.at(top, at);
    Vec window[kTaps];
    RSFAST_UNROLL for (int j = 0; j < 3; ++j) {
      window[j] = load(row + (1 - j) * N);
      window[3 + j] = load(row - pitch + (1 - j) * N);
    }
    for (Index h = top; h < bottom; ++h) {
      row += pitch;
      RSFAST_UNROLL for (int j = 0; j < 3; ++j) {
        window[6 + j] = window[3 + j];
        window[3 + j] = window[j];
        window[j] = load(row + (1 - j) * N);
      }
      body(h, window);
    }
  }

  void through_attention(const float* x, const float* dy) {
    const Index k = s_.channels, plane = s_.plane;
    Vec total = {};
    for (Index h = 0; h < s_.height; ++h) {
      for (Index at = 0; at < s_.pitch; at += kLanes) {
        const Index i = h * s_.pitch + at;
        Vec sum = {};
        for (Index c = 0; c < k; ++c) sum += load(x + c * plane + i) * load(dy + c * plane + i);
        const Vec attention = load(g_.attention + i), dz = sum * attention * (1.f - attention);
        store(dz_.at(h, at), dz);
        total += dz;
      }
    }
    dz_total_ = gather<N>(total);
    d_merged_bias_ += over_groups(dz_total_);
  }

  // Sums dz against what each tap reads, and against the normalised u.
  void correlate(Index c, const float* x) {
    const Index pitch = s_.pitch;
    const F* rows = g_.row_gates(c);
    const Vec centre = spread(g_.mean[c]);
    Vec sums[round_up(kTaps)] = {}, of_deviation = {};
    s_.for_each_column([&](Index top, Index bottom, Index at) RSFAST_LAMBDA {
      const Vec column = g_.column_gates(c, at);
      slide_window(top, bottom, at, [&](Index h, const Vec* dz) RSFAST_LAMBDA {
        const Vec value = load(x + h * pitch + at);
        RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) sums[tap] += value * dz[tap];
        of_deviation += dz[4] * (value * spread(rows[h]) * column - centre);
      });
    });
    float totals[round_up(kTaps)];
    RSFAST_UNROLL for (int i = 0; i < kTaps; i += kLanes) store(totals + i, sum_each<1>(sums + i));
    for (int tap = 0; tap < kTaps; ++tap) d_merged_weight_[c * kTaps + tap] += totals[tap];
    correlation_[c] = (gather<N>(of_deviation) - g_.drift[c] * dz_total_) * g_.rstd[c];
  }

  void through_norm_mix() {
    const Index k = s_.channels, taps = s_.taps;
    const auto d_mix = [&](Index c) {
      return g_.p.norm_weight.as()[c] * correlation_[c] + g_.p.norm_bias.as()[c] * dz_total_;
    };
    F expected = {};
    for (Index c = 0; c < k; ++c) {
      expected += g_.norm_mix[c] * d_mix(c);
      totals_.norm_weight[c] += over_groups(g_.norm_mix[c] * correlation_[c]);
      totals_.norm_bias[c] += over_groups(g_.norm_mix[c] * dz_total_);
    }
    std::memset(d_tap_means_, 0, taps * sizeof(float));
    for (Index o = 0; o < k; ++o) {
      const F d_logit = g_.norm_mix[o] * (d_mix(o) - expected);
      totals_.conv_bias[o] += over_groups(d_logit);
      for (Index i = 0; i < taps; i += kLanes) {
        add_to(d_conv_weight_ + o * taps + i, spread(d_logit) * load(g_.tap_means + i));
        add_to(d_tap_means_ + i, spread(d_logit) * load(g_.conv_weight + o * taps + i));
      }
    }
  }

  // Before its sigmoid, a gate's gradient is (1 - gate) times its strip's sum of u * du.
  void through_gates(Index c, const float* x) {
    const Index k = s_.channels, pitch = s_.pitch, strip = s_.strip, dz_pitch = dz_.pitch;
    const F* rows = g_.row_gates(c);
    const float *gates = g_.gates + c * strip, *columns = gates + s_.columns_at, *dz = dz_.at(0, 0);
    const NormGradient du = norm_gradient(c);
    float* d_gate = d_gates_ + c * strip;
    s_.sum_strips(d_gate, [&](Index h, Index at) RSFAST_LAMBDA {
      const Vec u = load(x + h * pitch + at) * spread(rows[h]) * load(columns + at);
      return u * du(u, load(dz + h * dz_pitch + at));
    });
    Vec total = {};
    for (Index i = 0; i < strip; i += kLanes) {
      const Vec d = load(d_gate + i) * (1.f - load(gates + i));
      store(d_gate + i, d);
      total += d;
    }
    totals_.strip_bias[c] += sum_lanes(total);
    for (Index input = 0; input < k; ++input) {
      totals_.strip_weight[c * k + input] += dot(d_gate, g_.means + input * strip, strip);
    }
  }

  void write_input_gradient(Index c, const float* x, float* gradient) {
    const Index pitch = s_.pitch;
    // What every position of a row or a column gets from the strip means and the tap means.
    float *d_strip = d_means_ + c * s_.strip, *d_columns = d_strip + s_.columns_at;
    s_.average(d_strip);
    F *d_rows = s_.entries(d_strip), d_total = {}, d_taps[kTaps];
    RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      d_total += d_taps[tap] = s_.entries(d_tap_means_)[c * kTaps + tap] * (1.f / s_.area);
      if (tap / 3 != 1) d_rows[s_.unread_row(tap)] -= d_taps[tap];
      if (tap % 3 != 1) s_.entries(d_columns)[s_.unread_column(tap)] -= d_taps[tap];
    }

    const F* rows = g_.row_gates(c);
    const float* attention = g_.attention;
    const NormGradient du = norm_gradient(c);
    Vec taps[kTaps];
    RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      taps[tap] = splat(g_.merged_weight[c * kTaps + tap]);
    }
    s_.for_each_column([&](Index top, Index bottom, Index at) RSFAST_LAMBDA {
      const Vec column = g_.column_gates(c, at), d_column = load(d_columns + at) + spread(d_total);
      slide_window(top, bottom, at, [&](Index h, const Vec* dz) RSFAST_LAMBDA {
        const Index i = h * pitch + at;
        const Vec gate = spread(rows[h]) * column;
        Vec sums[2] = {load(gradient + i) * load(attention + i) + d_column, spread(d_rows[h])};
        RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) sums[tap > 3] += taps[tap] * dz[tap];
        store(gradient + i, sums[0] + sums[1] + gate * du(load(x + i) * gate, dz[4]));
      });
    });
    for (int tap : {0, 2, 6, 8}) {
      s_.entries(gradient + s_.unread_row(tap) * pitch)[s_.unread_column(tap)] += d_taps[tap];
    }
  }

  const EmaGroup<N>& g_;
  const EmaShape<N> s_ = g_.s;

  // Of these groups.
  FramedPlane dz_{s_};
  F dz_total_ = {};
  Buffer<F> correlation_{s_.channels};
  Buffer<> d_tap_means_{s_.taps}, d_gates_{s_.channels * s_.strip},
      d_means_{s_.channels * s_.strip};

  // Summed over all the groups so far.
  const EmaTotals totals_;
  Buffer<> d_conv_weight_{s_.channels * s_.taps};
  Buffer<double> d_merged_weight_{s_.channels * kTaps};
  double d_merged_bias_ = 0;
};

}  // namespace rsfast::RSFAST_ISA
