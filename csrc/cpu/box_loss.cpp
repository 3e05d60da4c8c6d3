// The IoU losses on contiguous (N, 4) boxes, one box to a lane.
#include "cpu/kernels.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {
namespace {

RSFAST_INLINE Box<Vec> load_boxes(const Tensor& boxes, Index first, Index count) {
  Vec rows[4];
  with_element_type(boxes.dtype, [&](auto element) RSFAST_LAMBDA {
    const auto* p = boxes.as<decltype(element)>() + 4 * first;
    RSFAST_UNROLL for (int i = 0; i < 4; ++i) {
      rows[i] = load(p + i * kLanes, greater(0, 4 * count - i * kLanes));
    }
  });
  deinterleave(rows);
  return {rows[0], rows[1], rows[2], rows[3]};
}

RSFAST_INLINE void store_boxes(const Tensor& boxes, Index first, Index count, const Box<Vec>& box) {
  if (!boxes.data) return;
  Vec rows[4] = {box.x1, box.y1, box.x2, box.y2};
  interleave(rows);
  with_element_type(boxes.dtype, [&](auto element) RSFAST_LAMBDA {
    auto* p = boxes.as<decltype(element)>() + 4 * first;
    RSFAST_UNROLL for (int i = 0; i < 4; ++i) {
      store(p + i * kLanes, rows[i], greater(0, 4 * count - i * kLanes));
    }
  });
}

// Calls body(first, count, pairs) for each vector of pairs.
template <class Body>
void for_each_vector(const BoxPairs& p, Schedule schedule, const Body& body) {
  const Index pairs = p.pred.size[0];
  const float mean = p.mean_or_one();
  parallel_for(schedule.threads, divide_up(pairs, kLanes), 100 * pairs,
               [&](Index task) RSFAST_LAMBDA {
                 const Index first = task * kLanes, count = pairs - first;
                 body(first, count,
                      BoxPair<Vec>(load_boxes(p.pred, first, count),
                                   load_boxes(p.target, first, count), p.loss, mean));
               });
}

}  // namespace

void box_loss_forward(const BoxPairs& boxes, Out loss, Schedule schedule) {
  for_each_vector(boxes, schedule,
                  [&](Index first, Index count, const BoxPair<Vec>& pairs)
                      RSFAST_LAMBDA { store(loss.as() + first, pairs.loss(), count); });
}

// d_loss has a stride of 1, or of 0 if it was expanded.
void box_loss_backward(In d_loss, const BoxPairs& boxes, Out d_pred, Out d_target,
                       Schedule schedule) {
  for_each_vector(
      boxes, schedule, [&](Index first, Index count, const BoxPair<Vec>& pairs) RSFAST_LAMBDA {
        const Vec d = d_loss.stride[0] ? load(d_loss.as() + first, count) : splat(*d_loss.as());
        Box<Vec> of_pred, of_target;
        pairs.backward(d, of_pred, of_target);
        store_boxes(d_pred, first, count, of_pred);
        store_boxes(d_target, first, count, of_target);
      });
}

}  // namespace rsfast::RSFAST_ISA
