// Scratch memory and threads.
#pragma once

#include <omp.h>

#include <cstdlib>
#include <new>

#include "cpu/simd.h"

namespace rsfast::RSFAST_ISA {

// Each thread keeps the start of its scratch between calls: malloc would hand it back to the
// system, and faulting it in again can take longer than the kernel. Pages that no kernel touched
// cost nothing.
struct Arena {
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kBytes = 0;  // every buffer on the heap, where its bounds are checked
#else
  static constexpr size_t kBytes = 16 << 20;
#endif
  char* const memory = static_cast<char*>(std::malloc(kBytes));
  size_t used = 0;
  ~Arena() { std::free(memory); }
};
inline thread_local Arena arena;

enum Contents { kZeros, kUnset };

// An array that starts on a cache line. Buffers end in the reverse order of their making.
template <class T = float>
class Buffer {
 public:
  explicit Buffer(Index count, Contents contents = kZeros) : mark_(arena.used) {
    const size_t bytes = size_t(count) * sizeof(T) + kLine - 1;
    void* block;
    if (arena.memory && bytes <= Arena::kBytes - mark_) {
      block = arena.memory + mark_;
      if (contents == kZeros) std::memset(block, 0, bytes);
      arena.used += bytes;
    } else if (!(block = heap_ = contents == kZeros ? std::calloc(bytes, 1) : std::malloc(bytes))) {
      throw std::bad_alloc();
    }
    data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block) + kLine - 1) & -kLine);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    std::free(heap_);
    arena.used = mark_;
  }

  RSFAST_INLINE operator T*() const { return data_; }

 private:
  static constexpr uintptr_t kLine = 64;
  const size_t mark_;
  void* heap_ = nullptr;
  T* data_;
};

// At least `floats`, in an odd number of cache lines: arrays this far apart share no cache sets.
constexpr Index odd_lines(Index floats) { return (divide_up(floats, 16) | 1) * 16; }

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
