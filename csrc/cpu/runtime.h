// Scratch memory and threads.
#pragma once

#include <omp.h>

#include <cstdlib>
#include <new>

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

// A zeroed array that starts on a cache line.
template <class T = float>
class Buffer {
 public:
  explicit Buffer(Index count) {
    const size_t bytes = size_t(count) * sizeof(T);
    // Aligned by hand: aligned_alloc splits heap chunks, and the remnants pin the heap.
    block_ = std::calloc(bytes + kLine, 1);
    if (!block_) throw std::bad_alloc();
    data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_) + kLine - 1) & -kLine);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::free(block_); }

  RSFAST_INLINE operator T*() const { return data_; }

 private:
  static constexpr uintptr_t kLine = 64;
  void* block_;
  T* data_;
};

// How many workers `tasks` deserve, if they cost `work` in all, in float operations on single
// elements. Waking a thread costs more than a small job.
inline int worker_count(int threads, Index tasks, Index work) {
  return int(greater(1, lesser(lesser(threads, tasks), work / 200000)));
}

// Calls body(worker, first, last) for consecutive ranges of the tasks. The ranges depend on the
// arguments alone, so sums over workers come out the same on every run.
template <class Body>
void parallel_ranges(int workers, Index tasks, const Body& body) {
  if (workers == 1) return body(0, Index(0), tasks);
  bool out_of_memory = false;
  // The whole team, idle members included: libgomp ends the threads that a smaller team omits.
#pragma omp parallel for schedule(static, 1) reduction(|| : out_of_memory) \
    num_threads(int(greater(workers, omp_get_max_threads())))
  for (int worker = 0; worker < workers; ++worker) {
    try {
      body(worker, tasks * worker / workers, tasks * (worker + 1) / workers);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
  if (out_of_memory) throw std::bad_alloc();
}

// Calls body(task) for each of the tasks, which cost `work` in all.
template <class Body>
void parallel_for(int threads, Index tasks, Index work, const Body& body) {
  parallel_ranges(worker_count(threads, tasks, work), tasks, [&](int, Index first, Index last) {
    for (Index task = first; task < last; ++task) body(task);
  });
}

}  // namespace rsfast::RSFAST_ISA
