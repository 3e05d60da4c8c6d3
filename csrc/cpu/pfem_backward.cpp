// The PFEM gate's gradient in two passes: sums of dt, the gradient inside the SiLU, then the maps'.
#include "cpu/pfem.h"

namespace rsfast::RSFAST_ISA {
namespace {

// What a tile gathers: dt, and dt times each map (x as it is, the branches centred).
enum Gathered { kTotal, kProduct, kGathered = kProduct + 3 };

// A map's gradient is scale * dt + slope * (value - centre) + offset.
enum BackwardCoefficient {
  kSlope = kForwardCoefficients,
  kOffset = kSlope + 3,
  kCoefficients = kOffset + 3
};

// In the order of PfemParameters.
struct ParameterGradients {
  float* all;
  Index channels;
  float* norm_weight(int map) const { return all + 2 * map * channels; }
  float* norm_bias(int map) const { return norm_weight(map) + channels; }
  float* gate_weight(Index row) const { return all + (6 + row) * channels; }
  float* gate_bias() const { return gate_weight(channels); }
};

template <class X, class Branch>
void gather(const Tile& tile, In dy, const Three<Tensor>& maps, const ChannelTable& coefficients,
            const ChannelTable& table) {
  const MapViews<X, Branch> views(tile, maps);
  const TileView<X> upstream = tile.view<X>(dy);
  TileState<kGathered> state(tile, table);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const BranchSum sum(tile, coefficients, s);
    Vec totals[kGathered] = {};
    for (Index row = s.first_row; row < s.last_row; ++row) {
      const Three<Vec> v = views.get(s, row);
      const Vec dt = through_silu<X>(upstream.get(s, row), sum(v));  // 0 in spare lanes, as dy is
      totals[kTotal] += dt;
      totals[kProduct] += dt * v.item[0];
      RSFAST_UNROLL for (int m = 1; m < 3; ++m) {
        totals[kProduct + m] += dt * (v.item[m] - sum.centre[m]);
      }
    }
    RSFAST_UNROLL for (int q = 0; q < kGathered; ++q) add_to(state.at(q, s.column), totals[q]);
  });
  for (int q = 0; !tile.channels_last && q < kGathered; ++q) state.fold_sum(q);
}

template <class X, class Branch>
void scatter(const Tile& tile, In dy, const Three<Tensor>& maps, const ChannelTable& coefficients,
             const Three<Output>& d_maps) {
  const MapViews<X, Branch> views(tile, maps), gradients(tile, d_maps);
  const TileView<X> upstream = tile.view<X>(dy);
  tile.for_each_strip([&](const Strip& s) RSFAST_LAMBDA {
    const BranchSum sum(tile, coefficients, s);
    Vec slope[3], offset[3], d[3];
    RSFAST_UNROLL for (int m = 0; m < 3; ++m) {
      slope[m] = tile.lanes_of(coefficients, kSlope + m, s);
      offset[m] = tile.lanes_of(coefficients, kOffset + m, s);
    }
    for (Index row = s.first_row; row < s.last_row; ++row) {
      const Three<Vec> v = views.get(s, row);
      const Vec dt = through_silu<X>(upstream.get(s, row), sum(v));
      RSFAST_UNROLL for (int m = 0; m < 3; ++m) {
        d[m] = sum.scale[m] * dt + (slope[m] * (v.item[m] - sum.centre[m]) + offset[m]);
      }
      gradients.x.set(s, row, d[0]);
      gradients.first.set(s, row, d[1]);
      gradients.second.set(s, row, d[2]);
    }
  });
}

// The per-channel arithmetic between the two passes.
struct ChannelGradients {
  const Tiling& tiling;
  const PfemParameters& p;
  const PfemState& state;
  const ChannelTable& coefficients;
  const ParameterGradients d;
  const ChannelTable d_logits{tiling.images, 1, tiling.channels};
  const ChannelTable d_pools{tiling.images, 1, tiling.channels};

  // Records a norm's parameter gradients, and what its batch statistics pass back to the map.
  void through_norm(int m, Index c, double d_weight, double d_bias) const {
    d.norm_weight(m)[c] = float(d_weight);
    d.norm_bias(m)[c] = float(d_bias);
    if (p.norms[m].mean.data) return;
    const double rstd = state.rstd(m)[c];
    const double share = -p.norms[m].weight.as()[c] * rstd / double(tiling.images * tiling.area);
    for (Index image = 0; image < tiling.images; ++image) {
      coefficients.at(image, kSlope + m)[c] = float(share * rstd * d_weight);
      coefficients.at(image, kOffset + m)[c] += float(share * d_bias);
    }
  }

  void through_sum(Index c, const ChannelTable& gathered) const {
    double totals[kGathered] = {}, d_gate_bias = 0;
    std::memset(d.gate_weight(c), 0, tiling.channels * sizeof(float));
    for (Index image = 0, slot = 0; image < tiling.images; ++image) {
      totals[kProduct] = 0;  // the gate differs between images
      for (Index chunk = 0; chunk < tiling.chunks; ++chunk, ++slot) {
        for (int q = 0; q < kGathered; ++q) totals[q] += gathered.at(slot, q)[c];
      }
      const float gate = state.gate(image)[c],
                  d_logit = float(totals[kProduct]) * gate * (1 - gate);
      d_logits.at(image, 0)[c] = d_logit;
      d_gate_bias += d_logit;
      add_scaled(d.gate_weight(c), d_logit, state.pool(image), tiling.channels);
    }
    d.gate_bias()[c] = float(d_gate_bias);
    for (int m = 1; m < 3; ++m)
      through_norm(m, c, totals[kProduct + m] * state.rstd(m)[c], totals[kTotal]);
  }

  void through_gate(Index image) const {
    for (Index o = 0; o < tiling.channels; ++o) {
      add_scaled(d_pools.at(image, 0), d_logits.at(image, 0)[o],
                 p.gate_weight.as() + o * tiling.channels, tiling.channels);
    }
  }

  // What each of the two pools passes to x, in all.
  float pooled_gradient(Index image, Index c) const {
    return d_pools.at(image, 0)[c] * p.norms[0].weight.as()[c] * state.rstd(0)[c];
  }

  void through_pools(Index c) const {
    double d_weight = 0, d_bias = 0;
    for (Index image = 0; image < tiling.images; ++image) {
      d_weight += double(d_pools.at(image, 0)[c]) * state.normalised_pool(image)[c];
      d_bias += 2 * d_pools.at(image, 0)[c];
      coefficients.at(image, kOffset)[c] = pooled_gradient(image, c) / float(tiling.area);
    }
    through_norm(0, c, d_weight, d_bias);
  }
};

}  // namespace

void pfem_backward(In dy, const Three<Tensor>& maps, const PfemParameters& p,
                   const PfemSaved& saved, const Three<Output>& d_maps, Out d_parameters,
                   int threads) {
  const Tensor& dx = d_maps.item[0];
  const Tiling tiling(dx);
  const PfemState state(saved, tiling);
  const Index images = tiling.images, channels = tiling.channels;
  const ChannelTable gathered(images * tiling.chunks, kGathered, channels);
  const ChannelTable coefficients(images, kCoefficients, channels);
  const ChannelGradients gradients{tiling, p, state, coefficients, {d_parameters.as(), channels}};
  for (Index image = 0; image < images; ++image)
    fill_forward_coefficients(coefficients, p, state, image);

  with_map_types(maps, [&](auto x, auto branch) {
    using X = decltype(x);
    using Branch = decltype(branch);
    tiling.for_each_tile(threads, false, [&](const Tile& tile) {
      gather<X, Branch>(tile, dy, maps, coefficients, gathered);
    });
    const Index work = images * channels * (channels + 100 * tiling.chunks);
    parallel_for(threads, channels, work, [&](Index c) { gradients.through_sum(c, gathered); });
    parallel_for(threads, images, work, [&](Index image) { gradients.through_gate(image); });
    for (Index c = 0; c < channels; ++c) gradients.through_pools(c);
    tiling.for_each_tile(threads, true, [&](const Tile& tile) {
      scatter<X, Branch>(tile, dy, maps, coefficients, d_maps);
    });
    parallel_for(threads, images, 300 * images * channels, [&](Index image) {
      for (Index c = 0; c < channels; ++c) {
        X* peak = dx.as<X>() + image * dx.stride[0] + c * dx.stride[1] +
                  state.peak(image)[c] * position_stride(dx);
        store(peak, load(peak, 1) + gradients.pooled_gradient(image, c), 1);
      }
    });
  });
}

}  // namespace rsfast::RSFAST_ISA
