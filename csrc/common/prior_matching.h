// SSD's matching of targets to priors. A cell is a prior in one image: image x priors + prior.
// Only integer maxima cross between tasks, so their order changes nothing.
#pragma once

#include "common/target.h"

namespace rsfast {

constexpr int kPriorsPerHull = 64;

// All contiguous.
struct Multibox {
  Tensor offsets;       // (B, priors, 4)
  Tensor class_logits;  // (B, priors, 1 + classes), the background first
  Tensor priors;        // (4, priors) float32: x1, y1, x2, y2
  Tensor targets;       // (T, 6) float32

  RSFAST_INLINE Index images() const { return class_logits.size[0]; }
  RSFAST_INLINE Index count() const { return class_logits.size[1]; }
  RSFAST_INLINE Index width() const { return class_logits.size[2]; }
  RSFAST_INLINE Target target(Index row) const { return targets.as<Target>()[row]; }
};

// From a (4, N) table. Lanes past its end get an empty box.
template <class Team>
RSFAST_TEAM Box<typename Team::F> load_columns(const Tensor& table, Index first) {
  const Index n = table.size[1];
  return {Team::load(table, first, n - first), Team::load(table, n + first, n - first),
          Team::load(table, 2 * n + first, n - first), Team::load(table, 3 * n + first, n - first)};
}

template <class F>
RSFAST_INLINE F intersection_of(const Box<F>& a, const Box<F>& b) {
  return rounded_product(at_least(at_most(a.x2, b.x2) - at_least(a.x1, b.x1), F{}),
                         at_least(at_most(a.y2, b.y2) - at_least(a.y1, b.y1), F{}));
}

// Rounded step by step, as PyTorch rounds it. A small box lies inside many priors of one area, and
// the last bit then decides which is its best.
template <class F>
RSFAST_INLINE F iou_of(const Box<F>& a, const Box<F>& b) {
  const F shared = intersection_of(a, b);
  const F areas =
      rounded_product(a.x2 - a.x1, a.y2 - a.y1) + rounded_product(b.x2 - b.x1, b.y2 - b.y1);
  return shared > 0.f ? shared / (areas - shared) : F{};
}

// The largest claim on a cell wins, and 0 is none.
struct Claim {
  static constexpr Counter kBest = Counter(1) << 63;

  // The higher IoU, then the lower row. Floats >= 0 sort as their bits do.
  static RSFAST_INLINE Counter by_overlap(float iou, Index row) {
    return Counter(bits_as<uint32_t>(iou)) << 32 | uint32_t(~row);
  }
  static RSFAST_INLINE Counter as_best(Index row) { return kBest | Counter(row); }
  static RSFAST_INLINE Index row_of(Counter claim) {
    return claim ? Index(uint32_t(claim & kBest ? claim : ~claim)) : -1;
  }
};

// A task is kPriorsPerHull priors. A target skips them all if it misses their hull.
struct FindHulls {
  Tensor priors, hulls;  // (4, N) each

  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const Index count = priors.size[1], last = at_most((task + 1) * kPriorsPerHull, count);
    RSFAST_UNROLL for (int edge = 0; edge < 4; ++edge) {
      const float outwards = edge < 2 ? -1 : 1;
      F farthest = filled<F>(-INFINITY);
      for (Index i = task * kPriorsPerHull; i < last; i += Team::kSize) {
        const F edges = Team::load(priors, edge * count + i, last - i) * outwards;
        farthest = Team::lanes() < float(last - i) ? at_least(farthest, edges) : farthest;
      }
      const float hull = Team::largest(farthest) * outwards;
      if (Team::leads()) hulls.as()[edge * hulls.size[1] + task] = hull;
    }
  }
};

// A task is a row of the targets. It claims the priors from an IoU of 0.5 up, and its best one.
struct ClaimPriors {
  Multibox m;
  Tensor hulls;
  Tensor claims, unsound;  // (cells,) and (1,) int64, which start at 0

  template <class Team>
  RSFAST_TEAM void run(Index row) const {
    using F = typename Team::F;
    const Target target = m.target(row);
    if (target.is_padding()) return;
    if (!target.is_valid(m.images(), m.width() - 1)) {
      Team::add(unsound.as<Counter>(), 1);
      return;
    }
    constexpr float kJustUnderHalf = 0.49999997f;
    const Box<F> box = target.in_lanes<F>();
    Counter* const cells = claims.as<Counter>() + Index(target.image) * m.count();
    float best = 0;
    Index best_prior = 0;
    const auto scan = [&](Index first) RSFAST_LAMBDA {
      const F ious = iou_of(box, load_columns<Team>(m.priors, first));
      for_each_bit(Team::lanes_above(ious, at_most(best, kJustUnderHalf)),
                   [&](int lane) RSFAST_LAMBDA {
                     const float iou = Team::lane(ious, lane);
                     if (iou > best) best = iou, best_prior = first + lane;
                     if (iou >= 0.5f && Team::leads())
                       Team::raise(cells + first + lane, Claim::by_overlap(iou, row));
                   });
    };
    for (Index hull = 0; hull < hulls.size[1]; hull += Team::kSize) {
      const F shared = intersection_of(box, load_columns<Team>(hulls, hull));
      for_each_bit(Team::lanes_above(shared, 0.f), [&](int lane) RSFAST_LAMBDA {
        const Index first = (hull + lane) * kPriorsPerHull;
        for (Index i = first; i < at_most(first + kPriorsPerHull, m.count()); i += Team::kSize)
          scan(i);
      });
    }
    if (best > 0 && Team::leads()) Team::raise(cells + best_prior, Claim::as_best(row));
  }
};

}  // namespace rsfast
