// The Python module rsfast._native: the kernels, and the conversion of their arguments.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "python/module.h"
#include "python/tape.h"
#ifdef RSFAST_CUDA
#include "cuda/launchers.h"
#endif

using namespace rsfast;

namespace {

void read_dimensions(const py::object& tuple, Index (&to)[4]) {
  const Py_ssize_t count = PyTuple_Size(tuple.ptr());
  if (count < 0 || count > 4) throw py::type_error("kernels take tensors of up to four dimensions");
  for (Py_ssize_t i = 0; i < count; ++i) to[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple.ptr(), i));
}

void read(py::handle source, Tensor& tensor) {
  if (source.is_none()) return;
  const py::object dtype = source.attr(torch_names.dtype);
  const py::handle* found =
      std::find_if(std::begin(torch_names.dtypes), std::end(torch_names.dtypes),
                   [&](py::handle known) { return known.is(dtype); });
  if (found == std::end(torch_names.dtypes)) throw py::type_error("no kernel takes this dtype");
  tensor.dtype = DType(found - torch_names.dtypes);
  tensor.data = address_of(source);
  read_dimensions(source.attr(torch_names.shape), tensor.size);
  read_dimensions(call_method(source, torch_names.stride), tensor.stride);
}

// Faulting in a fresh map 4 KB at a time can take longer than the kernel that fills it. As NumPy
// does for its arrays, ask for huge pages. CUDA launchers take plain tensors, and never get here.
void read(py::handle source, Output& output) {
  read(source, static_cast<Tensor&>(output));
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  Index extent = 0;
  for (int i = 0; i < 4; ++i) extent += (output.size[i] - 1) * output.stride[i];
  if (extent <= 0 || std::count(output.size, output.size + 4, 0)) return;
  const uintptr_t bytes = extent * (output.dtype == DType::kFloat32 ? 4 : 2);
  const uintptr_t start = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (last > first) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
void read(py::handle source, Number& number) {
  number = source.cast<Number>();
}

// A struct arrives as a sequence of its fields.
template <class... Fields>
void read_fields(py::handle source, Fields&... fields);

void read(py::handle source, Level& v) { read_fields(source, v.stride, v.height, v.width); }

template <class T, int Most>
void read(py::handle source, Few<T, Most>& v) {
  for (const py::handle item : source) {
    if (v.count == Most) throw py::value_error("too many items");
    read(item, v.item[v.count++]);
  }
}

template <class T>
void read(py::handle source, Three<T>& v) {
  read_fields(source, v.item[0], v.item[1], v.item[2]);
}
void read(py::handle source, BoxLoss& v) { read_fields(source, v.formula, v.gamma, v.hard); }
void read(py::handle source, BoxPairs& v) { read_fields(source, v.pred, v.target, v.mean, v.loss); }
void read(py::handle source, Norm& v) { read_fields(source, v.weight, v.bias, v.mean, v.variance); }
void read(py::handle source, Running& v) {
  read_fields(source, v.mean, v.variance, v.batches, v.momentum);
}
void read(py::handle source, Activation& v) {
  read_fields(source, v.family, v.slope, v.floor, v.ceiling);
}
void read(py::handle source, PfemSaved& v) { read_fields(source, v.moments, v.pooled, v.peaks); }
void read(py::handle source, EmaParameters& v) {
  read_fields(source, v.norm_weight, v.norm_bias, v.strip_weight, v.strip_bias, v.conv_weight,
              v.conv_bias);
}
// The eight parameters, then each norm's running mean and variance.
void read(py::handle source, PfemParameters& v) {
  auto& [x, a, b] = v.norms;
  read_fields(source, x.weight, x.bias, a.weight, a.bias, b.weight, b.bias, v.gate_weight,
              v.gate_bias, x.mean, x.variance, a.mean, a.variance, b.mean, b.variance);
}
void read(py::handle source, Detection& v) {
  read_fields(source, v.box_logits, v.class_logits, v.targets, v.levels, v.lifts_thin_boxes,
              v.box_loss);
}
void read(py::handle source, Assignment& v) { read_fields(source, v.owners, v.scores); }
void read(py::handle source, LossScratch& v) {
  auto& [boxes, claims, best, tally] = v.assignment;
  read_fields(source, boxes, claims, best, tally, v.background, v.sums);
}
void read(py::handle source, DetectionLoss& v) {
  read_fields(source, v.d, v.gains, v.running_mean, v.momentum, v.scratch, v.losses, v.norms,
              v.assignment);
}
void read(py::handle source, LossGradient& v) {
  read_fields(source, v.d_losses, v.d, v.gains, v.assignment, v.norms, v.d_box_logits,
              v.d_class_logits);
}
void read(py::handle source, Multibox& v) {
  read_fields(source, v.offsets, v.class_logits, v.priors, v.targets);
}
void read(py::handle source, Matches& v) { read_fields(source, v.owners, v.log_totals, v.weights); }
void read(py::handle source, MultiboxScratch& v) {
  read_fields(source, v.hulls, v.claims, v.counts, v.unsound, v.entropies, v.sums);
}
void read(py::handle source, MultiboxLoss& v) {
  read_fields(source, v.m, v.gamma, v.negatives, v.scratch, v.losses, v.divisor, v.matches);
}
void read(py::handle source, MultiboxGradient& v) {
  read_fields(source, v.d_losses, v.m, v.divisor, v.matches, v.d_offsets, v.d_class_logits);
}
void read(py::handle source, Mosaic& v) {
  read_fields(source, v.pool, v.patches, v.colours, v.padding, v.images);
}
void read(py::handle source, Footprint& v) {
  read_fields(source, v.height, v.width, v.stride, v.above, v.left, v.dilation);
}
void read(py::handle source, Finish& v) {
  read_fields(source, v.bias, v.before, v.gains, v.after, v.activation);
}
void read(py::handle source, FoldedGate& v) {
  read_fields(source, v.scale, v.shift, v.weight, v.bias);
}
void read(py::handle source, Decoding& v) {
  read_fields(source, v.d.box_logits, v.d.class_logits, v.d.levels, v.priors, v.conf, v.found);
}
void read(py::handle source, Schedule& v) { read_fields(source, v.threads, v.step); }
#ifdef RSFAST_CUDA
void read(py::handle source, cuda::Stream& v) { read_fields(source, v.device, v.handle); }
#endif

// Defined last, so that it sees the readers of nested structs.
template <class... Fields>
void read_fields(py::handle source, Fields&... fields) {
  const py::tuple items(py::reinterpret_borrow<py::object>(source));
  if (items.size() != sizeof...(fields)) throw py::type_error("wrong number of fields");
  size_t i = 0;
  (read(items[i++], fields), ...);
}

template <class>
using Handle = py::handle;

template <class T>
T converted(py::handle source) {
  T value{};
  read(source, value);
  return value;
}

// Converts the arguments, then runs the kernel without the GIL.
template <class Result, class... Arguments>
void define(py::module_& module, const char* name, Result (*kernel)(Arguments...)) {
  module.def(name, [kernel](Handle<Arguments>... sources) {
    const auto arguments = std::make_tuple(converted<std::decay_t<Arguments>>(sources)...);
    if constexpr (std::is_void_v<Result>) {
      if (Tape* tape = recording_tape) {
        tape->arguments.push_back(py::make_tuple(sources...));
        return tape->calls.push_back([=] { std::apply(kernel, arguments); });
      }
    }
    const py::gil_scoped_release unlocked;
    return std::apply(kernel, arguments);
  });
}

// Fastest first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#ifdef RSFAST_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) names.push_back("avx512bf16");
    names.push_back("avx512");
  }
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("baseline");
  return names;
}

}  // namespace

// Each build of the kernels is a submodule, with the same functions.
#define RSFAST_DEFINE(Signature, name) define(kernels, #name, name);
#define RSFAST_SUBMODULE(isa)                         \
  {                                                   \
    using namespace isa;                              \
    py::module_ kernels = module.def_submodule(#isa); \
    RSFAST_CPU_KERNELS(RSFAST_DEFINE)                 \
  }

PYBIND11_MODULE(_native, module) {
  look_up_torch_names();
  module.def("instruction_sets", instruction_sets);
  module.def("set_own_threads", omp_set_num_threads);
  define_replay(module);
  define_tape(module);
  RSFAST_SUBMODULE(baseline)
#ifdef RSFAST_X86
  RSFAST_SUBMODULE(avx2)
  RSFAST_SUBMODULE(avx512)
  RSFAST_SUBMODULE(avx512bf16)
#endif
#ifdef RSFAST_CUDA
  py::module_ kernels = module.def_submodule("cuda");
  kernels.def("obstacle", cuda::obstacle);
  define(kernels, "box_loss_forward", cuda::box_loss_forward);
  define(kernels, "box_loss_backward", cuda::box_loss_backward);
  define(kernels, "detection_loss_forward", cuda::detection_loss_forward);
  define(kernels, "detection_loss_backward", cuda::detection_loss_backward);
  define(kernels, "multibox_loss_forward", cuda::multibox_loss_forward);
  define(kernels, "multibox_loss_backward", cuda::multibox_loss_backward);
  define(kernels, "decode_anchors", cuda::decode_anchors);
  define(kernels, "mosaic", cuda::mosaic);
  define(kernels, "suppress_overlaps", cuda::suppress_overlaps);
#endif
}
