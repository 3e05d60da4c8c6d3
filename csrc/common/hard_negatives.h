// Finds each image's k-th largest background loss without sorting. Floats >= 0 sort as their bits
// do, so each round counts the losses that reach 15 thresholds, and fixes four more bits.
#pragma once

#include "common/team.h"

namespace rsfast {

constexpr int kRounds = 8, kDigits = 16;

// One image's. They start at 0.
struct Counts {
  Counter matches;
  Counter reaching[kRounds][kDigits];
};

// What the rounds so far say of the k-th largest loss.
struct Cutoff {
  RSFAST_TEAM Cutoff(const Counts& counts, int rounds, Index priors, int negatives_a_match) {
    // An image without a match still trains the background.
    reaching = priors - Index(counts.matches);
    wanted = at_most(at_least(Index(counts.matches), Index(1)) * negatives_a_match, reaching);
    for (int round = 0; round < rounds; ++round) {
      const Counter* found = counts.reaching[round];
      int digit = 0;
      while (digit + 1 < kDigits && Index(found[digit + 1]) >= at_least(wanted, Index(1))) ++digit;
      if (digit) reaching = Index(found[digit]);
      if (digit + 1 < kDigits) beyond = Index(found[digit + 1]);
      bits += step_of(round) * digit;
    }
  }

  static RSFAST_INLINE uint32_t step_of(int round) { return 1u << (28 - 4 * round); }
  RSFAST_INLINE float threshold(int round, int digit) const {
    const uint32_t found = bits + step_of(round) * digit;
    return found >> 31 ? not_a_number() : bits_as<float>(found);  // no loss reaches NaN
  }

  // After the last round. Losses that tie at the cutoff share the places that are left.
  template <class F>
  RSFAST_INLINE F weight_of(F loss) const {
    const float cutoff = bits_as<float>(bits);
    const float share = float(wanted - beyond) / float(at_least(reaching - beyond, Index(1)));
    return loss > cutoff ? filled<F>(1.f) : (loss == cutoff ? filled<F>(share) : F{});
  }

  Index wanted, reaching, beyond = 0;  // losses: to keep, from `bits` up, and past their range
  uint32_t bits = 0;
};

// A task is kCells cells of one image.
struct CountNegatives {
  Tensor entropies;  // (B, priors) float32, and negative for a match
  Tensor counts;
  int negatives_a_match, round;

  static constexpr int kCells = 1024;
  RSFAST_INLINE Index tasks_an_image() const { return (entropies.size[1] + kCells - 1) / kCells; }

  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const Index priors = entropies.size[1], image = task / tasks_an_image();
    const Index first = task % tasks_an_image() * kCells, last = at_most(first + kCells, priors);
    Counts& own = counts.as<Counts>()[image];
    const Cutoff cutoff(own, round, priors, negatives_a_match);
    F reaching[kDigits] = {};
    for (Index i = first; i < last; i += Team::kSize) {
      const F losses = Team::load(entropies, image * priors + i, last - i);
      if (!Team::lanes_above(losses - cutoff.threshold(round, 0), 0.f)) continue;
      RSFAST_UNROLL for (int digit = 1; digit < kDigits; ++digit) {
        reaching[digit] += losses >= cutoff.threshold(round, digit) ? filled<F>(1.f) : F{};
      }
    }
    RSFAST_UNROLL for (int digit = 1; digit < kDigits; ++digit) {
      const float found = Team::sum(reaching[digit]);
      if (found > 0 && Team::leads()) Team::add(&own.reaching[round][digit], Counter(found));
    }
  }
};

}  // namespace rsfast
