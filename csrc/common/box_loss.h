// The IoU losses of one pair of boxes and their gradients, for the CPU and CUDA kernels alike.
#pragma once

#include "common/team.h"

namespace rsfast {

struct BoxLoss {
  enum { kIou, kGiou, kDiou, kCiou, kSiou, kWiouV2, kWiouV3 };
  int formula;
  float gamma;
  bool hard;  // weigh by (1 - IoU)^gamma, else by IoU^gamma

  RSFAST_INLINE bool is_wise() const { return formula >= kWiouV2; }
};

struct BoxPairs {
  Tensor pred, target;  // (N, 4), contiguous
  Tensor mean;          // WIoU's, as one float32
  BoxLoss loss;

  RSFAST_INLINE float mean_or_one() const { return mean.data ? *mean.as() : 1.f; }
};

template <class F>
struct Box {
  F x1, y1, x2, y2;
};

template <class F>
struct AxisGradient {
  F own_size, other_size, overlap, hull, offset;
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
  RSFAST_INLINE void backward(const AxisGradient<F>& d, F& d_low, F& d_high, F& d_low2,
                              F& d_high2) const {
    auto [d_own_size, d_other_size, d_overlap, d_hull, d_offset] = d;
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

constexpr float kBoxEps = 1e-7f;  // torchvision's

// CIoU's aspect term, alpha x v. alpha counts as a constant.
template <class F>
struct AspectTerm {
  static constexpr float kScale = 4 / (kPi * kPi);

  RSFAST_INLINE F forward(const AxisPair<F>& x, const AxisPair<F>& y, F iou) {
    angle_gap = atan_of_ratio(x.own_size, y.own_size) - atan_of_ratio(x.other_size, y.other_size);
    const F v = angle_gap * angle_gap * kScale;
    alpha = v / (1.f - iou + v + kBoxEps);
    return alpha * v;
  }

  RSFAST_INLINE void backward(const AxisPair<F>& x, const AxisPair<F>& y, F d, AxisGradient<F>& dx,
                              AxisGradient<F>& dy) const {
    const F d_angle = d * alpha * angle_gap * (2 * kScale);
    const F own = per_square(d_angle, x.own_size, y.own_size);
    const F other = per_square(-d_angle, x.other_size, y.other_size);
    dx.own_size += own * y.own_size, dx.other_size += other * y.other_size;
    dy.own_size -= own * x.own_size, dy.other_size -= other * x.other_size;
  }

  // value / (w^2 + h^2), and 0 for a point, which has no aspect ratio.
  static RSFAST_INLINE F per_square(F value, F w, F h) {
    const F square = w * w + h * h;
    return square < 1e-30f ? F{} : value / square;
  }

  F angle_gap = {}, alpha = {};
};

// One axis's half of SIoU's distance and shape costs. They depend on the other axis through the
// angle cost, which is sin(2 x the direction between the centres).
template <class F>
struct SiouTerm {
  RSFAST_INLINE SiouTerm(const AxisPair<F>& own, const AxisPair<F>& other)
      : spread(own.offset * own.offset + other.offset * other.offset + kBoxEps),
        angle(2.f * absolute(own.offset * other.offset) / spread),
        hull(at_least(own.hull, filled<F>(kBoxEps))),
        shift(own.offset / hull),
        nearness(pow2((angle - 2.f) * shift * shift * kLog2E)),
        larger(at_least(at_least(own.own_size, own.other_size), filled<F>(kBoxEps))),
        misfit(absolute(own.own_size - own.other_size) / larger),
        shape(1.f - pow2(misfit * -kLog2E)) {}

  RSFAST_INLINE F value() const { return (1.f - nearness + shape * shape * shape * shape) * 0.5f; }

  RSFAST_INLINE void backward(const AxisPair<F>& own, const AxisPair<F>& other, F d,
                              AxisGradient<F>& d_own, AxisGradient<F>& d_other) const {
    const F pull = d * nearness * shift, d_offset = pull * (2.f - angle) / hull;
    d_own.hull -= own.hull < kBoxEps ? F{} : d_offset * shift;
    const F per_spread = -pull * shift / spread, side = sign(own.offset * other.offset);
    d_own.offset += d_offset + per_spread * (side * other.offset - angle * own.offset);
    d_other.offset += per_spread * (side * own.offset - angle * other.offset);

    const F d_gap = 2.f * d * shape * shape * shape * (1.f - shape) / larger;
    const F d_larger = larger > kBoxEps ? d_gap * (1.f - misfit) : d_gap;
    const auto is_larger = own.own_size > own.other_size;
    d_own.own_size += is_larger ? d_larger : -d_gap;
    d_own.other_size += is_larger ? -d_gap : d_larger;
  }

  static RSFAST_INLINE F sign(F v) { return 2.f * AxisPair<F>::share(v, F{}) - 1.f; }

  const F spread, angle, hull, shift, nearness, larger, misfit, shape;
};

// The loss is weight x unweighted, and the weight is a constant in the backward pass. Every pair of
// a launch has the same formula, so its branches cost nothing.
template <class F>
class BoxPair {
 public:
  // `mean` is WIoU's mean of 1 - IoU.
  RSFAST_INLINE BoxPair(const Box<F>& pred, const Box<F>& target, BoxLoss loss, float mean = 1)
      : x_(pred.x1, pred.x2, target.x1, target.x2),
        y_(pred.y1, pred.y2, target.y1, target.y2),
        loss_(loss) {
    const F intersection = x_.overlap * y_.overlap;
    const F covered = x_.own_size * y_.own_size + x_.other_size * y_.other_size - intersection;
    union_ = covered + kBoxEps;
    iou_ = intersection / union_;
    diagonal_ = x_.hull * x_.hull + y_.hull * y_.hull + kBoxEps;
    distance_ = (x_.offset * x_.offset + y_.offset * y_.offset) / diagonal_;
    unweighted_ = 1.f - iou_;
    F base = loss.hard ? unweighted_ : iou_;
    if (loss.is_wise()) base /= mean + kBoxEps;
    weight_ = loss.formula == BoxLoss::kWiouV3 ? outlier_gain(base) : power(base, loss.gamma);

    if (loss.formula == BoxLoss::kCiou) {
      unweighted_ += distance_ + aspect_.forward(x_, y_, iou_);
    } else if (loss.formula == BoxLoss::kDiou) {
      unweighted_ += distance_;
    } else if (loss.formula == BoxLoss::kGiou) {
      const F hull = x_.hull * y_.hull;  // where it is 0, the slope would be 1 / kBoxEps
      unweighted_ += hull > 0.f ? (hull - covered) / (hull + kBoxEps) : F{};
    } else if (loss.formula == BoxLoss::kSiou) {
      unweighted_ += SiouTerm<F>(x_, y_).value() + SiouTerm<F>(y_, x_).value();
    } else if (loss.is_wise()) {
      unweighted_ *= attraction();
    }
    // An infinite edge can leave the IoU at 0, and must still reach the loss.
    unweighted_ += distance_ * 0.f;
  }

  RSFAST_INLINE F iou() const { return iou_; }
  RSFAST_INLINE F unweighted() const { return unweighted_; }
  RSFAST_INLINE F loss() const { return weight_ * unweighted_; }

  RSFAST_INLINE void backward(F d_loss, Box<F>& d_pred, Box<F>& d_target) const {
    const F d = d_loss * weight_, per_union = (loss_.is_wise() ? d * attraction() : d) / union_;
    F d_area = per_union * iou_;
    AxisGradient<F> dx = {}, dy = {};
    if (loss_.formula == BoxLoss::kCiou || loss_.formula == BoxLoss::kDiou) {
      const F per_diagonal = 2.f * d / diagonal_, d_hull = -per_diagonal * distance_;
      dx.offset = per_diagonal * x_.offset, dy.offset = per_diagonal * y_.offset;
      dx.hull = d_hull * x_.hull, dy.hull = d_hull * y_.hull;
      if (loss_.formula == BoxLoss::kCiou) aspect_.backward(x_, y_, d, dx, dy);
    } else if (loss_.formula == BoxLoss::kGiou) {
      const F hull = x_.hull * y_.hull + kBoxEps,
              per_hull = x_.hull * y_.hull > 0.f ? d / hull : F{};
      d_area -= per_hull;
      dx.hull = per_hull * (union_ / hull) * y_.hull,
      dy.hull = per_hull * (union_ / hull) * x_.hull;
    } else if (loss_.formula == BoxLoss::kSiou) {
      SiouTerm<F>(x_, y_).backward(x_, y_, d, dx, dy);
      SiouTerm<F>(y_, x_).backward(y_, x_, d, dy, dx);
    } else if (loss_.is_wise()) {  // the hull counts as a constant
      const F per_diagonal = distance_ > kFarthest ? F{} : 2.f * d * unweighted_ / diagonal_;
      dx.offset = per_diagonal * x_.offset, dy.offset = per_diagonal * y_.offset;
    }
    const auto add_areas = [&](AxisGradient<F>& to, const AxisPair<F>& across) RSFAST_LAMBDA {
      to.own_size += d_area * across.own_size, to.other_size += d_area * across.other_size;
      to.overlap = (-per_union - d_area) * across.overlap;
    };
    add_areas(dx, y_), add_areas(dy, x_);
    x_.backward(dx, d_pred.x1, d_pred.x2, d_target.x1, d_target.x2);
    y_.backward(dy, d_pred.y1, d_pred.y2, d_target.y1, d_target.y2);
  }

 private:
  static constexpr float kFarthest = 1.1f;  // of rho^2 / c^2, which passes 1 for swapped corners

  // WIoU's exp(rho^2 / c^2).
  RSFAST_INLINE F attraction() const {
    return pow2(at_most(distance_, filled<F>(kFarthest)) * kLog2E);
  }

  // WIoU v3's beta / (delta alpha^(beta - delta)), with its authors' alpha = 1.9 and delta = 3.
  static RSFAST_INLINE F outlier_gain(F beta) {
    constexpr float kLog2Alpha = 0.925999419f, kDelta = 3;
    beta = at_least(beta, F{});
    return beta / kDelta * pow2((kDelta - beta) * kLog2Alpha);
  }

  AxisPair<F> x_, y_;
  BoxLoss loss_;
  AspectTerm<F> aspect_;
  F union_, iou_, diagonal_, distance_, unweighted_, weight_;
};

}  // namespace rsfast
