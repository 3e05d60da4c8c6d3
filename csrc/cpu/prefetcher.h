// Fetches the next task's memory a few cache lines at a time, while the current task computes.
#pragma once

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

class Prefetcher {
 public:
  void clear() { count_ = current_ = lines_ = 0; }

  // `runs` of `bytes` each, `stride` bytes apart.
  void add(const void* start, Index runs, Index bytes, Index stride) {
    if (stride == bytes) bytes *= runs, runs = 1;
    const Index run_lines = divide_up(bytes, kLine);
    regions_[count_++] = {static_cast<const char*>(start), runs, run_lines, stride, 0};
    lines_ += runs * run_lines;
  }

  // Spreads the regions over this many calls of step().
  void pace(Index steps) { lines_a_step_ = divide_up(lines_, steps); }

  RSFAST_INLINE void step() {
    if (current_ == count_) return;
    Region r = regions_[current_];
    for (Index i = lines_a_step_; i > 0 && r.runs > 0; --i) {
      __builtin_prefetch(r.run + r.line * kLine, 0, 2);
      if (++r.line == r.run_lines) r.line = 0, r.run += r.stride, --r.runs;
    }
    regions_[current_] = r;
    current_ += r.runs == 0;
  }

 private:
  static constexpr Index kLine = 64;
  struct Region {
    const char* run;
    Index runs, run_lines, stride, line;
  } regions_[3];
  Index count_ = 0, current_ = 0, lines_ = 0, lines_a_step_ = 0;
};

}  // namespace rsfast::RSFAST_ISA
