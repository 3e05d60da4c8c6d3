// Moves a few neighbouring groups between a map and their planes.
#pragma once

#include "cpu/ema_planes.h"
#include "cpu/matrix.h"

namespace rsfast::RSFAST_ISA {

// Some consecutive groups of one image.
struct GroupRange {
  Index image, first, count;
};

// Whether Bundle<4> can move this map. It reads whole rows, or whole pixels.
inline bool can_interleave(const Tensor& map) { return map.stride[1] == 1 || map.stride[3] <= 1; }

template <int N>
class Bundle {
 public:
  Bundle(const EmaShape<N>& shape, Index groups)
      : s_(shape),
        planes_(groups / N * s_.channels * s_.plane),
        staging_(N == 1 ? 0 : greater(s_.pitch * s_.channels, s_.plane + 8 * kLanes)) {}

  // The first row of the index-th set of N groups.
  float* planes(Index index) const { return planes_ + index * s_.channels * s_.plane + s_.pitch; }

  void read(const Tensor& map, GroupRange groups) const { move<true>(map, groups); }
  void write(const Tensor& map, GroupRange groups) const { move<false>(map, groups); }

  // Exact for a dense map or a channel slice of one, and only a poor hint for others.
  void prefetch(const Tensor& map, GroupRange groups) const {
    const Index size = element_size(map), channels = groups.count * s_.channels;
    const Index area = s_.height * s_.width;
    const char* first = map.as<char>() + start(map, groups) * size;
    if (map.stride[1] == 1) {
      s_.ahead.add(first, area, channels * size, map.stride[3] * size);
    } else {
      s_.ahead.add(first, channels, area * size, map.stride[1] * size);
    }
  }

 private:
  static Index element_size(const Tensor& map) { return map.dtype == DType::kFloat32 ? 4 : 2; }

  Index start(const Tensor& map, GroupRange groups) const {
    return groups.image * map.stride[0] + groups.first * s_.channels * map.stride[1];
  }

  template <bool Reading>
  static void transfer(const Matrix& m, float* scratch, Index pitch) {
    Reading ? read_matrix(m, scratch, pitch) : write_matrix(scratch, pitch, m);
  }

  template <bool Reading>
  void move(const Tensor& map, GroupRange groups) const {
    const Index *stride = map.stride, channels = groups.count * s_.channels;
    if (stride[1] == 1 && (N > 1 || stride[3] != 1)) {
      Matrix row{map.data, map.dtype, start(map, groups), s_.width, channels, stride[3], 1};
      for (Index h = 0; h < s_.height; ++h, row.offset += stride[2]) {
        if (N == 1) prefetch_row(map, row, lesser(2, s_.height - 1 - h));
        move_row<Reading>(row, planes(0) + h * s_.pitch);
      }
      return;
    }
    Matrix plane{map.data, map.dtype, start(map, groups), s_.height,
                 s_.width, stride[2], stride[3]};
    for (Index c = 0; c < channels / N; ++c, plane.offset += stride[1]) {
      move_plane<Reading>(plane, s_.channels * stride[1], planes(0) + c * s_.plane);
    }
  }

  // A few channels of each pixel are too sparse for the hardware's prefetchers. This must be
  // inlined: GCC drops calls to a function that only prefetches.
  static RSFAST_INLINE void prefetch_row(const Tensor& map, const Matrix& row, Index rows_ahead) {
    const Index size = element_size(map);
    const char* pixel = map.as<char>() + (row.offset + rows_ahead * map.stride[2]) * size;
    for (Index w = 0; w < row.rows; ++w, pixel += row.row_stride * size) {
      for (Index i = 0; i < row.columns * size; i += 64) __builtin_prefetch(pixel + i, 0, 2);
    }
  }

  // `row` is (positions, channels) of a channels-last map.
  template <bool Reading>
  void move_row(const Matrix& row, float* to) const {
    if constexpr (N == 1) {
      transfer<Reading>(row.transposed(), to, s_.plane);
    } else {
      // A vector of channels is some quads. Transposing the quads of a few positions, then the
      // values within the four groups' quads, gives vectors of (positions, groups).
      constexpr int kPositions = EmaShape<N>::kPositions;
      const Index k = s_.channels, pixel = 4 * k, plane = s_.plane;
      const auto swap_quads = [&](float* block) RSFAST_LAMBDA {
        for (Index i = 0; i < pixel; i += kLanes) {
          Vec v[kPositions];
          RSFAST_UNROLL for (int w = 0; w < kPositions; ++w) v[w] = load(block + w * pixel + i);
          transpose<4>(v);
          RSFAST_UNROLL for (int w = 0; w < kPositions; ++w) store(block + w * pixel + i, v[w]);
        }
      };
      if (Reading) {
        transfer<true>(row, staging_, pixel);
        std::memset(staging_ + s_.width * pixel, 0,
                    (s_.pitch * k - s_.width * pixel) * sizeof(float));
      }
      for (Index at = 0; at < s_.pitch; at += kLanes) {
        float* block = staging_ + at * k;
        if (Reading) swap_quads(block);
        for (Index c = 0; c < k; c += 4) {
          Vec v[4];
          const auto quad = [&](int group) RSFAST_LAMBDA {
            const size_t index = size_t(group * k + c) / 4;
            return block + index % kPositions * pixel + index / kPositions * kLanes;
          };
          float* planar = to + c * plane + at;
          RSFAST_UNROLL for (int i = 0; i < 4; ++i) {
            v[i] = load(Reading ? quad(i) : planar + i * plane);
          }
          transpose(v);
          RSFAST_UNROLL for (int i = 0; i < 4; ++i) {
            store(Reading ? planar + i * plane : quad(i), v[i]);
          }
        }
        if (!Reading) swap_quads(block);
      }
      if (!Reading) transfer<false>(row, staging_, pixel);
    }
  }

  // `plane` is (H, W) of the first group. The other groups' follow, `group_stride` apart.
  template <bool Reading>
  void move_plane(Matrix plane, Index group_stride, float* to) const {
    if constexpr (N == 1) {
      transfer<Reading>(plane, to, s_.pitch);
    } else {
      const Index pitch = s_.pitch / 4, count = s_.height * pitch,
                  spacing = round_up(count) + kLanes;
      if (pitch == s_.width && plane.row_stride == pitch * plane.column_stride) {
        plane.rows = 1;
        plane.columns = count;
      }
      const auto transfer_groups = [&] {
        for (int group = 0; group < 4; ++group, plane.offset += group_stride) {
          transfer<Reading>(plane, staging_ + group * spacing, pitch);
        }
      };
      if (Reading) transfer_groups();
      for (Index i = 0; i < count; i += kLanes) {
        Vec v[4];
        RSFAST_UNROLL for (int j = 0; j < 4; ++j) {
          const bool inside = 4 * i + j * kLanes < 4 * count;
          v[j] = Reading  ? load(staging_ + j * spacing + i)
                 : inside ? load(to + 4 * i + j * kLanes)
                          : Vec{};
        }
        Reading ? interleave(v) : deinterleave(v);
        RSFAST_UNROLL for (int j = 0; j < 4; ++j) {
          if (!Reading) {
            store(staging_ + j * spacing + i, v[j]);
          } else if (4 * i + j * kLanes < 4 * count) {
            store(to + 4 * i + j * kLanes, v[j]);
          }
        }
      }
      if (!Reading) transfer_groups();
    }
  }

  const EmaShape<N> s_;
  Buffer<> planes_, staging_;
};

}  // namespace rsfast::RSFAST_ISA
