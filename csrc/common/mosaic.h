// Augmentation in one pass: from decoded images to a channels-last batch in 0..1.
#pragma once

#include <math.h>

#include "common/team.h"

namespace rsfast {

// Part of one source image, shown in a rectangle of the output.
struct Patch {
  float slot, width, height;  // of the source
  float left, top, right, bottom;
  float to_column[3], to_row[3];  // a source coordinate is [0] x + [1] y + [2]
};

// For a pixel in each lane, the four source pixels around it: one word, or four bands, of each.
template <class Team>
struct Corners {
  using F = typename Team::F;
  typename Team::Int words[4];
  F across, down;

  RSFAST_TEAM F band(int index) const {
    const auto corner = [&](int i)
                            RSFAST_LAMBDA { return Team::to_float(words[i] >> 8 * index & 255); };
    const F upper = corner(0) + across * (corner(1) - corner(0));
    const F lower = corner(2) + across * (corner(3) - corner(2));
    return upper + down * (lower - upper);
  }
};

template <class F>
struct Padding {
  float value;

  RSFAST_TEAM F band(int) const { return filled<F>(value); }
};

// One patch along one row of the output, with the source's edge repeated. Whatever a patch says, no
// read leaves the pool.
class Sampler {
 public:
  RSFAST_TEAM Sampler(const Tensor& pool, const Patch& patch, float y)
      : words_(int(pool.size[2] / 4)),
        du_(patch.to_column[0]),
        dv_(patch.to_row[0]),
        u_(y * patch.to_column[1] + patch.to_column[2] - 0.5f),
        v_(y * patch.to_row[1] + patch.to_row[2] - 0.5f) {
    const int area = int(pool.size[1]);
    const Index slot = at_most(Index(within(patch.slot, kMost)), pool.size[0] - 1);
    const int width = at_most(int(within(patch.width - 1, kMost)) + 1, area);
    const int height = at_most(int(within(patch.height - 1, kMost)) + 1, area / width);
    source_ = pool.as<int32_t>() + slot * area * words_;
    last_u_ = float(width - 1), last_v_ = float(height - 1);
    // The last column and row are reached from the ones before them.
    last_column_ = at_least(width - 2, 0), last_row_ = at_least(height - 2, 0);
    right_ = width > 1 ? words_ : 0, below_ = height > 1 ? width * words_ : 0;
    // Later rows of the output read the next cache line if the patch is turned, and else a later
    // row.
    const bool is_turned = patch.to_row[1] == 0;
    ahead_ = is_turned ? kWordsALine : kRowsAhead * Index(below_);
    if ((is_turned ? patch.to_column[1] : patch.to_row[1]) < 0) ahead_ = -ahead_;
    turn_ = int(y);
  }

  template <class Team, class F>
  RSFAST_TEAM Corners<Team> sample(F x, int word) const {
    using Int = typename Team::Int;
    const F u = within(x * du_ + u_, last_u_), v = within(x * dv_ + v_, last_v_);
    const Int column = at_most(Team::to_int(u), Int{} + last_column_);
    const Int row = at_most(Team::to_int(v), Int{} + last_row_);
    Corners<Team> found;
    found.across = u - Team::to_float(column), found.down = v - Team::to_float(row);
    const Int index = row * below_ + column * words_;
    Team::gather_square(source_ + word, index, right_, below_, found.words);
    Team::prefetch(source_ + ahead_, index, turn_);
    return found;
  }

 private:
  template <class F>
  static RSFAST_TEAM F within(F v, float most) {  // NaN becomes 0
    return at_most(v > 0.f ? v : F{}, filled<F>(most));
  }

  static constexpr float kMost = 1 << 24;  // float32 counts no further
  static constexpr int kWordsALine = 16, kRowsAhead = 3;
  const int words_;
  const float du_, dv_, u_, v_;
  float last_u_, last_v_;
  int last_column_, last_row_, right_, below_, turn_;
  Index ahead_;
  const int32_t* source_;
};

// A task is a row of one output image.
struct Mosaic {
  Tensor pool;     // (slots, pixels, bands rounded up to a multiple of 4) uint8
  Tensor patches;  // (B, patches an image, 13) float32
  Tensor colours;  // (B, 2) float32: brightness and saturation
  float padding;
  Tensor images;

  template <class Team>
  RSFAST_TEAM void run(Index task) const {
    using F = typename Team::F;
    const Index image = task / images.size[2], width = images.size[3];
    const Patch* own = patches.as<Patch>() + image * patches.size[1];
    const float y = float(task % images.size[2]) + 0.5f;
    const auto column_at = [&](float x) RSFAST_LAMBDA {  // the first whose centre is not before x
      return Index(ceilf(x > 0.f ? at_most(x, float(width)) - 0.5f : 0.f));
    };
    // Span by span, each of which shows one patch or none. Later patches cover earlier ones.
    for (Index first = 0, last; first < width; first = last) {
      const Patch* shown = nullptr;
      last = width;
      for (Index i = patches.size[1] - 1; i >= 0 && !shown; --i) {
        if (!(y < own[i].bottom && y >= own[i].top)) continue;
        const Index left = column_at(own[i].left), right = column_at(own[i].right);
        if (right <= first) continue;
        if (left <= first) shown = own + i;
        last = at_most(last, shown ? right : left);
      }
      if (shown) {
        const Sampler sampler(pool, *shown, y);
        paint<Team>(task, first, last,
                    [&](F x, int word) RSFAST_LAMBDA { return sampler.sample<Team>(x, word); });
      } else {
        paint<Team>(task, first, last, [&](F, int) RSFAST_LAMBDA { return Padding<F>{padding}; });
      }
    }
  }

  // Three bands are red, green and blue. Any others count equally towards grey.
  template <class Team, class Sample>
  RSFAST_TEAM void paint(Index task, Index first, Index last, Sample sample) const {
    using F = typename Team::F;
    const Index bands = images.size[1], image = task / images.size[2],
                start = task * images.size[3];
    const float gain = colours.as()[2 * image] / 255, saturation = colours.as()[2 * image + 1];
    const auto finish = [&](auto& values, F grey) RSFAST_LAMBDA {
      RSFAST_UNROLL for (F& value : values) {
        value = (grey + saturation * (value - grey)) * gain;
        value = at_most(at_least(value, F{}), filled<F>(1.f));
      }
    };
    const auto centres = [](Index column)
                             RSFAST_LAMBDA { return Team::lanes() + (float(column) + 0.5f); };
    if (bands == 3) {
      // Each step's reads come before the arithmetic of the step before, which hides their wait.
      auto next = sample(centres(first), 0);
      for (Index column = first; column < last; column += Team::kSize) {
        const auto found = next;
        next = sample(centres(column + Team::kSize), 0);
        F rgb[] = {found.band(0), found.band(1), found.band(2)};
        finish(rgb, 0.299f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2]);
        Team::store_pixels(images, (start + column) * 3, 3, rgb, 3, last - column);
      }
      return;
    }
    for (Index column = first; column < last; column += Team::kSize) {
      F values[4] = {}, total = {};
      const auto read = [&](int word) RSFAST_LAMBDA {
        const auto found = sample(centres(column), word);
        RSFAST_UNROLL for (int i = 0; i < 4; ++i) values[i] =
            4 * word + i < bands ? found.band(i) : F{};
      };
      // Backwards, to end on the first word: up to four bands are then sampled only once.
      for (int word = int(bands - 1) / 4; word >= 0; --word) {
        read(word);
        total += values[0] + values[1] + values[2] + values[3];
      }
      for (int word = 0; 4 * word < bands; ++word) {
        if (word) read(word);
        finish(values, total / float(bands));
        Team::store_pixels(images, (start + column) * bands + 4 * word, bands, values,
                           at_most(bands - 4 * word, Index(4)), last - column);
      }
    }
  }
};

template <class Runner>
void run_mosaic(const Runner& runner, const Mosaic& pass) {
  const Index* size = pass.images.size;
  runner.run(pass, size[0] * size[2], 50 * size[0] * size[1] * size[2] * size[3]);
}

}  // namespace rsfast
