// Task-aligned assignment, as two passes: each target claims anchors, then each cell settles its
// claims. Only integer sums and maxima cross between tasks, so their order changes nothing.
#pragma once

#include "common/detection.h"

namespace rsfast {

constexpr int kAnchorsPerBox = 10;

struct Claims {
  Counter takers;   // their number << 32, plus the sum of their rows
  Counter closest;  // of the targets that have it as a candidate: overlap << 32, then ~row
};

struct Best {
  Counter metric,
      overlap;  // of the anchors that a target keeps. Floats >= 0 sort as their bits do.
};

struct Tally {
  static constexpr float kUnit = 1 << 24;

  Counter unsound;          // the targets that are not valid
  Counter matches, misfit;  // for WIoU: the cells with a target, and their 1 - IoU in 1 / kUnit
};

struct AssignmentScratch {
  Tensor boxes;   // (cells, 4) float32: the decoded predictions
  Tensor claims;  // (cells, 2) int64, which start at 0
  Tensor best;    // (T, 2) int64
  Tensor tally;   // (3,) int64, which start at 0
};

template <class F>
struct Alignment {
  RSFAST_INLINE Alignment(const Box<F>& predicted, F logit, const Target& target) {
    const BoxPair<F> pair(predicted, target.in_lanes<F>(), {BoxLoss::kCiou, 0.f, true});
    iou = pair.iou();
    overlap = at_least(1.f - pair.unweighted(), F{});
    const F cube = overlap * overlap * overlap;
    metric = power(sigmoid(logit), 0.5f) * (cube * cube);
  }

  F iou, overlap, metric;
};

// Along one axis, the anchors whose centres lie strictly inside a box at least `least` wide.
struct Span {
  RSFAST_INLINE Span(float low, float high, float least, int stride, int size) {
    const float centre = (low + high) / 2;
    if (high - low < least) low = centre - least / 2, high = centre + least / 2;
    const auto within = [&](float v) { return int(at_most(at_least(v, 0.f), float(size))); };
    first = within(floorf(low / float(stride) - 0.5f) + 1);
    count = at_least(within(ceilf(high / float(stride) - 0.5f)) - first, 0);
  }
  RSFAST_INLINE bool holds(int index) const { return index >= first && index < first + count; }

  int first, count;
};

// Where a box looks for anchors: the least that its sides count as, and the finest stride it takes.
struct Search {
  RSFAST_INLINE Search(const Box<float>& box, const Detection& d) {
    const Level* levels = d.levels.item;
    least = float(levels[1].stride);
    if (!d.lifts_thin_boxes) return;
    const float width = box.x2 - box.x1, height = box.y2 - box.y1;
    const float thickness = at_most(width, height), length = at_least(width, height);
    int needed = levels[0].stride;
    for (int i = 1; i < d.levels.count; ++i) {
      const bool outgrows = length > float(kLongestBox * levels[i - 1].stride);
      if (outgrows && thickness > float(levels[i].stride) / kMostWidening)
        needed = levels[i].stride;
    }
    least = at_least(float(needed) * kOverOneCell, least);
    if (thickness < least) finest = needed;
  }

  static constexpr int kLongestBox = 2 * (kBins - 1);  // that an anchor can predict, in strides
  static constexpr float kMostWidening = 3, kOverOneCell = 1.001f;

  float least;
  int finest = 0;
};

struct Candidates {
  RSFAST_INLINE Candidates(const Box<float>& box, const Search& search, const Level& level)
      : columns(box.x1, box.x2, search.least, level.stride, level.width),
        rows(box.y1, box.y2, search.least, level.stride, level.height) {
    if (level.stride < search.finest) rows.count = 0;
  }

  Span columns, rows;
};

// The best anchors so far, best first. Its indices are all constants, so it stays in registers.
struct Shortlist {
  float metric[kAnchorsPerBox] = {};
  int anchor[kAnchorsPerBox] = {};

  RSFAST_INLINE float threshold() const { return metric[kAnchorsPerBox - 1]; }

  // Anchors come in rising order, so on a tie the lower one stays ahead.
  RSFAST_TEAM void offer(float new_metric, int new_anchor) {
    RSFAST_UNROLL for (int i = kAnchorsPerBox - 1; i >= 0; --i) {
      const int above = i ? i - 1 : 0;
      const bool displaced = i && new_metric > metric[above], lands = new_metric > metric[i];
      anchor[i] = displaced ? anchor[above] : lands ? new_anchor : anchor[i];
      metric[i] = displaced ? metric[above] : lands ? new_metric : metric[i];
    }
  }

  // Anchors that do not score tie at 0, inside the box or not, and the lowest fill the list up.
  RSFAST_TEAM bool is_filled_up_by(int other) const {
    int rank = other;
    RSFAST_UNROLL for (int i = 0; i < kAnchorsPerBox; ++i) {
      if (metric[i] > 0) rank += anchor[i] == other ? kAnchorsPerBox : anchor[i] > other;
    }
    return rank < kAnchorsPerBox;
  }
};

// A task is a row of the targets.
struct ClaimAnchors {
  Detection d;
  AssignmentScratch scratch;

  template <class Team>
  RSFAST_TEAM void run(Index row) const {
    const Target target = d.target(row);
    if (target.is_padding()) return;
    if (!target.is_valid(d.class_logits.size[0], d.classes())) {
      Team::add(&scratch.tally.as<Tally>()->unsound, 1);
      return;
    }
    const Index first_cell = Index(target.image) * d.anchors();
    const Search search(target.box, d);
    Shortlist list;
    for (int i = 0, start = 0; i < d.levels.count; ++i) {
      const Level level = d.levels.item[i];
      scan<Team>(row, target, search, level, first_cell, start, list);
      start += level.height * level.width;
    }
    if (!Team::leads()) return;

    scratch.best.as<Best>()[row] = {};
    const auto take = [&](int anchor) {
      Team::add(&scratch.claims.as<Claims>()[first_cell + anchor].takers, (Counter(1) << 32) + row);
    };
    RSFAST_UNROLL for (int i = 0; i < kAnchorsPerBox; ++i) {
      if (list.metric[i] > 0) take(list.anchor[i]);
    }
    for (int i = 0; i < kAnchorsPerBox && i < d.anchors(); ++i) {
      if (!list.is_filled_up_by(i)) continue;
      const Anchor anchor = d.anchor_of(i);
      const Candidates candidates(target.box, search, anchor.level);
      if (candidates.rows.holds(anchor.row) && candidates.columns.holds(anchor.column)) take(i);
    }
  }

  // Offers each of one level's candidates to the list, and notes its overlap in its cell.
  template <class Team>
  RSFAST_TEAM void scan(Index row, const Target& target, const Search& search, const Level& level,
                        Index first_cell, int start, Shortlist& list) const {
    using F = typename Team::F;
    const Candidates candidates(target.box, search, level);
    const int width = candidates.columns.count, count = width * candidates.rows.count;
    const int corner = start + candidates.rows.first * level.width + candidates.columns.first;
    for (int done = 0; done < count; done += Team::kSize) {
      const auto anchor_of = [&](int lane) RSFAST_LAMBDA {
        return corner + (done + lane) / width * level.width + (done + lane) % width;
      };
      Box<F> predicted = {};
      F logit = {};
      Team::each_lane([&](int lane) RSFAST_LAMBDA {
        if (done + lane >= count) return;
        const Index cell = first_cell + anchor_of(lane);
        const Box<float> box = scratch.boxes.as<Box<float>>()[cell];
        Team::set(predicted.x1, lane, box.x1), Team::set(predicted.y1, lane, box.y1);
        Team::set(predicted.x2, lane, box.x2), Team::set(predicted.y2, lane, box.y2);
        Team::set(logit, lane,
                  Team::element(d.class_logits, cell * d.classes() + Index(target.label)));
      });
      const Alignment<F> alignment(predicted, logit, target);
      Team::each_lane([&](int lane) RSFAST_LAMBDA {
        if (done + lane >= count) return;
        const Counter overlap = bits_as<uint32_t>(Team::own(alignment.overlap, lane));
        Team::raise(&scratch.claims.as<Claims>()[first_cell + anchor_of(lane)].closest,
                    overlap << 32 | uint32_t(~row));
      });
      const F metric = Team::lanes() < float(count - done) ? alignment.metric : F{};
      for_each_bit(Team::lanes_above(metric, list.threshold()), [&](int lane) RSFAST_LAMBDA {
        list.offer(Team::lane(metric, lane), anchor_of(lane));
      });
    }
  }
};

// A task is kCells cells. It leaves the owner's metric in `scores`.
struct SettleClaims {
  Detection d;
  AssignmentScratch scratch;
  Assignment assignment;

  static constexpr int kCells = 16;

  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    for (Index first = task * kCells; first < (task + 1) * kCells; first += Team::kSize) {
      Team::each_lane([&](int lane) RSFAST_LAMBDA {
        if (first + lane < d.cells()) settle<Team>(first + lane);
      });
    }
  }

  template <class Team>
  RSFAST_TEAM void settle(Index cell) const {
    const Claims claims = scratch.claims.as<Claims>()[cell];
    // An anchor taken twice goes to the box that it overlaps most, even one that passed it over.
    const Counter takers = claims.takers >> 32;
    const Index row = takers == 1 ? uint32_t(claims.takers) : uint32_t(~claims.closest);
    assignment.owners.as<Index>()[cell] = takers ? row : -1;
    assignment.scores.as()[cell] = 0;
    if (!takers) return;
    const Target target = d.target(row);
    const float logit = Team::element(d.class_logits, cell * d.classes() + Index(target.label));
    const Alignment<float> alignment(scratch.boxes.as<Box<float>>()[cell], logit, target);
    assignment.scores.as()[cell] = alignment.metric;
    Team::raise(&scratch.best.as<Best>()[row].metric, bits_as<uint32_t>(alignment.metric));
    Team::raise(&scratch.best.as<Best>()[row].overlap, bits_as<uint32_t>(alignment.overlap));
    if (!d.box_loss.is_wise()) return;
    Tally& tally = *scratch.tally.as<Tally>();
    Team::add(&tally.matches, 1);
    if (alignment.iou < 1) Team::add(&tally.misfit, Counter((1 - alignment.iou) * Tally::kUnit));
  }
};

}  // namespace rsfast
