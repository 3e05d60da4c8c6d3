// Greedy non-maximum suppression in one launch and linear memory. A warp takes one box, looks for
// the better boxes that overlap it, and waits for their verdicts.
#include "common/nms.h"
#include "cuda/team.cuh"

namespace rsfast::cuda {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kEveryLane = 0xffffffffu;

__device__ __forceinline__ Box<float> box_at(const Tensor& boxes, Index index) {
  const float4 v = __ldg(boxes.as<float4>() + index);
  return {v.x, v.y, v.z, v.w};
}

// The last of `verdicts` counts the blocks that have started. Taking boxes in that order, no warp
// waits for one that has yet to be scheduled.
__global__ void nms_kernel(Tensor boxes, Tensor firsts, float threshold, Tensor verdicts) {
  const Index count = boxes.size[0];
  __shared__ Index block;
  if (threadIdx.x == 0) block = atomicAdd(verdicts.as<Counter>() + count, 1);
  __syncthreads();
  const Index i = (block * kThreads + threadIdx.x) / kWarp, lane = threadIdx.x % kWarp;
  if (i >= count) return;
  volatile Index* verdict = verdicts.as<Index>();
  const Box<float> own = box_at(boxes, i);
  bool beaten = false;
  for (Index start = firsts.as<Index>()[i]; start < i && !beaten; start += kWarp) {
    const Index j = start + lane;
    Index theirs = kDropped;
    const Box<float> other = box_at(boxes, j < i ? j : i);
    if (j < i && plain_iou(other, area_of(other), own, area_of(own)) > threshold) {
      while ((theirs = verdict[j]) == kOpen) __nanosleep(20);
    }
    beaten = __any_sync(kEveryLane, theirs == kKept);
  }
  if (lane == 0) verdict[i] = beaten ? kDropped : kKept;
}

}  // namespace

void suppress_overlaps(const Tensor& boxes, const Tensor& firsts, float threshold,
                       const Tensor& verdicts, Stream stream) {
  launch(nms_kernel, boxes.size[0] * kWarp, stream, boxes, firsts, threshold, verdicts);
}

}  // namespace rsfast::cuda
