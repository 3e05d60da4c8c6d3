// Reads each box with the start of its group, and prints the CUDA kernel's verdicts.
#include "cuda/nms.cu"

#include <sys/mman.h>

#include <iostream>

int main() {
  using namespace rsfast;
  std::vector<Box<float>> boxes;
  std::vector<Index> firsts;
  Box<float> b;
  for (Index first; std::cin >> b.x1 >> b.y1 >> b.x2 >> b.y2 >> first; firsts.push_back(first)) {
    boxes.push_back(b);
  }
  const Index count = boxes.size();
  const Tensor verdicts = {
      mmap(nullptr, 8 * (count + 1), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)};
  cuda::suppress_overlaps({boxes.data(), DType::kFloat32, {count}}, {firsts.data()}, 0.5, verdicts,
                          {});
  for (Index i = 0; i < count; ++i) std::cout << (verdicts.as<Index>()[i] == kKept) << '\n';
}
