// Kernels in common/ are flat passes of independent tasks. One team runs each task: the lanes of a
// vector on the CPU (cpu/team.h), or 16 threads under CUDA (cuda/team.cuh). Plain values and
// control flow are the same for the whole team, and a value of type F or Int has one element for
// each lane.
//
// clang-format off
//   kSize, F, Int     the number of lanes, which divides 16, and their types
//   lanes()           0, 1, 2 ... as F
//   each_lane(body)   body(lane) for every lane; own(v, lane) and set(v, lane, x) work inside it
//   leads()           true for one lane, for what must be done once
//   lane(v, i), sum(v), largest(v), lanes_above(v, limit)    across lanes; the last is a bit mask
//   to_int(v), to_float(v)
//   gather_square(words, index, right, below, corners)       each lane's word and its neighbours
//   prefetch(words, index, turn)                             of the word of one lane, by turns
//   element(tensor, at), load(tensor, at, count), store(tensor, at, v, count)     any float dtype
//   store_pixels(tensor, at, step, bands, band_count, count) a pixel from each lane
//   add(counter, n), raise(maximum, n)                       integer atomics
// clang-format on
//
// A runner's run(pass, tasks, work) calls pass.run<Team>(task) for each task, in no set order.
#pragma once

#include "common/math.h"

#ifdef __CUDACC__
#define RSFAST_TEAM __device__ __forceinline__
#define RSFAST_LAMBDA
#define RSFAST_UNROLL _Pragma("unroll")
#else
#define RSFAST_TEAM RSFAST_INLINE
#define RSFAST_LAMBDA __attribute__((always_inline))
#define RSFAST_UNROLL _Pragma("GCC unroll 16")
#endif

namespace rsfast {

using Counter = unsigned long long;  // the 64-bit type of CUDA's atomics

// Calls body(lane) for each bit of a team's mask, lowest first.
template <class Body>
RSFAST_TEAM void for_each_bit(unsigned mask, Body&& body) {
  for (; mask; mask &= mask - 1) {
#ifdef __CUDACC__
    body(__ffs(mask) - 1);
#else
    body(__builtin_ctz(mask));
#endif
  }
}

// Of a contiguous (Rows, N) table, in a fixed order.
template <class Team, int Rows>
RSFAST_TEAM void sum_rows(const Tensor& table, float (&sums)[Rows]) {
  const Index count = table.size[1];
  typename Team::F lanes[Rows] = {};
  for (Index i = 0; i < count; i += Team::kSize) {
    RSFAST_UNROLL for (int row = 0; row < Rows; ++row) {
      lanes[row] += Team::load(table, row * count + i, count - i);
    }
  }
  RSFAST_UNROLL for (int row = 0; row < Rows; ++row) sums[row] = Team::sum(lanes[row]);
}

}  // namespace rsfast
