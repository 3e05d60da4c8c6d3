// What the two passes of the PFEM gate share. Its three maps are x and the two convolutions'
// outputs.
#pragma once

#include "cpu/kernels.h"
#include "cpu/silu.h"
#include "cpu/tiling.h"

namespace rsfast::RSFAST_ISA {

// The saved tensors: moments (3, 3 maps, C), pooled (3, B, C) and peaks (B, C).
struct PfemState {
  PfemState(const PfemSaved& saved, const Tiling& tiling)
      : s(saved), images(tiling.images), channels(tiling.channels) {}

  float* mean(int map) const { return s.moments.as() + map * channels; }
  float* unbiased_variance(int map) const { return mean(3 + map); }
  float* rstd(int map) const { return mean(6 + map); }
  // mean + maximum of x's norm: before the norm's weight and bias, then after them
  float* normalised_pool(Index image) const { return s.pooled.as() + image * channels; }
  float* pool(Index image) const { return normalised_pool(images + image); }
  float* gate(Index image) const { return normalised_pool(2 * images + image); }
  Index* peak(Index image) const { return s.peaks.as<Index>() + image * channels; }

  const PfemSaved& s;
  const Index images, channels;
};

// The sum inside the SiLU is bias + the sum over the maps of scale * (value - centre).
enum Coefficient { kScale, kCentre = kScale + 3, kBias = kCentre + 3, kForwardCoefficients };

inline void fill_forward_coefficients(const ChannelTable& table, const PfemParameters& p,
                                      const PfemState& state, Index image) {
  for (Index c = 0; c < state.channels; c += kLanes) {
    const auto get = [&](const float* values) { return load(values + c, state.channels - c); };
    store(table.at(image, kScale) + c, get(state.gate(image)));
    store(table.at(image, kBias) + c, get(p.norms[1].bias.as()) + get(p.norms[2].bias.as()));
    for (int m = 0; m < 3; ++m) {
      store(table.at(image, kCentre + m) + c, get(state.mean(m)));
      if (m)
        store(table.at(image, kScale + m) + c, get(p.norms[m].weight.as()) * get(state.rstd(m)));
    }
  }
}

// Under autocast x, of type X, may be float32 while the branches, of type Branch, are 16-bit.
template <class X, class Branch>
struct MapViews {
  TileView<X> x;
  TileView<Branch> first, second;

  template <class Map>
  RSFAST_INLINE MapViews(const Tile& tile, const Three<Map>& maps)
      : x(tile.view<X>(maps.item[0])),
        first(tile.view<Branch>(maps.item[1])),
        second(tile.view<Branch>(maps.item[2])) {}

  RSFAST_INLINE Three<Vec> get(const Strip& s, Index row) const {
    return {{x.get(s, row), first.get(s, row), second.get(s, row)}};
  }
};

template <class Body>
RSFAST_INLINE void with_map_types(const Three<Tensor>& maps, Body&& body) {
  with_element_type(maps.item[1].dtype, [&](auto branch) {
    if (maps.item[0].dtype == DType::kFloat32) {
      body(float{}, branch);
    } else {
      body(branch, branch);
    }
  });
}

struct BranchSum {
  Vec scale[3], centre[3], bias;

  RSFAST_INLINE BranchSum(const Tile& tile, const ChannelTable& table, const Strip& s)
      : bias(tile.lanes_of(table, kBias, s)) {
    RSFAST_UNROLL for (int m = 0; m < 3; ++m) {
      scale[m] = tile.lanes_of(table, kScale + m, s);
      centre[m] = tile.lanes_of(table, kCentre + m, s);
    }
  }

  // The gate multiplies x itself, not its norm.
  RSFAST_INLINE Vec operator()(const Three<Vec>& v) const {
    return bias + scale[0] * v.item[0] + scale[1] * (v.item[1] - centre[1]) +
           scale[2] * (v.item[2] - centre[2]);
  }
};

}  // namespace rsfast::RSFAST_ISA
