// Folded convolutions of any size, stride and dilation, dense or depthwise. Nothing is unfolded: a
// table points each output pixel's taps at the input, or at zeros.
#include "cpu/panels.h"
#include "cpu/winograd.h"

namespace rsfast::RSFAST_ISA {
namespace {

constexpr Index kTiles = 8, kChunk = kTiles * kGemmRows;  // the pixels of one table
constexpr Index kFinished = 64;                           // channels at a time

// As (tile of pixels, run, pixel of the tile). A run is a tap, or with few channels a row of taps.
template <class T>
class Table {
 public:
  Table(In x, const Footprint& taps, bool may_join)
      : joined(may_join && x.size[1] < kLanes && x.stride[3] == x.size[1] && taps.dilation == 1),
        across(joined ? 1 : taps.width),
        runs(taps.height * across),
        length(x.size[1] * taps.width / across),
        x_(x),
        taps_(taps),
        pointers_(kChunk * runs),
        zeros_(length),
        edges_(joined ? kChunk * runs * length : 0, kUnset),
        offsets_(runs) {
    for (Index run = 0; run < runs; ++run) {
      offsets_[run] = (run / across * x.stride[2] + run % across * x.stride[3]) * taps.dilation;
    }
  }

  const T* const* tile(Index index) const { return pointers_ + index * runs * kGemmRows; }

  // The last tile is filled up with zeros.
  void fill(Cursor& at, Index pixels) const {
    const Index bottom = x_.size[2] - (taps_.height - 1) * taps_.dilation;
    const Index right = x_.size[3] - (taps_.width - 1) * taps_.dilation;
    const Index runs = this->runs, stride = taps_.stride, *offsets = offsets_;
    const Tensor x = x_;
    for (Index i = 0; i < round_up(pixels, kGemmRows); ++i) {
      const T** to = pointers_ + i / kGemmRows * runs * kGemmRows + i % kGemmRows;
      const Index top = at.row * stride - taps_.above, left = at.column * stride - taps_.left;
      if (i < pixels && top >= 0 && top < bottom && left >= 0 && left < right) {
        const T* corner = pixel_at<T>(x, at.image, top, left);
        for (Index run = 0; run < runs; ++run) to[run * kGemmRows] = corner + offsets[run];
      } else {
        for (Index run = 0; run < runs; ++run) {
          const Index row = top + run / across * taps_.dilation;
          to[run * kGemmRows] =
              i >= pixels
                  ? zeros_
                  : at_edge(at.image, row, left + run % across * taps_.dilation, i * runs + run);
        }
      }
      if (i < pixels) at.advance();
    }
  }

  const bool joined;
  const Index across, runs, length;

 private:
  const T* at_edge(Index image, Index row, Index column, Index place) const {
    const Index span = joined ? taps_.width : 1, channels = x_.size[1];
    const Index first = greater(column, 0), last = lesser(column + span, x_.size[3]);
    if (row < 0 || row >= x_.size[2] || first >= last) return zeros_;
    const T* inside = pixel_at<T>(x_, image, row, first);
    if (last - first == span) return inside;
    T* copy = edges_ + place * length;
    std::memset(copy, 0, length * sizeof(T));
    std::memcpy(copy + (first - column) * channels, inside, (last - first) * channels * sizeof(T));
    return copy;
  }

  In x_;
  const Footprint taps_;
  const Buffer<const T*> pointers_;
  const Buffer<T> zeros_, edges_;
  const Buffer<Index> offsets_;
};

template <class T, int Vectors>
__attribute__((noinline)) void multiply_tile(const T* const* tile, Index runs, Index depth,
                                             const Word* panel, Rows sums, Ahead& ahead) {
  const auto row = [=](Index run, int r) RSFAST_LAMBDA {
    return reinterpret_cast<const Word*>(tile[run * kGemmRows + r]);
  };
  multiply_rows<T, kGemmRows, Vectors>(row, runs, depth, panel, sums, ahead);
}

// Asks early for the lines that a tile will write, which another core may hold.
RSFAST_INLINE void claim(const char* pixel, Index step, Index bytes) {
  for (int r = 0; r < kGemmRows; ++r, pixel += step) {
    for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(pixel + i, 1, 3);
  }
}

// If none of the next pixels is wanted, it passes them.
bool skips(In wanted, Cursor& at, Index pixels) {
  Cursor end = at;
  for (; pixels; --pixels, end.advance()) {
    const Index row = end.image * wanted.size[1] + end.row / winograd::kSide;
    if (wanted.as<uint8_t>()[row * wanted.size[2] + end.column / winograd::kSide]) return false;
  }
  at.image = end.image, at.row = end.row, at.column = end.column;
  return true;
}

template <class T>
void dense(In x, In packed, const Footprint& taps, const Finish& finish, In wanted, In y,
           int threads) {
  const Index pixels = y.size[0] * y.size[2] * y.size[3], outputs = y.size[1];
  const Index words = taps.height * taps.width * x.size[1] / kPerWord<T>;  // for each output
  const Index work = pixels * outputs * (words + 20);
  share_product(threads, pixels, 256, outputs, work, [&](Range own, Range channels) {
    const Table<T> table(x, taps, true);
    const Scratch sums(kChunk, kFinished);
    const Index bytes = y.dtype == DType::kFloat32 ? 4 : 2, step = position_stride(y) * bytes;
    const Index end = channels.first + channels.count, depth = table.length / kPerWord<T>;
    Cursor at(own.first, y.size[2], y.size[3]);
    for (Index done = 0; done < own.count; done += kChunk) {
      const Index count = lesser(kChunk, own.count - done), tiles = divide_up(count, kGemmRows);
      if (wanted.data && skips(wanted, at, count)) continue;
      const char* place =
          y.as<char>() + at.image * y.stride[0] * bytes + (at.row * at.width + at.column) * step;
      table.fill(at, count);
      for (Index first = channels.first; first < end; first += kFinished) {
        const Index last = lesser(first + kFinished, end);
        for (Index c = first; c < last; c += kPanel) {
          const Word* panel = packed.as<Word>() + c * words;
          const Index next = c + kPanel < end ? c + kPanel : channels.first;
          Ahead ahead = {packed.as<char>() + 4 * next * words, divide_up(4 * kPanel, tiles)};
          with_constant<1, kGemmVectors>(divide_up(last - c, kLanes), [&](auto vectors) {
            for (Index t = 0; t < tiles; ++t) {
              const Rows to = {sums.rows[t * kGemmRows] + c - first, sums.rows.pitch};
              if (threads > 1)
                claim(place + t * kGemmRows * step + c * bytes, step,
                      lesser(kPanel, last - c) * bytes);
              multiply_tile<T, vectors>(table.tile(t), table.runs, depth, panel, to, ahead);
            }
          });
        }
        finish_sums(finish, y, sums.rows, {own.first + done, count}, {first, last - first});
      }
    }
  });
}

// `weights` is float32 (taps, channels in whole vectors).
template <class T>
void depthwise(In x, In weights, const Footprint& taps, const Finish& finish, In y, int threads) {
  const Index pixels = y.size[0] * y.size[2] * y.size[3], channels = y.size[1];
  const Index work = pixels * channels * (4 * weights.size[0] + 20);
  parallel_ranges(worker_count(threads, pixels, work), pixels, [&](int, Index first, Index last) {
    const Table<T> table(x, taps, false);
    const Scratch sums(kChunk, channels);
    const Index runs = table.runs, pitch = weights.stride[0];
    for (Cursor at(first, y.size[2], y.size[3]); first < last; first += kChunk) {
      const Index count = lesser(kChunk, last - first);
      table.fill(at, count);
      for (Index i = 0; i < count; i += kGemmRows) {
        const auto add_up = [&](Index c, Index lanes) RSFAST_LAMBDA {
          const T* const* tile = table.tile(i / kGemmRows);
          Vec totals[kGemmRows] = {};
          for (Index run = 0; run < runs; ++run, tile += kGemmRows) {
            const Vec weight = load(weights.as() + run * pitch + c);
            RSFAST_UNROLL for (int r = 0; r < kGemmRows; ++r) {
              totals[r] += load(tile[r] + c, lanes) * weight;
            }
          }
          RSFAST_UNROLL for (int r = 0; r < kGemmRows; ++r) store(sums.rows[i + r] + c, totals[r]);
        };
        Index c = 0;
        for (; c + kLanes <= channels; c += kLanes) add_up(c, kLanes);
        if (c < channels) add_up(c, channels - c);
      }
      finish_sums(finish, y, sums.rows, {first, count}, {0, channels});
    }
  });
}

}  // namespace

Index panel_width() { return kPanel; }
Index vector_width() { return kLanes; }

void folded_direct(In x, In packed, const Footprint& taps, const Finish& finish, In wanted, Out y,
                   int threads) {
  (x.dtype == DType::kFloat32 ? dense<float> : dense<BFloat16>)(x, packed, taps, finish, wanted, y,
                                                                threads);
}

void folded_depthwise(In x, In weights, const Footprint& taps, const Finish& finish, In, Out y,
                      int threads) {
  (x.dtype == DType::kFloat32 ? depthwise<float> : depthwise<BFloat16>)(x, weights, taps, finish, y,
                                                                        threads);
}

}  // namespace rsfast::RSFAST_ISA
