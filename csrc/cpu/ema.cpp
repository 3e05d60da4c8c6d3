// EMA's forward and backward passes. A task is one bundle of groups in one image.
#include "cpu/ema_bundle.h"
#include "cpu/ema_gradient.h"

namespace rsfast::RSFAST_ISA {
namespace {

struct Schedule {
  Index channels, groups;  // in a group, and in an image
  bool interleaved;
  Index bundle_size, bundles, tasks;
  int workers;

  Schedule(In x, In dy, In output, const EmaParameters& parameters, int threads)
      : channels(parameters.norm_weight.size[0]), groups(x.size[1] / channels) {
    const Index group_size = channels * x.size[2] * x.size[3];
    const bool fits_in_cache = group_size <= 12000 && channels <= 32;
    const bool channels_last = x.stride[1] == 1 || dy.stride[1] == 1 || output.stride[1] == 1;
    interleaved = fits_in_cache && groups % 4 == 0 && (channels % 4 == 0 || !channels_last) &&
                  can_interleave(x) && can_interleave(dy);
    // Channels-last maps are transposed a vector of channels at a time.
    bundle_size = interleaved ? 4 : channels_last ? lesser(groups, greater(1, 16 / channels)) : 1;
    bundles = divide_up(groups, bundle_size);
    tasks = x.size[0] * bundles;
    workers = worker_count(threads, tasks, 30 * x.size[0] * groups * group_size);
  }

  GroupRange operator[](Index task) const {
    const Index first = task % bundles * bundle_size;
    return {task / bundles, first, lesser(bundle_size, groups - first)};
  }
};

// One thread's share of the tasks.
template <int N>
struct Worker {
  Worker(const Schedule& schedule, In x, const EmaParameters& parameters, float eps)
      : tasks(schedule),
        s(x, tasks.channels, ahead),
        group(s, parameters, eps),
        values(s, tasks.bundle_size) {}

  // While a task makes its passes, fetch its output and the next task's inputs. Bundles that are
  // not interleaved may be too large for that.
  void look_ahead(Index task, Index passes, In output,
                  std::initializer_list<const Tensor*> inputs) {
    if (N == 1) return;
    ahead.clear();
    values.prefetch(output, tasks[task]);
    for (const Tensor* map : inputs)
      values.prefetch(*map, tasks[lesser(task + 1, tasks.tasks - 1)]);
    ahead.pace(passes * s.columns_in_a_pass());
  }

  void forward(In x, In y, Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      values.read(x, tasks[task]);
      look_ahead(task, 3, y, {&x});
      for (Index i = 0; i < tasks[task].count / N; ++i) {
        group.describe(values.planes(i));
        const float* attention = group.attention;
        for (Index c = 0; c < s.channels; ++c) {
          float* plane = values.planes(i) + c * s.plane;
          for (Index at = 0; at < s.height * s.pitch; at += kLanes) {
            store(plane + at, load(plane + at) * load(attention + at));
          }
        }
      }
      values.write(y, tasks[task]);
    }
  }

  void backward(In dy, In x, In dx, double* totals, Index first, Index last) {
    EmaGradient<N> gradient(group, EmaTotals(totals, s.channels));
    const Bundle<N> gradients(s, tasks.bundle_size);
    for (Index task = first; task < last; ++task) {
      values.read(x, tasks[task]);
      gradients.read(dy, tasks[task]);
      look_ahead(task, 6, dx, {&x, &dy});
      for (Index i = 0; i < tasks[task].count / N; ++i) {
        group.describe(values.planes(i));
        gradient.run(values.planes(i), gradients.planes(i));
      }
      gradients.write(dx, tasks[task]);
    }
    gradient.finish();
  }

  const Schedule& tasks;
  Prefetcher ahead;
  const EmaShape<N> s;
  EmaGroup<N> group;
  const Bundle<N> values;
};

}  // namespace

void ema_forward(In x, const EmaParameters& parameters, float eps, Out y, int threads) {
  const Schedule schedule(x, x, y, parameters, threads);
  parallel_ranges(schedule.workers, schedule.tasks, [&](int, Index first, Index last) {
    if (schedule.interleaved) {
      Worker<4>(schedule, x, parameters, eps).forward(x, y, first, last);
    } else {
      Worker<1>(schedule, x, parameters, eps).forward(x, y, first, last);
    }
  });
}

void ema_backward(In dy, In x, const EmaParameters& parameters, float eps, Out dx, Out d_parameters,
                  int threads) {
  const Schedule schedule(x, dy, dx, parameters, threads);
  const Index count = d_parameters.size[0], spacing = round_up(count, 8);
  const Buffer<double> totals(schedule.workers * spacing);
  parallel_ranges(schedule.workers, schedule.tasks, [&](int worker, Index first, Index last) {
    double* own = totals + worker * spacing;
    if (schedule.interleaved) {
      Worker<4>(schedule, x, parameters, eps).backward(dy, x, dx, own, first, last);
    } else {
      Worker<1>(schedule, x, parameters, eps).backward(dy, x, dx, own, first, last);
    }
  });
  for (Index i = 0; i < count; ++i) {
    double sum = 0;
    for (int worker = 0; worker < schedule.workers; ++worker) sum += totals[worker * spacing + i];
    d_parameters.as()[i] = float(sum);
  }
}

}  // namespace rsfast::RSFAST_ISA
