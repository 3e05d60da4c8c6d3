// The CUDA kernels' entry points. They take the same tensors as their CPU twins.
#pragma once

#include "common/decoding.h"
#include "common/detection_loss.h"
#include "common/mosaic.h"
#include "common/multibox_loss.h"

namespace rsfast::cuda {

struct Stream {
  int device;
  uintptr_t handle;
};

// Why the kernels cannot run on this device, or an empty string.
const char* obstacle(int device);

void box_loss_forward(const BoxPairs&, const Tensor& loss, Stream);
void box_loss_backward(const Tensor& d_loss, const BoxPairs&, const Tensor& d_pred,
                       const Tensor& d_target, Stream);
void detection_loss_forward(const DetectionLoss&, Stream);
void detection_loss_backward(const LossGradient&, Stream);
void multibox_loss_forward(const MultiboxLoss&, Stream);
void multibox_loss_backward(const MultiboxGradient&, Stream);
void decode_anchors(const Decoding&, Stream);
void mosaic(const Mosaic&, Stream);
void suppress_overlaps(const Tensor& boxes, const Tensor& firsts, float threshold,
                       const Tensor& verdicts, Stream);

}  // namespace rsfast::cuda
