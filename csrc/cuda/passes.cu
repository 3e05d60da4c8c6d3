// The kernels whose bodies are in common/. cpu/passes.cpp is their twin.
#include "cuda/team.cuh"

namespace rsfast::cuda {

void detection_loss_forward(const DetectionLoss& loss, Stream stream) {
  run_detection_loss(Runner{stream}, loss);
}

void detection_loss_backward(const LossGradient& pass, Stream stream) {
  run_loss_gradient(Runner{stream}, pass);
}

void multibox_loss_forward(const MultiboxLoss& loss, Stream stream) {
  run_multibox_loss(Runner{stream}, loss);
}

void multibox_loss_backward(const MultiboxGradient& pass, Stream stream) {
  run_multibox_gradient(Runner{stream}, pass);
}

void decode_anchors(const Decoding& pass, Stream stream) { run_decoding(Runner{stream}, pass); }

void mosaic(const Mosaic& pass, Stream stream) { run_mosaic(Runner{stream}, pass); }

}  // namespace rsfast::cuda
