// The sum of a few maps whose channels are adjacent. PyTorch's add is not vectorised along a slice
// of under 64 channels.
#include "cpu/kernels.h"
#include "cpu/runtime.h"

namespace rsfast::RSFAST_ISA {
namespace {

template <class T, int Count>
void sum_rows(const Tensor* maps, Out total, int threads) {
  const Index channels = total.size[1], height = total.size[2], width = total.size[3];
  const Index rows = total.size[0] * height;
  parallel_for(threads, rows, 2 * Count * rows * width * channels, [&](Index row) {
    const auto start = [&](const Tensor& map) {
      return map.as<T>() + row / height * map.stride[0] + row % height * map.stride[2];
    };
    const T* from[Count];
    Index step[Count];
    RSFAST_UNROLL for (int m = 0; m < Count; ++m) from[m] = start(maps[m]),
                                                  step[m] = maps[m].stride[3];
    T* const to = start(total);
    for (Index w = 0, pitch = total.stride[3], count = channels; w < width; ++w) {
      for (Index c = 0; c < count; c += kLanes) {
        Vec sum = {};
        RSFAST_UNROLL for (int m = 0; m < Count; ++m) {
          __builtin_prefetch(from[m] + (w + 16) * step[m] + c);
          sum += load(from[m] + w * step[m] + c, count - c);
        }
        store(to + w * pitch + c, sum, count - c);
      }
    }
  });
}

}  // namespace

// Two maps or four. `total` may be one of them.
void sum_maps(const Few<Tensor, 4>& maps, Out total, int threads) {
  with_element_type(total.dtype, [&](auto element) {
    using T = decltype(element);
    (maps.count == 2 ? sum_rows<T, 2> : sum_rows<T, 4>)(maps.item, total, threads);
  });
}

}  // namespace rsfast::RSFAST_ISA
