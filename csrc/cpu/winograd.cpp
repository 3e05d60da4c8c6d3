// The float32 3x3 convolution at stride 1, in either memory format, by Winograd's F(2x2, 3x3).
//
// A tile of 2x2 outputs takes 16 products instead of 36. The transforms only add and halve, so it is
// as accurate as the direct sum; larger tiles are not. In Lavin and Gray's letters,
// y = At [(G w Gt) * (Bt x B)] A.
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {
namespace {

constexpr int kPoints = 16;  // of a transformed tile

// One-dimensional transforms. Values are `step` apart, so that they serve rows and columns.
struct Bt {
  static constexpr int kIn = 4, kOut = 4;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to, int step) {
    to[0] = v[0] - v[2 * step];
    to[step] = v[step] + v[2 * step];
    to[2 * step] = v[2 * step] - v[step];
    to[3 * step] = v[step] - v[3 * step];
  }
};
struct At {
  static constexpr int kIn = 4, kOut = 2;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to, int step) {
    to[0] = v[0] + v[step] + v[2 * step];
    to[step] = v[step] - v[2 * step] - v[3 * step];
  }
};
struct A {
  static constexpr int kIn = 2, kOut = 4;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to, int step) {
    to[0] = v[0];
    to[step] = v[0] + v[step];
    to[2 * step] = v[0] - v[step];
    to[3 * step] = -v[step];
  }
};
struct G {
  static constexpr int kIn = 3, kOut = 4;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to, int step) {
    to[0] = v[0];
    to[step] = 0.5f * (v[0] + v[2 * step] + v[step]);
    to[2 * step] = 0.5f * (v[0] + v[2 * step] - v[step]);
    to[3 * step] = v[2 * step];
  }
};
struct Gt {
  static constexpr int kIn = 4, kOut = 3;
  static RSFAST_INLINE void apply(const Vec* v, Vec* to, int step) {
    to[0] = v[0] + 0.5f * (v[step] + v[2 * step]);
    to[step] = 0.5f * (v[step] - v[2 * step]);
    to[2 * step] = 0.5f * (v[step] + v[2 * step]) + v[3 * step];
  }
};

// A small square of channel vectors in memory.
struct Square {
  float* data;
  Index row_stride, column_stride;
};

template <class T>
RSFAST_INLINE void transform(Square from, Square to, Index channels) {
  for (Index c = 0; c < channels; c += kLanes) {
    Vec values[16], half[16];
    RSFAST_UNROLL for (int i = 0; i < T::kIn; ++i) {
      RSFAST_UNROLL for (int j = 0; j < T::kIn; ++j) {
        values[4 * i + j] = load(from.data + i * from.row_stride + j * from.column_stride + c);
      }
      T::apply(values + 4 * i, half + 4 * i, 1);
    }
    RSFAST_UNROLL for (int j = 0; j < T::kOut; ++j) {
      T::apply(half + j, values + j, 4);
      RSFAST_UNROLL for (int i = 0; i < T::kOut; ++i) {
        store(to.data + i * to.row_stride + j * to.column_stride + c, values[4 * i + j]);
      }
    }
  }
}

// A (rows, channels) matrix for each of the 16 points.
class Points {
 public:
  Points(Index rows, Index channels)
      : pitch_(pitch_for(channels)),
        spacing_(odd_lines(rows * pitch_)),
        data_(kPoints * spacing_) {}
  Rows operator[](int point) const { return {data_ + point * spacing_, pitch_}; }
  Square of_row(Index row) const { return {data_ + row * pitch_, 4 * spacing_, spacing_}; }

 private:
  const Index pitch_, spacing_;
  Buffer<> data_;
};

// A task: some rows and columns of tiles in one image.
struct Block {
  Index image, top, left, rows, columns;  // the corner in pixels, the size in tiles
  Index tiles() const { return rows * columns; }
};

struct Blocking {
  Index images, tile_rows, tile_columns, across, columns, down, rows, tasks;
  int workers;

  Blocking(const Tensor& x, const Tensor& weight, int threads)
      : images(x.size[0]),
        tile_rows(divide_up(x.size[2], 2)),
        tile_columns(divide_up(x.size[3], 2)) {
    // Enough tiles to pay for reading the weights, and few enough to stay in L2.
    const Index tiles = greater(48, lesser(128, 6144 / (weight.size[0] + weight.size[1])));
    across = divide_up(tile_columns, tiles / 2);
    columns = divide_up(tile_columns, across);
    down = divide_up(tile_rows, tiles / columns);
    rows = divide_up(tile_rows, down);
    tasks = images * down * across;
    workers = worker_count(threads, tasks, tasks * tiles * kPoints * weight.size[0] * weight.size[1]);
  }

  Index most_tiles() const { return rows * columns; }

  Block operator[](Index task) const {
    const Index row = task / across % down * rows, column = task % across * columns;
    return {task / across / down, 2 * row, 2 * column, lesser(rows, tile_rows - row),
            lesser(columns, tile_columns - column)};
  }
};

// A block's pixels with a margin around them, as (pixels, channels). It is zero outside the map.
class Pixels {
 public:
  Pixels(const Blocking& most, Index channels, Index margin)
      : margin_(margin),
        pixels_((2 * most.rows + 2 * margin) * (2 * most.columns + 2 * margin), channels) {}

  void place(const Block& block) {
    block_ = block;
    width_ = 2 * block.columns + 2 * margin_;
  }

  void read(const Tensor& map, const Block& block) {
    place(block);
    const Index left = block.left - margin_, first = greater(0, -left);
    const Index last = lesser(width_, map.size[3] - left), pitch = pixels_.rows.pitch;
    for (Index i = 0; i < 2 * block.rows + 2 * margin_; ++i) {
      const Index h = block.top - margin_ + i;
      const Rows row = pixels_.rows.from(i * width_);
      const bool inside = h >= 0 && h < map.size[2];
      std::memset(row[0], 0, (inside ? first : width_) * pitch * sizeof(float));
      if (!inside) continue;
      read_matrix(row_of(map, h, left + first, last - first), row[first], pitch);
      std::memset(row[last], 0, (width_ - last) * pitch * sizeof(float));
    }
  }

  void write(const Tensor& map) const {
    const Index count = lesser(2 * block_.columns, map.size[3] - block_.left);
    for (Index i = 0; i < lesser(2 * block_.rows, map.size[2] - block_.top); ++i) {
      write_matrix(row(i).data, row(i).pitch, row_of(map, block_.top + i, block_.left, count));
    }
  }

  // From the block's first pixel in this row, the margin aside.
  Rows row(Index i) const { return pixels_.rows.from((i + margin_) * width_ + margin_); }

  // Calls body(tile, square) with each tile's pixels, margin included.
  template <class Body>
  RSFAST_INLINE void for_each_tile(Body&& body) const {
    const Rows pixels = pixels_.rows;
    for (Index i = 0, tile = 0; i < block_.rows; ++i) {
      for (Index j = 0; j < block_.columns; ++j, ++tile) {
        body(tile, Square{pixels[2 * (i * width_ + j)], width_ * pixels.pitch, pixels.pitch});
      }
    }
  }

 private:
  Matrix row_of(const Tensor& map, Index h, Index w, Index count) const {
    const Index offset = block_.image * map.stride[0] + h * map.stride[2] + w * map.stride[3];
    return {map.data, map.dtype, offset, count, map.size[1], map.stride[3], map.stride[1]};
  }

  const Index margin_;
  const Scratch pixels_;
  Block block_ = {};
  Index width_ = 0;
};

// The backward pass meets the taps in reverse.
Square as_square(const Scratch& taps, bool backward) {
  const Index step = backward ? -taps.rows.pitch : taps.rows.pitch;
  return {taps.rows[backward ? 8 : 0], 3 * step, step};
}

// As (source channels, result channels). The forward pass's sources are the weight's inputs, and the
// backward pass's are its outputs.
struct Weights {
  Weights(In weight, bool backward, int threads)
      : sources(weight.size[!backward]), results(weight.size[backward]), points(sources, results) {
    const int workers = worker_count(threads, sources, 100 * sources * results);
    parallel_ranges(workers, sources, [&](int, Index first, Index last) {
      const Scratch taps(9, results);
      for (Index source = first; source < last; ++source) {
        taps.read(taps_of(weight, !backward, source));
        transform<G>(as_square(taps, backward), points.of_row(source), results);
      }
    });
  }

  const Index sources, results;
  const Points points;
};

// One worker's convolution of a block.
struct Convolution {
  Convolution(const Blocking& most, const Weights& weights)
      : weights(weights),
        source(most, weights.sources, 1),
        result(most, weights.results, 0),
        sources(most.most_tiles(), weights.sources),
        results(most.most_tiles(), weights.results) {}

  void read(const Tensor& map, const Block& block) {
    source.read(map, block);
    source.for_each_tile([&](Index tile, Square pixels) RSFAST_LAMBDA {
      transform<Bt>(pixels, sources.of_row(tile), weights.sources);
    });
  }

  void write(const Tensor& map, const Block& block) {
    for (int point = 0; point < kPoints; ++point) {
      gemm(sources[point].scalars(), weights.points[point], results[point], block.tiles(),
           weights.results, weights.sources, false);
    }
    result.place(block);
    result.for_each_tile([&](Index tile, Square pixels) RSFAST_LAMBDA {
      transform<At>(results.of_row(tile), pixels, weights.results);
    });
    result.write(map);
  }

  const Weights& weights;
  Pixels source, result;
  const Points sources, results;
};

}  // namespace

void winograd_forward(In x, In weight, Out y, int threads) {
  const Blocking blocks(x, weight, threads);
  const Weights weights(weight, false, threads);
  parallel_ranges(blocks.workers, blocks.tasks, [&](int, Index start, Index stop) {
    Convolution convolution(blocks, weights);
    for (Index task = start; task < stop; ++task) {
      convolution.read(x, blocks[task]);
      convolution.write(y, blocks[task]);
    }
  });
}

// A gradient that is not needed is None.
void winograd_backward(In dy, In x, In weight, Out dx, Out d_weight, int threads) {
  const Blocking blocks(x, weight, threads);
  const Index outputs = weight.size[0], inputs = weight.size[1];
  const Index rows = d_weight.data ? blocks.workers * outputs : 0;
  const Weights weights(weight, true, threads);
  const Points d_points(rows, inputs);  // each worker's sums, one below another
  parallel_ranges(blocks.workers, blocks.tasks, [&](int worker, Index start, Index stop) {
    Convolution convolution(blocks, weights);
    for (Index task = start; task < stop; ++task) {
      const Block block = blocks[task];
      convolution.read(dy, block);
      if (dx.data) convolution.write(dx, block);
      if (!rows) continue;

      // x stands where that convolution's own upstream gradient would, so dy's transform serves
      // again.
      convolution.result.read(x, block);
      convolution.result.for_each_tile([&](Index tile, Square pixels) RSFAST_LAMBDA {
        transform<A>(pixels, convolution.results.of_row(tile), inputs);
      });
      for (int point = 0; point < kPoints; ++point) {
        gemm(convolution.sources[point].transposed(), convolution.results[point],
             d_points[point].from(worker * outputs), outputs, inputs, block.tiles(), true);
      }
    }
  });
  if (!rows) return;

  const int workers = worker_count(threads, outputs, 100 * rows * inputs);
  parallel_ranges(workers, outputs, [&](int, Index start, Index stop) {
    const Scratch taps(9, inputs);
    for (Index output = start; output < stop; ++output) {
      for (Index row = output + outputs; row < rows; row += outputs) {
        for (int point = 0; point < kPoints; ++point) {
          add_scaled(d_points[point][output], 1.f, d_points[point][row], inputs);
        }
      }
      transform<Gt>(d_points.of_row(output), as_square(taps, true), inputs);
      taps.write(taps_of(d_weight, 0, output));
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
