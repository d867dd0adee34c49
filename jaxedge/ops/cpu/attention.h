// The kernels of ops/attention.py. A task runs the queries that share a key head against one page after another.
#pragma once

#include "gemm.h"
#include "rows.h"

namespace jaxedge {
namespace {

constexpr Index kPage = 64;
constexpr Index kQueryTile = 64;
constexpr Index kSplitPages = 8;  // with few queries, the context is cut into spans of this many pages to fill the threads

// A running softmax over keys of type T. Scores are laid out [key, query], so that it needs no sums across lanes.
template <class T>
class Softmax {
 public:
  Softmax(Index queries, Index width)
      : queries_(queries), width_(width),
        stride_(width % kLanes == 0 && queries <= min(kLanes, 8) ? round_up(queries, queries > 2 ? 4 : 2) : round_up(queries, kLanes)),
        few_(width % kLanes == 0 && stride_ <= min(kLanes, 8)), period_(max(stride_, kLanes)) {
    const Buffers<7> buffers(Scratch::kTask, {stride_ * width, kPage * stride_, kPage * width, queries * width, period_,
                                              period_, period_});
    float** members[] = {&q_, &scores_, &floats_, &weighted_, &peak_, &total_, &fade_};
    for (int i = 0; i < 7; ++i) *members[i] = buffers.part[i];
    fill_zeros(q_, stride_ * width);
    fill_zeros(weighted_, queries * width);
    fill_zeros(total_, period_);
    for (Index i = 0; i < period_; ++i) peak_[i] = -1e30f;
  }

  void set_query(Index query, const float* q) {
    const float scale = 1.0f / __builtin_sqrtf(width_);
    if (few_) for (Index d = 0; d < width_; ++d) q_[query * width_ + d] = q[d] * scale;
    else for (Index d = 0; d < width_; ++d) q_[d * stride_ + query] = q[d] * scale;
  }

  // Takes in up to a page of keys and values, `step` apart. With `masked`, a query sees those for which sees(query, key).
  template <class Sees>
  void absorb(const T* keys, const T* values, Index count, Index step, bool masked, Sees sees) {
    if (!few_) Gemm<float>{as_floats(keys, count, step), width_, 1, q_, stride_, scores_, stride_}(count, stride_, width_);
    else if (stride_ == 2) score_few<2>(keys, values, count, step);
    else if (stride_ == 4) score_few<4>(keys, values, count, step);
    else if constexpr (kLanes >= 8) score_few<8>(keys, values, count, step);
    for (Index key = 0; masked && key < count; ++key)
      for (Index query = 0; query < queries_; ++query)
        if (!sees(query, key)) scores_[key * stride_ + query] = -kInfinity;
    exponentiate(count);
    if (queries_ <= 16) Gemm<T>{scores_, 1, stride_, values, step, weighted_, width_, weighted_}(queries_, width_, count);
    else Gemm<float>{scores_, 1, stride_, as_floats(values, count, step), width_, weighted_, width_, weighted_}(queries_, width_, count);
  }

  // Writes a query's result, and returns the log of its total weight.
  float finish(Index query, float* out) const {
    float total = 0.0f;
    for (Index lane = query; lane < period_; lane += stride_) total += total_[lane];
    const float scale = total == 0.0f ? 0.0f : 1.0f / total;
    for_vectors(width_, [&](Index d, Index n) { store(out + d, scale * load(weighted_ + query * width_ + d, n), n); });
    return peak_[query] + __builtin_logf(total);
  }

 private:
  const float* as_floats(const T* rows, Index count, Index step) {
    const Index width = width_;
    for (Index row = 0; row < count; ++row) {
      float* out = floats_ + row * width;
      for_vectors(width, [&](Index d, Index n) { store(out + d, load(rows + row * step + d, n), n); });
    }
    return floats_;
  }

  // With too few queries to fill a vector, lanes run along the head, and kLanes dot products are summed together.
  template <int Queries>
  void score_few(const T* keys, const T* values, Index count, Index step) {
    constexpr int kKeys = kLanes / Queries;
    const Index width = width_;
    for (Index first = 0; first < count; first += kKeys) {
      F32 sums[kLanes] = {};
      for (Index d = 0; d < width; d += kLanes) {
        UNROLL for (int key = 0; key < kKeys; ++key) {
          const Index at = min(first + key, count - 1) * step + d;
          __builtin_prefetch(values + at, 0, 2);
          const F32 k = load(keys + at);
          UNROLL for (int query = 0; query < Queries; ++query) sums[key * Queries + query] += k * load(q_ + query * width + d);
        }
      }
      UNROLL for (int size = kLanes / 2; size > 0; size /= 2) {
        UNROLL for (int i = 0; i < size; ++i) sums[i] = pair_sums(sums[2 * i], sums[2 * i + 1]);
      }
      store(scores_ + first * Queries, sums[0]);
    }
  }

  // Turns scores into weights, and fades what came before if a query's peak has risen.
  void exponentiate(Index count) {
    const Index period = period_, size = round_up(count * stride_, period);
    float* const scores = scores_;
    for (Index i = count * stride_; i < size; ++i) scores[i] = -kInfinity;
    for (Index lane = 0; lane < period; lane += kLanes) {
      F32 peak = load(peak_ + lane);
      for (Index i = lane; i < size; i += period) peak = larger(load(scores + i), peak);
      for (Index shift = stride_; shift < kLanes; shift *= 2) {  // several lanes belong to each query
        const F32 twice[2] = {peak, peak};
        peak = larger(peak, read<F32>(reinterpret_cast<const float*>(twice) + shift));
      }
      const F32 fade = exp(load(peak_ + lane) - peak);
      F32 total = load(total_ + lane) * fade;
      for (Index i = lane; i < size; i += period) {
        const F32 weight = exp(load(scores + i) - peak);
        store(scores + i, weight);
        total += weight;
      }
      store(peak_ + lane, peak);
      store(total_ + lane, total);
      store(fade_ + lane, fade);
    }
    for (Index query = 0; query < queries_; ++query) {
      float *row = weighted_ + query * width_, fade = fade_[query];
      if (fade != 1.0f) for_vectors(width_, [&](Index d, Index n) { store(row + d, fade * load(row + d, n), n); });
    }
  }

  const Index queries_, width_, stride_;
  const bool few_;
  const Index period_;  // after this many scores, the lanes belong to the same queries again
  float *q_, *scores_, *floats_, *weighted_, *peak_, *total_, *fade_;
};

template <class T>
void attend(const Call& call, const Rows& rows, Index b) {
  const Tensor &q = call.in[4], &pool = call.in[7], &table = call.in[9];
  const Index heads = q.shape[2], width = q.last(), groups = pool.shape[1], sharing = heads / groups;
  const Index slot = rows.slot(b, table), count = rows.count(b), queries = count * sharing;
  const Index length = clamp(call.in[10].as<std::int32_t>()[slot], 0, table.shape[1] * kPage), pages = divide_up(length, kPage);
  const Index tiles = divide_up(queries, kQueryTile), spans = tiles == 1 ? max(divide_up(pages, kSplitPages), 1) : 1;
  const Index results = count * heads;
  float* const out = call.out[0].as<float>() + b * rows.size * heads * width;
  const Buffers<2> buffers(Scratch::kCall, {spans > 1 ? spans * results * width : 0, spans * results});
  float *const parts = spans > 1 ? buffers.part[0] : out, *const log_totals = buffers.part[1];

  parallel_for(groups * tiles * spans, (length + count) * width, [&](Index task) {
    const Index span = task % spans, tile = task / spans % tiles, group = task / spans / tiles;
    const Index first = tile * kQueryTile, size = min(kQueryTile, queries - first);
    Index row_of[kQueryTile];
    const auto result = [&](Index query) { return row_of[query] * heads + group * sharing + (first + query) % sharing; };
    Softmax<T> softmax(size, width);
    for (Index query = 0; query < size; ++query) {
      row_of[query] = (first + query) / sharing;
      softmax.set_query(query, q.as<float>() + (b * rows.size * heads + result(query)) * width);
    }
    const bool is_last = span == spans - 1;
    for (Index page = span * kSplitPages; page < (is_last ? pages : (span + 1) * kSplitPages); ++page) {
      const Index id = clamp(table.as<std::int32_t>()[slot * table.shape[1] + page], 0, pool.shape[0] - 1);
      const Index skip = page == 0 ? Index(call.options[0]) : 0, keys = min(kPage, length - page * kPage) - skip;
      const Index at = ((id * groups + group) * kPage + skip) * width;
      if (keys > 0) softmax.absorb(pool.as<T>() + at, call.in[8].as<T>() + at, keys, width, false, [](Index, Index) { return true; });
    }
    for (Index start = 0, end = row_of[size - 1] + 1; is_last && start < end; start += kPage) {
      const Index at = ((b * rows.size + start) * groups + group) * width, keys = min(kPage, end - start);
      const auto sees = [&](Index query, Index key) {
        const Index row = row_of[query];
        return rows.tree_mask ? rows.tree_mask[(b * rows.size + row) * rows.size + start + key] : start + key <= row;
      };
      const bool masked = rows.tree_mask || start + keys - 1 > row_of[0];
      softmax.absorb(call.in[5].as<T>() + at, call.in[6].as<T>() + at, keys, groups * width, masked, sees);
    }
    for (Index query = 0; query < size; ++query) {
      const Index at = span * results + result(query);
      log_totals[at] = softmax.finish(query, parts + at * width);
    }
  });

  for (Index at = 0; spans > 1 && at < results; ++at) {  // the spans' results, weighted by their totals
    float peak = -kInfinity, total = 0.0f, *const weights = log_totals + at;
    for (Index span = 0; span < spans; ++span) peak = __builtin_fmaxf(peak, weights[span * results]);
    for (Index span = 0; span < spans; ++span) total += weights[span * results] = __builtin_expf(weights[span * results] - peak);
    for (Index span = 0; span < spans; ++span) weights[span * results] /= total;
    Gemm<float>{weights, 0, results, parts + at * width, results * width, out + at * width, 0}(1, width, spans);
  }
  fill_zeros(out + results * width, (rows.size - count) * heads * width);
}

// (rows..., q, own keys, own values, pool keys, pool values, page_table, lengths) -> outputs. The option is `skip`.
void attention(const Call& call) {
  const Rows rows(call.in);
  const Index item_size = call.in[7].item_size;
  const auto run = item_size == 1 ? attend<std::uint8_t> : item_size == 2 ? attend<std::uint16_t> : attend<float>;
  for (Index b = 0; b < rows.batch; ++b) run(call, rows, b);
}

// (pool keys, pool values, own keys, own values, rows, pages, offsets) -> (pool keys, pool values)
void kv_commit(const Call& call) {
  const Tensor &pool = call.out[0], &steps = call.in[4];
  const Index groups = pool.shape[1], bytes = pool.last() * pool.item_size, size = call.in[2].shape[1];
  parallel_for(steps.size(), groups * pool.last(), [&](Index step) {
    const Index page = call.in[5].as<std::int32_t>()[step], offset = call.in[6].as<std::int32_t>()[step];
    if (page < 0 || page >= pool.shape[0] || offset < 0 || offset >= kPage) return;
    const Index row = step / steps.last() * size + clamp(steps.as<std::int32_t>()[step], 0, size - 1);
    for (int which = 0; which < 2; ++which) {
      for (Index group = 0; group < groups; ++group) {
        std::memcpy(call.out[which].as<char>() + ((page * groups + group) * kPage + offset) * bytes,
                    call.in[2 + which].as<char>() + (row * groups + group) * bytes, bytes);
      }
    }
  });
}

}  // namespace
}  // namespace jaxedge
