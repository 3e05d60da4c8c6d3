// A batch norm's mean and variance, gathered tile by tile. Sums are of (value - shift), with a
// shift from the tile's first row, so that activations far from zero keep their accuracy.
#pragma once

#include "cpu/kernels.h"
#include "cpu/tiling.h"

namespace rsfast::RSFAST_ISA {

// A map's quantities in a table, counted from its `first`.
enum Moment { kShift, kSum, kSquares, kMoments };

template <class State, class T>
RSFAST_INLINE void start_moments(State& state, int first, const Tile& tile,
                                 const TileView<T>& map) {
  for (Index column = 0; column < tile.width; column += kLanes) {
    const Index lanes = lesser(kLanes, tile.channels_last ? tile.width - column : tile.positions);
    const Vec v = map.get({column, 0, 1, lanes}, 0);
    store(state.at(first + kShift, column),
          tile.channels_last ? v : splat(sum_lanes(v) / float(lanes)));
  }
}

class StripMoments {
 public:
  template <class State>
  RSFAST_INLINE void start(State& state, int first, const Strip& s) {
    shift_ = load(state.at(first + kShift, s.column));
    lanes_ = s.lanes;
  }
  RSFAST_INLINE void add(Vec value) {
    const Vec d = lanes_ == kLanes ? value - shift_ : first_lanes(value - shift_, lanes_);
    sum_ += d;
    squares_ += d * d;
  }
  template <class State>
  RSFAST_INLINE void finish(State& state, int first, const Strip& s) const {
    add_to(state.at(first + kSum, s.column), sum_);
    add_to(state.at(first + kSquares, s.column), squares_);
  }

 private:
  Vec shift_, sum_ = {}, squares_ = {};
  Index lanes_;
};

// For NCHW, where all the lanes are one channel.
template <class State>
RSFAST_INLINE void fold_moments(State& state, int first) {
  state.folded(first + kShift) = *state.at(first + kShift);
  state.fold_sum(first + kSum);
  state.fold_sum(first + kSquares);
}

// One channel's tiles merged in double, or the norm's fixed statistics if it has them.
struct ChannelMoments {
  double mean, variance, count;

  ChannelMoments(const Norm& norm, const Tiling& tiling, const ChannelTable& table, int first,
                 Index c)
      : count(double(tiling.images * tiling.area)) {
    if (norm.mean.data) {
      mean = norm.mean.as()[c];
      variance = norm.variance.as()[c];
      return;
    }
    const double origin = table.at(0, first + kShift)[c];
    double sum = 0, squares = 0;
    for (Index image = 0, slot = 0; image < tiling.images; ++image) {
      for (Index chunk = 0; chunk < tiling.chunks; ++chunk, ++slot) {
        const double shift = table.at(slot, first + kShift)[c] - origin;
        const double own = table.at(slot, first + kSum)[c];
        const double moved = own + shift * double(tiling.positions_in(chunk));
        sum += moved;
        squares += table.at(slot, first + kSquares)[c] + shift * (own + moved);
      }
    }
    mean = origin + sum / count;
    variance = at_least(squares - sum * sum / count, 0.) / count;
  }

  float unbiased_variance() const { return float(variance * count / at_least(count - 1, 1.)); }
  float rstd(float eps) const { return float(1 / __builtin_sqrt(variance + eps)); }
};

}  // namespace rsfast::RSFAST_ISA
