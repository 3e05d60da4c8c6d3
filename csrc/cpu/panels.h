// Products with weights that were packed once. Their outputs are cut into panels, each of which is
// (depth, its width in whole vectors) in one run of memory.
#pragma once

#include "cpu/finish.h"
#include "cpu/words.h"

namespace rsfast::RSFAST_ISA {

constexpr Index kPanel = kGemmVectors * kLanes;

// Fetches the weights that come next while a panel is in use, since at batch 1 they come from
// memory.
struct Ahead {
  const char* next;
  Index step;  // bytes for each word of depth
};

// sums (Height, Vectors) = the rows' runs of `depth` words, end to end, times the panel.
// row(run, r) is where row r has that run.
template <class T, int Height, int Vectors, class Row>
RSFAST_INLINE void multiply_rows(Row row, Index runs, Index depth, const Word* panel, Rows to,
                                 Ahead& ahead) {
  Vec sums[Height][Vectors] = {};
  const char* next = ahead.next;
  const Index step = ahead.step;
  Index run = 0;
  do {
    const Word* ends[Height];
    RSFAST_UNROLL for (int r = 0; r < Height; ++r) ends[r] = row(run, r) + depth;
    Index k = -depth;
    do {
      __builtin_prefetch(next, 0, 2);
      Words right[Vectors];
      RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = words_at(panel + v * kLanes);
      RSFAST_UNROLL for (int r = 0; r < Height; ++r) {
        const Words left = Words{} + ends[r][k];
        RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = multiply_add(sums[r][v], left, right[v], T{});
        }
      }
      panel += Vectors * kLanes, next += step;
    } while (++k);
  } while (++run < runs);
  ahead.next = next;
  RSFAST_UNROLL for (int r = 0; r < Height; ++r) {
    RSFAST_UNROLL for (int v = 0; v < Vectors; ++v) store(to[r] + v * kLanes, sums[r][v]);
  }
}

// Calls body(n) with the smallest constant n from Least to Most that is at least `count`.
template <int Least, int Most, class Body>
RSFAST_INLINE void with_constant(Index count, Body&& body) {
  if constexpr (Least < Most) {
    if (count > Least) return with_constant<Least + 1, Most>(count, body);
  }
  body(std::integral_constant<int, Least>{});
}

// Shares a product's rows among the threads. Where they are too few to pay for reading all the
// weights, the panels are shared too. No sum is split, so the thread count changes no result.
// Calls body(rows, channels).
template <class Body>
void share_product(int threads, Index rows, Index enough_rows, Index channels, Index work,
                   const Body& body) {
  const Index panels = divide_up(channels, kPanel);
  const Index workers = worker_count(threads, panels * divide_up(rows, kGemmRows), work);
  Index groups = 1;
  for (Index n = 2; n <= workers && rows * groups < enough_rows * workers; ++n) {
    if (workers % n == 0 && panels % n == 0) groups = n;
  }
  const Index parts = workers / groups, width = panels / groups * kPanel;
  parallel_ranges(int(workers), workers, [&](int worker, Index, Index) {
    const Index part = worker / groups, first = rows * part / parts;
    const Index count = rows * (part + 1) / parts - first, channel = worker % groups * width;
    if (count) body(Range{first, count}, Range{channel, lesser(width, channels - channel)});
  });
}

}  // namespace rsfast::RSFAST_ISA
