// Streams over (B, C, H, W) maps in memory order, with one loop body for both layouts.
//
// A tile is a matrix cut from one image. In channels-last its rows are positions and its columns
// channels. In NCHW it is a run of one channel's positions, folded into rows of one vector. Either
// way a column belongs to one channel, so per-channel values and sums simply live in lanes.
// Every map's H and W must merge into a single stride.
#pragma once

#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {

// Floats indexed by (slot, quantity, channel), with whole vectors of channels.
class ChannelTable {
 public:
  ChannelTable(Index slots, int quantities, Index channels)
      : pitch(round_up(channels)), quantities_(quantities), data_(slots * quantities * pitch) {}
  RSFAST_INLINE float* at(Index slot, int quantity) const {
    return data_ + (slot * quantities_ + quantity) * pitch;
  }
  const Index pitch;

 private:
  const int quantities_;
  Buffer<> data_;
};

// Some rows of one vector-wide column of a tile.
struct Strip {
  Index column, first_row, last_row, lanes;

  // Calls use(row, compute(row)), several rows at a time. Their instructions then interleave, where
  // one row's long chain would leave the arithmetic units waiting.
  template <class Compute, class Use>
  RSFAST_INLINE void for_each_row(Compute&& compute, Use&& use) const {
    constexpr int kRows = kLanes == 16 ? 4 : 2;
    Index row = first_row;
    for (; row + kRows <= last_row; row += kRows) {
      Vec values[kRows];
      RSFAST_UNROLL for (int i = 0; i < kRows; ++i) values[i] = compute(row + i);
      RSFAST_UNROLL for (int i = 0; i < kRows; ++i) use(row + i, values[i]);
    }
    for (; row < last_row; ++row) use(row, compute(row));
  }
};

template <class T>
struct TileView {
  T* data;
  Index row_stride, rows_ahead;
  bool exceeds_cache;

  RSFAST_INLINE Vec get(const Strip& s, Index row) const {
    const T* p = data + row * row_stride + s.column;
    __builtin_prefetch(p + rows_ahead * row_stride);  // the hardware stops at a page
    return load(p, s.lanes);
  }
  RSFAST_INLINE void set(const Strip& s, Index row, Vec v) const {
    T* p = data + row * row_stride + s.column;
    exceeds_cache ? stream(p, v, s.lanes) : store(p, v, s.lanes);
  }
};

struct Tile {
  bool channels_last, exceeds_cache;
  Index image, channel, position;  // of the first element
  Index slot;                      // image * chunks + chunk
  Index positions, width;
  Index short_height;  // of strips that keep the walk close to memory order, for the prefetchers
  Index rows_ahead;    // to prefetch, in float32

  template <class T>
  RSFAST_INLINE TileView<T> view(const Tensor& map) const {
    const Index step = position_stride(map);
    return {map.as<T>() + image * map.stride[0] + channel * map.stride[1] + position * step,
            channels_last ? step : kLanes, greater(2 * short_height, rows_ahead * 4 / sizeof(T)),
            exceeds_cache};
  }

  // A value per channel, or per channel of this tile's image, in the lanes of a strip.
  RSFAST_INLINE Vec lanes_of(const float* values, const Strip& s) const {
    return channels_last ? load(values + s.column) : splat(values[channel]);
  }
  RSFAST_INLINE Vec lanes_of(const ChannelTable& table, int quantity, const Strip& s) const {
    return lanes_of(table.at(image, quantity), s);
  }

  template <class Body>
  RSFAST_INLINE void for_each_strip(Body&& body) const {
    const Index rows = channels_last ? positions : positions / kLanes;
    const Index height = channels_last ? short_height : rows;
    const Index rest = channels_last ? width % kLanes : positions % kLanes;
    const Index whole = channels_last ? width - rest : kLanes;
    for (Index top = 0; top < rows; top += height) {
      const Index bottom = lesser(top + height, rows);
      for (Index column = 0; column < whole; column += kLanes) {
        body(Strip{column, top, bottom, kLanes});
      }
      if (channels_last && rest) body(Strip{whole, top, bottom, rest});
    }
    if (!channels_last && rest) body(Strip{0, rows, rows + 1, rest});
  }
};

// Running values in a tile's lanes, which end up in the tile's slot of a table.
template <int Quantities>
class TileState {
 public:
  RSFAST_INLINE TileState(const Tile& tile, const ChannelTable& table)
      : tile_(tile),
        table_(table),
        data_(tile.channels_last ? table.at(tile.slot, 0) : local_),
        pitch_(tile.channels_last ? table.pitch : kLanes) {}

  RSFAST_INLINE float* at(int quantity, Index column = 0) {
    return data_ + quantity * pitch_ + column;
  }

  // For NCHW, where all the lanes are one channel: where that channel's value belongs.
  RSFAST_INLINE float& folded(int quantity) {
    return table_.at(tile_.slot, quantity)[tile_.channel];
  }
  RSFAST_INLINE void fold_sum(int quantity) { folded(quantity) = sum_lanes(load(at(quantity))); }

 private:
  const Tile& tile_;
  const ChannelTable& table_;
  alignas(64) float local_[Quantities * kLanes] = {};
  float* const data_;
  const Index pitch_;
};

struct Tiling {
  static constexpr Index kMostRows = 256;  // bounds the rounding error of a lane's running sum

  const Index images, channels, area;
  const bool channels_last;
  const Index chunk_size, chunks;  // each image's positions are cut into chunks

  // `result` is in the layout that all the op's maps share.
  explicit Tiling(const Tensor& result)
      : images(result.size[0]),
        channels(result.size[1]),
        area(result.size[2] * result.size[3]),
        channels_last(result.stride[1] == 1 && channels > 1),
        chunk_size(
            round_up(divide_up(area, divide_up(area, kMostRows * (channels_last ? 1 : kLanes))))),
        chunks(divide_up(area, chunk_size)) {}

  Index positions_in(Index chunk) const { return lesser(chunk_size, area - chunk * chunk_size); }

  // A second pass runs `backwards`, to start on what the first left in cache.
  template <class Body>
  void for_each_tile(int threads, bool backwards, const Body& body) const {
    const Index planes = channels_last ? 1 : channels, tasks = images * planes * chunks;
    const int workers = worker_count(threads, tasks, 10 * images * channels * area);
    const bool exceeds_cache = images * channels * area >= 2 << 20;  // with its sibling maps
    const Index width = channels_last ? channels : kLanes;
    const Index short_height = greater(kLanes == 16 ? 4 : 8, 256 / width / 4 * 4);
    const Index rows_ahead = 512 / width, step = backwards ? -1 : 1;
    parallel_ranges(workers, tasks, [&](int, Index first, Index last) {
      // Counted on from here, since a small plane takes less time than these divisions.
      const Index task = backwards ? last - 1 : first;
      Index chunk = task % chunks, plane = task / chunks % planes, image = task / chunks / planes;
      const auto wraps = [=](Index& index, Index count) {
        if (index += step; index >= 0 && index < count) return false;
        index -= step * count;
        return true;
      };
      for (Index i = first; i < last; ++i) {
        body(Tile{channels_last, exceeds_cache, image, plane, chunk * chunk_size,
                  image * chunks + chunk, positions_in(chunk), width, short_height, rows_ahead});
        if (wraps(chunk, chunks) && wraps(plane, planes)) image += step;
      }
      finish_streaming();
    });
  }
};

}  // namespace rsfast::RSFAST_ISA
