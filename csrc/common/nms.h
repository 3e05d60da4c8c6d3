// What the CPU's and CUDA's non-maximum suppression share. Both take contiguous float32 (N, 4)
// boxes, grouped by label and best first within a label, and the position at which each box's group
// starts. They fill N + 1 zeroed verdicts, of which the last is scratch.
#pragma once

#include "common/box_loss.h"

namespace rsfast {

enum Verdict : Index { kOpen, kDropped, kKept };

// With no epsilon, and each product rounded: the same bits on every device.
template <class F>
RSFAST_INLINE F plain_iou(const Box<F>& a, F area, const Box<F>& b, F other_area) {
  const F width = at_most(a.x2, b.x2) - at_least(a.x1, b.x1);
  const F height = at_most(a.y2, b.y2) - at_least(a.y1, b.y1);
  const F overlap = rounded_product(at_least(width, F{}), at_least(height, F{}));
  return overlap / (area + other_area - overlap);
}

RSFAST_INLINE float area_of(const Box<float>& box) {
  return rounded_product(box.x2 - box.x1, box.y2 - box.y1);
}

}  // namespace rsfast
