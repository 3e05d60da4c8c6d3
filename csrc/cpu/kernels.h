// The CPU kernels' signatures. Shapes are stated in each op's folder under rsfast/ops, and Python
// has checked them. The structs' parameters and statistics are contiguous float32.
#pragma once

#include "common/decoding.h"
#include "common/detection_loss.h"
#include "common/mosaic.h"
#include "common/multibox_loss.h"

namespace rsfast {

struct EmaParameters {
  Tensor norm_weight, norm_bias, strip_weight, strip_bias, conv_weight, conv_bias;
};

struct Norm {
  Tensor weight, bias, mean, variance;  // without a mean and variance, the batch's are used
};

// A norm's buffers, in their own dtypes, for the kernel to update. They may all be None.
struct Running {
  Tensor mean, variance, batches;
  float momentum;
};

struct Activation {
  enum { kSilu, kHardswish, kRamp };
  int family;
  float slope, floor, ceiling;  // of a ramp. A bound that it lacks is NaN.
};

struct PfemParameters {
  Norm norms[3];  // of x and of the two branches
  Tensor gate_weight, gate_bias;
};

struct PfemSaved {
  Tensor moments, pooled, peaks;
};

// Of a convolution or a pooling. `above` and `left` are its padding.
struct Footprint {
  int height, width, stride, above, left, dilation;
};

// y = activation(sums + bias + gains x before) + after, with any of the three tensors None. `gains`
// is (B, C), and `before` may have half y's height and width. `after` has y's dtype.
struct Finish {
  Tensor bias, before, gains, after;
  Activation activation;
};

// PFEM's, with its norm as a scale and a shift.
struct FoldedGate {
  Tensor scale, shift, weight, bias;
};

// Memory that Python has just allocated, for the kernel to fill.
struct Output : Tensor {};

// Tasks run in the order 0, step, 2 step ... around their number. Tests set a large prime.
struct Schedule {
  int threads;
  Index step;
};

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
using NormActForward = void(In x, const Norm&, In before, In after, float eps, const Activation&,
                            const Running&, Out y, Out moments, int threads);
using NormActBackward = void(In dy, In x, const Norm&, In before, In moments, bool fixed,
                             const Activation&, Out dx, Out d_before, Out d_parameters,
                             int threads);
// `step` is the direct kernel's stride, and the planar one's dilation.
using ConvolutionForward = void(In x, In weight, In bias, int step, Out y, int threads);
using ConvolutionBackward = void(In dy, In x, In weight, int step, Out dx, Out d_weight,
                                 int threads);
using AnyFormatForward = void(In x, In weight, In bias, Out y, int threads);
using AnyFormatBackward = void(In dy, In x, In weight, Out dx, Out d_weight, int threads);
using BoxLossForward = void(const BoxPairs&, Out loss, Schedule);
using BoxLossBackward = void(In d_loss, const BoxPairs&, Out d_pred, Out d_target, Schedule);
using DetectionLossForward = void(const DetectionLoss&, Schedule);
using DetectionLossBackward = void(const LossGradient&, Schedule);
using MultiboxLossForward = void(const MultiboxLoss&, Schedule);
using MultiboxLossBackward = void(const MultiboxGradient&, Schedule);
using PaintMosaic = void(const Mosaic&, Schedule);
// With `wanted`, as flag_tiles fills it, the other tiles of y may be left as they are.
using FoldedConvolution = void(In x, In packed, const Footprint&, const Finish&, In wanted, Out y,
                               int threads);
using WinogradPoints = Index(In taps, Out points);
using FinishMap = void(In x, const Finish&, Out y, int threads);
using MaxPool = void(In x, const Footprint&, Out y, int threads);
using GateGains = void(In x, const FoldedGate&, Out gains, int threads);
using TakeImages = void(In images, float factor, float padding, Out y, int threads);
using FlagTiles = void(In logits, In conf, Out flags, Out around, int threads);
using Decode = void(const Decoding&, Schedule);
using Width = Index();
using SumMaps = void(const Few<Tensor, 4>& maps, Out total, int threads);
using MultiplyMatrices = void(In a, In b, float keep, float gain, Out out, int threads);
using SuppressOverlaps = void(In boxes, In firsts, float threshold, Out verdicts, Schedule);

#define RSFAST_CPU_KERNELS(X)                       \
  X(EmaForward, ema_forward)                        \
  X(EmaBackward, ema_backward)                      \
  X(AttentionForward, attention_forward)            \
  X(AttentionBackward, attention_backward)          \
  X(PfemForward, pfem_forward)                      \
  X(PfemBackward, pfem_backward)                    \
  X(NormActForward, norm_act_forward)               \
  X(NormActBackward, norm_act_backward)             \
  X(ConvolutionForward, convolution_forward)        \
  X(ConvolutionBackward, convolution_backward)      \
  X(ConvolutionForward, planar_forward)             \
  X(ConvolutionBackward, planar_backward)           \
  X(AnyFormatForward, depthwise_forward)            \
  X(AnyFormatBackward, depthwise_backward)          \
  X(AnyFormatForward, winograd_forward)             \
  X(AnyFormatBackward, winograd_backward)           \
  X(BoxLossForward, box_loss_forward)               \
  X(BoxLossBackward, box_loss_backward)             \
  X(DetectionLossForward, detection_loss_forward)   \
  X(DetectionLossBackward, detection_loss_backward) \
  X(MultiboxLossForward, multibox_loss_forward)     \
  X(MultiboxLossBackward, multibox_loss_backward)   \
  X(PaintMosaic, mosaic)                            \
  X(FoldedConvolution, folded_direct)               \
  X(FoldedConvolution, folded_depthwise)            \
  X(FoldedConvolution, folded_winograd)             \
  X(WinogradPoints, winograd_points)                \
  X(FinishMap, finish_map)                          \
  X(MaxPool, max_pool)                              \
  X(GateGains, folded_gate)                         \
  X(TakeImages, take_images)                        \
  X(FlagTiles, flag_tiles)                          \
  X(Decode, decode_anchors)                         \
  X(Width, panel_width)                             \
  X(Width, vector_width)                            \
  X(SumMaps, sum_maps)                              \
  X(MultiplyMatrices, multiply_matrices)            \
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
namespace avx512bf16 {
RSFAST_CPU_KERNELS(RSFAST_DECLARE)
}
#undef RSFAST_DECLARE

}  // namespace rsfast
