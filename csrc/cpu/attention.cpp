// Flash-style attention on (B, heads, N, width) views. Scores exist one tile at a time, as keys x
// queries: with queries along the lanes, the softmax needs no sums across lanes.
#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace rsfast::RSFAST_ISA {
namespace {

// A tile. Its queries are a block.
constexpr Index kKeys = 14 * kGemmRows, kUsualQueries = 64, kMostQueries = 256;

// The (N, width) matrix of one head. Heads are numbered through the batch.
Matrix head_of(const Tensor& t, Index head) {
  const Index offset = head / t.size[1] * t.stride[0] + head % t.size[1] * t.stride[1];
  return {t.data, t.dtype, offset, t.size[2], t.size[3], t.stride[2], t.stride[3]};
}

// What both passes keep for one head: all its keys and values, and one block of queries.
struct Head {
  Head(const Three<Tensor>& inputs, Index queries)
      : qkv(inputs.item),
        block(queries),
        tokens(qkv[0].size[2]),
        key_width(qkv[0].size[3]),
        value_width(qkv[2].size[3]),
        keys(tokens, key_width),
        values(tokens, value_width),
        queries_t(key_width, block),
        scores(kKeys, block),
        centre(round_up(greater(key_width, value_width))) {}

  // Returns whether it is another head than before.
  bool select(Index head) {
    if (head == index) return false;
    index = head;
    keys.read(head_of(qkv[1], head));
    values.read(head_of(qkv[2], head));
    take_centre(keys.rows, key_width);
    take_centre(values.rows, value_width);
    return true;
  }

  // What all tokens share cancels in the softmax and in dy . v - dy . y, but leaves rounding errors
  // there. So the mean of the first few is taken off.
  void take_centre(Rows rows, Index width) const {
    for (Index c = 0, sampled = lesser(tokens, kKeys); c < width; c += kLanes) {
      Vec mean = {};
      for (Index i = 0; i < sampled; ++i) mean += load(rows[i] + c) / float(sampled);
      store(centre + c, mean);
    }
    for (Index i = 0; i < tokens; ++i) add_scaled(rows[i], -1.f, centre, round_up(width));
  }

  void select_queries(Index first_query, float scale) {
    first = first_query;
    count = lesser(block, tokens - first);
    queries_t.read(block_of(qkv[0]).transposed());
    for (float* q = queries_t.rows[0]; q < queries_t.rows[key_width]; q += kLanes) {
      store(q, load(q) * (scale * kLog2E));  // scores are in units of log 2
    }
  }

  Matrix block_of(const Tensor& t) const { return head_of(t, index).row_range(first, count); }

  void score(Index key, Index key_count) const {
    gemm(keys.rows.from(key).scalars(), queries_t.rows, scores.rows, key_count, count, key_width,
         false);
  }

  // row_stats is (B, heads, 2, N): each query's largest score, then 1 / its sum of exponentials.
  float* peaks(const Tensor& row_stats) const {
    return row_stats.as() + 2 * index * tokens + first;
  }

  const Tensor* qkv;
  const Index block, tokens, key_width, value_width;
  Index index = -1, first = 0, count = 0;
  const Scratch keys, values, queries_t, scores;
  const Buffer<> centre;  // of the values, once a head is selected
};

// A head's values with each tile transposed, so that the forward product reads them in order.
class TransposedValues {
 public:
  explicit TransposedValues(const Head& head)
      : h_(head), data_(divide_up(head.tokens, kKeys) * head.value_width * kPitch, kUnset) {}

  void read() const {
    for (Index key = 0; key < h_.tokens; key += kKeys) {
      const Rows rows = h_.values.rows.from(key);
      const Index keys = lesser(kKeys, h_.tokens - key);
      read_matrix({rows.data, DType::kFloat32, 0, h_.value_width, keys, 1, rows.pitch},
                  tile(key).data, kPitch);
    }
  }
  Rows tile(Index key) const { return {data_ + key / kKeys * h_.value_width * kPitch, kPitch}; }

 private:
  static constexpr Index kPitch = round_up(kKeys);
  const Head& h_;
  const Buffer<> data_;
};

void attend_block(const Head& head, const TransposedValues& values_t, const Scratch& output_t,
                  Out y, Out row_stats) {
  Vec peak[kMostQueries / kLanes], total[kMostQueries / kLanes] = {};
  const Index pitch = head.scores.rows.pitch;
  for (Vec& v : peak) v = splat(-__FLT_MAX__);
  for (Index key = 0; key < head.tokens; key += kKeys) {
    const Index key_count = lesser(kKeys, head.tokens - key);
    head.score(key, key_count);
    for (Index i = 0, v = 0; i < head.count; i += kLanes, ++v) {
      float* column = head.scores.rows.data + i;
      Vec highest = peak[v], sum = {};
      for (Index j = 0; j < key_count; ++j) highest = at_least(highest, load(column + j * pitch));
      for (Index j = 0; j < key_count; ++j) {
        const Vec weight = pow2(load(column + j * pitch) - highest);
        store(column + j * pitch, weight);
        sum += weight;
      }
      const Vec decay = pow2(peak[v] - highest);
      peak[v] = highest;
      total[v] = total[v] * decay + sum;
      if (!key || sum_lanes(1.f - decay) == 0) continue;  // most tiles raise no peak
      for (Index e = 0; e < head.value_width; ++e) {
        store(output_t.rows[e] + i, load(output_t.rows[e] + i) * decay);
      }
    }
    gemm(values_t.tile(key).scalars(), head.scores.rows, output_t.rows, head.value_width,
         head.count, key_count, key > 0);
  }
  float* peaks = head.peaks(row_stats);
  for (Index i = 0, v = 0; i < head.count; i += kLanes, ++v) {
    const Vec inverse = 1.f / total[v];
    store(peaks + i, peak[v], head.count - i);
    store(peaks + head.tokens + i, inverse, head.count - i);
    for (Index e = 0; e < head.value_width; ++e) {
      store(output_t.rows[e] + i, load(output_t.rows[e] + i) * inverse + head.centre[e]);
    }
  }
  output_t.write(head.block_of(y).transposed());
}

class BlockGradient {
 public:
  explicit BlockGradient(const Head& head)
      : h_(head),
        queries_(head.block, head.key_width),
        d_output_(head.block, head.value_width),
        d_output_t_(head.value_width, head.block),
        output_t_(head.value_width, head.block),
        d_queries_t_(head.key_width, head.block),
        d_scores_(kKeys, head.block) {}

  // Writes the selected queries' gradient. Sets d_keys and d_values, or adds to them.
  void run(In dy, In y, In remainder, In row_stats, float scale, const Tensor& dq, Rows d_keys,
           Rows d_values, bool accumulate) const {
    queries_.read(h_.block_of(h_.qkv[0]));
    d_output_.read(h_.block_of(dy));
    d_output_t_.read(h_.block_of(dy).transposed());
    Vec expected[kMostQueries / kLanes] = {};  // each query's mean d_weight, which equals dy . y
    const auto add_product = [&](const Tensor& part, bool centred) {
      output_t_.read(h_.block_of(part).transposed());
      for (Index e = 0; e < h_.value_width; ++e) {
        for (Index i = 0; i < h_.count; i += kLanes) {
          const Vec value = load(output_t_.rows[e] + i) - (centred ? h_.centre[e] : 0.f);
          expected[i / kLanes] += load(d_output_t_.rows[e] + i) * value;
        }
      }
    };
    if (remainder.data) add_product(remainder, false);
    add_product(y, true);
    const float* peaks = h_.peaks(row_stats);
    const Index pitch = h_.scores.rows.pitch;
    for (Index key = 0; key < h_.tokens; key += kKeys) {
      const Index keys = lesser(kKeys, h_.tokens - key);
      h_.score(key, keys);
      gemm(h_.values.rows.from(key).scalars(), d_output_t_.rows, d_scores_.rows, keys, h_.count,
           h_.value_width, false);
      for (Index i = 0; i < h_.count; i += kLanes) {
        const Vec peak = load(peaks + i, h_.count - i), mean = expected[i / kLanes];
        const Vec inverse = load(peaks + h_.tokens + i, h_.count - i);
        float *score = h_.scores.rows.data + i, *d_score = d_scores_.rows.data + i;
        for (Index j = 0; j < keys * pitch; j += pitch) {
          const Vec weight = pow2(load(score + j) - peak) * inverse;
          store(score + j, weight);
          store(d_score + j, weight * ((load(d_score + j) - mean) * scale));
        }
      }
      gemm(h_.scores.rows.scalars(), d_output_.rows, d_values.from(key), keys, h_.value_width,
           h_.count, accumulate);
      gemm(d_scores_.rows.scalars(), queries_.rows, d_keys.from(key), keys, h_.key_width, h_.count,
           accumulate);
      gemm(h_.keys.rows.from(key).transposed(), d_scores_.rows, d_queries_t_.rows, h_.key_width,
           h_.count, keys, key > 0);
    }
    d_queries_t_.write(h_.block_of(dq).transposed());
  }

 private:
  const Head& h_;
  const Scratch queries_, d_output_, d_output_t_, output_t_, d_queries_t_, d_scores_;
};

struct Schedule {
  Index heads, tokens, queries, blocks, work;  // heads in the whole batch; blocks in a head

  Schedule(const Three<Tensor>& qkv, int threads)
      : heads(qkv.item[0].size[0] * qkv.item[0].size[1]),
        tokens(qkv.item[0].size[2]),
        queries(block_size(qkv.item[2].size[3], threads)),
        blocks(divide_up(tokens, queries)),
        work(heads * tokens * tokens * (qkv.item[0].size[3] + qkv.item[2].size[3])) {}

  // Each block reads all of a head's values. Past 4 MB they come from memory.
  Index block_size(Index value_width, int threads) const {
    const bool keeps_threads_busy = heads * tokens >= 4 * threads * kMostQueries;
    return tokens * value_width >= 1 << 20 && keeps_threads_busy ? kMostQueries : kUsualQueries;
  }
};

}  // namespace

void attention_forward(const Three<Tensor>& qkv, float scale, Out y, Out remainder, Out row_stats,
                       int threads) {
  const Schedule s(qkv, threads);
  const Index tasks = s.heads * s.blocks;
  parallel_ranges(worker_count(threads, tasks, s.work), tasks, [&](int, Index first, Index last) {
    Head head(qkv, s.queries);
    const Scratch output_t(head.value_width, head.block), rounded_t(head.value_width, head.block);
    const TransposedValues values_t(head);
    for (Index task = first; task < last; ++task) {
      if (head.select(task / s.blocks)) values_t.read();
      head.select_queries(task % s.blocks * s.queries, scale);
      attend_block(head, values_t, output_t, y, row_stats);
      if (!remainder.data) continue;
      rounded_t.read(head.block_of(y).transposed());
      add_scaled(output_t.rows.data, -1.f, rounded_t.rows.data,
                 head.value_width * output_t.rows.pitch);
      output_t.write(head.block_of(remainder).transposed());
    }
  });
}

void attention_backward(In dy, const Three<Tensor>& qkv, In y, In remainder, In row_stats,
                        float scale, const Three<Tensor>& d_qkv, int threads) {
  const Schedule s(qkv, threads);
  // With fewer heads than threads, each head's queries are split into parts. Each part then keeps
  // its own gradient of the keys and values, and those are summed in order afterwards.
  const Index parts = lesser(s.blocks, greater(1, threads / s.heads)), tasks = s.heads * parts;
  const int workers = worker_count(threads, tasks, s.work);
  const Index key_pitch = pitch_for(qkv.item[1].size[3]);
  const Index value_pitch = pitch_for(qkv.item[2].size[3]);
  const Index slot = s.tokens * (key_pitch + value_pitch);
  const Buffer<> sums((parts > 1 ? tasks : workers) * slot);
  const auto d_keys = [&](Index i) { return Rows{sums + i * slot, key_pitch}; };
  const auto d_values = [&](Index i) { return Rows{d_keys(i)[s.tokens], value_pitch}; };
  const auto write_head = [&](Index head, Index i) {
    write_matrix(d_keys(i).data, key_pitch, head_of(d_qkv.item[1], head));
    write_matrix(d_values(i).data, value_pitch, head_of(d_qkv.item[2], head));
  };

  parallel_ranges(workers, tasks, [&](int worker, Index first, Index last) {
    Head head(qkv, s.queries);
    const BlockGradient gradient(head);
    for (Index task = first; task < last; ++task) {
      const Index part = task % parts, i = parts > 1 ? task : worker;
      const Index start = s.blocks * part / parts, stop = s.blocks * (part + 1) / parts;
      head.select(task / parts);
      for (Index block = start; block < stop; ++block) {
        head.select_queries(block * s.queries, scale);
        gradient.run(dy, y, remainder, row_stats, scale, d_qkv.item[0], d_keys(i), d_values(i),
                     block > start);
      }
      if (parts == 1) write_head(task, i);
    }
  });
  if (parts == 1) return;
  parallel_for(threads, s.heads, tasks * slot, [&](Index head) {
    add_up({d_keys(head * parts).data, slot}, parts, slot);
    write_head(head, head * parts);
  });
}

}  // namespace rsfast::RSFAST_ISA
