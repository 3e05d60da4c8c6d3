#include "cpu/finish.h"

#include "cpu/activations.h"

namespace rsfast::RSFAST_ISA {
namespace {

// Part of one row of the map.
struct Span {
  const Cursor& at;
  Index pixels;
  Range channels;
};

template <class T>
void add_before(const Finish& finish, bool halved, Rows sums, const Span& span) {
  const auto [first, count] = span.channels;
  const float* gains = finish.gains.as();
  if (gains) gains += span.at.image * finish.gains.stride[0] + first;
  for (Index i = 0; i < span.pixels; ++i) {
    const Index row = span.at.row >> halved, column = (span.at.column + i) >> halved;
    const T* from = pixel_at<T>(finish.before, span.at.image, row, column) + first;
    for (Index c = 0; c < count; c += kLanes) {
      const Vec value = load(from + c, count - c);
      add_to(sums[i] + c, gains ? value * load(gains + c, count - c) : value);
    }
  }
}

template <class T, class Function>
void activate(const Finish& finish, In y, Rows sums, const Span& span, Function function) {
  constexpr int kTogether = 4;  // pixels, whose long chains of instructions then overlap
  const auto [first, count] = span.channels;
  const auto start = [&](In map) {
    return map.data ? pixel_at<T>(map, span.at.image, span.at.row, span.at.column) + first
                    : nullptr;
  };
  const float* bias = finish.bias.as() + first;  // which is padded to whole vectors
  const T* after = start(finish.after);
  T* to = start(y);
  const Index step = y.stride[3], after_step = finish.after.stride[3], pixels = span.pixels;
  const auto write = [&](auto constant, Index i, Index c, Index lanes) RSFAST_LAMBDA {
    constexpr int together = decltype(constant)::value;
    Vec v[together];
    const Vec shift = load(bias + c);
    RSFAST_UNROLL for (int k = 0; k < together; ++k) v[k] = function(load(sums[i + k] + c) + shift);
    if (after) {
      RSFAST_UNROLL for (int k = 0; k < together; ++k) {
        v[k] += load(after + (i + k) * after_step + c, lanes);
      }
    }
    RSFAST_UNROLL for (int k = 0; k < together; ++k) store(to + (i + k) * step + c, v[k], lanes);
  };
  const Index grouped = pixels / kTogether * kTogether, whole = count / kLanes * kLanes;
  for (Index i = 0; i < grouped; i += kTogether) {
    for (Index c = 0; c < whole; c += kLanes) {
      write(std::integral_constant<int, kTogether>{}, i, c, kLanes);
    }
  }
  for (Index i = whole < count ? 0 : grouped; i < pixels; ++i) {
    for (Index c = i < grouped ? whole : 0; c < count; c += kLanes) {
      write(std::integral_constant<int, 1>{}, i, c, count - c);
    }
  }
}

}  // namespace

void finish_sums(const Finish& finish, In y, Rows sums, Range pixels, Range channels) {
  In before = finish.before;
  const bool halved = before.size[2] != y.size[2] || before.size[3] != y.size[3];
  Cursor at(pixels.first, y.size[2], y.size[3]);
  for (Index left = pixels.count; left;) {
    const Span span = {at, lesser(left, at.width - at.column), channels};
    if (before.data) {
      with_element_type(before.dtype, [&](auto element) {
        add_before<decltype(element)>(finish, halved, sums, span);
      });
    }
    with_activation(y.dtype, finish.activation, [&](auto element, auto function) {
      activate<decltype(element)>(finish, y, sums, span, function);
    });
    left -= span.pixels, sums.data = sums[span.pixels];
    at.advance(span.pixels);
  }
}

// For a convolution that a library has computed, as x.
void finish_map(In x, const Finish& finish, Out y, int threads) {
  const Index channels = y.size[1], height = y.size[2], width = y.size[3];
  const Index rows = y.size[0] * height, run = greater(4, 4096 / channels);
  const int workers = worker_count(threads, rows, 20 * rows * width * channels);
  parallel_ranges(workers, rows, [&](int, Index first, Index last) {
    const Scratch sums(run, channels);
    for (Index row = first; row < last; ++row) {
      for (Index column = 0; column < width; column += run) {
        const Index count = lesser(run, width - column), *stride = x.stride;
        const Index offset =
            row / height * stride[0] + row % height * stride[2] + column * stride[3];
        sums.read({x.data, x.dtype, offset, count, channels, stride[3], stride[1]});
        finish_sums(finish, y, sums.rows, {row * width + column, count}, {0, channels});
      }
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
