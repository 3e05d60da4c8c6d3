// The steps of a folded model between its convolutions. Maps are channels-last.
#include "cpu/finish.h"
#include "cpu/silu.h"
#include "cpu/winograd.h"

namespace rsfast::RSFAST_ISA {
namespace {

RSFAST_INLINE Vec larger(Vec a, Vec b) { return b == b ? at_least(a, b) : b; }  // NaN stays

// Down the columns into one row of scratch, then along it.
template <class T>
void pool(In x, const Footprint& taps, In y, int threads) {
  const Index channels = y.size[1], height = y.size[2], rows = y.size[0] * height;
  const Index work = 4 * rows * x.size[3] * channels * (taps.height + taps.width);
  parallel_ranges(worker_count(threads, rows, work), rows, [&](int, Index first, Index last) {
    const Scratch line(x.size[3], channels);
    for (; first < last; ++first) {
      const Index image = first / height, row = first % height;
      const Index start = row * taps.stride - taps.above, top = greater(start, 0);
      const Index count = lesser(start + taps.height, x.size[2]) - top;
      for (Index column = 0; column < x.size[3]; ++column) {
        const T* from = pixel_at<T>(x, image, top, column);
        for (Index c = 0; c < channels; c += kLanes) {
          Vec v = load(from + c, channels - c);
          for (Index i = 1; i < count; ++i)
            v = larger(v, load(from + i * x.stride[2] + c, channels - c));
          store(line.rows[column] + c, v);
        }
      }
      for (Index column = 0; column < y.size[3]; ++column) {
        const Index edge = column * taps.stride - taps.left, left = greater(edge, 0);
        const Index right = lesser(edge + taps.width, x.size[3]);
        for (Index c = 0; c < channels; c += kLanes) {
          Vec v = load(line.rows[left] + c);
          for (Index j = left + 1; j < right; ++j) v = larger(v, load(line.rows[j] + c));
          store(pixel_at<T>(y, image, row, column) + c, v, channels - c);
        }
      }
    }
  });
}

// Each row's sum, largest and least value, as (3, image and row, channels).
template <class T>
void summarise_rows(In x, Rows found, int threads) {
  const Index channels = x.size[1], height = x.size[2], rows = x.size[0] * height;
  parallel_for(threads, rows, 10 * rows * x.size[3] * channels, [&](Index row) {
    for (Index c = 0; c < channels; c += kLanes) {
      const T* from = pixel_at<T>(x, row / height, row % height, 0) + c;
      Vec total = load(from, channels - c), most = total, least = total;
      for (Index j = 1; j < x.size[3]; ++j) {
        const Vec v = load(from + j * x.stride[3], channels - c);
        total += v, most = at_least(most, v), least = at_most(least, v);  // the total keeps NaN
      }
      store(found[row] + c, total);
      store(found[rows + row] + c, most);
      store(found[2 * rows + row] + c, least);
    }
  });
}

// Compilers vectorise this where `Bands` and `Step` are constants.
template <class T, class Bands, class Step>
RSFAST_INLINE void convert_row(const T* __restrict from, Index band_stride, Bands bands, Step step,
                               Index width, float factor, float* __restrict to) {
  for (Index j = 0; j < width; ++j) {
    for (Index c = 0; c < bands; ++c) to[j * bands + c] = from[j * step + c * band_stride] * factor;
  }
}

template <Index N>
constexpr std::integral_constant<Index, N> kConstant;

template <class T>
void convert(In images, float factor, float padding, In y, int threads) {
  const Index bands = y.size[1], height = y.size[2], rows = y.size[0] * height;
  const Index band_stride = images.stride[1], step = images.stride[3];
  parallel_for(threads, rows, 4 * rows * y.size[3] * bands, [&](Index task) {
    const Index image = task / height, row = task % height;
    const Index width = row < images.size[2] ? images.size[3] : 0;
    const T* from = pixel_at<T>(images, image, width ? row : 0, 0);
    float* to = pixel_at<float>(y, image, row, 0);
    if (step == bands && band_stride == 1) {
      convert_row(from, 1, kConstant<1>, kConstant<1>, width * bands, factor, to);
    } else if (bands == 3 && step == 1) {
      convert_row(from, band_stride, kConstant<3>, kConstant<1>, width, factor, to);
    } else if (bands == 3 && step == 4 && band_stride == 1) {
      convert_row(from, 1, kConstant<3>, kConstant<4>, width, factor, to);
    } else {
      convert_row(from, band_stride, bands, step, width, factor, to);
    }
    for (Index i = width * bands; i < y.size[3] * bands; ++i) to[i] = padding * factor;
  });
}

}  // namespace

void max_pool(In x, const Footprint& taps, Out y, int threads) {
  with_element_type(x.dtype, [&](auto element) { pool<decltype(element)>(x, taps, y, threads); });
}

// gains (B, C) = sigmoid(bias + weight (mean + maximum of scale x + shift)).
void folded_gate(In x, const FoldedGate& gate, Out gains, int threads) {
  const Index channels = x.size[1], height = x.size[2], rows = x.size[0] * height;
  const Scratch found(3 * rows, channels);
  with_element_type(
      x.dtype, [&](auto element) { summarise_rows<decltype(element)>(x, found.rows, threads); });
  const Buffer<> pooled(round_up(channels));
  for (Index image = 0; image < x.size[0]; ++image) {
    for (Index c = 0; c < channels; c += kLanes) {
      const auto of = [&](Index part, Index row) {
        return load(found.rows[part * rows + image * height + row] + c);
      };
      Vec total = of(0, 0), most = of(1, 0), least = of(2, 0);
      for (Index row = 1; row < height; ++row) {
        total += of(0, row), most = at_least(most, of(1, row)), least = at_most(least, of(2, row));
      }
      const Vec scale = load(gate.scale.as() + c, channels - c);
      const Vec both = total / float(height * x.size[3]) + (scale < 0.f ? least : most);
      store(pooled + c, scale * both + 2.f * load(gate.shift.as() + c, channels - c));
    }
    for (Index c = 0; c < channels; ++c) {
      const float t = gate.bias.as()[c] + dot(gate.weight.as() + c * channels, pooled, channels);
      gains.as()[image * gains.stride[0] + c] = sigmoid(t);
    }
  }
}

// y, dense float32, is `factor` times the uint8 or float32 images, padded below and to the right.
void take_images(In images, float factor, float padding, Out y, int threads) {
  (images.dtype == DType::kUInt8 ? convert<uint8_t> : convert<float>)(images, factor, padding, y,
                                                                      threads);
}

// Flags Winograd's tiles that may hold a score above *conf, and in `around` those and their
// neighbours. Both are contiguous uint8 (images, rows of tiles, columns).
void flag_tiles(In logits, In conf, Out flags, Out around, int threads) {
  using winograd::kSide;
  const Index down = flags.size[1], across = flags.size[2], rows = flags.size[0] * down;
  const Index classes = logits.size[1], width = logits.size[3];
  const float odds = *conf.as() / (1.0001f - *conf.as());  // a little low, for rounding's sake
  const float limit = odds > 1e-30f ? logarithm2(odds) / kLog2E - 0.01f : -3e38f;
  parallel_for(threads, rows, 2 * rows * kSide * width * classes, [&](Index task) {
    const Index top = task % down * kSide;
    for (Index column = 0; column < across; ++column) {
      const Index count = lesser(kSide, width - column * kSide) * classes;
      Vec hits = {};
      for (Index row = top; row < lesser(top + kSide, logits.size[2]); ++row) {
        const float* from = pixel_at<float>(logits, task / down, row, column * kSide);
        for (Index i = 0; i < count; i += kLanes) {
          hits += first_lanes(load(from + i, count - i) < limit ? Vec{} : splat(1.f), count - i);
        }
      }
      flags.as<uint8_t>()[task * across + column] = sum_lanes(hits) > 0;
    }
  });
  std::memset(around.data, 0, rows * across);
  for (Index tile = 0; tile < rows * across; ++tile) {
    if (!flags.as<uint8_t>()[tile]) continue;
    const Cursor at(tile, down, across);
    const Index left = greater(at.column - 1, 0), right = lesser(at.column + 2, across);
    for (Index row = greater(at.row - 1, 0); row < lesser(at.row + 2, down); ++row) {
      std::memset(around.as<uint8_t>() + (at.image * down + row) * across + left, 1, right - left);
    }
  }
}

}  // namespace rsfast::RSFAST_ISA
