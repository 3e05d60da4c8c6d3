// The direct convolution and its gradients. convolution.h explains planes, phases and runs.
#include "cpu/convolution.h"

namespace rsfast::RSFAST_ISA {
namespace {

template <class T>
void forward(In x, In weight, In bias, int stride, Out y, int threads) {
  const Geometry g(x, weight, stride, y, true, threads);
  const PackedWeights<T> weights(g, weight, false, true);
  parallel_ranges(g.workers, y.size[0] * g.height, [&](int, Index first, Index last) {
    const Input<T> input(g, x, stride);
    const Planes source(g, g.phases(), weights.depth);
    const Buffer<T*> places(g.plane_pixels());
    const Buffer<T> sink(g.outputs);
    Sweep sweep;
    for (int t = 0; t < g.taps; ++t) sweep.add(t, source.at(g.tap[t].phase, 0, g.tap[t].shift));
    g.for_each_band(first, last, [&](const Band& band, const Band& next) {
      const Window<T> map = input(band);
      for (int phase = 0; phase < g.phases(); ++phase) {
        // At stride 2, only odd rows reach above the band, and none below it.
        const bool above = g.stride == 1 || phase >= 2, below = g.stride == 1;
        source.read(map, g.stride, phase, band, -above * g.margin, band.rows + below * g.margin);
      }
      Prefetcher ahead;
      if (next.rows) {
        input.prefetch(ahead, next, weight.size[2] / 2);
        Window<T>(y, next.image).prefetch(ahead, next.top, next.top + next.rows);
        ahead.pace(tiles_in(g.pixels(band.rows), g.outputs));
      }
      g.locate<T>(places, band, {y, band.image}, 1, 0, sink);
      convolve_run<T>(sweep, source, g.pixels(band.rows), weights, bias.as(), places, ahead);
    });
  });
}

// The weight's gradient stays in registers for this many outputs by two vectors of inputs.
constexpr int kTileOutputs = kLanes == 16 ? 8 : 4;

// One worker's sum of the weight's gradient. This product runs along the pixels, so in bfloat16 a
// word pairs a pixel from the first half of the run with one from the second.
template <class T>
class WeightGradient {
 public:
  WeightGradient(const Geometry& g, Rows sums)
      : g_(g),
        sums_(sums),
        pairs_(g, kPerWord<T> - 1, g.outputs),
        inputs_(g.plane_pixels() * kBlock, kUnset) {}

  static Index tiles(const Geometry& g) {
    return g.taps * divide_up(g.outputs, kTileOutputs) * divide_up(g.inputs, kBlock);
  }

  void start(const Planes& dy, Index pixels) {
    depth_ = divide_up(pixels, kPerWord<T>);
    upstream_ = kPerWord<T> == 1 ? &dy : &pairs_;
    if constexpr (kPerWord<T> == 2) {
      const Index reach = g_.origin(), count = depth_ + 2 * reach, half = depth_ * 2 * kLanes;
      for (Index chunk = 0; chunk < pairs_.chunks; ++chunk) {
        const T* from = reinterpret_cast<T*>(dy.at(0, chunk / 2, -reach)) + chunk % 2 * kLanes;
        Word* to = pairs_.at(0, chunk, -reach);
        for (Index i = 0; i < count; ++i, from += 2 * kLanes, to += kLanes) {
          words_at(to) = pair_up(load(from), load(from + half));
        }
      }
    }
  }

  // `places` locates this phase of x.
  void add(int phase, T* const* places, Prefetcher& ahead) const {
    for (Index input = 0; input < g_.inputs; input += kBlock) {
      g_.inputs - input > kLanes ? add_block<2>(phase, places, input, ahead)
                                 : add_block<1>(phase, places, input, ahead);
    }
  }

 private:
  template <int Vectors>
  void add_block(int phase, T* const* places, Index input, Prefetcher& ahead) const {
    const Index depth = depth_, count = g_.inputs - input;
    Word* to = inputs_;
    for (Index q = 0; q < depth; ++q) {
      RSFAST_UNROLL for (int lane = 0; lane < Vectors * kLanes; lane += kLanes, to += kLanes) {
        const auto get = [&](Index at) { return load(places[at] + input + lane, count - lane); };
        words_at(to) = kPerWord<T> == 1 ? Words(get(q)) : pair_up(get(q), get(q + depth));
      }
    }
    for (Index output = 0; output < g_.outputs; output += kTileOutputs) {
      for (int t = 0; t < g_.taps; ++t) {
        if (g_.tap[t].phase != phase) continue;
        ahead.step();
        add_tile<Vectors>(upstream_->at(0, output / kLanes, -g_.tap[t].shift) + output % kLanes,
                          {sums_[output * g_.taps + t] + input, g_.taps * sums_.pitch});
      }
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void add_tile(const Word* dy, Rows to) const {
    Vec sums[kTileOutputs][Vectors] = {};
    RSFAST_UNROLL for (int r = 0; r < kTileOutputs; ++r) {
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) __builtin_prefetch(to[r] + v * kLanes, 1, 2);
    }
    accumulate<T, 1, kLanes>(sums, dy, inputs_, depth_);
    RSFAST_UNROLL for (int r = 0; r < kTileOutputs; ++r) {
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) add_to(to[r] + v * kLanes, sums[r][v]);
    }
  }

  const Geometry& g_;
  const Rows sums_;  // (output, tap) x input
  const Planes pairs_;
  const Buffer<uint32_t> inputs_;
  const Planes* upstream_ = nullptr;
  Index depth_ = 0;
};

template <class T>
void backward(In dy, In x, In weight, int stride, Out dx, Out d_weight, int threads) {
  const Geometry g(x, weight, stride, dy, !dx.data, threads);
  const PackedWeights<T> weights(g, weight, true, dx.data);
  const Index rows = d_weight.data ? round_up(g.outputs, kTileOutputs) * g.taps : 0;
  const Index pitch = round_up(g.inputs);
  const Buffer<> storage(g.workers * rows * pitch + kLanes, kUnset);
  const Rows sums{storage, pitch};  // each worker's, one below another
  parallel_ranges(g.workers, dy.size[0] * g.height, [&](int worker, Index first, Index last) {
    std::memset(sums[worker * rows], 0, rows * pitch * sizeof(float));
    const Input<T> input(g, x, stride);
    const Planes source(g, 1, weights.depth);
    const Buffer<T*> places(g.plane_pixels());
    const Buffer<T> sink(g.inputs), zeros(g.inputs);
    WeightGradient<T> of_weight(g, sums.from(worker * rows));
    g.for_each_band(first, last, [&](const Band& band, const Band& next) {
      const Index pixels = g.pixels(band.rows), above = g.stride == 1 ? g.margin : 0;
      source.read<T>({dy, band.image}, 1, 0, band, -above, band.rows + g.margin);
      Prefetcher ahead;
      if (next.rows) {
        const Index bottom = next.top + next.rows;
        Window<T>(dy, next.image).prefetch(ahead, next.top - above, bottom + g.margin);
        if (rows) input.prefetch(ahead, next, g.unfolded);
        if (dx.data) Window<T>(dx, next.image).prefetch(ahead, next.top * stride, bottom * stride);
      }
      if (dx.data) ahead.pace(g.phases() * tiles_in(pixels, g.inputs) * (rows ? 2 : 1));
      for (int phase = 0; dx.data && phase < g.phases(); ++phase) {
        Sweep sweep;
        for (int t = 0; t < g.taps; ++t) {
          if (g.tap[t].phase == phase) sweep.add(t, source.at(0, 0, -g.tap[t].shift));
        }
        g.locate<T>(places, band, {dx, band.image}, g.stride, phase, sink);
        convolve_run<T>(sweep, source, pixels, weights, nullptr, places, ahead);
      }
      if (!rows) return;
      ahead.pace(of_weight.tiles(g) * (dx.data ? 2 : 1));
      of_weight.start(source, pixels);
      const Window<T> map = input(band);
      for (int phase = 0; phase < g.phases(); ++phase) {
        g.locate<T>(places, band, map, g.stride, phase, zeros);
        of_weight.add(phase, places, ahead);
      }
    });
  });
  if (!rows) return;

  parallel_for(threads, g.outputs, 10 * g.workers * rows * pitch, [&](Index output) {
    float* total = sums[output * g.taps];
    add_up({total, rows * pitch}, g.workers, g.taps * pitch);
    write_matrix(total, g.unfolded ? x.size[1] : pitch, taps_of(d_weight, 0, output));
  });
}

}  // namespace

void convolution_forward(In x, In weight, In bias, int stride, Out y, int threads) {
  (x.dtype == DType::kFloat32 ? forward<float> : forward<BFloat16>)(x, weight, bias, stride, y,
                                                                    threads);
}

// A gradient that is not needed is None.
void convolution_backward(In dy, In x, In weight, int stride, Out dx, Out d_weight, int threads) {
  (x.dtype == DType::kFloat32 ? backward<float> : backward<BFloat16>)(dy, x, weight, stride, dx,
                                                                      d_weight, threads);
}

}  // namespace rsfast::RSFAST_ISA
