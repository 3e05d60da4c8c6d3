// Focal-CIoU of one pair of boxes and its gradient, for the CPU and CUDA kernels alike.
#pragma once

#include "common/math.h"

namespace rsfast {

struct Focus {
  float gamma;
  bool hard;  // weigh by (1 - IoU)^gamma, else by IoU^gamma
};

template <class F>
struct Box {
  F x1, y1, x2, y2;
};

// Two boxes seen along one axis.
template <class F>
struct AxisPair {
  F own_size, other_size, overlap, hull, offset;
  F own_low, other_low, own_high, other_high;

  RSFAST_INLINE AxisPair(F low, F high, F low2, F high2)
      : own_size(high - low),
        other_size(high2 - low2),
        overlap(at_least(at_most(high, high2) - at_least(low, low2), F{})),
        hull(at_least(high, high2) - at_most(low, low2)),
        offset(((low - low2) + (high - high2)) * 0.5f),
        own_low(low),
        other_low(low2),
        own_high(high),
        other_high(high2) {}

  // Turns gradients of the five lengths into gradients of the four edges.
  RSFAST_INLINE void backward(F d_own_size, F d_other_size, F d_overlap, F d_hull, F d_offset,
                              F& d_low, F& d_high, F& d_low2, F& d_high2) const {
    d_overlap = overlap > 0.f ? d_overlap : F{};
    const F low_inside = share(own_low, other_low), high_inside = share(other_high, own_high);
    const F centre = d_offset * 0.5f, both = d_overlap + d_hull;
    const F low_pull = d_hull + low_inside * (d_overlap - d_hull);
    const F high_pull = d_hull + high_inside * (d_overlap - d_hull);
    d_low = centre - d_own_size - low_pull;
    d_high = centre + d_own_size + high_pull;
    d_low2 = -centre - d_other_size - (both - low_pull);
    d_high2 = -centre + d_other_size + (both - high_pull);
  }

  // a's share of the gradient of max(a, b): torch.maximum halves it on a tie.
  static RSFAST_INLINE F share(F a, F b) {
    return a > b ? filled<F>(1.f) : (a == b ? filled<F>(0.5f) : F{});
  }
};

template <class F>
class FocalCiou {
 public:
  RSFAST_INLINE FocalCiou(const Box<F>& pred, const Box<F>& target, Focus focus)
      : x_(pred.x1, pred.x2, target.x1, target.x2), y_(pred.y1, pred.y2, target.y1, target.y2) {
    const F intersection = x_.overlap * y_.overlap;
    union_ = x_.own_size * y_.own_size + x_.other_size * y_.other_size - intersection + kEps;
    iou_ = intersection / union_;
    diagonal_ = x_.hull * x_.hull + y_.hull * y_.hull + kEps;
    distance_ = (x_.offset * x_.offset + y_.offset * y_.offset) / diagonal_;
    angle_gap_ =
        atan_of_ratio(x_.own_size, y_.own_size) - atan_of_ratio(x_.other_size, y_.other_size);
    aspect_ = angle_gap_ * angle_gap_ * kAspectScale;
    alpha_ = aspect_ / (1.f - iou_ + aspect_ + kEps);
    weight_ = power(focus.hard ? 1.f - iou_ : iou_, focus.gamma);
  }

  RSFAST_INLINE F ciou_loss() const { return 1.f - iou_ + distance_ + alpha_ * aspect_; }
  RSFAST_INLINE F loss() const { return weight_ * ciou_loss(); }

  // alpha and the focal weight count as constants.
  RSFAST_INLINE void backward(F d_loss, Box<F>& d_pred, Box<F>& d_target) const {
    const F d = d_loss * weight_;
    const F per_union = d / union_, per_diagonal = 2.f * d / diagonal_;
    const F d_area = per_union * iou_, d_intersection = -per_union - d_area;
    const F d_angle = d * alpha_ * angle_gap_ * (2 * kAspectScale);
    const F own = per_square(d_angle, x_.own_size, y_.own_size);
    const F other = per_square(-d_angle, x_.other_size, y_.other_size);
    x_.backward((d_area + own) * y_.own_size, (d_area + other) * y_.other_size,
                d_intersection * y_.overlap, -per_diagonal * distance_ * x_.hull,
                per_diagonal * x_.offset, d_pred.x1, d_pred.x2, d_target.x1, d_target.x2);
    y_.backward((d_area - own) * x_.own_size, (d_area - other) * x_.other_size,
                d_intersection * x_.overlap, -per_diagonal * distance_ * y_.hull,
                per_diagonal * y_.offset, d_pred.y1, d_pred.y2, d_target.y1, d_target.y2);
  }

 private:
  static constexpr float kEps = 1e-7f;  // torchvision's
  static constexpr float kAspectScale = 4 / (kPi * kPi);

  // value / (w^2 + h^2), and 0 for a point, which has no aspect ratio.
  static RSFAST_INLINE F per_square(F value, F w, F h) {
    const F square = w * w + h * h;
    return square < 1e-30f ? F{} : value / square;
  }

  AxisPair<F> x_, y_;
  F union_, iou_, diagonal_, distance_, angle_gap_, aspect_, alpha_, weight_;
};

}  // namespace rsfast
