// SSD's loss in five passes, or thirteen with mining, and its gradient in one. None reads anything
// on the host.
#pragma once

#include "common/hard_negatives.h"
#include "common/prior_matching.h"

namespace rsfast {

constexpr int kPriorsPerSum = 128;
constexpr float kCentreVariance = 0.1f, kSizeVariance = 0.2f;

// For each cell, (B, priors).
struct Matches {
  Tensor owners;      // int64: its row of the targets, or -1
  Tensor log_totals;  // float32: the log of its softmax's denominator
  Tensor weights;     // float32: the slope of its class loss in its cross-entropy
};

struct MultiboxScratch {
  Tensor hulls, claims, counts, unsound;
  Tensor entropies;  // (B, priors) float32: the cross-entropy, or -1 for a match
  Tensor sums;       // (2, tasks) float32: of the box loss and the class loss
};

// Some priors of one image.
struct Stretch {
  RSFAST_INLINE Stretch(const Multibox& m, Index task)
      : image(task / in_an_image(m)),
        start(image * m.count()),
        first(start + task % in_an_image(m) * kPriorsPerSum),
        last(at_most(first + kPriorsPerSum, start + m.count())) {}

  static RSFAST_INLINE Index in_an_image(const Multibox& m) {
    return (m.count() + kPriorsPerSum - 1) / kPriorsPerSum;
  }

  const Index image, start, first, last;  // the last three are cells
};

// A matched cell's four offsets less their targets, in the first four lanes.
template <class Team>
RSFAST_TEAM typename Team::F offset_errors(const Multibox& m, Index cell, const Box<float>& box) {
  using F = typename Team::F;
  const float* edge = m.priors.as() + cell % m.count();
  const Box<float> prior = {edge[0], edge[m.count()], edge[2 * m.count()], edge[3 * m.count()]};
  const AxisPair<float> x(box.x1, box.x2, prior.x1, prior.x2),
      y(box.y1, box.y2, prior.y1, prior.y2);
  const F lanes = Team::lanes();
  const auto along_x = (lanes == 0.f) | (lanes == 2.f);
  const F side = along_x ? filled<F>(x.other_size) : filled<F>(y.other_size);
  const F shift = (along_x ? filled<F>(x.offset) : filled<F>(y.offset)) / side;
  const F growth = logarithm2((along_x ? filled<F>(x.own_size) : filled<F>(y.own_size)) / side);
  const F wanted = lanes < 2.f ? shift / kCentreVariance : growth / (kLog2E * kSizeVariance);
  return lanes < 4.f ? Team::load(m.offsets, 4 * cell, 4) - wanted : F{};
}

// (1 - p)^gamma x the cross-entropy -ln p, and its slope in that entropy.
template <class F>
struct Focal {
  RSFAST_INLINE Focal(F entropy, float gamma) {
    const F p = pow2(entropy * -kLog2E);
    const F miss = entropy < 0.01f ? entropy * (1.f - entropy * (0.5f - entropy / 6.f)) : 1.f - p;
    const F weight = power(miss, gamma);
    loss = weight * entropy;
    slope = weight + gamma * p * loss / at_least(miss, filled<F>(1e-30f));
  }

  F loss, slope;
};

struct MultiboxLoss {
  Multibox m;
  float gamma;
  int negatives;  // for each match. 0 keeps them all.
  MultiboxScratch scratch;
  Tensor losses, divisor;
  Matches matches;
};

// A task is a stretch. It finds each cell's cross-entropy, and sums the losses of the matches.
struct ScoreCells : MultiboxLoss {
  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const Stretch stretch(m, task);
    F box_loss = {}, class_loss = {}, matched = {};
    for (Index first = stretch.first; first < stretch.last; first += Team::kSize) {
      const Index count = at_most(stretch.last - first, Index(Team::kSize));
      // A lane for each cell. The logits are read across the lanes, where they are adjacent.
      F tops = {}, totals = filled<F>(1.f), truths = {}, is_match = {};
      for (int lane = 0; lane < count; ++lane) {
        const Index cell = first + lane, row = Claim::row_of(scratch.claims.as<Counter>()[cell]);
        if (Team::leads()) matches.owners.as<Index>()[cell] = row;
        const auto here = Team::lanes() == float(lane);
        Index label = 0;
        if (row >= 0) {
          const F error = absolute(offset_errors<Team>(m, cell, m.target(row).box));
          box_loss += error < 1.f ? 0.5f * error * error : error - 0.5f;
          is_match = here ? filled<F>(1.f) : is_match;
          label = 1 + Index(m.target(row).label);
        }
        float top, total;
        soften<Team>(cell, top, total);
        tops = here ? filled<F>(top) : tops;
        totals = here ? filled<F>(total) : totals;
        truths = here ? filled<F>(Team::element(m.class_logits, cell * m.width() + label)) : truths;
      }
      const F logs = logarithm2(totals) / kLog2E, entropies = logs + (tops - truths);
      const Focal<F> focal(entropies, gamma);
      class_loss += is_match * focal.loss;  // a product, which passes on every cell's NaN
      matched += is_match;
      Team::store(matches.log_totals, first, logs + tops, count);
      Team::store(matches.weights, first, focal.slope, count);
      Team::store(scratch.entropies, first, is_match > 0.f ? filled<F>(-1.f) : entropies, count);
    }
    const float sums[] = {Team::sum(box_loss), Team::sum(class_loss), Team::sum(matched)};
    if (!Team::leads()) return;
    scratch.sums.as()[task] = sums[0];
    scratch.sums.as()[scratch.sums.size[1] + task] = sums[1];
    if (sums[2] > 0)
      Team::add(&scratch.counts.as<Counts>()[stretch.image].matches, Counter(sums[2]));
  }

  // A cell's largest logit, and the sum of exp(logit - that).
  template <class Team>
  RSFAST_TEAM void soften(Index cell, float& top, float& total) const {
    using F = typename Team::F;
    const auto logits = [&](Index c) RSFAST_LAMBDA {
      const F found = Team::load(m.class_logits, cell * m.width() + c, m.width() - c);
      return Team::lanes() < float(m.width() - c) ? found : filled<F>(-INFINITY);
    };
    F tops = logits(0), sum = {};
    for (Index c = Team::kSize; c < m.width(); c += Team::kSize) tops = at_least(tops, logits(c));
    top = Team::largest(tops);
    for (Index c = 0; c < m.width(); c += Team::kSize) sum += pow2((logits(c) - top) * kLog2E);
    total = Team::sum(sum);
  }
};

// A task is a stretch. It adds the losses of the background cells that count.
struct SumBackground : MultiboxLoss {
  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const Stretch stretch(m, task);
    const Cutoff cutoff(scratch.counts.as<Counts>()[stretch.image], negatives ? kRounds : 0,
                        m.count(), negatives);
    F sum = {};
    for (Index first = stretch.first; first < stretch.last; first += Team::kSize) {
      const Index count = stretch.last - first;
      const F entropies = Team::load(scratch.entropies, first, count);
      const F kept = negatives ? cutoff.weight_of(entropies) : filled<F>(1.f);
      sum += kept * Focal<F>(at_least(entropies, F{}), gamma).loss;
      if (!negatives) continue;
      const F slopes = Team::load(matches.weights, first, count);
      Team::store(matches.weights, first, entropies < 0.f ? slopes : kept * slopes, count);
    }
    const float total = Team::sum(sum);
    if (Team::leads()) scratch.sums.as()[scratch.sums.size[1] + task] += total;
  }
};

// The one task adds the sums up, in a fixed order.
struct FinishMultibox : MultiboxLoss {
  template <class Team>
  RSFAST_TEAM void run(Index) const {
    float sums[2];
    sum_rows<Team>(scratch.sums, sums);
    if (!Team::leads()) return;
    Counter matched = 0;
    for (Index image = 0; image < m.images(); ++image)
      matched += scratch.counts.as<Counts>()[image].matches;
    // NaN here spoils both losses and every gradient.
    float total = at_least(float(matched), 1.f) + (sums[0] + sums[1]) * 0;
    if (*scratch.unsound.as<Counter>()) total = not_a_number();
    *divisor.as() = total;
    losses.as()[0] = sums[0] / total, losses.as()[1] = sums[1] / total;
  }
};

// A task is kCells cells.
struct MultiboxGradient {
  Tensor d_losses;
  Multibox m;
  Tensor divisor;
  Matches matches;
  Tensor d_offsets, d_class_logits;

  static constexpr int kCells = 16;

  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const float d_box = d_losses.as()[0] / *divisor.as(),
                d_class = d_losses.as()[1] / *divisor.as();
    const Index first = task * kCells, last = at_most(first + kCells, m.images() * m.count());
    for (Index cell = first; cell < last; ++cell) {
      const Index row = matches.owners.as<Index>()[cell];
      F errors = {};
      if (row >= 0) errors = offset_errors<Team>(m, cell, m.target(row).box);
      Team::store(d_offsets, 4 * cell,
                  at_most(at_least(errors, filled<F>(-1.f)), filled<F>(1.f)) * d_box, 4);

      const float label = row < 0 ? 0 : 1 + m.target(row).label;
      const float weight = matches.weights.as()[cell] * d_class;
      for (Index c = 0; c < m.width(); c += Team::kSize) {
        const Index at = cell * m.width() + c, count = m.width() - c;
        F gradient = {};
        if (weight != 0) {
          const F gap = Team::load(m.class_logits, at, count) - matches.log_totals.as()[cell];
          const F wanted = Team::lanes() == label - float(c) ? filled<F>(1.f) : F{};
          gradient = (pow2(gap * kLog2E) - wanted) * weight;
        }
        Team::store(d_class_logits, at, gradient, count);
      }
    }
  }
};

template <class Runner>
void run_multibox_loss(const Runner& runner, const MultiboxLoss& loss) {
  const Multibox& m = loss.m;
  const MultiboxScratch& scratch = loss.scratch;
  const Index cells = m.images() * m.count(), targets = m.targets.size[0];
  runner.run(FindHulls{m.priors, scratch.hulls}, scratch.hulls.size[1], 4 * m.count());
  runner.run(ClaimPriors{m, scratch.hulls, scratch.claims, scratch.unsound}, targets,
             4 * m.count() * targets);
  runner.run(ScoreCells{loss}, scratch.sums.size[1], 20 * cells * m.width());
  for (int round = 0; loss.negatives && round < kRounds; ++round) {
    const CountNegatives pass = {scratch.entropies, scratch.counts, loss.negatives, round};
    runner.run(pass, m.images() * pass.tasks_an_image(), 10 * cells);
  }
  runner.run(SumBackground{loss}, scratch.sums.size[1], 40 * cells);
  runner.run(FinishMultibox{loss}, 1, 0);
}

template <class Runner>
void run_multibox_gradient(const Runner& runner, const MultiboxGradient& pass) {
  const Index cells = pass.m.images() * pass.m.count();
  runner.run(pass, (cells + pass.kCells - 1) / pass.kCells, 20 * cells * pass.m.width());
}

}  // namespace rsfast
