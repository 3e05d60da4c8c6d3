// What the detection loss's passes share: the head's outputs, its anchors and the targets.
// A cell is an anchor in one image: image x anchors + anchor.
#pragma once

#include "common/target.h"

namespace rsfast {

constexpr int kBins = 16, kMostLevels = 6;

struct Level {
  int stride, height, width;
};

using Levels = Few<Level, kMostLevels>;

struct Anchor {
  Level level;
  int row, column;

  RSFAST_INLINE float x() const { return (float(column) + 0.5f) * float(level.stride); }
  RSFAST_INLINE float y() const { return (float(row) + 0.5f) * float(level.stride); }
};

// All contiguous.
struct Detection {
  Tensor box_logits;    // (B, anchors, 4 x kBins): left, top, right, bottom
  Tensor class_logits;  // (B, anchors, classes)
  Tensor targets;       // (T, 6) float32
  Levels levels;
  bool lifts_thin_boxes;
  BoxLoss box_loss;

  RSFAST_INLINE Index anchors() const { return class_logits.size[1]; }
  RSFAST_INLINE Index cells() const { return class_logits.size[0] * anchors(); }
  RSFAST_INLINE Index classes() const { return class_logits.size[2]; }
  RSFAST_INLINE Target target(Index row) const { return targets.as<Target>()[row]; }

  RSFAST_INLINE Anchor anchor_of(Index cell) const {
    int index = int(cell % anchors());
    const Level* level = levels.item;
    for (; index >= level->height * level->width; ++level) index -= level->height * level->width;
    return {*level, index / level->width, index % level->width};
  }
};

// Which target each cell has, or -1, and the score that its class should reach there.
struct Assignment {
  Tensor owners, scores;  // (B, anchors), int64 and float32
};

// The softmax over one side's bins.
template <class Team>
struct Side {
  using F = typename Team::F;
  static constexpr int kParts = kBins / Team::kSize;

  static RSFAST_TEAM F bins(int part) { return Team::lanes() + float(part * Team::kSize); }

  RSFAST_TEAM void read(const Tensor& logits, Index first) {
    RSFAST_UNROLL for (int i = 0; i < kParts; ++i) {
      shifted[i] = Team::load(logits, first + i * Team::kSize, Team::kSize);
    }
    F top = shifted[0], sum = {}, moment = {};
    RSFAST_UNROLL for (int i = 1; i < kParts; ++i) top = at_least(top, shifted[i]);
    const float largest = Team::largest(top);
    RSFAST_UNROLL for (int i = 0; i < kParts; ++i) {
      shifted[i] -= largest;
      weight[i] = pow2(shifted[i] * kLog2E);
      sum += weight[i];
      moment += weight[i] * bins(i);
    }
    total = Team::sum(sum);
    distance = Team::sum(moment) / total;
  }

  F shifted[kParts], weight[kParts];
  float total, distance;  // the distance is in strides
};

template <class Team>
struct Prediction {
  RSFAST_TEAM Prediction(const Detection& d, Index cell) : anchor(d.anchor_of(cell)) {
    RSFAST_UNROLL for (int i = 0; i < 4; ++i) sides[i].read(d.box_logits, (4 * cell + i) * kBins);
  }

  RSFAST_TEAM Box<float> box() const {
    const float stride = float(anchor.level.stride);
    return {anchor.x() - sides[0].distance * stride, anchor.y() - sides[1].distance * stride,
            anchor.x() + sides[2].distance * stride, anchor.y() + sides[3].distance * stride};
  }

  const Anchor anchor;
  Side<Team> sides[4];
};

}  // namespace rsfast
