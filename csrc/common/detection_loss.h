// The detection loss in five passes, and its gradient in one. None reads anything on the host.
#pragma once

#include "common/assignment.h"

namespace rsfast {

// The three losses, then the sum of the scores, which divides them.
enum Term { kBoxTerm, kClassTerm, kDflTerm, kScoreTerm, kTerms };

constexpr int kCellsPerSum = 64;

struct LossScratch {
  AssignmentScratch assignment;
  Tensor background;  // (cells,) float32: the cross-entropy if every class target were 0
  Tensor sums;        // (kTerms, cells / kCellsPerSum rounded up) float32
};

// The two numbers that the backward pass needs of the whole batch.
struct Norms {
  float divisor, mean;  // the sum of the scores, and WIoU's mean of 1 - IoU
};

struct DetectionLoss {
  Detection d;
  Three<float> gains;
  Tensor running_mean;  // WIoU's before this batch, as one float32
  float momentum;
  LossScratch scratch;
  Tensor losses, norms;
  Assignment assignment;

  RSFAST_INLINE float mean() const {
    const Tally tally = *scratch.assignment.tally.as<Tally>();
    const float before = running_mean.data ? *running_mean.as() : 1.f;
    if (!tally.matches) return before;
    const float of_batch = float(tally.misfit) / Tally::kUnit / float(tally.matches);
    return (1 - momentum) * before + momentum * of_batch;
  }
};

// A task is a cell.
struct DecodeCells {
  Detection d;
  LossScratch scratch;

  template <class Team>
  RSFAST_TEAM void run(Index cell) const {
    using F = typename Team::F;
    F sum = {};
    for (Index c = 0; c < d.classes(); c += Team::kSize) {
      const F logits = Team::load(d.class_logits, cell * d.classes() + c, d.classes() - c);
      sum += Team::lanes() < float(d.classes() - c) ? softplus(logits) : F{};
    }
    const float background = Team::sum(sum);
    const Box<float> box = Prediction<Team>(d, cell).box();
    if (!Team::leads()) return;
    // A box that is not finite must reach the loss, though no target would choose it.
    scratch.background.as()[cell] = background + (box.x1 + box.y1 + box.x2 + box.y2) * 0;
    scratch.assignment.boxes.as<Box<float>>()[cell] = box;
    scratch.assignment.claims.as<Claims>()[cell] = {};
    if (cell == 0) *scratch.assignment.tally.as<Tally>() = {};
  }
};

// A cell that has a target.
template <class Team>
struct Match : Prediction<Team> {
  using F = typename Team::F;
  using Prediction<Team>::anchor;

  RSFAST_TEAM Match(const Detection& d, Index cell, const Box<float>& truth, float mean)
      : Prediction<Team>(d, cell),
        pair(this->box(), truth, d.box_loss, mean),
        distances{anchor.x() - truth.x1, anchor.y() - truth.y1, truth.x2 - anchor.x(),
                  truth.y2 - anchor.y()} {}

  // The distribution that a side should have: on the two bins around its true distance.
  RSFAST_TEAM F shares(int side, int part) const {
    const float bin =
        at_most(at_least(distances[side] / float(anchor.level.stride), 0.f), kBins - 1.01f);
    return at_least(1.f - absolute(Side<Team>::bins(part) - bin), F{});
  }

  RSFAST_TEAM float distribution_loss() const {
    F sum = {};
    float totals = 1;
    RSFAST_UNROLL for (int side = 0; side < 4; ++side) {
      totals *= this->sides[side].total;
      RSFAST_UNROLL for (int part = 0; part < Side<Team>::kParts; ++part) {
        sum += shares(side, part) * this->sides[side].shifted[part];
      }
    }
    return (logarithm2(totals) / kLog2E - Team::sum(sum)) / 4;
  }

  const BoxPair<float> pair;
  const float distances[4];
};

// A task is kCellsPerSum cells. It turns their metrics into scores.
struct SumCells : DetectionLoss {
  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const Index last = at_most((task + 1) * kCellsPerSum, d.cells());
    float sums[kTerms] = {};
    F background = {};
    for (Index first = task * kCellsPerSum; first < last; first += Team::kSize) {
      background += Team::load(scratch.background, first, last - first);
      const F metrics = Team::load(assignment.scores, first, last - first);
      F scores = {};
      for_each_bit(Team::lanes_above(metrics, 0.f), [&](int lane) RSFAST_LAMBDA {
        const Index cell = first + lane, row = assignment.owners.as<Index>()[cell];
        const Best best = scratch.assignment.best.as<Best>()[row];
        const float score = Team::lane(metrics, lane) * bits_as<float>(uint32_t(best.overlap)) /
                            (bits_as<float>(uint32_t(best.metric)) + 1e-9f);
        scores = Team::lanes() == float(lane) ? filled<F>(score) : scores;
        const Target target = d.target(row);
        const Match<Team> match(d, cell, target.box, mean());
        sums[kBoxTerm] += score * match.pair.loss();
        sums[kClassTerm] -=
            score * Team::element(d.class_logits, cell * d.classes() + Index(target.label));
        sums[kDflTerm] += score * match.distribution_loss();
        sums[kScoreTerm] += score;
      });
      Team::store(assignment.scores, first, scores, last - first);
    }
    sums[kClassTerm] += Team::sum(background);
    RSFAST_UNROLL for (int term = 0; term < kTerms; ++term) {
      if (Team::leads()) scratch.sums.as()[term * scratch.sums.size[1] + task] = sums[term];
    }
  }
};

// The one task adds the sums up, in a fixed order.
struct FinishLosses : DetectionLoss {
  template <class Team>
  RSFAST_TEAM void run(Index) const {
    float sums[kTerms];
    sum_rows<Team>(scratch.sums, sums);
    if (!Team::leads()) return;
    // NaN here spoils every loss and every gradient.
    float total = at_least(sums[kScoreTerm], 1.f) + sums[kClassTerm] * 0;
    if (scratch.assignment.tally.as<Tally>()->unsound) total = not_a_number();
    *norms.as<Norms>() = {total, mean()};
    RSFAST_UNROLL for (int term = 0; term < 3; ++term) {
      losses.as()[term] = gains.item[term] * sums[term] / total;
    }
  }
};

// A task is a cell.
struct LossGradient {
  Tensor d_losses;
  Detection d;
  Three<float> gains;
  Assignment assignment;
  Tensor norms, d_box_logits, d_class_logits;

  template <class Team>
  RSFAST_TEAM void run(Index cell) const {
    using F = typename Team::F;
    const auto weight = [&](int term) RSFAST_LAMBDA {
      return d_losses.as()[term] * gains.item[term] / norms.as<Norms>()->divisor;
    };
    const float score = assignment.scores.as()[cell];
    const Target target = score > 0 ? d.target(assignment.owners.as<Index>()[cell]) : Target{};
    for (Index c = 0; c < d.classes(); c += Team::kSize) {
      const Index at = cell * d.classes() + c, count = d.classes() - c;
      const F wanted = Team::lanes() == target.label - float(c) ? filled<F>(score) : F{};
      const F error = sigmoid(Team::load(d.class_logits, at, count)) - wanted;
      Team::store(d_class_logits, at, error * weight(kClassTerm), count);
    }
    const Index first = 4 * kBins * cell;
    if (!(score > 0)) {
      RSFAST_UNROLL for (int i = 0; i < 4 * kBins; i += Team::kSize) {
        Team::store(d_box_logits, first + i, F{}, Team::kSize);
      }
      return;
    }

    const Match<Team> match(d, cell, target.box, norms.as<Norms>()->mean);
    Box<float> d_box, unused;
    match.pair.backward(weight(kBoxTerm) * score * float(match.anchor.level.stride), d_box, unused);
    const float d_distances[4] = {-d_box.x1, -d_box.y1, d_box.x2, d_box.y2};
    const float per_side = weight(kDflTerm) * score / 4;
    RSFAST_UNROLL for (int i = 0; i < 4; ++i) {
      const Side<Team>& side = match.sides[i];
      RSFAST_UNROLL for (int part = 0; part < side.kParts; ++part) {
        const F chance = side.weight[part] / side.total;
        const F gradient = chance * (side.bins(part) - side.distance) * d_distances[i] +
                           (chance - match.shares(i, part)) * per_side;
        Team::store(d_box_logits, first + i * kBins + part * Team::kSize, gradient, Team::kSize);
      }
    }
  }
};

template <class Runner>
void run_detection_loss(const Runner& runner, const DetectionLoss& loss) {
  const Detection& d = loss.d;
  const LossScratch& scratch = loss.scratch;
  const Index cells = d.cells(), targets = d.targets.size[0];
  runner.run(DecodeCells{d, scratch}, cells, 1000 * cells);
  runner.run(ClaimAnchors{d, scratch.assignment}, targets, 20000 * targets);
  runner.run(SettleClaims{d, scratch.assignment, loss.assignment},
             (cells + SettleClaims::kCells - 1) / SettleClaims::kCells, 50 * cells);
  runner.run(SumCells{loss}, scratch.sums.size[1], 50 * cells);
  runner.run(FinishLosses{loss}, 1, 0);
}

template <class Runner>
void run_loss_gradient(const Runner& runner, const LossGradient& pass) {
  runner.run(pass, pass.d.cells(), 300 * pass.d.cells());
}

}  // namespace rsfast
