// Stands in for csrc/cuda/team.cuh, so that nms.cu runs on a CPU: a process for each
// multiprocessor, and a thread for each of a block's. Few blocks run at a time, so a wait for a
// later one would hang.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static

namespace rsfast::cuda {

constexpr int kThreads = 128, kMultiprocessors = 3;
struct Stream {};
struct float4 {
  float x, y, z, w;
};
thread_local struct {
  int x;
} threadIdx;
std::barrier whole_block(kThreads);
std::barrier<> warps[] = {std::barrier(32), std::barrier(32), std::barrier(32), std::barrier(32)};
bool votes[kThreads];

float4 __ldg(const float4* at) { return *at; }
Counter atomicAdd(Counter* at, Counter n) { return __atomic_fetch_add(at, n, __ATOMIC_RELAXED); }
void __syncthreads() { whole_block.arrive_and_wait(); }
void __nanosleep(int) { usleep(50); }
bool __any_sync(unsigned, bool vote) {
  const int warp = threadIdx.x / 32;
  votes[threadIdx.x] = vote;
  warps[warp].arrive_and_wait();
  const bool any = std::count(votes + 32 * warp, votes + 32 * warp + 32, true);
  warps[warp].arrive_and_wait();
  return any;
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), Index threads, Stream, Arguments... arguments) {
  for (int place = 0; place < kMultiprocessors; ++place) {
    if (fork()) continue;
    alarm(60);
    for (Index block = place; block * kThreads < threads; block += kMultiprocessors) {
      std::vector<std::jthread> members;
      for (int i = 0; i < kThreads; ++i) {
        members.emplace_back([&, i] { threadIdx.x = i, kernel(arguments...); });
      }
    }
    _exit(0);
  }
  while (wait(nullptr) > 0) continue;
}

}  // namespace rsfast::cuda
