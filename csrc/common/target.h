// A row of a detector's targets.
#pragma once

#include <math.h>

#include "common/box_loss.h"

namespace rsfast {

struct Target {
  float image, label;
  Box<float> box;

  RSFAST_INLINE bool is_padding() const { return label == -1; }

  RSFAST_TEAM bool is_valid(Index images, Index classes) const {
    const auto indexes = [](float v, Index size) {
      return v >= 0 && v < float(size) && floorf(v) == v;
    };
    const auto spans = [](float low, float high) { return low <= high && low * 0 + high * 0 == 0; };
    return indexes(image, images) && indexes(label, classes) && spans(box.x1, box.x2) &&
           spans(box.y1, box.y2);
  }

  template <class F>
  RSFAST_INLINE Box<F> in_lanes() const {
    return {filled<F>(box.x1), filled<F>(box.y1), filled<F>(box.x2), filled<F>(box.y2)};
  }
};

}  // namespace rsfast
