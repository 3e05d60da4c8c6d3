#include "cpu/gemm.h"

namespace rsfast::RSFAST_ISA {
namespace {

template <int Height, int Vectors>
void multiply_block(Scalars a, Rows b, Rows c, Index depth, bool accumulate) {
  Vec sums[Height][Vectors] = {};
  RSFAST_UNROLL for (int r = 0; r < Height; ++r) {
    RSFAST_UNROLL for (int v = 0; v < Vectors * kLanes; v += 16) __builtin_prefetch(c[r] + v, 1);
  }
  for (Index d = 0; d < depth; ++d, a.data += a.depth_stride, b.data += b.pitch) {
    Vec right[Vectors];
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b.data + v * kLanes);
    RSFAST_UNROLL for (int r = 0; r < Height; ++r) {
      const Vec left = splat(a.data[r * a.row_stride]);
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += left * right[v];
    }
  }
  RSFAST_UNROLL for (int r = 0; r < Height; ++r) {
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* target = c[r] + v * kLanes;
      store(target, accumulate ? load(target) + sums[r][v] : sums[r][v]);
    }
  }
}

// Blocks of the given size while they fit, then smaller ones.
template <int Vectors, int Height = kGemmRows>
void multiply_panel(Scalars a, Rows b, Rows c, Index rows, Index depth, bool accumulate) {
  for (; rows >= Height; rows -= Height, a.data += Height * a.row_stride, c.data = c[Height]) {
    multiply_block<Height, Vectors>(a, b, c, depth, accumulate);
  }
  if constexpr (Height > 1) {
    if (rows) multiply_panel<Vectors, Height - 1>(a, b, c, rows, depth, accumulate);
  }
}

template <int Vectors = kGemmVectors>
void multiply(Scalars a, Rows b, Rows c, Index rows, Index vectors, Index depth, bool accumulate) {
  for (; vectors >= Vectors; vectors -= Vectors) {
    multiply_panel<Vectors>(a, b, c, rows, depth, accumulate);
    b.data += Vectors * kLanes;
    c.data += Vectors * kLanes;
  }
  if constexpr (Vectors > 1) {
    if (vectors) multiply<Vectors - 1>(a, b, c, rows, vectors, depth, accumulate);
  }
}

}  // namespace

void gemm(Scalars a, Rows b, Rows c, Index rows, Index columns, Index depth, bool accumulate) {
  multiply(a, b, c, rows, divide_up(columns, kLanes), depth, accumulate);
}

}  // namespace rsfast::RSFAST_ISA
