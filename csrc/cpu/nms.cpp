// Greedy non-maximum suppression: each box is tested against a vector of kept boxes at a time.
#include "common/nms.h"

#include "cpu/kernels.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {

void suppress_overlaps(In boxes, In firsts, float threshold, Out verdicts, Schedule) {
  const Index count = boxes.size[0], pitch = round_up(count);
  const Buffer<> columns(5 * pitch);  // the current label's kept boxes
  float *x1 = columns, *y1 = x1 + pitch, *x2 = y1 + pitch, *y2 = x2 + pitch, *area = y2 + pitch;
  Index rivals = 0;
  for (Index i = 0; i < count; ++i) {
    if (firsts.as<Index>()[i] == i) rivals = 0;
    const Box<float> box = boxes.as<Box<float>>()[i];
    const Box<Vec> own = {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2)};
    const float own_area = area_of(box);
    Vec beaten = {};
    for (Index j = 0; j < rivals; j += kLanes) {
      const Box<Vec> others = {load(x1 + j), load(y1 + j), load(x2 + j), load(y2 + j)};
      const Vec iou = plain_iou(others, load(area + j), own, splat(own_area));
      beaten += first_lanes(iou > threshold ? splat(1.f) : Vec{}, rivals - j);
    }
    const bool kept = !(sum_lanes(beaten) > 0);
    verdicts.as<Index>()[i] = kept ? kKept : kDropped;
    if (!kept) continue;
    x1[rivals] = box.x1;
    y1[rivals] = box.y1;
    x2[rivals] = box.x2;
    y2[rivals] = box.y2;
    area[rivals++] = own_area;
  }
}

}  // namespace rsfast::RSFAST_ISA
