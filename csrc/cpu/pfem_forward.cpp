// The PFEM gate in two passes over its maps: statistics, then the output.
#include "cpu/moments.h"
#include "cpu/pfem.h"

namespace rsfast::RSFAST_ISA {
namespace {

// What a tile gathers: each map's moments, then these.
enum Gathered { kPeak = 3 * kMoments, kPeakAt, kGathered };

// The norm's maximum is at x's maximum, at its minimum, or everywhere, by the weight's sign.
float sign_of(float weight) { return float((weight > 0) - (weight < 0)); }

// Without `Branches`, their norms use running statistics and only x is read.
template <class X, class Branch, bool Branches>
void gather(const Tile& tile, const Three<Tensor>& maps, const ChannelTable& signs,
            const ChannelTable& table) {
  constexpr int kMaps = Branches ? 3 : 1;
  const MapViews<X, Branch> views(tile, maps);
  TileState<kGathered> state(tile, table);
  start_moments(state, 0, tile, views.x);
  if (Branches) {
    start_moments(state, kMoments, tile, views.first);
    start_moments(state, 2 * kMoments, tile, views.second);
  }
  for (Index column = 0; column < tile.width; column += kLanes) {
    store(state.at(kPeak, column), splat(-__builtin_inff()));
  }

  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const Vec sign = tile.lanes_of(signs, 0, s);
    const IntVec live = lane_numbers(Lanes{}) < int32_t(s.lanes);
    StripMoments moments[kMaps];
    RSFAST_UNROLL for (int m = 0; m < kMaps; ++m) moments[m].start(state, m * kMoments, s);
    Vec peak = load(state.at(kPeak, s.column)), peak_at = load(state.at(kPeakAt, s.column));
    Vec here = splat(float(s.first_row));
    for (Index row = s.first_row; row < s.last_row; ++row, here += 1.f) {
      const Three<Vec> v = views.get(s, row);
      RSFAST_UNROLL for (int m = 0; m < kMaps; ++m) moments[m].add(v.item[m]);
      const Vec candidate = live ? v.item[0] * sign : peak;
      peak_at = candidate > peak ? here : peak_at;
      peak = at_least(peak, candidate);
    }
    RSFAST_UNROLL for (int m = 0; m < kMaps; ++m) moments[m].finish(state, m * kMoments, s);
    store(state.at(kPeak, s.column), peak);
    store(state.at(kPeakAt, s.column), peak_at);
  });
  if (tile.channels_last) return;

  for (int m = 0; m < kMaps; ++m) fold_moments(state, m * kMoments);
  const Vec peaks = load(state.at(kPeak)), peak = largest_lane(peaks);
  const Vec positions =
      load(state.at(kPeakAt)) * float(kLanes) + __builtin_convertvector(lane_numbers(Lanes{}), Vec);
  state.folded(kPeak) = peak[0];
  state.folded(kPeakAt) = -largest_lane(peaks == peak ? -positions : splat(-__builtin_inff()))[0];
}

// Merges one channel's tiles, in double, into its moments and its pooled values.
void summarise(Index c, const Tiling& tiling, const ChannelTable& table, const Tensor& x,
               const PfemParameters& p, const Three<float>& eps, const PfemState& state) {
  double mean_of_x = 0;
  for (int m = 0; m < 3; ++m) {
    const ChannelMoments found(p.norms[m], tiling, table, m * kMoments, c);
    if (m == 0) mean_of_x = found.mean;
    state.mean(m)[c] = float(found.mean);
    state.unbiased_variance(m)[c] = found.unbiased_variance();
    state.rstd(m)[c] = found.rstd(eps.item[m]);
  }

  const float weight = p.norms[0].weight.as()[c], bias = p.norms[0].bias.as()[c];
  for (Index image = 0, slot = 0; image < tiling.images; ++image) {
    double sum = 0;
    float peak = -__builtin_inff();
    Index peak_at = 0;
    for (Index chunk = 0; chunk < tiling.chunks; ++chunk, ++slot) {
      sum += table.at(slot, kSum)[c] +
             double(table.at(slot, kShift)[c]) * double(tiling.positions_in(chunk));
      if (table.at(slot, kPeak)[c] > peak) {
        peak = table.at(slot, kPeak)[c];
        peak_at = chunk * tiling.chunk_size + Index(table.at(slot, kPeakAt)[c]);
      }
    }
    float extreme = peak * sign_of(weight);
    if (weight == 0) {
      with_element_type(x.dtype, [&](auto element) {
        extreme = load(x.as<decltype(element)>() + image * x.stride[0] + c * x.stride[1], 1)[0];
      });
    }
    const float pooled =
        float(sum / double(tiling.area) + extreme - 2 * mean_of_x) * state.rstd(0)[c];
    state.peak(image)[c] = peak_at;
    state.normalised_pool(image)[c] = pooled;
    state.pool(image)[c] = weight * pooled + 2 * bias;
  }
}

template <class X, class Branch>
void activate(const Tile& tile, const Three<Tensor>& maps, const ChannelTable& coefficients,
              Out y) {
  const MapViews<X, Branch> views(tile, maps);
  const TileView<X> output = tile.view<X>(y);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const BranchSum sum(tile, coefficients, s);
    for (Index row = s.first_row; row < s.last_row; ++row) {
      output.set(s, row, silu<X>(sum(views.get(s, row))));
    }
  });
}

}  // namespace

void pfem_forward(const Three<Tensor>& maps, const PfemParameters& p, const Three<float>& eps,
                  Out y, const PfemSaved& saved, int threads) {
  const Tiling tiling(y);
  const PfemState state(saved, tiling);
  const Index images = tiling.images, channels = tiling.channels;
  const ChannelTable signs(images, 1, channels),
      gathered(images * tiling.chunks, kGathered, channels);
  const ChannelTable coefficients(images, kForwardCoefficients, channels);
  for (Index image = 0; image < images; ++image) {
    for (Index c = 0; c < channels; ++c) signs.at(image, 0)[c] = sign_of(p.norms[0].weight.as()[c]);
  }

  const bool branches = !p.norms[1].mean.data || !p.norms[2].mean.data;
  with_map_types(maps, [&](auto x, auto branch) {
    using X = decltype(x);
    using Branch = decltype(branch);
    const auto gather_tile = branches ? gather<X, Branch, true> : gather<X, X, false>;
    const Tensor& first = maps.item[0];
    const Three<Tensor> read = branches ? maps : Three<Tensor>{{first, first, first}};
    tiling.for_each_tile(threads, false,
                         [&](const Tile& tile) { gather_tile(tile, read, signs, gathered); });
  });
  parallel_for(threads, channels, 300 * channels * images * tiling.chunks,
               [&](Index c) { summarise(c, tiling, gathered, maps.item[0], p, eps, state); });
  parallel_for(threads, channels, images * channels * (channels + 200), [&](Index c) {
    for (Index image = 0; image < images; ++image) {
      const float logit = dot(p.gate_weight.as() + c * channels, state.pool(image), channels);
      state.gate(image)[c] = sigmoid(logit + p.gate_bias.as()[c]);
    }
  });
  for (Index image = 0; image < images; ++image)
    fill_forward_coefficients(coefficients, p, state, image);
  with_map_types(maps, [&](auto x, auto branch) {
    tiling.for_each_tile(threads, true, [&](const Tile& tile) {
      activate<decltype(x), decltype(branch)>(tile, maps, coefficients, y);
    });
  });
}

}  // namespace rsfast::RSFAST_ISA
