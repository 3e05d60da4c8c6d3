// Focal-CIoU on contiguous (N, 4) boxes, one pair to a thread.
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

__global__ void forward_kernel(Tensor pred, Tensor target, Focus focus, Tensor loss) {
  const Index i = thread_index();
  if (i >= pred.size[0]) return;
  loss.as()[i] = FocalCiou<float>(load_box(pred, i), load_box(target, i), focus).loss();
}

__global__ void backward_kernel(Tensor d_loss, Tensor pred, Tensor target, Focus focus,
                                Tensor d_pred, Tensor d_target) {
  const Index i = thread_index();
  if (i >= pred.size[0]) return;
  Box<float> of_pred, of_target;
  FocalCiou<float>(load_box(pred, i), load_box(target, i), focus)
      .backward(d_loss.as()[i * d_loss.stride[0]], of_pred, of_target);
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

void focal_ciou_forward(const Tensor& pred, const Tensor& target, Focus focus, const Tensor& loss,
                        Stream stream) {
  launch(forward_kernel, pred.size[0], stream, pred, target, focus, loss);
}

void focal_ciou_backward(const Tensor& d_loss, const Tensor& pred, const Tensor& target,
                         Focus focus, const Tensor& d_pred, const Tensor& d_target, Stream stream) {
  launch(backward_kernel, pred.size[0], stream, d_loss, pred, target, focus, d_pred, d_target);
}

}  // namespace rsfast::cuda
