// Greedy non-maximum suppression in near-linear time. A label's boxes are sorted along a Z curve
// into a tree with a vector of children at each node. Each kept box drops those that it overlaps.
#include "common/nms.h"

#include <algorithm>

#include "cpu/team.h"

namespace rsfast::RSFAST_ISA {
namespace {

constexpr float kFar = 3e38f;

struct Node {
  Box<Vec> boxes;  // of its children: their hulls, or in a leaf the boxes themselves
};

struct Place {
  uint32_t code, box;
};

// A bit of x, a bit of y, and so on.
uint32_t z_code(float x, float y) {
  const auto spread = [](float share) {
    uint32_t v = uint32_t(share > 0.f ? at_most(share, 1.f) * 65535 : 0.f);
    v = (v | v << 8) & 0x00ff00ff, v = (v | v << 4) & 0x0f0f0f0f;
    return v = (v | v << 2) & 0x33333333, (v | v << 1) & 0x55555555;
  };
  return spread(x) | spread(y) << 1;
}

class Tree {
 public:
  Tree(const Box<float>* boxes, Index count)
      : places_(count, kUnset), nodes_(divide_up(count, kLanes - 1) + kMostLevels, kUnset) {
    sort(boxes, count);
    for (Index children = count, first = 0;; children = divide_up(children, kLanes), ++top_) {
      starts_[top_] = first;
      for (Index i = 0; i < round_up(children); ++i) {
        const Box<float> box = i >= children ? Box<float>{kFar, kFar, -kFar, -kFar}
                               : top_        ? hull(nodes_[starts_[top_ - 1] + i])
                                             : boxes[places_[i].box];
        Box<Vec>& to = nodes_[first + i / kLanes].boxes;
        const int lane = int(i % kLanes);
        to.x1[lane] = box.x1, to.y1[lane] = box.y1, to.x2[lane] = box.x2, to.y2[lane] = box.y2;
      }
      first += divide_up(children, kLanes);
      if (children <= kLanes) break;
    }
  }

  // Calls body(box) for each whose IoU with `own` exceeds the threshold.
  template <class Body>
  void for_each_rival(const Box<float>& own, float threshold, Index count, Body&& body) const {
    const Box<Vec> wide = {splat(own.x1), splat(own.y1), splat(own.x2), splat(own.y2)};
    const Vec area = splat(area_of(own));
    struct {
      int level;
      Index node;
    } waiting[kMostLevels * kLanes] = {{top_, 0}};
    for (int left = 1; left;) {
      const int level = waiting[--left].level;
      const Index node = waiting[left].node;
      const Box<Vec>& b = nodes_[starts_[level] + node].boxes;
      if (level == 0) {
        const Vec iou = plain_iou(wide, area, b, rounded_product(b.x2 - b.x1, b.y2 - b.y1));
        for_each_bit(Team::lanes_above(iou, threshold), [&](int lane) {
          if (node * kLanes + lane < count) body(places_[node * kLanes + lane].box);
        });
        continue;
      }
      // Below a threshold of 0, boxes that lie apart are rivals too.
      const Vec shared = threshold < 0 ? Team::to_float(-(b.x1 != kFar))
                                       : at_most(at_most(b.x2, wide.x2) - at_least(b.x1, wide.x1),
                                                 at_most(b.y2, wide.y2) - at_least(b.y1, wide.y1));
      for_each_bit(Team::lanes_above(shared, 0.f),
                   [&](int lane) { waiting[left++] = {level - 1, node * kLanes + lane}; });
    }
  }

 private:
  static constexpr int kMostLevels = 17;

  // NaN widens no hull, and a box that has one overlaps nothing.
  static void widen(Box<float>& hull, float x1, float y1, float x2, float y2) {
    hull = {at_most(hull.x1, x1), at_most(hull.y1, y1), at_least(hull.x2, x2),
            at_least(hull.y2, y2)};
  }

  static Box<float> hull(const Node& node) {
    Box<float> found = {kFar, kFar, -kFar, -kFar};
    const Box<Vec>& b = node.boxes;
    for (int i = 0; i < kLanes; ++i) widen(found, b.x1[i], b.y1[i], b.x2[i], b.y2[i]);
    return found;
  }

  void sort(const Box<float>* boxes, Index count) const {
    Box<float> all = {kFar, kFar, -kFar, -kFar};
    const auto centre = [&](Index i, bool down) {
      return down ? boxes[i].y1 + boxes[i].y2 : boxes[i].x1 + boxes[i].x2;
    };
    for (Index i = 0; i < count; ++i) {
      const float x = centre(i, false), y = centre(i, true);
      if (absolute(x) + absolute(y) < 1e9f) widen(all, x, y, x, y);
    }
    const float unit = 1 / at_least(all.x2 - all.x1, all.y2 - all.y1);
    for (Index i = 0; i < count; ++i) {
      places_[i] = {z_code((centre(i, false) - all.x1) * unit, (centre(i, true) - all.y1) * unit),
                    uint32_t(i)};
    }
    std::sort(places_ + 0, places_ + count, [](Place a, Place b) { return a.code < b.code; });
  }

  const Buffer<Place> places_;
  const Buffer<Node> nodes_;
  Index starts_[kMostLevels];
  int top_ = 0;
};

void suppress(const Box<float>* boxes, Index count, float threshold, Index* verdicts) {
  const Tree tree(boxes, count);
  for (Index i = 0; i < count; ++i) {
    if (verdicts[i] == kDropped) continue;
    verdicts[i] = kKept;
    tree.for_each_rival(boxes[i], threshold, count, [&](Index rival) {
      if (rival > i) verdicts[rival] = kDropped;
    });
  }
}

}  // namespace

void suppress_overlaps(In boxes, In firsts, float threshold, Out verdicts, Schedule schedule) {
  const Index count = boxes.size[0], *starts = firsts.as<Index>();
  // A worker takes the labels that start in its range.
  const int workers = worker_count(schedule.threads, count, 200 * count);
  parallel_ranges(workers, count, [&](int, Index first, Index last) {
    for (Index i = first, end; i < last; i = end) {
      for (end = i + 1; end < count && starts[end] == starts[i];) ++end;
      if (starts[i] != i) continue;
      suppress(boxes.as<Box<float>>() + i, end - i, threshold, verdicts.as<Index>() + i);
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
