// The kernels whose bodies are in common/. cuda/passes.cu is their twin.
#include "cpu/team.h"

namespace rsfast::RSFAST_ISA {

void detection_loss_forward(const DetectionLoss& loss, Schedule schedule) {
  run_detection_loss(Runner{schedule}, loss);
}

void detection_loss_backward(const LossGradient& pass, Schedule schedule) {
  run_loss_gradient(Runner{schedule}, pass);
}

void multibox_loss_forward(const MultiboxLoss& loss, Schedule schedule) {
  run_multibox_loss(Runner{schedule}, loss);
}

void multibox_loss_backward(const MultiboxGradient& pass, Schedule schedule) {
  run_multibox_gradient(Runner{schedule}, pass);
}

void decode_anchors(const Decoding& pass, Schedule schedule) {
  run_decoding(Runner{schedule}, pass);
}

void mosaic(const Mosaic& pass, Schedule schedule) { run_mosaic(Runner{schedule}, pass); }

}  // namespace rsfast::RSFAST_ISA
