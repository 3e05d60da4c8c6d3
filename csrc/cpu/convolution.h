// What the two passes of the direct convolution share. It takes channels-last float32 or bfloat16
// maps whose H and W merge into one stride, and 1x1 or 3x3 weights at a stride of 1 or 2.
//
// A task is a band of output rows. Its source is copied into a plane: the rows end to end, with a
// zero between them. A tap is then a fixed offset, and the band one long run of pixels, of which
// those on the zeros are thrown away. At stride 2 the input splits into four phases (even or odd
// row and column). Each has the output's size, and its own share of the taps.
#pragma once

#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/prefetcher.h"
#include "cpu/words.h"

namespace rsfast::RSFAST_ISA {

// The block of a result that stays in registers is this many pixels by two vectors of channels.
constexpr int kTilePixels = kLanes == 16 ? 12 : 6, kBlock = 2 * kLanes;

struct Band {
  Index image, top, rows;
};

// Some rows of one image of a map.
template <class T>
struct Window {
  T* data;  // at row `top`
  Index top, height, width, channels, step;

  Window(T* data, Index top, Index height, Index width, Index channels, Index step)
      : data(data), top(top), height(height), width(width), channels(channels), step(step) {}
  Window(const Tensor& map, Index image)
      : Window(map.as<T>() + image * map.stride[0], 0, map.size[2], map.size[3], map.size[1],
               position_stride(map)) {}

  T* at(Index row, Index column) const { return data + ((row - top) * width + column) * step; }

  void prefetch(Prefetcher& ahead, Index first, Index last) const {
    first = greater(first, 0), last = lesser(last, height);
    ahead.add(at(first, 0), (last - first) * width, channels * sizeof(T), step * sizeof(T));
  }
};

// Input pixel (stride x (q + shift) + phase) meets output pixel q.
struct Tap {
  int phase;
  Index shift;  // along a plane
};

struct Geometry {
  // With very few input channels, each output pixel's nine neighbours are first laid side by side.
  // That makes it a 1x1 convolution, whose vectors are full.
  const bool unfolded;
  const int stride, margin, taps;
  const Index inputs, outputs, height, width, pitch;
  int workers;
  Index most_rows;
  Tap tap[9];

  Geometry(const Tensor& x, const Tensor& weight, int map_stride, const Tensor& y, bool may_unfold,
           int threads)
      : unfolded(may_unfold && weight.size[2] == 3 && x.size[1] <= 5 &&
                 position_stride(x) == x.size[1]),
        stride(unfolded ? 1 : map_stride),
        margin(unfolded ? 0 : int(weight.size[2] / 2)),
        taps(margin ? 9 : 1),
        inputs(x.size[1] * (unfolded ? 9 : 1)),
        outputs(y.size[1]),
        height(y.size[2]),
        width(y.size[3]),
        pitch(width + margin) {
    const Index rows = y.size[0] * height;
    workers = worker_count(threads, rows, rows * width * (taps * inputs + 50) * outputs / 2);
    // Enough pixels to pay for reading the weights, and few enough for two bands to stay in L2.
    const Index bytes = (phases() * inputs + outputs) * (x.dtype == DType::kFloat32 ? 4 : 2);
    const Index pixels = greater(420, lesser(900, (128 << 10) / bytes));
    most_rows = lesser(height, greater(margin ? 4 : 1, pixels / pitch));
    for (int t = 0; t < taps; ++t) {
      const int down = t / 3 - margin + stride, right = t % 3 - margin + stride;
      tap[t] = {down % stride * stride + right % stride,
                (down / stride - 1) * pitch + right / stride - 1};
    }
  }

  int phases() const { return stride * stride; }
  Index pixels(Index rows) const { return rows * pitch - margin; }
  // Room for a band, its margins, and the last tile's overhang.
  Index plane_pixels() const { return (most_rows + 2 * margin) * pitch + margin + kTilePixels; }
  Index origin() const { return margin * (pitch + 1); }

  // Calls body(band, next) for the rows first..last of all the images. The last `next` is empty.
  template <class Body>
  void for_each_band(Index first, Index last, Body&& body) const {
    const auto band_at = [&](Index row) {
      const Index left = lesser(height - row % height, last - row);
      return Band{row / height, row % height,
                  left ? divide_up(left, divide_up(left, most_rows)) : 0};
    };
    for (Band band = band_at(first); band.rows;) {
      const Band next = band_at(first += band.rows);
      body(band, next);
      band = next;
    }
  }

  // Points each pixel of the band's run at its place in one phase of a map, or else at `nowhere`.
  template <class T>
  void locate(T** places, const Band& band, const Window<T>& map, int map_stride, int phase,
              T* nowhere) const {
    const Index left = phase % map_stride, step = map_stride * map.step;
    for (Index i = 0; i < band.rows; ++i, places += pitch) {
      const Index row = (band.top + i) * map_stride + phase / map_stride;
      const Index count = row < map.height ? divide_up(map.width - left, map_stride) : 0;
      T* place = count ? map.at(row, left) : nowhere;
      for (Index j = 0; j < count; ++j, place += step) places[j] = place;
      for (Index j = count; j < pitch; ++j) places[j] = nowhere;
    }
    for (int j = 0; j < kTilePixels; ++j) places[j] = nowhere;
  }
};

// Words indexed by (phase, chunk of channels, pixel, lane).
class Planes {
 public:
  Planes(const Geometry& g, int phases, Index words)
      : chunks(divide_up(words, kLanes)),
        spacing(odd_lines(g.plane_pixels() * kLanes)),
        g_(g),
        data_(phases * chunks * spacing) {}

  Word* at(int phase, Index chunk, Index pixel) const {
    return data_ + (phase * chunks + chunk) * spacing + (g_.origin() + pixel) * kLanes;
  }

  // Rows first..last of one phase, counted from the band's top. They are zero outside the map.
  template <class T>
  void read(const Window<T>& map, int stride, int phase, const Band& band, Index first,
            Index last) const {
    constexpr Index kChunk = kLanes * kPerWord<T>;
    const Index left = phase % stride, count = divide_up(map.width - left, stride);
    const Index step = stride * map.step, channels = map.channels, gap = spacing;
    for (Index i = first; i < last; ++i) {
      const Index row = (band.top + i) * stride + phase / stride;
      Word* to = at(phase, 0, i * g_.pitch);
      if (row < 0 || row >= map.height) {
        for (Index c = 0; c < chunks; ++c) std::memset(to + c * gap, 0, count * sizeof(Words));
        continue;
      }
      for (Index c = 0; c < channels; c += kChunk, to += gap) {
        const T* from = map.at(row, left) + c;
        for (Index j = 0; j < count; ++j, from += step) {
          words_at(to + j * kLanes) = load_words(from, channels - c);
        }
      }
    }
  }

  const Index chunks, spacing;

 private:
  const Geometry& g_;
  const Buffer<uint32_t> data_;
};

// The input of a band: as it is in memory, or unfolded into scratch.
template <class T>
class Input {
 public:
  Input(const Geometry& g, const Tensor& x, int stride)
      : g_(g),
        x_(x),
        stride_(stride),
        line_pitch_((x.size[3] + 2) * x.size[1] + kRun),
        step_(round_up(g.inputs, 16)),
        lines_(g.unfolded ? 3 * line_pitch_ : 0),
        pixels_(g.unfolded ? g.most_rows * g.width * step_ + kRun : 0) {}

  void prefetch(Prefetcher& ahead, const Band& band, Index halo) const {
    Window<T>(x_, band.image)
        .prefetch(ahead, band.top * stride_ - halo, (band.top + band.rows) * stride_ + halo);
  }

  Window<T> operator()(const Band& band) const {
    const Window<T> map(x_, band.image);
    if (!g_.unfolded) return map;
    const Index channels = map.channels, bytes = map.width * channels * sizeof(T);
    const Index pitch = line_pitch_, step = step_, hop = stride_ * channels, width = g_.width;
    T* to = pixels_;
    for (Index i = 0; i < band.rows; ++i) {
      for (int k = 0; k < 3; ++k) {
        const Index row = (band.top + i) * stride_ + k - 1;
        T* line = lines_ + k * pitch + channels;
        row < 0 || row >= map.height ? std::memset(line, 0, bytes)
                                     : std::memcpy(line, map.at(row, 0), bytes);
      }
      // Each run overwrites what the one before it wrote in excess.
      const T* from = lines_;
      for (Index j = 0; j < width; ++j, from += hop, to += step) {
        RSFAST_UNROLL for (int k = 0; k < 3; ++k) {
          std::memcpy(to + 3 * k * channels, from + k * pitch, kRun * sizeof(T));
        }
      }
    }
    return {pixels_, band.top, g_.height, g_.width, g_.inputs, step};
  }

 private:
  static constexpr Index kRun = 16;  // at least three pixels
  const Geometry& g_;
  const Tensor& x_;
  const Index stride_, line_pitch_, step_;
  const Buffer<T> lines_, pixels_;
};

// The weights in T, as (block of result channels, tap, word of source channels, lane). The forward
// pass's sources are the weight's inputs, and the backward pass's are its outputs.
template <class T>
struct PackedWeights {
  PackedWeights(const Geometry& g, const Tensor& weight, bool backward, bool needed)
      : results(backward ? g.inputs : g.outputs),
        depth(divide_up(backward ? g.outputs : g.inputs, kPerWord<T>)),
        block_words(g.taps * depth * kBlock),
        data(needed ? divide_up(results, kBlock) * block_words : 0, kUnset) {
    if (!needed) return;
    const Index side = weight.size[2], channels = weight.size[!backward];
    const Index sources = backward ? g.outputs : g.inputs, blocks = divide_up(results, kBlock);
    const int workers = worker_count(g.workers, blocks, 20 * blocks * block_words);
    parallel_ranges(workers, blocks, [&](int, Index first, Index last) {
      const Scratch values(side * side * channels, kBlock);
      for (Index result = first * kBlock; result < last * kBlock; result += kBlock) {
        const Index count = lesser(kBlock, results - result), *stride = weight.stride;
        for (Index t = 0; t < side * side; ++t) {
          const Index offset =
              result * stride[backward] + t / side * stride[2] + t % side * stride[3];
          read_matrix({weight.data, weight.dtype, offset, channels, count, stride[!backward],
                       stride[backward]},
                      values.rows[t * channels], kBlock);
        }
        Word* to = block(result);
        for (Index row = 0; row < g.taps * sources; row += sources) {
          for (Index s = 0; s < sources; s += kPerWord<T>) {
            for (Index lane = 0; lane < count; lane += kLanes, to += kLanes) {
              const float* from = values.rows[row + s] + lane;
              if constexpr (kPerWord<T> == 1) {
                words_at(to) = Words(load(from));
              } else {
                const auto rounded = [](Vec v) { return decode(encode(v, T{}), T{}); };
                words_at(to) = pair_up(rounded(load(from)),
                                       s + 1 < sources ? rounded(load(from + kBlock)) : Vec{});
              }
            }
          }
        }
      }
    });
  }

  Word* block(Index result) const { return data + result / kBlock * block_words; }

  const Index results, depth, block_words;
  const Buffer<uint32_t> data;
};

// Some taps over a band: where each one's source starts, and which weights it has.
struct Sweep {
  int count = 0, tap[9];
  const Word* source[9];

  void add(int index, const Word* start) { tap[count] = index, source[count++] = start; }
};

template <class T, int Vectors>
void convolve_tile(const Sweep& sweep, Index spacing, Index pixel, const PackedWeights<T>& weights,
                   Index result, const float* bias, T* const* places) {
  const Index depth = weights.depth, count = weights.results - result;
  Vec sums[kTilePixels][Vectors];
  RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Vec start = bias ? load(bias + result + v * kLanes, count - v * kLanes) : Vec{};
    RSFAST_UNROLL for (int r = 0; r < kTilePixels; ++r) sums[r][v] = start;
  }
  for (int t = 0; t < sweep.count; ++t) {
    const Word* a = sweep.source[t] + pixel * kLanes;
    const Word* b = weights.block(result) + sweep.tap[t] * depth * Vectors * kLanes;
    for (Index k = 0; k < depth; k += kLanes, a += spacing, b += kLanes * Vectors * kLanes) {
      accumulate<T, kLanes, 1>(sums, a, b, lesser(kLanes, depth - k));
    }
  }
  const auto write = [&](Index lanes) RSFAST_LAMBDA {
    RSFAST_UNROLL for (int r = 0; r < kTilePixels; ++r) {
      T* to = places[pixel + r] + result;
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(to + v * kLanes, sums[r][v], v + 1 < Vectors ? kLanes : lanes);
      }
    }
  };
  count >= Vectors* kLanes ? write(kLanes) : write(count % kLanes);
}

inline Index tiles_in(Index pixels, Index results) {
  return divide_up(pixels, kTilePixels) * divide_up(results, kBlock);
}

template <class T>
void convolve_run(const Sweep& sweep, const Planes& source, Index pixels,
                  const PackedWeights<T>& weights, const float* bias, T* const* places,
                  Prefetcher& ahead) {
  // As many result channels at once as have their weights in L2.
  const Index group = greater(1, (64 << 10) / weights.block_words) * kBlock;
  for (Index first = 0; first < weights.results; first += group) {
    const Index last = lesser(first + group, weights.results);
    for (Index pixel = 0; pixel < pixels; pixel += kTilePixels) {
      for (Index result = first; result < last; result += kBlock) {
        ahead.step();
        const auto tile = last - result > kLanes ? convolve_tile<T, 2> : convolve_tile<T, 1>;
        tile(sweep, source.spacing, pixel, weights, result, bias, places);
      }
    }
  }
}

}  // namespace rsfast::RSFAST_ISA
