// The CPU kernels' signatures. Shapes are stated in each op's folder under rsfast/ops, and Python
// has checked them. The structs' parameters and statistics are contiguous float32.
#pragma once

#include "common/focal_ciou.h"
#include "common/tensor.h"

namespace rsfast {

struct EmaParameters {
  Tensor norm_weight, norm_bias, strip_weight, strip_bias, conv_weight, conv_bias;
};

struct Norm {
  Tensor weight, bias, mean, variance;  // without a mean and variance, the batch's are used
};

struct PfemParameters {
  Norm norms[3];  // of x and of the two branches
  Tensor gate_weight, gate_bias;
};

struct PfemSaved {
  Tensor moments, pooled, peaks;
};

template <class T>
struct Three {
  T item[3];
};

// A dense tensor that Python has just allocated, for the kernel to fill.
struct Output : Tensor {};

using In = const Tensor&;
using Out = const Output&;

using EmaForward = void(In x, const EmaParameters&, float eps, Out y, int threads);
using EmaBackward = void(In dy, In x, const EmaParameters&, float eps, Out dx, Out d_parameters,
                         int threads);
using AttentionForward = void(const Three<Tensor>& qkv, float scale, Out y, Out remainder,
                              Out row_stats, int threads);
using AttentionBackward = void(In dy, const Three<Tensor>& qkv, In y, In remainder, In row_stats,
                               float scale, const Three<Tensor>& d_qkv, int threads);
using PfemForward = void(const Three<Tensor>& maps, const PfemParameters&, const Three<float>& eps,
                         Out y, const PfemSaved&, int threads);
using PfemBackward = void(In dy, const Three<Tensor>& maps, const PfemParameters&, const PfemSaved&,
                          const Three<Output>& d_maps, Out d_parameters, int threads);
using PfemBranchesForward = void(In x, In weight1x1, In weight3x3, Out first, Out second,
                                 int threads);
using PfemBranchesBackward = void(In d_first, In d_second, In x, In weight1x1, In weight3x3, Out dx,
                                  Out d_weight1x1, Out d_weight3x3, int threads);
using FocalCiouForward = void(In pred, In target, Focus, Out loss, int threads);
using FocalCiouBackward = void(In d_loss, In pred, In target, Focus, Out d_pred, Out d_target,
                               int threads);
using SuppressOverlaps = Index(In boxes, In labels, float iou_threshold, Out kept);

#define RSFAST_CPU_KERNELS(X)                     \
  X(EmaForward, ema_forward)                      \
  X(EmaBackward, ema_backward)                    \
  X(AttentionForward, attention_forward)          \
  X(AttentionBackward, attention_backward)        \
  X(PfemForward, pfem_forward)                    \
  X(PfemBackward, pfem_backward)                  \
  X(PfemBranchesForward, pfem_branches_forward)   \
  X(PfemBranchesBackward, pfem_branches_backward) \
  X(FocalCiouForward, focal_ciou_forward)         \
  X(FocalCiouBackward, focal_ciou_backward)       \
  X(SuppressOverlaps, suppress_overlaps)

#define RSFAST_DECLARE(Signature, name) Signature name;
namespace baseline {
RSFAST_CPU_KERNELS(RSFAST_DECLARE)
}
namespace avx2 {
RSFAST_CPU_KERNELS(RSFAST_DECLARE)
}
namespace avx512 {
RSFAST_CPU_KERNELS(RSFAST_DECLARE)
}
#undef RSFAST_DECLARE

}  // namespace rsfast
