// Greedy non-maximum suppression: each box is tested against a vector of kept boxes at a time.
#include "cpu/kernels.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {

// boxes is contiguous float32 (N, 4), grouped by label and best first within a label. Writes the
// positions of the kept boxes and returns their number.
Index suppress_overlaps(In boxes, In labels, float iou_threshold, Out kept) {
  const Index count = boxes.size[0], pitch = round_up(count);
  const Buffer<> columns(5 * pitch);  // the current label's kept boxes
  float *x1 = columns, *y1 = x1 + pitch, *x2 = y1 + pitch, *y2 = x2 + pitch, *area = y2 + pitch;
  Index total = 0, rivals = 0;
  for (Index i = 0; i < count; ++i) {
    if (i && labels.as<Index>()[i] != labels.as<Index>()[i - 1]) rivals = 0;
    const float* box = boxes.as() + 4 * i;
    const float own_area = (box[2] - box[0]) * (box[3] - box[1]);
    Vec beaten = {};
    for (Index j = 0; j < rivals; j += kLanes) {
      const Vec w = at_most(load(x2 + j), splat(box[2])) - at_least(load(x1 + j), splat(box[0]));
      const Vec h = at_most(load(y2 + j), splat(box[3])) - at_least(load(y1 + j), splat(box[1]));
      const Vec overlap = at_least(w, Vec{}) * at_least(h, Vec{});
      const Vec iou = overlap / (load(area + j) + own_area - overlap);
      beaten += first_lanes(iou > iou_threshold ? splat(1.f) : Vec{}, rivals - j);
    }
    if (sum_lanes(beaten) > 0) continue;
    x1[rivals] = box[0];
    y1[rivals] = box[1];
    x2[rivals] = box[2];
    y2[rivals] = box[3];
    area[rivals++] = own_area;
    kept.as<Index>()[total++] = i;
  }
  return total;
}

}  // namespace rsfast::RSFAST_ISA
