// activation(batch norm(x) + before) + after, with at most one of the two addends. Each direction
// takes two passes over the maps: sums, then the result. `moments` is (3, C): mean, unbiased
// variance and 1 / deviation.
#include "cpu/activations.h"
#include "cpu/moments.h"

namespace rsfast::RSFAST_ISA {
namespace {

// The norm gives t = scale (x - centre) + bias. dx is scale dt + slope (x - centre) + offset.
enum Coefficient { kScale, kCentre, kBias, kSlope, kOffset, kCoefficients };

void fill_coefficients(const ChannelTable& table, const Norm& norm, In moments, Index c) {
  table.at(0, kScale)[c] = norm.weight.as()[c] * moments.as()[2 * moments.size[1] + c];
  table.at(0, kCentre)[c] = moments.as()[c];
  table.at(0, kBias)[c] = norm.bias.as()[c];
}

struct Affine {
  Vec scale, centre, bias;

  RSFAST_INLINE Affine(const Tile& tile, const ChannelTable& table, const Strip& s)
      : scale(tile.lanes_of(table.at(0, kScale), s)),
        centre(tile.lanes_of(table.at(0, kCentre), s)),
        bias(tile.lanes_of(table.at(0, kBias), s)) {}

  RSFAST_INLINE Vec operator()(Vec x) const { return scale * (x - centre) + bias; }
};

void blend(const Tensor& running, Index c, float value, float momentum) {
  with_element_type(running.dtype, [&](auto element) {
    auto* p = running.as<decltype(element)>() + c * running.stride[0];
    store(p, load(p, 1) * (1 - momentum) + value * momentum, 1);
  });
}

template <class T>
void gather_moments(const Tile& tile, In x, const ChannelTable& table) {
  const TileView<T> input = tile.view<T>(x);
  TileState<kMoments> state(tile, table);
  start_moments(state, 0, tile, input);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    StripMoments moments;
    moments.start(state, 0, s);
    for (Index row = s.first_row; row < s.last_row; ++row) moments.add(input.get(s, row));
    moments.finish(state, 0, s);
  });
  if (!tile.channels_last) fold_moments(state, 0);
}

enum class Addend { kNone, kBefore, kAfter };

template <class T, Addend Place, class Function>
void activate(const Tile& tile, In x, In residual, const ChannelTable& coefficients,
              Function function, Out y) {
  const TileView<T> input = tile.view<T>(x), output = tile.view<T>(y);
  const TileView<T> addend = tile.view<T>(Place == Addend::kNone ? x : residual);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const Affine affine(tile, coefficients, s);
    s.for_each_row(
        [&](Index row) RSFAST_LAMBDA {
          const Vec t = affine(input.get(s, row));
          const Vec value = function(Place == Addend::kBefore ? t + addend.get(s, row) : t);
          return Place == Addend::kAfter ? value + addend.get(s, row) : value;
        },
        [&](Index row, Vec value) RSFAST_LAMBDA { output.set(s, row, value); });
  });
}

enum Gathered { kTotal, kProduct, kGathered };  // of dt, and of dt (x - centre)

// dt is also the gradient of an addend before the activation.
template <class T, bool Before, class Function>
void gather_gradient(const Tile& tile, In dy, In x, In before, const ChannelTable& coefficients,
                     Function function, const ChannelTable& table, Out d_before) {
  const TileView<T> input = tile.view<T>(x), upstream = tile.view<T>(dy);
  const TileView<T> addend = tile.view<T>(Before ? before : x),
                    output = tile.view<T>(Before ? static_cast<In>(d_before) : x);
  TileState<kGathered> state(tile, table);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const Affine affine(tile, coefficients, s);
    Vec total = {}, product = {};
    s.for_each_row(
        [&](Index row) RSFAST_LAMBDA {  // 0 in spare lanes, as dy is
          const Vec t = affine(input.get(s, row));
          return function.gradient(upstream.get(s, row), Before ? t + addend.get(s, row) : t);
        },
        [&](Index row, Vec dt) RSFAST_LAMBDA {
          if (Before) output.set(s, row, dt);
          total += dt;
          product += dt * (input.get(s, row) - affine.centre);
        });
    add_to(state.at(kTotal, s.column), total);
    add_to(state.at(kProduct, s.column), product);
  });
  for (int q = 0; !tile.channels_last && q < kGathered; ++q) state.fold_sum(q);
}

template <class T, class Function>
void scatter(const Tile& tile, In dy, In x, const ChannelTable& coefficients, Function function,
             Out dx) {
  const TileView<T> input = tile.view<T>(x), upstream = tile.view<T>(dy), output = tile.view<T>(dx);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const Affine affine(tile, coefficients, s);
    const Vec slope = tile.lanes_of(coefficients.at(0, kSlope), s);
    const Vec offset = tile.lanes_of(coefficients.at(0, kOffset), s);
    s.for_each_row(
        [&](Index row) RSFAST_LAMBDA {
          const Vec value = input.get(s, row),
                    dt = function.gradient(upstream.get(s, row), affine(value));
          return affine.scale * dt + (slope * (value - affine.centre) + offset);
        },
        [&](Index row, Vec d) RSFAST_LAMBDA { output.set(s, row, d); });
  });
}

}  // namespace

void norm_act_forward(In x, const Norm& norm, In before, In after, float eps,
                      const Activation& activation, const Running& running, Out y, Out moments,
                      int threads) {
  const Tiling tiling(y);
  const Index channels = tiling.channels,
              slots = norm.mean.data ? 0 : tiling.images * tiling.chunks;
  const ChannelTable gathered(slots, kMoments, channels), coefficients(1, kCoefficients, channels);
  with_activation(x.dtype, activation, [&](auto element, auto function) {
    using T = decltype(element);
    using F = decltype(function);
    if (slots) {
      tiling.for_each_tile(threads, true,
                           [&](const Tile& tile) { gather_moments<T>(tile, x, gathered); });
    }
    parallel_for(threads, channels, 100 * channels * slots, [&](Index c) {
      const ChannelMoments found(norm, tiling, gathered, 0, c);
      moments.as()[c] = float(found.mean);
      moments.as()[channels + c] = found.unbiased_variance();
      moments.as()[2 * channels + c] = found.rstd(eps);
      fill_coefficients(coefficients, norm, moments, c);
      if (!running.mean.data) return;
      blend(running.mean, c, float(found.mean), running.momentum);
      blend(running.variance, c, found.unbiased_variance(), running.momentum);
    });
    if (running.batches.data) ++*running.batches.as<Index>();
    const auto finish = before.data  ? activate<T, Addend::kBefore, F>
                        : after.data ? activate<T, Addend::kAfter, F>
                                     : activate<T, Addend::kNone, F>;
    tiling.for_each_tile(threads, false, [&](const Tile& tile) {
      finish(tile, x, before.data ? before : after, coefficients, function, y);
    });
  });
}

// d_parameters is the weight's gradient, then the bias's.
void norm_act_backward(In dy, In x, const Norm& norm, In before, In moments, bool fixed,
                       const Activation& activation, Out dx, Out d_before, Out d_parameters,
                       int threads) {
  const Tiling tiling(dx);
  const Index channels = tiling.channels, slots = tiling.images * tiling.chunks;
  const ChannelTable gathered(slots, kGathered, channels), coefficients(1, kCoefficients, channels);
  for (Index c = 0; c < channels; ++c) fill_coefficients(coefficients, norm, moments, c);
  with_activation(x.dtype, activation, [&](auto element, auto function) {
    using T = decltype(element);
    using F = decltype(function);
    const auto gather = before.data ? gather_gradient<T, true, F> : gather_gradient<T, false, F>;
    tiling.for_each_tile(threads, false, [&](const Tile& tile) {
      gather(tile, dy, x, before, coefficients, function, gathered, d_before);
    });
    parallel_for(threads, channels, 50 * channels * slots, [&](Index c) {
      double total = 0, product = 0;
      for (Index slot = 0; slot < slots; ++slot) {
        total += gathered.at(slot, kTotal)[c];
        product += gathered.at(slot, kProduct)[c];
      }
      const double rstd = moments.as()[2 * channels + c];
      d_parameters.as()[c] = float(product * rstd);
      d_parameters.as()[channels + c] = float(total);
      if (fixed) return;
      const double share = -coefficients.at(0, kScale)[c] / double(tiling.images * tiling.area);
      coefficients.at(0, kSlope)[c] = float(share * product * rstd * rstd);
      coefficients.at(0, kOffset)[c] = float(share * total);
    });
    tiling.for_each_tile(threads, true, [&](const Tile& tile) {
      if (before.data) return scatter<T>(tile, d_before, x, coefficients, Identity{}, dx);
      scatter<T>(tile, dy, x, coefficients, function, dx);
    });
  });
}

}  // namespace rsfast::RSFAST_ISA
