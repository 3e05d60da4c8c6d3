#include "cpu/ema_group.h"

namespace rsfast::RSFAST_ISA {
namespace {

void softmax(const float* from, Index count, float* to) {
  float peak = from[0], total = 0;
  for (Index i = 1; i < count; ++i) peak = at_least(peak, from[i]);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec e = first_lanes(pow2((load(from + i, count - i) - peak) * kLog2E), count - i);
    total += sum_lanes(e);
    store(to + i, e);
  }
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(to + i) / total);
}

}  // namespace

EmaGroup::EmaGroup(const EmaShape& shape, const EmaParameters& parameters, float epsilon)
    : s(shape),
      p(parameters),
      eps(epsilon),
      conv_mix(round_up(s.channels)),
      merged_weight(s.channels * kTaps),
      means(s.channels * s.strip),
      gates(s.channels * s.strip),
      mean(s.channels),
      rstd(s.channels),
      tap_means(s.channels * kTaps),
      norm_mix(round_up(s.channels)),
      attention(s.plane),
      left_(s),
      right_(s) {
  const Index row = s.channels * kTaps;
  softmax(p.norm_bias.as(), s.channels, conv_mix);
  for (Index o = 0; o < s.channels; ++o) {
    add_scaled(merged_weight, conv_mix[o], p.conv_weight.as() + o * row, row);
  }
  merged_bias = dot(conv_mix, p.conv_bias.as(), s.channels);
}

void EmaGroup::describe(const float* x) {
  pool(x);
  gate();
  measure(x);
  attend(x);
}

void EmaGroup::pool(const float* x) {
  const Index pitch = s.pitch;
  for (Index c = 0; c < s.channels; ++c, x += s.plane) {
    float* rows = means + c * s.strip;
    const float* columns = rows + s.columns_at;
    s.sum_strips(rows, [&](Index h, Index w) RSFAST_LAMBDA { return load(x + h * pitch + w); });
    Vec partial = {};
    for (Index w = 0; w < pitch; w += kLanes) partial += load(columns + w);
    const float total = sum_lanes(partial), per_position = 1.f / s.area;
    RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const int i = tap / 3, j = tap % 3;
      const Index h = s.unread_row(tap), w = s.unread_column(tap);
      float sum = total;
      if (i != 1) sum -= rows[h];
      if (j != 1) sum -= columns[w];
      if (i != 1 && j != 1) sum += x[h * pitch + w];
      tap_means[c * kTaps + tap] = sum * per_position;
    }
    s.average(rows);
  }
  const Index row = s.channels * kTaps;
  for (Index o = 0; o < s.channels; ++o) {
    norm_mix[o] = p.conv_bias.as()[o] + dot(p.conv_weight.as() + o * row, tap_means, row);
  }
  softmax(norm_mix, s.channels, norm_mix);
}

void EmaGroup::gate() {
  const Index k = s.channels, strip = s.strip;
  for (Index o = 0; o < k; ++o) {
    const float* weights = p.strip_weight.as() + o * k;
    for (Index i = 0; i < strip; i += kLanes) {
      Vec sum = splat(p.strip_bias.as()[o]);
      for (Index c = 0; c < k; ++c) sum += weights[c] * load(means + c * strip + i);
      store(gates + o * strip + i, sum);
    }
  }
  for (Index i = 0; i < k * strip; i += kLanes) store(gates + i, sigmoid(load(gates + i)));
}

// The mean, then the variance about it: activations far from zero keep their accuracy.
void EmaGroup::measure(const float* x) {
  const Index pitch = s.pitch;
  for (Index c = 0; c < s.channels; ++c) {
    const float *plane = x + c * s.plane, *rows = gates + c * s.strip;
    Vec total = {};
    s.for_each_column([&](Index top, Index bottom, Index w) RSFAST_LAMBDA {
      Vec sum = {};
      for (Index h = top; h < bottom; ++h) sum += load(plane + h * pitch + w) * rows[h];
      total += sum * load(rows + s.columns_at + w);
    });
    mean[c] = sum_lanes(total) / s.area;
  }
  for (Index c = 0; c < s.channels; ++c) {
    const float *plane = x + c * s.plane, *rows = gates + c * s.strip;
    Vec total = {};
    s.for_each_column([&](Index top, Index bottom, Index w) RSFAST_LAMBDA {
      const Vec column = load(rows + s.columns_at + w), centre = splat(mean[c]);
      Vec sum = {};
      for (Index h = top; h < bottom; ++h) {
        const Vec deviation = load(plane + h * pitch + w) * rows[h] * column - centre;
        sum += deviation * deviation;
      }
      total += first_lanes(sum, s.width - w);
    });
    rstd[c] = 1.f / __builtin_sqrtf(sum_lanes(total) / s.area + eps);
  }
}

// The convolution's three columns of taps are summed apart, so that every load of x is aligned.
// They are shifted into place once, for all the channels together.
void EmaGroup::attend(const float* x) {
  const Index pitch = s.pitch;
  const float constant = merged_bias + dot(norm_mix, p.norm_bias.as(), s.channels);
  for (Index top = 0; top < s.height; top += kBlockRows) {
    for (Index w = 0; w < s.width; w += kLanes) {
      Vec sums[kBlockRows][3] = {};
      for (Index c = 0; c < s.channels; ++c) {
        const float* above = x + c * s.plane + (top - 1) * pitch + w;
        const float *taps = merged_weight + c * kTaps, *rows = gates + c * s.strip;
        const Vec column = load(rows + s.columns_at + w), centre = splat(mean[c]);
        const Vec scale = splat(norm_mix[c] * p.norm_weight.as()[c] * rstd[c]);
        Vec values[kBlockRows + 2];
        RSFAST_UNROLL for (int r = 0; r < kBlockRows + 2; ++r) values[r] = load(above + r * pitch);
        RSFAST_UNROLL for (int r = 0; r < kBlockRows; ++r) {
          RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
            sums[r][tap % 3] += taps[tap] * values[r + tap / 3];
          }
          sums[r][1] += scale * (values[r + 1] * rows[top + r] * column - centre);
        }
      }
      RSFAST_UNROLL for (int r = 0; r < kBlockRows; ++r) {
        store(left_.at(top + r, w), sums[r][0]);
        store(attention + (top + r) * pitch + w, sums[r][1] + constant);
        store(right_.at(top + r, w), sums[r][2]);
      }
    }
  }
  for (Index h = 0; h < s.height; ++h) {
    for (Index w = 0; w < s.width; w += kLanes) {
      float* z = attention + h * pitch + w;
      store(z, sigmoid(load(z) + load(left_.at(h, w - 1)) + load(right_.at(h, w + 1))));
    }
  }
}

}  // namespace rsfast::RSFAST_ISA
