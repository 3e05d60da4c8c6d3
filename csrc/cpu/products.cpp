// Batches of small float32 matrix products. On AMD's CPUs, PyTorch's are slower.
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {

// (N, rows, columns) out = keep x out + gain x a b. A task is a panel of one product's columns.
void multiply_matrices(In a, In b, float keep, float gain, Out out, int threads) {
  constexpr Index kWidth = kGemmVectors * kLanes, kDepth = 128;  // a block of b that stays in L1
  const Index rows = out.size[1], columns = out.size[2], depth = a.size[2];
  const Index panels = divide_up(columns, kWidth), tasks = out.size[0] * panels;
  const int workers = worker_count(threads, tasks, tasks * kWidth * rows * depth / 4);
  parallel_ranges(workers, tasks, [&](int, Index first, Index last) {
    const Scratch block(kDepth, kWidth), sums(rows, kWidth);
    for (Index task = first; task < last; ++task) {
      const Index n = task / panels, left = task % panels * kWidth;
      const Index width = lesser(kWidth, columns - left);
      const Matrix panel{b.data,     b.dtype, n * b.stride[0] + left * b.stride[2],
                         depth,      width,   b.stride[1],
                         b.stride[2]};
      for (Index d = 0; d < depth; d += kDepth) {
        const Index count = lesser(kDepth, depth - d);
        block.read(panel.row_range(d, count));
        gemm({a.as() + n * a.stride[0] + d * a.stride[2], a.stride[1], a.stride[2]}, block.rows,
             sums.rows, rows, width, count, d > 0);
      }
      for (Index row = 0; row < rows; ++row) {
        float* const to = out.as() + n * out.stride[0] + row * out.stride[1] + left;
        for (Index c = 0; c < width; c += kLanes) {
          const Vec product = gain * load(sums.rows[row] + c);
          store(to + c, keep == 0 ? product : product + keep * load(to + c, width - c), width - c);
        }
      }
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
