// The float32 3x3 convolution at stride 1, in either memory format. Tiles are numbered row by row
// through all the images. A block of them is transformed, multiplied point by point, and
// transformed back.
#include "cpu/winograd.h"

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {
namespace {

using namespace winograd;

struct Block {
  Index first, tiles;
};

// Neighbouring tiles in one row.
constexpr Index kLongestRun = 8;
struct Run {
  Index image, top, left, tiles, first;  // `first` counts from the block's start
};

struct Blocking {
  // Enough to pay for reading the weights, which for a wide layer come from memory.
  static Index tiles_for(In weight) {
    return (weight.size[0] * weight.size[1] > 128 * 128 ? 18 : 8) * kGemmRows;
  }

  const Index down, across, tiles, most_tiles;
  const int workers;

  Blocking(const Tensor& x, const Tensor& weight, int threads)
      : down(divide_up(x.size[2], kSide)),
        across(divide_up(x.size[3], kSide)),
        tiles(x.size[0] * down * across),
        most_tiles(lesser(tiles, tiles_for(weight))),
        workers(worker_count(threads, divide_up(tiles, 2 * kGemmRows),
                             tiles * kPoints * (weight.size[0] + 16) * (weight.size[1] + 16))) {}

  template <class Body>
  void for_each_block(Index first, Index last, Body&& body) const {
    while (const Index left = last - first) {
      const Index even = round_up(divide_up(left, divide_up(left, most_tiles)), kGemmRows);
      body(Block{first, lesser(left, even)});
      first += lesser(left, even);
    }
  }

  template <class Body>
  RSFAST_INLINE void for_each_run(const Block& block, Body&& body) const {
    for (Index done = 0; done < block.tiles;) {
      const Index row = (block.first + done) / across, column = (block.first + done) % across;
      const Index count = lesser(lesser(kLongestRun, across - column), block.tiles - done);
      body(Run{row / down, row % down * kSide, column * kSide, count, done});
      done += count;
    }
  }
};

// A map's tiles, each with a margin that is zero outside the map. Where a vector of channels is not
// simply there in memory, runs of tiles pass through scratch.
class Tiles {
 public:
  Tiles(const Blocking& blocking, const Tensor& map, Index margin)
      : blocking_(blocking),
        map_(map),
        margin_(margin),
        side_(kSide + 2 * margin),
        width_(kSide * kLongestRun + 2 * margin),
        in_place_(map.stride[1] == 1 && map.size[1] % kLanes == 0),
        pixels_(map.data ? side_ * width_ : 0, map.size[1]) {}

  template <class T>
  void read(const Block& block, const Points& to, int first_point = 0) const {
    for_each_part(block, [&](const Run& run, bool in_place) {
      if (!in_place) copy_in(run);
      for (Index i = 0; i < run.tiles; ++i) {
        transform<T>(square(run, i, in_place), to.of_row(run.first + i, first_point), map_.size[1]);
      }
    });
  }

  void write(const Block& block, const Points& from, const float* bias = nullptr) const {
    for_each_part(block, [&](const Run& run, bool in_place) {
      for (Index i = 0; i < run.tiles; ++i) {
        transform<At>(from.of_row(run.first + i), square(run, i, in_place), map_.size[1], bias);
      }
      const Index count = lesser(kSide * run.tiles, map_.size[3] - run.left);
      for (Index i = 0; !in_place && i < lesser(kSide, map_.size[2] - run.top); ++i) {
        write_matrix(pixels_.rows[i * width_], pixels_.rows.pitch, row_of(run, i, 0, count));
      }
    });
  }

 private:
  // Splits off the tiles that reach past the map.
  template <class Body>
  RSFAST_INLINE void for_each_part(const Block& block, Body&& body) const {
    blocking_.for_each_run(block, [&](const Run& run) RSFAST_LAMBDA {
      const bool inside =
          in_place_ && run.top >= margin_ && run.top + kSide + margin_ <= map_.size[2];
      const Index first = inside ? Index(run.left < margin_) : run.tiles;
      const Index last =
          greater(first, lesser(run.tiles, (map_.size[3] - margin_ - run.left) / kSide));
      const Index cuts[] = {0, first, last, run.tiles};
      for (int part = 0; part < 3; ++part) {
        const Index start = cuts[part], count = cuts[part + 1] - start;
        if (count)
          body(Run{run.image, run.top, run.left + kSide * start, count, run.first + start},
               part == 1);
      }
    });
  }

  RSFAST_INLINE Square square(const Run& run, Index tile, bool in_place) const {
    const Rows rows = pixels_.rows;
    if (!in_place) return {rows[kSide * tile], width_ * rows.pitch, rows.pitch};
    const Index offset = row_of(run, -margin_, kSide * tile - margin_, 0).offset;
    return {map_.as() + offset, map_.stride[2], map_.stride[3]};
  }

  void copy_in(const Run& run) const {
    const Index width = kSide * run.tiles + 2 * margin_, pitch = pixels_.rows.pitch;
    const Index first = greater(0, margin_ - run.left);
    const Index last = lesser(width, map_.size[3] - run.left + margin_);
    for (Index i = 0; i < side_; ++i) {
      const Rows row = pixels_.rows.from(i * width_);
      const bool inside = run.top + i >= margin_ && run.top + i - margin_ < map_.size[2];
      std::memset(row[0], 0, (inside ? first : width) * pitch * sizeof(float));
      if (!inside) continue;
      read_matrix(row_of(run, i - margin_, first - margin_, last - first), row[first], pitch);
      std::memset(row[last], 0, (width - last) * pitch * sizeof(float));
    }
  }

  // (pixels, channels), from a place that is counted from the run's corner.
  RSFAST_INLINE Matrix row_of(const Run& run, Index down, Index right, Index count) const {
    const Index* stride = map_.stride;
    const Index offset =
        run.image * stride[0] + (run.top + down) * stride[2] + (run.left + right) * stride[3];
    return {map_.data, map_.dtype, offset, count, map_.size[1], stride[3], stride[1]};
  }

  const Blocking& blocking_;
  const Tensor& map_;
  const Index margin_, side_, width_;
  const bool in_place_;
  const Scratch pixels_;
};

// The backward pass meets the taps in reverse.
Square as_square(Rows taps, bool backward) {
  const Index step = backward ? -taps.pitch : taps.pitch;
  return {taps[backward ? 8 : 0], 3 * step, step};
}

// As (source channels, result channels). The forward pass's sources are the weight's inputs, and
// the backward pass's are its outputs.
// They are cut into panels as wide as a block of the product, each of which is one run of memory.
class Weights {
 public:
  Weights(In weight, bool backward, bool needed, int threads)
      : sources_(weight.size[!backward]),
        results_(weight.size[backward]),
        panels_(needed ? divide_up(results_, kPanel) * sources_ : 0, lesser(results_, kPanel)) {
    if (!needed) return;
    const int workers = worker_count(threads, sources_, 200 * sources_ * results_);
    parallel_ranges(workers, sources_, [&](int, Index first, Index last) {
      constexpr Index kTogether = 8;  // sources, so that each panel is written in runs
      const Scratch taps(9 * kTogether, results_);
      for (; first < last; first += kTogether) {
        const Index count = lesser(kTogether, last - first);
        for (Index i = 0; i < count; ++i) {
          read_matrix(taps_of(weight, !backward, first + i), taps.rows[9 * i], taps.rows.pitch);
        }
        for (Index column = 0; column < results_; column += kPanel) {
          for (Index i = 0; i < count; ++i) {
            transform<G>(as_square({taps.rows[9 * i] + column, taps.rows.pitch}, backward),
                         panels_.of_row(column / kPanel * sources_ + first + i),
                         lesser(kPanel, results_ - column));
          }
        }
      }
    });
  }

  void multiply(int point, Rows tiles, Rows to, Index count) const {
    for (Index column = 0; column < results_; column += kPanel) {
      gemm(tiles.scalars(), panels_[point].from(column / kPanel * sources_),
           {to.data + column, to.pitch}, count, lesser(kPanel, results_ - column), sources_, false);
    }
  }

 private:
  static constexpr Index kPanel = kGemmVectors * kLanes;
  const Index sources_, results_;
  const Points panels_;
};

}  // namespace

void winograd_forward(In x, In weight, In bias, Out y, int threads) {
  const Blocking blocking(x, weight, threads);
  const Index outputs = weight.size[0], inputs = weight.size[1];
  const Weights weights(weight, false, true, threads);
  parallel_ranges(blocking.workers, blocking.tiles, [&](int, Index first, Index last) {
    const Tiles source(blocking, x, 1), result(blocking, y, 0);
    // Each point's result takes the place of the point before it, which is still in cache.
    const Points points(blocking.most_tiles, greater(inputs, outputs), kPoints + 1);
    blocking.for_each_block(first, last, [&](const Block& block) {
      source.read<Bt>(block, points, 1);
      for (int point = 0; point < kPoints; ++point) {
        weights.multiply(point, points[point + 1], points[point], block.tiles);
      }
      result.write(block, points, bias.as());
    });
  });
}

// A gradient that is not needed is None.
void winograd_backward(In dy, In x, In weight, Out dx, Out d_weight, int threads) {
  const Blocking blocking(x, weight, threads);
  const Index outputs = weight.size[0], inputs = weight.size[1];
  const int sums = d_weight.data ? blocking.workers * kPoints : 0;
  const Weights weights(weight, true, dx.data, threads);
  const Points d_points(outputs, inputs, sums);  // one worker's after another's
  parallel_ranges(blocking.workers, blocking.tiles, [&](int worker, Index first, Index last) {
    const Tiles source(blocking, dy, 1), input(blocking, x, 0), result(blocking, dx, 0);
    const Points sources(blocking.most_tiles, outputs), results(blocking.most_tiles, inputs);
    blocking.for_each_block(first, last, [&](const Block& block) {
      // dx is a convolution of dy. x stands where that convolution's own upstream gradient would,
      // so dy's transform serves the weight's gradient too.
      source.read<Bt>(block, sources);
      if (sums) input.read<A>(block, results);
      for (int point = 0; point < kPoints; ++point) {
        if (sums) {
          gemm(sources[point].transposed(), results[point], d_points[worker * kPoints + point],
               outputs, inputs, block.tiles, block.first != first);
        }
        if (!dx.data) continue;
        weights.multiply(point, sources[point], results[point], block.tiles);
      }
      if (dx.data) result.write(block, results);
    });
  });
  if (!sums) return;

  const int workers = worker_count(threads, outputs, 200 * blocking.workers * outputs * inputs);
  parallel_ranges(workers, outputs, [&](int, Index start, Index stop) {
    const Scratch taps(9, inputs);
    for (Index output = start; output < stop; ++output) {
      for (int other = kPoints; other < sums; ++other) {
        add_scaled(d_points[other % kPoints][output], 1.f, d_points[other][output], inputs);
      }
      transform<Gt>(d_points.of_row(output), as_square(taps.rows, true), inputs);
      taps.write(taps_of(d_weight, 0, output));
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
