// The small float32 matrix product inside attention, on operands that are already in cache.
#pragma once

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

// The block of the result that stays in registers.
constexpr int kGemmRows = 6, kGemmVectors = kLanes == 16 ? 4 : 2;

// The left operand is read one element at a time, so either of its strides may be the long one.
struct Scalars {
  const float* data;
  Index row_stride, depth_stride;
};

// Row-major, with whole vectors in each row.
struct Rows {
  float* data;
  Index pitch;
  RSFAST_INLINE float* operator[](Index row) const { return data + row * pitch; }
};

// c (rows x columns) = a (rows x depth) b (depth x columns), plus c if `accumulate`.
void gemm(Scalars a, Rows b, Rows c, Index rows, Index columns, Index depth, bool accumulate);

}  // namespace rsfast::RSFAST_ISA
