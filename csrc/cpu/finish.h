// What follows a folded convolution's sums, while they are still in L1.
#pragma once

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {

struct Range {
  Index first, count;
};

// Writes some pixels and channels of y. Pixels are numbered row by row through all the images.
// `sums` has a row for each, and is overwritten.
void finish_sums(const Finish& finish, In y, Rows sums, Range pixels, Range channels);

// Of a channels-last map.
template <class T>
RSFAST_INLINE T* pixel_at(In map, Index image, Index row, Index column) {
  return map.as<T>() + image * map.stride[0] + row * map.stride[2] + column * map.stride[3];
}

// Walks over a map's pixels in their order, without dividing.
struct Cursor {
  Index image, row, column;
  const Index height, width;

  Cursor(Index pixel, Index height, Index width)
      : image(pixel / (height * width)),
        row(pixel / width % height),
        column(pixel % width),
        height(height),
        width(width) {}

  // At most to the end of the row.
  RSFAST_INLINE void advance(Index pixels = 1) {
    if ((column += pixels) < width) return;
    column = 0;
    if (++row == height) row = 0, ++image;
  }
};

}  // namespace rsfast::RSFAST_ISA
