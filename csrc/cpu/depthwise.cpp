// The depthwise 5x5 convolution at stride 1, in either memory format. A tile of pixels and channels
// passes through scratch, where it has a margin of zeros and its pixels are close together.
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {
namespace {

constexpr int kSize = 5, kTaps = kSize * kSize;
constexpr Index kRows = 20, kColumns = 40, kChannels = 32;  // of a tile, at most
constexpr int kRun = 8;                                     // pixels whose sums stay in registers

struct Tile {
  Index image, top, left, channel, rows, columns, channels;

  // (pixels, channels), from a place that is counted from the tile's corner.
  Matrix row_of(const Tensor& map, Index down, Index right, Index count) const {
    const Index* s = map.stride;
    const Index offset =
        image * s[0] + channel * s[1] + (top + down) * s[2] + (left + right) * s[3];
    return {map.data, map.dtype, offset, count, channels, s[3], s[1]};
  }
};

struct Tiling {
  const Index *size, down, across, blocks, tiles;
  const int workers;

  Tiling(In map, int threads)
      : size(map.size),
        down(divide_up(size[2], kRows)),
        across(divide_up(size[3], kColumns)),
        blocks(divide_up(size[1], kChannels)),
        tiles(size[0] * down * across * blocks),
        workers(worker_count(threads, tiles, 20 * size[0] * size[1] * size[2] * size[3])) {}

  Tile operator[](Index i) const {
    const Index channel = i % blocks * kChannels, left = i / blocks % across * kColumns;
    const Index top = i / blocks / across % down * kRows;
    return {i / blocks / across / down,
            top,
            left,
            channel,
            lesser(kRows, size[2] - top),
            lesser(kColumns, size[3] - left),
            lesser(kChannels, size[1] - channel)};
  }
};

template <int Margin>
class Patch {
 public:
  static constexpr Index kWidth = kColumns + 2 * Margin;

  Patch() : pixels_((kRows + 2 * Margin) * kWidth * kChannels) {}

  void read(In map, const Tile& tile) const {
    const Index first = greater(0, Margin - tile.left);
    const Index last = lesser(tile.columns + 2 * Margin, map.size[3] - tile.left + Margin);
    for (Index i = 0; i < tile.rows + 2 * Margin; ++i) {
      const bool inside = tile.top + i >= Margin && tile.top + i - Margin < map.size[2];
      std::memset(at(i, 0), 0, (inside ? first : kWidth) * kChannels * sizeof(float));
      if (!inside) continue;
      read_matrix(tile.row_of(map, i - Margin, first - Margin, last - first), at(i, first),
                  kChannels);
      std::memset(at(i, last), 0,
                  (lesser(kWidth, last + Margin) - last) * kChannels * sizeof(float));
    }
  }

  RSFAST_INLINE float* at(Index row, Index column) const {
    return pixels_ + (row * kWidth + column) * kChannels;
  }

 private:
  const Buffer<> pixels_;
};

// `taps` is (kTaps, channels).
void correlate(const Patch<kSize / 2>& patch, const Tile& tile, Rows taps, const float* bias,
               Out y) {
  float line[kColumns * kChannels];
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index c = 0; c < tile.channels; c += kLanes) {
      const Vec start = bias ? load(bias + tile.channel + c, tile.channels - c) : Vec{};
      for (Index column = 0; column < tile.columns; column += kRun) {
        Vec sums[kRun];
        RSFAST_UNROLL for (Vec& sum : sums) sum = start;
        for (int i = 0; i < kSize; ++i) {
          const float* pixels = patch.at(row + i, column) + c;
          RSFAST_UNROLL for (int j = 0; j < kSize; ++j) {
            const Vec weight = load(taps[i * kSize + j] + tile.channel + c);
            RSFAST_UNROLL for (int p = 0; p < kRun; ++p) {
              sums[p] += weight * load(pixels + (p + j) * kChannels);
            }
          }
        }
        RSFAST_UNROLL for (int p = 0; p < kRun; ++p)
            store(line + (column + p) * kChannels + c, sums[p]);
      }
    }
    write_matrix(line, kChannels, tile.row_of(y, row, 0, tile.columns));
  }
}

// Adds each product of x and a shifted dy to that shift's row of `sums`.
void add_products(const Patch<0>& x, const Patch<kSize / 2>& dy, const Tile& tile, Rows sums) {
  for (Index c = 0; c < tile.channels; c += kLanes) {
    for (int i = 0; i < kSize; ++i) {
      Vec found[kSize] = {};
      for (Index row = 0; row < tile.rows; ++row) {
        for (Index column = 0; column < tile.columns; ++column) {
          const Vec value = load(x.at(row, column) + c);
          RSFAST_UNROLL for (int j = 0; j < kSize; ++j) found[j] +=
              value * load(dy.at(row + i, column + j) + c);
        }
      }
      RSFAST_UNROLL for (int j = 0; j < kSize; ++j)
          add_to(sums[i * kSize + j] + tile.channel + c, found[j]);
    }
  }
}

// The backward pass meets the taps in reverse.
Rows reversed(Rows taps) { return {taps[kTaps - 1], -taps.pitch}; }

}  // namespace

void depthwise_forward(In x, In weight, In bias, Out y, int threads) {
  const Tiling tiling(x, threads);
  const Scratch taps(kTaps, x.size[1]);
  taps.read(taps_of(weight, 1, 0));
  parallel_ranges(tiling.workers, tiling.tiles, [&](int, Index first, Index last) {
    const Patch<kSize / 2> patch;
    for (Index i = first; i < last; ++i) {
      patch.read(x, tiling[i]);
      correlate(patch, tiling[i], taps.rows, bias.as(), y);
    }
  });
}

// A gradient that is not needed is None.
void depthwise_backward(In dy, In x, In weight, Out dx, Out d_weight, int threads) {
  const Tiling tiling(x, threads);
  const Scratch taps(kTaps, x.size[1]), sums(tiling.workers * kTaps, x.size[1]);
  taps.read(taps_of(weight, 1, 0));
  parallel_ranges(tiling.workers, tiling.tiles, [&](int worker, Index first, Index last) {
    const Patch<kSize / 2> upstream;
    const Patch<0> input;
    for (Index i = first; i < last; ++i) {
      upstream.read(dy, tiling[i]);
      if (dx.data) correlate(upstream, tiling[i], reversed(taps.rows), nullptr, dx);
      if (!d_weight.data) continue;
      input.read(x, tiling[i]);
      add_products(input, upstream, tiling[i], reversed(sums.rows.from(worker * kTaps)));
    }
  });
  if (!d_weight.data) return;
  const Index each_worker = kTaps * sums.rows.pitch;
  add_up({sums.rows.data, each_worker}, tiling.workers, each_worker);
  sums.write(taps_of(d_weight, 1, 0));
}

}  // namespace rsfast::RSFAST_ISA
