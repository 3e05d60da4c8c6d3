// Augmentation in one pass: from decoded images to a channels-last batch in 0..1.
#pragma once

#include "common/team.h"

namespace rsfast {

// Part of one source image, shown in a rectangle of the output.
struct Patch {
  float slot, width, height;  // of the source
  float left, top, right, bottom;
  float to_column[3], to_row[3];  // a source coordinate is [0] x + [1] y + [2]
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
    const Index bands = images.size[1], width = images.size[3], words = pool.size[2] / 4;
    const Index image = task / images.size[2], row = task % images.size[2];
    const float gain = colours.as()[2 * image] / 255, saturation = colours.as()[2 * image + 1];
    for (Index column = 0; column < width; column += Team::kSize) {
      // Backwards, to end on the first word: up to four bands are then sampled only once.
      F values[4], grey = {};
      for (Index word = words - 1; word >= 0; --word) {
        paint<Team>(image, float(column), float(row), word, values);
        RSFAST_UNROLL for (int i = 0; i < 4; ++i) grey += values[i] * share_of_grey(4 * word + i);
      }
      for (Index word = 0; word < words; ++word) {
        if (word) paint<Team>(image, float(column), float(row), word, values);
        RSFAST_UNROLL for (F& value : values) {
          value = (grey + saturation * (value - grey)) * gain;
          value = at_most(at_least(value, F{}), filled<F>(1.f));
        }
        Team::store_pixels(images, (task * width + column) * bands + 4 * word, bands, values,
                           at_most(bands - 4 * word, Index(4)), width - column);
      }
    }
  }

  // Three bands are red, green and blue. Others count equally.
  RSFAST_TEAM float share_of_grey(Index band) const {
    const Index bands = images.size[1];
    if (band >= bands) return 0;
    return bands != 3 ? 1 / float(bands) : band == 0 ? 0.299f : band == 1 ? 0.587f : 0.114f;
  }

  // Four bands of a pixel in each lane. Later patches cover earlier ones.
  template <class Team, class F>
  RSFAST_TEAM void paint(Index image, float column, float row, Index word, F (&values)[4]) const {
    RSFAST_UNROLL for (F& value : values) value = filled<F>(padding);
    const F x = Team::lanes() + (column + 0.5f);
    const float y = row + 0.5f;
    for (Index i = 0; i < patches.size[1]; ++i) {
      const Patch& patch = patches.as<Patch>()[image * patches.size[1] + i];
      if (!(y >= patch.top && y < patch.bottom && column + Team::kSize > patch.left &&
            column < patch.right)) {
        continue;
      }
      F found[4];
      sample<Team>(patch, x, y, word, found);
      const auto inside = (x >= patch.left) & (x < patch.right);
      RSFAST_UNROLL for (int band = 0; band < 4; ++band) values[band] = inside ? found[band] : values[band];
    }
  }

  // Bilinear, with the edge repeated. Whatever a patch says, no read leaves the pool.
  template <class Team, class F>
  RSFAST_TEAM void sample(const Patch& patch, F x, float y, Index word, F (&found)[4]) const {
    using Int = typename Team::Int;
    const auto within = [](auto v, float most) RSFAST_LAMBDA {
      using V = decltype(v);
      return v > 0.f ? at_most(v, filled<V>(most)) : V{};
    };
    const int words = int(pool.size[2] / 4), area = int(pool.size[1]);
    const Index slot = Index(within(patch.slot, float(pool.size[0] - 1)));
    const int width = at_most(int(within(patch.width - 1, kWidest)) + 1, area);
    int height = int(within(patch.height - 1, kWidest)) + 1;
    if (Index(width) * height > area) height = area / width;
    const int32_t* source = pool.as<int32_t>() + slot * area * words + word;

    const F u = within(x * patch.to_column[0] + (y * patch.to_column[1] + patch.to_column[2] - 0.5f), float(width - 1));
    const F v = within(x * patch.to_row[0] + (y * patch.to_row[1] + patch.to_row[2] - 0.5f), float(height - 1));
    const Int column = Team::to_int(u), row = Team::to_int(v), at = (row * width + column) * words;
    const F across = u - Team::to_float(column), down = v - Team::to_float(row);
    const Int right = column < width - 1 ? Int{} + words : Int{};
    const Int below = row < height - 1 ? at + width * words : at;
    const Int corners[4] = {Team::gather(source, at), Team::gather(source, at + right),
                            Team::gather(source, below), Team::gather(source, below + right)};
    RSFAST_UNROLL for (int band = 0; band < 4; ++band) {
      const auto corner = [&](int i) RSFAST_LAMBDA { return Team::to_float(corners[i] >> 8 * band & 255); };
      const F upper = corner(0) + across * (corner(1) - corner(0));
      const F lower = corner(2) + across * (corner(3) - corner(2));
      found[band] = upper + down * (lower - upper);
    }
  }

  static constexpr float kWidest = 1 << 24;  // float32 counts no further
};

template <class Runner>
void run_mosaic(const Runner& runner, const Mosaic& pass) {
  const Index* size = pass.images.size;
  runner.run(pass, size[0] * size[2], 50 * size[0] * size[1] * size[2] * size[3]);
}

}  // namespace rsfast
