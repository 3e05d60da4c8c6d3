// Convolutions that keep the size: any odd kernel, dilation and groups, in either memory format.
// Vectors run along the pixels, so no weights are reordered and no NCHW map is transposed.
//
// The images' rows are stacked end to end, with zeros between the rows and between the images. A
// tap is then a fixed offset, and a band of rows one long run of pixels.
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {
namespace {

constexpr Index kBandPixels = 512, kChunkFloats = 32 << 10;  // a chunk of channels stays in L2

struct Span {
  Index first, last;

  Index count() const { return last - first; }

  Span part(Index index, Index parts) const {
    return {first + count() * index / parts, first + count() * (index + 1) / parts};
  }

  // In near-equal pieces of up to `most`.
  template <class Body>
  void for_each_piece(Index most, Body&& body) const {
    const Index pieces = divide_up(count(), most);
    for (Index i = 0; i < pieces; ++i) body(part(i, pieces));
  }
};

struct Tap {
  Index down, across, shift;  // its place in the weight, and its offset along a run
};

struct Stack {
  const Index height, width, above, left, pitch, period, rows, most_rows, origin, most_pixels;
  const Buffer<Tap> tap;
  Index taps = 0;  // without those that reach past the whole map

  Stack(In map, In weight, int dilation)
      : height(map.size[2]),
        width(map.size[3]),
        above(lesser(weight.size[2] / 2, (height - 1) / dilation) * dilation),
        left(lesser(weight.size[3] / 2, (width - 1) / dilation) * dilation),
        pitch(width + left),
        period(height + above),
        rows(map.size[0] * period - above),
        most_rows(lesser(rows, greater(1 + 2 * above, kBandPixels / pitch))),
        origin(above * pitch + left),
        most_pixels(most_rows * pitch + 2 * origin + kLanes),
        tap(weight.size[2] * weight.size[3], kUnset) {
    for (Index i = -above; i <= above; i += dilation) {
      for (Index j = -left; j <= left; j += dilation) {
        tap[taps++] = {weight.size[2] / 2 + i / dilation, weight.size[3] / 2 + j / dilation,
                       i * pitch + j};
      }
    }
  }

  Index pixels(Span band) const { return band.count() * pitch - left; }
  Span with_margins(Span band) const { return {band.first - above, band.last + above}; }

  // Calls real(offset, channels x pixels of the map) or blank(offset) for the rows, in order.
  template <class Real, class Blank>
  void walk(In map, Span channels, Span band, Real&& real, Blank&& blank) const {
    const Index step = position_stride(map);
    for (Index row = band.first, count; row < band.last; row += count) {
      const Index y = row % period, offset = (row - band.first) * pitch;
      count = 1;
      if (row < 0 || row >= rows || y >= height) {
        blank(offset);
        continue;
      }
      if (!left) count = lesser(height - y, band.last - row);
      const Index start = row / period * map.stride[0] + channels.first * map.stride[1];
      real(offset, Matrix{map.data, map.dtype, start + y * width * step, channels.count(),
                          count * width, map.stride[1], step});
    }
  }

  void read_planes(In map, Span channels, Span band, Rows to) const {
    walk(
        map, channels, band, [&](Index at, Matrix m) { read_matrix(m, to.data + at, to.pitch); },
        [&](Index at) {
          for (Index c = 0; c < channels.count(); ++c) std::memset(to[c] + at, 0, 4 * pitch);
        });
  }

  void read_pixels(In map, Span channels, Span band, Rows to) const {
    walk(
        map, channels, band,
        [&](Index at, Matrix m) { read_matrix(m.transposed(), to[at], to.pitch); },
        [&](Index at) { std::memset(to[at], 0, 4 * pitch * to.pitch); });
  }
};

// Workers share out the result's channels where the weights outweigh the map, and else its rows.
struct Shares {
  Index slices, parts;

  Shares(const Stack& stack, Index groups, Index results, Index sources, int threads) {
    const Index pixels = stack.rows * stack.pitch, blocks = divide_up(results, kGemmRows);
    const Index work = groups * pixels * (stack.taps * sources + 50) * (results + 10) / 2;
    const int workers = worker_count(threads, stack.rows * blocks, work);
    slices = results * stack.taps > pixels ? lesser(workers, divide_up(blocks, 2)) : 1;
    parts = lesser(workers / slices, stack.rows);
  }

  // Calls body(part, its rows, its channels of a group's `results`).
  template <class Body>
  void run(const Stack& stack, Index results, const Body& body) const {
    parallel_ranges(int(slices * parts), slices * parts, [&](int worker, Index, Index) {
      const Span blocks = Span{0, divide_up(results, kGemmRows)}.part(worker % slices, slices);
      body(worker / slices, Span{0, stack.rows}.part(worker / slices, parts),
           Span{blocks.first * kGemmRows, lesser(blocks.last * kGemmRows, results)});
    });
  }
};

// sums += weights (depth x kGemmRows) times the runs that start at each offset from `source`.
template <int Vectors>
void add_tile(const float* weights, const float* source, const Index* offsets, Index depth,
              Rows to) {
  Vec sums[kGemmRows][Vectors];
  RSFAST_UNROLL for (int r = 0; r < kGemmRows; ++r) {
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(to[r] + v * kLanes);
  }
  for (Index k = 0; k < depth; ++k, weights += kGemmRows) {
    Vec run[Vectors];
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) run[v] = load(source + offsets[k] + v * kLanes);
    RSFAST_UNROLL for (int r = 0; r < kGemmRows; ++r) {
      const Vec weight = splat(weights[r]);
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += weight * run[v];
    }
  }
  RSFAST_UNROLL for (int r = 0; r < kGemmRows; ++r) {
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) store(to[r] + v * kLanes, sums[r][v]);
  }
}

template <int Vectors = kGemmVectors>
void add_tiles(const float* weights, const float* source, const Index* offsets, Index depth,
               Rows to, Index vectors) {
  for (; vectors >= Vectors; vectors -= Vectors) {
    add_tile<Vectors>(weights, source, offsets, depth, to);
    source += Vectors * kLanes, to.data += Vectors * kLanes;
  }
  if constexpr (Vectors > 1) add_tiles<Vectors / 2>(weights, source, offsets, depth, to, vectors);
}

// The `backward` pass has the weight's two kinds of channel swapped, and its taps mirrored.
void convolve(const Stack& stack, In x, In weight, const float* bias, bool backward, In y,
              int threads) {
  const Index groups = (backward ? y : x).size[1] / weight.size[1];
  const Index sources = x.size[1] / groups, results = y.size[1] / groups;
  const Index chunk = lesser(sources, greater(kLanes, kChunkFloats / stack.most_pixels));
  const Index result_step = weight.stride[backward], source_step = weight.stride[!backward];
  const Buffer<Index> in_planes(chunk * stack.taps, kUnset), in_weight(chunk * stack.taps, kUnset);
  for (Index c = 0, k = 0; c < chunk; ++c) {
    for (Index t = 0; t < stack.taps; ++t, ++k) {
      const Tap& tap = stack.tap[t];
      in_planes[k] = c * pitch_for(stack.most_pixels) + (backward ? -tap.shift : tap.shift);
      in_weight[k] = c * source_step + tap.down * weight.stride[2] + tap.across * weight.stride[3];
    }
  }
  const Shares shares(stack, groups, results, sources, threads);
  shares.run(stack, results, [&](Index, Span rows, Span own) {
    const Scratch planes(chunk, stack.most_pixels);
    const Index pitch = pitch_for(stack.most_rows * stack.pitch);
    const Buffer<> storage(round_up(own.count(), kGemmRows) * pitch, kUnset);
    const Buffer<> packed(chunk * stack.taps * kGemmRows, kUnset);
    const Rows sums{storage, pitch};
    rows.for_each_piece(stack.most_rows, [&](Span band) {
      const Index vectors = divide_up(stack.pixels(band), kLanes);
      for (Index group = 0; group < groups; ++group) {
        const Span written{group * results + own.first, group * results + own.last};
        const float* weights = weight.as() + group * weight.size[0] / groups * weight.stride[0];
        Span{0, sources}.for_each_piece(chunk, [&](Span read) {
          stack.read_planes(x, {group * sources + read.first, group * sources + read.last},
                            stack.with_margins(band),
                            {planes.rows.data + stack.left, planes.rows.pitch});
          const Index depth = read.count() * stack.taps;
          for (Index top = 0; top < own.count(); top += kGemmRows) {
            const float* from[kGemmRows];
            for (int r = 0; r < kGemmRows; ++r) {
              const Index row = lesser(top + r, own.count() - 1);  // spare rows repeat the last
              from[r] = weights + (own.first + row) * result_step + read.first * source_step;
              const Vec start = splat(bias ? bias[written.first + row] : 0.f);
              for (Index v = 0; !read.first && v < vectors; ++v) {
                store(sums[top + r] + v * kLanes, start);
              }
            }
            for (Index k = 0; k < depth; ++k) {
              RSFAST_UNROLL for (int r = 0; r < kGemmRows; ++r) {
                packed[k * kGemmRows + r] = from[r][in_weight[k]];
              }
            }
            add_tiles(packed, planes.rows.data + stack.origin, in_planes, depth, sums.from(top),
                      vectors);
          }
        });
        stack.walk(
            y, written, band, [&](Index at, Matrix m) { write_matrix(sums.data + at, pitch, m); },
            [](Index) {});
      }
    });
  });
}

// Here the vectors run along x's channels.
void weight_gradient(const Stack& stack, In dy, In x, Out d_weight, int threads) {
  const Index inputs = d_weight.size[1], groups = x.size[1] / inputs, outputs = dy.size[1] / groups;
  const Index taps = d_weight.size[2] * d_weight.size[3], pitch = round_up(inputs);
  const Index floats = taps * pitch, each_part = dy.size[1] * floats;  // (output, tap, input)
  const Shares shares(stack, groups, outputs, inputs, threads);
  const Buffer<> sums(shares.parts * each_part, stack.taps < taps ? kZeros : kUnset);
  shares.run(stack, outputs, [&](Index part, Span rows, Span own) {
    const Scratch upstream(own.count(), stack.most_pixels), pixels(stack.most_pixels, inputs);
    rows.for_each_piece(stack.most_rows, [&](Span band) {
      for (Index group = 0; group < groups; ++group) {
        const Span read{group * outputs + own.first, group * outputs + own.last};
        stack.read_planes(dy, read, band, upstream.rows);
        stack.read_pixels(x, {group * inputs, (group + 1) * inputs}, stack.with_margins(band),
                          pixels.rows.from(stack.left));
        float* const first = sums + part * each_part + read.first * floats;
        Span{0, own.count()}.for_each_piece(16 * kGemmRows, [&](Span block) {
          for (Index t = 0; t < stack.taps; ++t) {
            const Tap& tap = stack.tap[t];
            const Index at =
                block.first * floats + (tap.down * d_weight.size[3] + tap.across) * pitch;
            gemm(upstream.rows.from(block.first).scalars(),
                 pixels.rows.from(stack.origin + tap.shift), {first + at, floats}, block.count(),
                 inputs, stack.pixels(band), band.first > rows.first);
          }
        });
      }
    });
  });
  parallel_for(threads, dy.size[1], 10 * shares.parts * each_part, [&](Index output) {
    float* total = sums + output * floats;
    add_up({total, each_part}, shares.parts, floats);
    write_matrix(total, pitch, taps_of(d_weight, 0, output));
  });
}

}  // namespace

void planar_forward(In x, In weight, In bias, int dilation, Out y, int threads) {
  convolve(Stack(x, weight, dilation), x, weight, bias.as(), false, y, threads);
}

// A gradient that is not needed is None.
void planar_backward(In dy, In x, In weight, int dilation, Out dx, Out d_weight, int threads) {
  const Stack stack(x, weight, dilation);
  if (dx.data) convolve(stack, dy, weight, nullptr, true, dx, threads);
  if (d_weight.data) weight_gradient(stack, dy, x, d_weight, threads);
}

}  // namespace rsfast::RSFAST_ISA
