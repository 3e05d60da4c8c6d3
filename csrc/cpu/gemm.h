// A small float32 matrix product, on operands that are already in cache.
#pragma once

#include "cpu/matrix.h"
#include "cpu/runtime.h"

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
  RSFAST_INLINE Rows from(Index row) const { return {data + row * pitch, pitch}; }
  RSFAST_INLINE Scalars scalars() const { return {data, pitch, 1}; }
  RSFAST_INLINE Scalars transposed() const { return {data, 1, pitch}; }
};

// Adds the workers' shares of a sum, a row each, into the first, in a fixed order.
RSFAST_INLINE void add_up(Rows shares, Index count, Index width) {
  for (Index i = 1; i < count; ++i) add_scaled(shares[0], 1.f, shares[i], width);
}

// Wide rows are padded, or a column of them would crowd into a few cache sets.
constexpr Index pitch_for(Index width) { return width > 64 ? odd_lines(width) : round_up(width); }

// Rows with their own memory.
struct Scratch {
  Scratch(Index height, Index width)
      : storage(height * pitch_for(width)), rows{storage, pitch_for(width)} {}

  void read(const Matrix& m) const { read_matrix(m, rows.data, rows.pitch); }
  void write(const Matrix& m) const { write_matrix(rows.data, rows.pitch, m); }

  Buffer<> storage;
  const Rows rows;
};

// c (rows x columns) = a (rows x depth) b (depth x columns), plus c if `accumulate`.
void gemm(Scalars a, Rows b, Rows c, Index rows, Index columns, Index depth, bool accumulate);

}  // namespace rsfast::RSFAST_ISA
