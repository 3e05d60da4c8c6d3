// The IoU losses on contiguous (N, 4) boxes, one pair to a thread.
#include "cuda/team.cuh"

namespace rsfast::cuda {
namespace {

__device__ __forceinline__ Box<float> load_box(const Tensor& boxes, Index index) {
  Box<float> box;
  with_data(boxes, [&](auto* data) {
    const auto* p = data + 4 * index;
    box = {float(p[0]), float(p[1]), float(p[2]), float(p[3])};
  });
  return box;
}

__device__ __forceinline__ void store_box(const Tensor& boxes, Index index, const Box<float>& box) {
  if (!boxes.data) return;
  with_data(boxes, [&](auto* data) {
    auto* p = data + 4 * index;
    p[0] = box.x1;
    p[1] = box.y1;
    p[2] = box.x2;
    p[3] = box.y2;
  });
}

__device__ __forceinline__ BoxPair<float> load_pair(const BoxPairs& p, Index index) {
  return {load_box(p.pred, index), load_box(p.target, index), p.loss, p.mean_or_one()};
}

__global__ void forward_kernel(BoxPairs boxes, Tensor loss) {
  const Index i = thread_index();
  if (i < boxes.pred.size[0]) loss.as()[i] = load_pair(boxes, i).loss();
}

__global__ void backward_kernel(Tensor d_loss, BoxPairs boxes, Tensor d_pred, Tensor d_target) {
  const Index i = thread_index();
  if (i >= boxes.pred.size[0]) return;
  Box<float> of_pred, of_target;
  load_pair(boxes, i).backward(d_loss.as()[i * d_loss.stride[0]], of_pred, of_target);
  store_box(d_pred, i, of_pred);
  store_box(d_target, i, of_target);
}

}  // namespace

const char* obstacle(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, forward_kernel);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

void box_loss_forward(const BoxPairs& boxes, const Tensor& loss, Stream stream) {
  launch(forward_kernel, boxes.pred.size[0], stream, boxes, loss);
}

void box_loss_backward(const Tensor& d_loss, const BoxPairs& boxes, const Tensor& d_pred,
                       const Tensor& d_target, Stream stream) {
  launch(backward_kernel, boxes.pred.size[0], stream, d_loss, boxes, d_pred, d_target);
}

}  // namespace rsfast::cuda
