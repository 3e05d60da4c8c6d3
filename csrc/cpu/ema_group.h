// One EMA group, held as float32 planes in cache. Both passes start from the same description of
// it, so the forward pass saves nothing. docs/ops.md derives the formulas.
#pragma once

#include "cpu/kernels.h"
#include "cpu/matrix.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {

constexpr int kTaps = 9;
constexpr int kBandRows = 32;  // columns are walked this many rows at a time, to stay in L1
constexpr int kBlockRows = kLanes == 16 ? 4 : 2;  // rows of the convolution held in registers

// A plane has whole vectors in each row, and zeros in its spare lanes and above and below it.
// A strip has one value for each row, padded to whole vectors, then one for each column.
struct EmaShape {
  Index channels, height, width;  // of one group
  Index pitch, plane, columns_at, strip;
  float area;

  EmaShape(const Tensor& x, const EmaParameters& parameters)
      : channels(parameters.norm_weight.size[0]),
        height(x.size[2]),
        width(x.size[3]),
        pitch(round_up(width)),
        plane(odd_lines((round_up(height, kBlockRows) + 2) * pitch)),
        columns_at(round_up(height)),
        strip(columns_at + pitch),
        area(float(height * width)) {}

  // A tap that looks up never reads the last row, one that looks down the first, and so on.
  // The middle taps read every row, or every column.
  RSFAST_INLINE Index unread_row(int tap) const { return tap / 3 == 0 ? height - 1 : 0; }
  RSFAST_INLINE Index unread_column(int tap) const { return tap % 3 == 0 ? width - 1 : 0; }

  // Calls body(first_row, last_row, column) for each vector-wide column of each band.
  template <class Body>
  RSFAST_INLINE void for_each_column(Body&& body) const {
    for (Index top = 0; top < height; top += kBandRows) {
      for (Index w = 0; w < width; w += kLanes) body(top, lesser(top + kBandRows, height), w);
    }
  }

  // Row and column sums of value(row, column), which must be zero in spare lanes.
  template <class Value>
  RSFAST_INLINE void sum_strips(float* sums, Value&& value) const {
    for (Index top = 0; top < height; top += kBandRows) {
      const Index count = lesser(kBandRows, height - top);
      Vec rows[kBandRows];
      for (Index w = 0; w < width; w += kLanes) {
        Vec column = top ? load(sums + columns_at + w) : Vec{};
        for (Index i = 0; i < count; ++i) {
          const Vec v = value(top + i, w);
          rows[i] = w ? rows[i] + v : v;
          column += v;
        }
        store(sums + columns_at + w, column);
      }
      for (Index i = 0; i < count; i += kLanes) {
        Vec block[kLanes];
        RSFAST_UNROLL for (int j = 0; j < kLanes; ++j) block[j] =
            i + j < count ? rows[i + j] : Vec{};
        store(sums + top + i, sum_each(block));
      }
    }
  }

  // Divides a strip's row entries by the width and its column entries by the height.
  RSFAST_INLINE void average(float* values) const {
    const float per_row = 1.f / float(width), per_column = 1.f / float(height);
    for (Index i = 0; i < strip; i += kLanes) {
      store(values + i, load(values + i) * (i < columns_at ? per_row : per_column));
    }
  }
};

// A plane with zeros on all four sides, for reads that are shifted sideways.
class FramedPlane {
 public:
  explicit FramedPlane(const EmaShape& s)
      : pitch(s.pitch + kLanes), data_((round_up(s.height, kBlockRows) + 3) * pitch) {}
  RSFAST_INLINE float* at(Index h, Index w) const { return data_ + (h + 1) * pitch + kLanes + w; }
  const Index pitch;

 private:
  Buffer<> data_;
};

// The planes of a few neighbouring groups. Channels-last maps are transposed a vector of channels
// at a time, so small groups travel together.
class Bundle {
 public:
  Bundle(const EmaShape& shape, Index groups)
      : s_(shape), planes_(groups * shape.channels * shape.plane) {}

  float* group(Index index) const { return planes_ + index * s_.channels * s_.plane + s_.pitch; }

  void read(const Tensor& map, Index image, Index first_group, Index groups) const {
    for_each_matrix(map, image, first_group, groups, read_matrix);
  }
  void write(const Tensor& map, Index image, Index first_group, Index groups) const {
    for_each_matrix(map, image, first_group, groups, [](const Matrix& m, float* from, Index pitch) {
      write_matrix(from, pitch, m);
    });
  }

 private:
  template <class Move>
  void for_each_matrix(const Tensor& map, Index image, Index first_group, Index groups,
                       Move move) const {
    const Index* stride = map.stride;
    const Index start = image * stride[0] + first_group * s_.channels * stride[1];
    const Index channels = groups * s_.channels;
    if (stride[1] == 1 && stride[3] != 1) {
      const Index size = map.dtype == DType::kFloat32 ? 4 : 2;
      for (Index h = 0; h < s_.height; ++h) {
        // A few channels of each pixel are too sparse for the hardware's prefetchers.
        const char* ahead =
            map.as<char>() + (start + lesser(h + 2, s_.height - 1) * stride[2]) * size;
        for (Index w = 0; w < s_.width; ++w, ahead += stride[3] * size) {
          for (Index i = 0; i < channels * size; i += 64) __builtin_prefetch(ahead + i, 0, 2);
        }
        move(Matrix{map.data, map.dtype, start + h * stride[2], channels, s_.width, 1, stride[3]},
             group(0) + h * s_.pitch, s_.plane);
      }
    } else {
      for (Index c = 0; c < channels; ++c) {
        move(Matrix{map.data, map.dtype, start + c * stride[1], s_.height, s_.width, stride[2],
                    stride[3]},
             group(0) + c * s_.plane, s_.pitch);
      }
    }
  }

  const EmaShape s_;
  Buffer<> planes_;
};

struct EmaGroup {
  EmaGroup(const EmaShape& shape, const EmaParameters& parameters, float eps);

  // Fills the second set of members below from the group's planes.
  void describe(const float* x);

  const EmaShape s;
  const EmaParameters& p;
  const float eps;

  // The same for every group: softmax(norm_bias), and the 3x3 convolution merged by it.
  Buffer<> conv_mix, merged_weight;
  float merged_bias = 0;

  Buffer<> means, gates;  // strips: of x, and sigmoid(conv1x1) of those
  Buffer<> mean, rstd;    // of the gated map x * row gate * column gate
  Buffer<> tap_means;     // (channels, 9): the mean of what each tap reads
  Buffer<> norm_mix;      // softmax of the 3x3 convolution's means
  Buffer<> attention;     // one plane: sigmoid(z)

 private:
  void pool(const float* x);
  void gate();
  void measure(const float* x);
  void attend(const float* x);

  FramedPlane left_, right_;  // what each position sends to its right and left neighbour
};

}  // namespace rsfast::RSFAST_ISA
