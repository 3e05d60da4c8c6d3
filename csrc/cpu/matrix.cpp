#include "cpu/matrix.h"

namespace rsfast::RSFAST_ISA {
namespace {

// Reads `count` runs of `length` elements, and writes `length` runs of `written` elements.
template <class From, class To>
RSFAST_INLINE void transpose_block(const From* from, Index from_stride, Index count, Index length,
                                   To* to, Index to_stride, Index written) {
  Vec block[kLanes];
  RSFAST_UNROLL for (int i = 0; i < kLanes; ++i) {
    block[i] = i < count ? load(from + i * from_stride, length) : Vec{};
  }
  transpose(block);
  RSFAST_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i < length) store(to + i * to_stride, block[i], written);
  }
}

// `from` is rows x columns. With `Pad`, the last vector of each row of `to` is written whole.
template <bool Pad, class From, class To>
void copy_transposed(const From* from, Index from_stride, Index rows, Index columns, To* to,
                     Index to_stride) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const From* source = from + row * from_stride + column;
      To* target = to + column * to_stride + row;
      const Index count = rows - row, length = columns - column;
      if (count >= kLanes && length >= kLanes) {
        transpose_block(source, from_stride, kLanes, kLanes, target, to_stride, kLanes);
      } else {
        transpose_block(source, from_stride, count, length, target, to_stride,
                        Pad ? kLanes : count);
      }
    }
  }
}

template <bool Pad, class From, class To>
void copy_rows(const From* from, Index from_stride, Index rows, Index columns, To* to,
               Index to_stride) {
  const Index rest = columns % kLanes, whole = columns - rest;
  for (Index row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    for (Index i = 0; i < whole; i += kLanes) store(to + i, load(from + i));
    if (rest) store(to + whole, load(from + whole, rest), Pad ? kLanes : rest);
  }
}

// Neither stride is 1: an expanded gradient, or a stepped slice.
template <class T>
void gather_rows(const T* from, const Matrix m, float* to, Index pitch) {
  for (Index row = 0; row < m.rows; ++row, from += m.row_stride, to += pitch) {
    if (m.column_stride == 0) {
      const Vec value = splat(load(from, 1)[0]);
      for (Index i = 0; i < m.columns; i += kLanes)
        store(to + i, first_lanes(value, m.columns - i));
      continue;
    }
    for (Index i = 0; i < m.columns; i += kLanes) {
      T run[kLanes] = {};
      for (Index j = 0; j < lesser(kLanes, m.columns - i); ++j) {
        run[j] = from[(i + j) * m.column_stride];
      }
      store(to + i, load(run));
    }
  }
}

}  // namespace

void read_matrix(const Matrix& m, float* to, Index pitch) {
  with_element_type(m.dtype, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(m.data) + m.offset;
    if (m.column_stride == 1) {
      copy_rows<true>(from, m.row_stride, m.rows, m.columns, to, pitch);
    } else if (m.row_stride == 1 && m.column_stride != 0) {
      copy_transposed<true>(from, m.column_stride, m.columns, m.rows, to, pitch);
    } else {
      gather_rows(from, m, to, pitch);
    }
  });
}

void write_matrix(const float* from, Index pitch, const Matrix& m) {
  with_element_type(m.dtype, [&](auto element) {
    auto* to = static_cast<decltype(element)*>(m.data) + m.offset;
    if (m.column_stride == 1 || m.columns == 1) {
      copy_rows<false>(from, pitch, m.rows, m.columns, to, m.row_stride);
    } else {
      copy_transposed<false>(from, pitch, m.rows, m.columns, to, m.column_stride);
    }
  });
}

}  // namespace rsfast::RSFAST_ISA
