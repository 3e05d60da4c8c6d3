// The folded 3x3 convolution at stride 1, by Winograd's method. Maps may be bfloat16, but the
// products are float32: the transforms would magnify a coarser rounding.
#include "cpu/panels.h"
#include "cpu/winograd.h"

namespace rsfast::RSFAST_ISA {
namespace {

using namespace winograd;

template <class T>
__attribute__((noinline)) void read_tile(In x, const Cursor& tile, const T* zeros, Square to) {
  const Index top = tile.row * kSide - 1, left = tile.column * kSide - 1, channels = x.size[1];
  const bool inside =
      top >= 0 && left >= 0 && top + kSpan <= x.size[2] && left + kSpan <= x.size[3];
  Index c = 0;
  const auto write = [&](int i, int j, Vec v) RSFAST_LAMBDA { store(to.at(i, j) + c, v); };
  if (inside) {
    const T* corner = pixel_at<T>(x, tile.image, top, left);
    const Index down = x.stride[2], across = x.stride[3];
    const auto read = [&](int i, int j)
                          RSFAST_LAMBDA { return load(corner + c + i * down + j * across); };
    for (; c + kLanes <= channels; c += kLanes) transform_square<Bt>(read, write);
    if (c == channels) return;
  }
  const T* pixels[kSpan][kSpan];
  for (Index i = 0, row = top; i < kSpan; ++i, ++row) {
    for (Index j = 0, column = left; j < kSpan; ++j, ++column) {
      const bool is_there = row >= 0 && row < x.size[2] && column >= 0 && column < x.size[3];
      pixels[i][j] = is_there ? pixel_at<T>(x, tile.image, row, column) : zeros;
    }
  }
  for (; c < channels; c += kLanes) {
    const Index lanes = channels - c;
    if (lanes >= kLanes) {
      transform_square<Bt>([&](int i, int j) RSFAST_LAMBDA { return load(pixels[i][j] + c); },
                           write);
    } else {
      Vec last[kSpan][kSpan];
      _Pragma("GCC unroll 1") for (int p = 0; p < kPoints; ++p) {
        last[p / kSpan][p % kSpan] = load(pixels[p / kSpan][p % kSpan] + c, lanes);
      }
      transform<Bt>({reinterpret_cast<float*>(last), kSpan * kLanes, kLanes},
                    {to.data + c, to.row_stride, to.column_stride}, lanes);
    }
  }
}

template <int Height, int Vectors>
__attribute__((noinline)) void multiply_block(Rows tiles, Index depth, const Word* panel, Rows to,
                                              Ahead& ahead) {
  const auto row = [=](Index, int r) RSFAST_LAMBDA { return reinterpret_cast<Word*>(tiles[r]); };
  multiply_rows<float, Height, Vectors>(row, 1, depth, panel, to, ahead);
}

constexpr int kLeastRows = 4;

// `packed` is (points, panels end to end).
void multiply_points(const Points& points, Index tiles, Index inputs, In packed, Range channels) {
  const Index blocks = divide_up(tiles, kGemmRows), end = channels.first + channels.count;
  const auto panel_at = [&](int point, Index c) {
    return packed.as<Word>() + point * packed.stride[0] + c * inputs;
  };
  for (int point = 0; point < kPoints; ++point) {
    // Each point's result takes the place of the point before it, which is still in cache.
    const Rows from = points[point + 1], to = points[point];
    for (Index c = channels.first; c < end; c += kPanel) {
      const Word* next = c + kPanel < end ? panel_at(point, c + kPanel)
                                          : panel_at((point + 1) % kPoints, channels.first);
      Ahead ahead = {reinterpret_cast<const char*>(next), divide_up(4 * kPanel, blocks)};
      with_constant<1, kGemmVectors>(divide_up(end - c, kLanes), [&](auto vectors) {
        for (Index row = 0, left = blocks; left; --left) {  // blocks of near-equal heights
          const Index rest = tiles - row;
          const Index rows = rest > 5 * left ? 6 : rest > 4 * left ? 5 : kLeastRows;
          with_constant<kLeastRows, kGemmRows>(rows, [&](auto height) {
            multiply_block<height, vectors>(from.from(row), inputs, panel_at(point, c),
                                            {to[row] + c - channels.first, to.pitch}, ahead);
          });
          row += rows;
        }
      });
    }
  }
}

// The tiles in `wanted`, which has (images, rows of tiles, columns) flags, or else all.
class Chosen {
 public:
  Chosen(In wanted, Index tiles) : count(tiles), numbers_(wanted.data ? tiles : 0, kUnset) {
    if (!(is_listed_ = wanted.data)) return;
    count = 0;
    for (Index tile = 0; tile < tiles; ++tile) {
      if (wanted.as<uint8_t>()[tile]) numbers_[count++] = tile;
    }
  }
  Index operator[](Index i) const { return is_listed_ ? numbers_[i] : i; }

  Index count;

 private:
  const Buffer<Index> numbers_;
  bool is_listed_;
};

template <class T>
void convolve(In x, In packed, const Finish& finish, In wanted, In y, int threads) {
  const Index inputs = x.size[1], outputs = y.size[1], height = y.size[2], width = y.size[3];
  const Index down = divide_up(height, kSide), across = divide_up(width, kSide);
  const Chosen tiles(wanted, y.size[0] * down * across);
  const Index work = tiles.count * kPoints * (inputs + 16) * (outputs + 16);
  share_product(threads, tiles.count, 24, outputs, work, [&](Range own, Range channels) {
    // Enough to pay for reading the weights, and few enough to stay in L2 or, if narrow, in L1.
    const Index widest = greater(inputs, channels.count);
    const Index most = lesser(own.count, kGemmRows * (widest <= 32 ? 2 : widest <= 128 ? 5 : 9));
    const Points points(round_up(most, kGemmRows), widest, kPoints + 1);
    const Index longest_run = greater(1, 256 / channels.count), pixels = kSide * longest_run;
    const Scratch strip(kSide * pixels, channels.count);
    const Buffer<T> zeros(inputs);
    for (Index first = own.first, left = own.count; left;) {
      const Index count = left <= most ? left : left < 2 * most ? divide_up(left, 2) : most;
      for (Index i = 0; i < count; ++i) {
        read_tile<T>(x, Cursor(tiles[first + i], down, across), zeros, points.of_row(i, 1));
      }
      // The last block may reach past the tiles, and stale bits there could be slow denormals.
      const Index spare = kLeastRows * divide_up(count, kGemmRows) - count;
      for (int point = 1; spare > 0 && point <= kPoints; ++point) {
        std::memset(points[point][count], 0, spare * points[point].pitch * sizeof(float));
      }
      multiply_points(points, count, inputs, packed, channels);
      for (Index i = 0, run; i < count; i += run) {
        const Cursor at(tiles[first + i], down, across);
        const Index longest = lesser(lesser(longest_run, across - at.column), count - i);
        for (run = 0; run < longest && tiles[first + i + run] == tiles[first + i] + run; ++run) {
          const Square to = {strip.rows[kSide * run], pixels * strip.rows.pitch, strip.rows.pitch};
          transform<At>(points.of_row(i + run), to, channels.count);
        }
        const Index top = kSide * at.row, column = kSide * at.column;
        for (Index row = top; row < lesser(top + kSide, height); ++row) {
          const Range span = {(at.image * height + row) * width + column,
                              lesser(kSide * run, width - column)};
          finish_sums(finish, y, strip.rows.from((row - top) * pixels), span, channels);
        }
      }
      first += count, left -= count;
    }
  });
}

}  // namespace

// From contiguous (3, 3, n) to (6, 6, n), where n is in whole vectors. Returns the number of
// points.
Index winograd_points(In taps, Out points) {
  const Index n = taps.size[2];
  transform<G>({taps.as(), 3 * n, n}, {points.as(), kSpan * n, n}, n);
  return kPoints;
}

void folded_winograd(In x, In packed, const Footprint&, const Finish& finish, In wanted, Out y,
                     int threads) {
  (x.dtype == DType::kFloat32 ? convolve<float> : convolve<BFloat16>)(x, packed, finish, wanted, y,
                                                                      threads);
}

}  // namespace rsfast::RSFAST_ISA
