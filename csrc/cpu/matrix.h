// Moves a strided matrix of any float type into and out of row-major float32 scratch. Kernels
// that work in scratch get every dtype and layout from here.
#pragma once

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

struct Matrix {
  void* data;
  DType dtype;
  Index offset, rows, columns, row_stride, column_stride;  // in elements

  Matrix transposed() const {
    return {data, dtype, offset, columns, rows, column_stride, row_stride};
  }
  Matrix row_range(Index first, Index count) const {
    return {data, dtype, offset + first * row_stride, count, columns, row_stride, column_stride};
  }
};

// One index along dimension 0 or 1 of a weight, as (taps, the other dimension). The taps must be
// evenly spaced, as they are in both memory formats.
inline Matrix taps_of(const Tensor& weight, int dimension, Index index) {
  const Index *size = weight.size, *stride = weight.stride;
  return {weight.data,       weight.dtype,     index * stride[dimension],
          size[2] * size[3], size[!dimension], position_stride(weight),
          stride[!dimension]};
}

// Scratch rows are `pitch` apart and hold whole vectors: lanes past the last column become zero.
void read_matrix(const Matrix& from, float* to, Index pitch);

// One of the matrix's strides must be 1.
void write_matrix(const float* from, Index pitch, const Matrix& to);

}  // namespace rsfast::RSFAST_ISA
