// EMA's forward and backward passes. A task is one bundle of groups in one image.
#include "cpu/ema_group.h"

namespace rsfast::RSFAST_ISA {
namespace {

// Wider bundles read memory in longer runs, but must fit in L2.
Index bundle_channels(const EmaShape& s) { return s.plane <= 1024 ? 32 : 16; }

struct Schedule {
  Index groups, bundle_size, bundles, tasks;
  int workers;

  Schedule(const Tensor& x, const EmaShape& s, int threads)
      : groups(x.size[1] / s.channels),
        bundle_size(x.stride[1] == 1 ? lesser(groups, greater(1, bundle_channels(s) / s.channels))
                                     : 1),
        bundles(divide_up(groups, bundle_size)),
        tasks(x.size[0] * bundles),
        workers(worker_count(threads, tasks, 30 * x.size[0] * x.size[1] * s.plane)) {}

  // Calls body(image, first_group, count) for each task in the range.
  template <class Body>
  void for_each_bundle(Index first, Index last, Body&& body) const {
    for (Index task = first; task < last; ++task) {
      const Index first_group = task % bundles * bundle_size;
      body(task / bundles, first_group, lesser(bundle_size, groups - first_group));
    }
  }
};

// The parameters' gradients, in the order of EmaParameters.
struct ParameterGradients {
  double *norm_weight, *norm_bias, *strip_weight, *strip_bias, *conv_weight, *conv_bias;

  static Index count(Index k) { return (1 + kTaps) * k * k + 4 * k; }
  ParameterGradients(double* all, Index k)
      : norm_weight(all),
        norm_bias(norm_weight + k),
        strip_weight(norm_bias + k),
        strip_bias(strip_weight + k * k),
        conv_weight(strip_bias + k),
        conv_bias(conv_weight + kTaps * k * k) {}
};

// Calls body(row, window) down a column, where window[tap] is dz at the position whose `tap`
// reads this one.
template <class Body>
RSFAST_INLINE void slide_window(const FramedPlane& dz, Index top, Index bottom, Index w,
                                Body&& body) {
  const Index pitch = dz.pitch;
  const float* row = dz.at(top, w);
  Vec window[kTaps];
  RSFAST_UNROLL for (int j = 0; j < 3; ++j) {
    window[j] = load(row + 1 - j);
    window[3 + j] = load(row - pitch + 1 - j);
  }
  for (Index h = top; h < bottom; ++h) {
    row += pitch;
    RSFAST_UNROLL for (int j = 0; j < 3; ++j) {
      window[6 + j] = window[3 + j];
      window[3 + j] = window[j];
      window[j] = load(row + 1 - j);
    }
    body(h, window);
  }
}

class GroupGradient {
 public:
  GroupGradient(const EmaGroup& group, ParameterGradients totals)
      : g_(group),
        s_(group.s),
        totals_(totals),
        dz_(s_),
        d_merged_weight_(s_.channels * kTaps),
        correlation_(s_.channels),
        d_mix_(s_.channels),
        d_tap_means_(s_.channels * kTaps),
        d_gates_(s_.channels * s_.strip),
        d_means_(s_.strip) {}

  // Turns the planes of dy into those of dx. The group must have described x.
  void run(const float* x, float* gradient) {
    through_attention(x, gradient);
    for (Index c = 0; c < s_.channels; ++c) correlate(c, x + c * s_.plane);
    through_norm_mix();
    for (Index c = 0; c < s_.channels; ++c) through_gates(c, x + c * s_.plane);
    for (Index c = 0; c < s_.channels; ++c) {
      through_strips(c);
      write_input_gradient(c, x + c * s_.plane, gradient + c * s_.plane);
    }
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
        totals_.conv_weight[o * row + i] += g_.conv_mix[o] * d_merged_weight_[i];
      }
      totals_.conv_bias[o] += g_.conv_mix[o] * d_merged_bias_;
      expected += g_.conv_mix[o] * d_conv_mix[o];
    }
    for (Index o = 0; o < k; ++o)
      totals_.norm_bias[o] += g_.conv_mix[o] * (d_conv_mix[o] - expected);
  }

 private:
  // The gradient of the gated map u, through the norm, as a function of u and dz.
  struct NormGradient {
    Vec mean, of_dz, of_deviation, constant;
    RSFAST_INLINE Vec operator()(Vec u, Vec dz) const {
      return of_dz * dz + (of_deviation * (u - mean) + constant);
    }
  };

  RSFAST_INLINE NormGradient norm_gradient(Index c) const {
    const float scale = g_.norm_mix[c] * g_.p.norm_weight.as()[c] * g_.rstd[c];
    const float share = -scale / s_.area;
    return {splat(g_.mean[c]), splat(scale), splat(share * g_.rstd[c] * correlation_[c]),
            splat(share * dz_total_)};
  }

  void through_attention(const float* x, const float* dy) {
    const Index k = s_.channels, plane = s_.plane;
    Vec total = {};
    for (Index h = 0; h < s_.height; ++h) {
      for (Index w = 0; w < s_.width; w += kLanes) {
        const Index at = h * s_.pitch + w;
        Vec sum = {};
        for (Index c = 0; c < k; ++c) sum += load(x + c * plane + at) * load(dy + c * plane + at);
        const Vec attention = load(g_.attention + at), dz = sum * attention * (1.f - attention);
        store(dz_.at(h, w), dz);
        total += dz;
      }
    }
    dz_total_ = sum_lanes(total);
    d_merged_bias_ += dz_total_;
  }

  // Sums dz against what each tap reads, and against the normalised map.
  void correlate(Index c, const float* x) {
    const Index pitch = s_.pitch;
    const float* rows = g_.gates + c * s_.strip;
    const Vec centre = splat(g_.mean[c]);
    Vec sums[round_up(kTaps + 1)] = {};
    s_.for_each_column([&](Index top, Index bottom, Index w) RSFAST_LAMBDA {
      const Vec column = load(rows + s_.columns_at + w);
      slide_window(dz_, top, bottom, w, [&](Index h, const Vec* dz) RSFAST_LAMBDA {
        const Vec value = load(x + h * pitch + w);
        RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) sums[tap] += value * dz[tap];
        sums[kTaps] += dz[4] * (value * rows[h] * column - centre);
      });
    });
    float totals[round_up(kTaps + 1)];
    RSFAST_UNROLL for (int i = 0; i <= kTaps; i += kLanes) store(totals + i, sum_each(sums + i));
    for (int tap = 0; tap < kTaps; ++tap) d_merged_weight_[c * kTaps + tap] += totals[tap];
    correlation_[c] = totals[kTaps] * g_.rstd[c];
  }

  void through_norm_mix() {
    const Index k = s_.channels, row = k * kTaps;
    for (Index c = 0; c < k; ++c) {
      d_mix_[c] = g_.p.norm_weight.as()[c] * correlation_[c] + g_.p.norm_bias.as()[c] * dz_total_;
      totals_.norm_weight[c] += g_.norm_mix[c] * correlation_[c];
      totals_.norm_bias[c] += g_.norm_mix[c] * dz_total_;
    }
    const float expected = dot(g_.norm_mix, d_mix_, k);
    std::memset(d_tap_means_, 0, row * sizeof(float));
    for (Index o = 0; o < k; ++o) {
      const float d_logit = g_.norm_mix[o] * (d_mix_[o] - expected);
      totals_.conv_bias[o] += d_logit;
      for (Index i = 0; i < row; ++i) totals_.conv_weight[o * row + i] += d_logit * g_.tap_means[i];
      add_scaled(d_tap_means_, d_logit, g_.p.conv_weight.as() + o * row, row);
    }
  }

  // Before its sigmoid, a gate's gradient is (1 - gate) times its strip's sum of u * du.
  void through_gates(Index c, const float* x) {
    const Index pitch = s_.pitch, strip = s_.strip;
    const float *rows = g_.gates + c * strip, *columns = rows + s_.columns_at;
    const float* dz = dz_.at(0, 0);
    const Index dz_pitch = dz_.pitch;
    const NormGradient du = norm_gradient(c);
    float* d_gate = d_gates_ + c * strip;
    s_.sum_strips(d_gate, [&](Index h, Index w) RSFAST_LAMBDA {
      const Vec u = load(x + h * pitch + w) * rows[h] * load(columns + w);
      return u * du(u, load(dz + h * dz_pitch + w));
    });
    Vec total = {};
    for (Index i = 0; i < strip; i += kLanes) {
      const Vec d = load(d_gate + i) * (1.f - load(rows + i));
      store(d_gate + i, d);
      total += d;
    }
    totals_.strip_bias[c] += sum_lanes(total);
  }

  // Leaves in d_means_ what every position of each row and column gets from the pooled values.
  void through_strips(Index c) {
    const Index k = s_.channels, strip = s_.strip;
    const float *weights = g_.p.strip_weight.as() + c, *means = g_.means + c * strip;
    for (Index o = 0; o < k; ++o) {
      Vec sum = {};
      for (Index i = 0; i < strip; i += kLanes)
        sum += load(d_gates_ + o * strip + i) * load(means + i);
      totals_.strip_weight[o * k + c] += sum_lanes(sum);
    }
    for (Index i = 0; i < strip; i += kLanes) {
      Vec sum = {};
      for (Index o = 0; o < k; ++o) sum += weights[o * k] * load(d_gates_ + o * strip + i);
      store(d_means_ + i, sum);
    }
    s_.average(d_means_);
  }

  void write_input_gradient(Index c, const float* x, float* gradient) {
    const Index pitch = s_.pitch;
    float *d_rows = d_means_, *d_columns = d_rows + s_.columns_at;
    // The tap means of EmaGroup::pool, transposed.
    float d_total = 0, d_corners[kTaps];
    RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const float d = d_corners[tap] = d_tap_means_[c * kTaps + tap] * (1.f / s_.area);
      d_total += d;
      if (tap / 3 != 1) d_rows[s_.unread_row(tap)] -= d;
      if (tap % 3 != 1) d_columns[s_.unread_column(tap)] -= d;
    }

    const float *rows = g_.gates + c * s_.strip, *attention = g_.attention;
    const NormGradient du = norm_gradient(c);
    Vec taps[kTaps];
    RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) taps[tap] =
        splat(g_.merged_weight[c * kTaps + tap]);
    s_.for_each_column([&](Index top, Index bottom, Index w) RSFAST_LAMBDA {
      const Vec column = load(rows + s_.columns_at + w), d_column = load(d_columns + w) + d_total;
      slide_window(dz_, top, bottom, w, [&](Index h, const Vec* dz) RSFAST_LAMBDA {
        const Index at = h * pitch + w;
        const Vec gate = rows[h] * column;
        Vec direct = load(gradient + at) * load(attention + at) + d_column;
        Vec convolved = splat(d_rows[h]);
        RSFAST_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          (tap < 4 ? direct : convolved) += taps[tap] * dz[tap];
        }
        store(gradient + at, direct + convolved + gate * du(load(x + at) * gate, dz[4]));
      });
    });
    for (int tap : {0, 2, 6, 8}) {
      gradient[s_.unread_row(tap) * pitch + s_.unread_column(tap)] += d_corners[tap];
    }
  }

  const EmaGroup& g_;
  const EmaShape s_;
  const ParameterGradients totals_;
  FramedPlane dz_;
  float dz_total_ = 0;
  Buffer<double> d_merged_weight_;
  double d_merged_bias_ = 0;
  Buffer<> correlation_, d_mix_, d_tap_means_, d_gates_, d_means_;
};

}  // namespace

void ema_forward(In x, const EmaParameters& parameters, float eps, Out y, int threads) {
  const EmaShape s(x, parameters);
  const Schedule schedule(x, s, threads);
  parallel_ranges(schedule.workers, schedule.tasks, [&](int, Index first, Index last) {
    EmaGroup group(s, parameters, eps);
    const Bundle values(s, schedule.bundle_size);
    schedule.for_each_bundle(first, last, [&](Index image, Index first_group, Index count) {
      values.read(x, image, first_group, count);
      for (Index g = 0; g < count; ++g) {
        group.describe(values.group(g));
        for (Index c = 0; c < s.channels; ++c) {
          float* plane = values.group(g) + c * s.plane;
          for (Index i = 0; i < s.height * s.pitch; i += kLanes) {
            store(plane + i, load(plane + i) * load(group.attention + i));
          }
        }
      }
      values.write(y, image, first_group, count);
    });
  });
}

void ema_backward(In dy, In x, const EmaParameters& parameters, float eps, Out dx, Out d_parameters,
                  int threads) {
  const EmaShape s(x, parameters);
  const Schedule schedule(x, s, threads);
  const Index count = ParameterGradients::count(s.channels), spacing = round_up(count, 8);
  const Buffer<double> totals(schedule.workers * spacing);
  parallel_ranges(schedule.workers, schedule.tasks, [&](int worker, Index first, Index last) {
    EmaGroup group(s, parameters, eps);
    GroupGradient gradient(group, ParameterGradients(totals + worker * spacing, s.channels));
    const Bundle values(s, schedule.bundle_size), gradients(s, schedule.bundle_size);
    schedule.for_each_bundle(first, last, [&](Index image, Index first_group, Index groups) {
      values.read(x, image, first_group, groups);
      gradients.read(dy, image, first_group, groups);
      for (Index g = 0; g < groups; ++g) {
        group.describe(values.group(g));
        gradient.run(values.group(g), gradients.group(g));
      }
      gradients.write(dx, image, first_group, groups);
    });
    gradient.finish();
  });
  for (Index i = 0; i < count; ++i) {
    double sum = 0;
    for (int worker = 0; worker < schedule.workers; ++worker) sum += totals[worker * spacing + i];
    d_parameters.as()[i] = float(sum);
  }
}

}  // namespace rsfast::RSFAST_ISA
