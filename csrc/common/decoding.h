// From a head's float32 logits to boxes and scores. A task is one anchor of one image.
#pragma once

#include "common/detection.h"
#include "common/multibox_loss.h"

namespace rsfast {

struct Decoding {
  Detection d;    // YOLO's head, or with `priors` SSD's, whose box logits are its offsets
  Tensor priors;  // (anchors, 4)
  // With `conf`, one float32 on the device, `found` is (B, anchors, 6): x1, y1, x2, y2, the best
  // score and its class. Where that score is not above `conf`, it alone is written, and the box
  // logits are not read. Without, `found` is a model's output, (B, 4 + classes, anchors).
  Tensor conf, found;

  template <class Team>
  RSFAST_TEAM void run(Index cell) const {
    using F = typename Team::F;
    const Index width = d.classes(), first = cell * width, skipped = priors.data ? 1 : 0;
    const auto logits = [&](Index c) RSFAST_LAMBDA {  // lanes past the last hold a huge negative
      const F v = Team::load(d.class_logits, first + c, width - c);
      return Team::lanes() < float(width - c) ? v : filled<F>(-3e38f);
    };
    F tops = filled<F>(-3e38f), spoiled = {};
    for (Index c = skipped; c < width; c += Team::kSize) {
      const F v = logits(c);
      tops = at_least(tops, v), spoiled += v * 0.f;
    }
    const float best = Team::largest(tops) + Team::sum(spoiled);
    float shift = 0.f, total = 0.f;  // of SSD's softmax
    if (skipped) {
      shift = at_least(best, Team::element(d.class_logits, first));
      F sums = {};
      for (Index c = 0; c < width; c += Team::kSize) sums += pow2((logits(c) - shift) * kLog2E);
      total = Team::sum(sums);
    }
    const auto score_of = [&](auto logit) RSFAST_LAMBDA {
      return skipped ? pow2((logit - shift) * kLog2E) / total : sigmoid(logit);
    };

    if (conf.data) {
      float* to = found.as() + 6 * cell;
      const float score = score_of(best);
      if (Team::leads()) to[4] = score;
      if (!(score > *conf.as())) return;
      Index label = -1;
      for (Index c = skipped; label < 0; c += Team::kSize) {
        for_each_bit(Team::lanes_above(logits(c) >= best ? filled<F>(1.f) : F{}, 0.f),
                     [&](int lane) RSFAST_LAMBDA { label = label < 0 ? c + lane : label; });
      }
      const Box<float> box = box_of<Team>(cell);
      if (!Team::leads()) return;
      to[0] = box.x1, to[1] = box.y1, to[2] = box.x2, to[3] = box.y2;
      to[5] = float(label - skipped);
      return;
    }
    const Index anchors = d.anchors();
    float* to = found.as() + cell / anchors * found.stride[0] + cell % anchors;
    const Box<float> box = box_of<Team>(cell);
    if (Team::leads()) {
      to[0] = (box.x1 + box.x2) / 2, to[anchors] = (box.y1 + box.y2) / 2;
      to[2 * anchors] = box.x2 - box.x1, to[3 * anchors] = box.y2 - box.y1;
    }
    for (Index c = skipped; c < width; c += Team::kSize) {
      const F scores = score_of(logits(c));
      Team::each_lane([&](int lane) RSFAST_LAMBDA {
        if (c + lane < width) to[(4 + c - skipped + lane) * anchors] = Team::own(scores, lane);
      });
    }
  }

  template <class Team>
  RSFAST_TEAM Box<float> box_of(Index cell) const {
    if (!priors.data) return Prediction<Team>(d, cell).box();
    const Box<float> prior = priors.as<Box<float>>()[cell % d.anchors()];
    const float* offsets = d.box_logits.as() + 4 * cell;
    const auto along = [&](int axis, float low, float high, float& from, float& to) RSFAST_LAMBDA {
      const float centre = (low + high) / 2 + offsets[axis] * kCentreVariance * (high - low);
      const float growth = at_most(offsets[2 + axis] * kSizeVariance, kLargestGrowth);
      const float half = pow2(growth * kLog2E) * (high - low) / 2;
      from = centre - half, to = centre + half;
    };
    Box<float> box;
    along(0, prior.x1, prior.x2, box.x1, box.x2);
    along(1, prior.y1, prior.y2, box.y1, box.y2);
    return box;
  }

  static constexpr float kLargestGrowth = 10.f;  // as in rsfast/ops/multibox_loss/predictions.py
};

template <class Runner>
void run_decoding(const Runner& runner, const Decoding& pass) {
  runner.run(pass, pass.d.cells(), pass.d.cells() * (100 + 10 * pass.d.classes()));
}

}  // namespace rsfast
