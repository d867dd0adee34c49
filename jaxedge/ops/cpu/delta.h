// The kernels of ops/delta.py, in its block form. A task is one value head, whose state stays in that core's cache.
#pragma once

#include "gemm.h"
#include "rows.h"

namespace jaxedge {
namespace {

constexpr Index kChainBlock = 16;   // a longer block costs more within itself, and a shorter one more passes over the state
constexpr Index kCommitBlock = 64;

INLINE void scale_into(float* out, const float* x, float scale, Index size) {
  for_vectors(size, [&](Index i, Index n) { store(out + i, scale * load(x + i, n), n); });
}

// The state after a chain of n rows, whose keys this scales in place.
void advance(const float* from, float* to, float* keys, const float* deltas, const float* decays, Index n, Index dk, Index dv) {
  float remaining = 1.0f;
  for (Index j = n - 1; j >= 0; remaining *= decays[j--]) scale_into(keys + j * dk, keys + j * dk, remaining, dk);
  Gemm<float>{keys, 1, dk, deltas, dv, to, dv, from, remaining}(dk, dv, n);
}

// (rows..., qkv, a, b, a_log, dt_bias, state) -> (outputs, keys, deltas, log_decay)
void delta_rule(const Call& call) {
  const Rows rows(call.in);
  const Tensor &qkv = call.in[4], &state = call.in[9];
  const Index heads = state.shape[1], dk = state.shape[2], dv = state.shape[3], groups = call.out[1].shape[2];
  const Index block = rows.tree_mask ? rows.size : min(rows.size, kChainBlock), padded = round_up(block, kLanes);

  parallel_for(rows.batch * heads, dk * dv, [&](Index task) {
    const Index b = task / heads, head = task % heads, group = head / (heads / groups), count = rows.count(b);
    const bool writes_keys = head % (heads / groups) == 0;
    const auto output = [&](int which, Index t) {
      const Tensor& tensor = call.out[which];
      const Index width = tensor.rank == 4 ? tensor.last() : 1;
      return tensor.as<float>() + ((b * rows.size + t) * tensor.shape[2] + (which == 1 ? group : head)) * width;
    };
    const Buffers<8> buffers(Scratch::kTask, {2 * block * dk, dk * padded, 2 * block * dv, 2 * block * padded, block * dv,
                                              2 * block, block, dk * dv});
    // `kq` holds the block's keys and then its queries, `recalled` their products with the state, and `overlaps` those
    // with the keys.
    const auto [kq, keys_t, recalled, overlaps, deltas, terms, decays, running] = buffers.part;
    const float* start = state.as<float>() + (rows.slot(b, state) * heads + head) * dk * dv;
    const float rate = __builtin_expf(call.in[7].as<float>()[head]), dt_bias = call.in[8].as<float>()[head];
    fill_zeros(keys_t, dk * padded);

    for (Index first = 0; first < count; first += block) {
      const Index n = min(block, count - first);
      const float* inputs = qkv.as<float>() + (b * rows.size + first) * qkv.last();
      for (Index i = 0; i < n; ++i) {
        const float *q = inputs + i * qkv.last() + group * dk, *k = q + groups * dk;
        scale_into(kq + i * dk, k, 1.0f / __builtin_sqrtf(sum_of_squares(k, dk) + 1e-6f), dk);
        scale_into(kq + (n + i) * dk, q, 1.0f / __builtin_sqrtf((sum_of_squares(q, dk) + 1e-6f) * dk), dk);
        for (Index d = 0; d < dk; ++d) keys_t[d * padded + i] = kq[i * dk + d];
        if (writes_keys) scale_into(output(1, first + i), kq + i * dk, 1.0f, dk);
      }
      Gemm<float>{kq, dk, 1, start, dv, recalled, dv}(2 * n, dv, dk);
      Gemm<float>{kq, dk, 1, keys_t, padded, overlaps, padded}(2 * n, round_up(n, kLanes), dk);

      for (Index i = 0; i < n; ++i) {
        const Index t = first + i, gate = (b * rows.size + t) * heads + head;
        const float a = call.in[5].as<float>()[gate] + dt_bias;
        const float beta = 1.0f / (1.0f + __builtin_expf(-call.in[6].as<float>()[gate]));
        const float log_decay = *output(3, t) = -rate * (a > 20.0f ? a : __builtin_log1pf(__builtin_expf(a)));
        float decay = decays[i] = __builtin_expf(log_decay);
        // What the ancestors' δ add to S'ᵀk and to S'ᵀq. Walking up to the root leaves the decay of the state itself.
        fill_zeros(terms, 2 * block);
        for (Index j = rows.parent(b, t) - first; j >= 0; decay *= decays[j], j = rows.parent(b, first + j) - first) {
          terms[j] = decay * overlaps[i * padded + j];
          terms[block + j] = decay * overlaps[(n + i) * padded + j];
        }
        float *by_key = recalled + i * dv, *by_query = recalled + (n + i) * dv;
        Gemm<float>{terms, block, 1, deltas, dv, by_key, n * dv, by_key, decay}(2, dv, i);

        const float *v = inputs + i * qkv.last() + 2 * groups * dk + head * dv, own = overlaps[(n + i) * padded + i];
        float *kept = deltas + i * dv, *out = output(0, t), *delta_out = output(2, t);
        for_vectors(dv, [&](Index d, Index lanes) {
          const F32 delta = beta * (load(v + d, lanes) - load(by_key + d, lanes));
          store(kept + d, delta, lanes);
          store(delta_out + d, delta, lanes);
          store(out + d, load(by_query + d, lanes) + own * delta, lanes);
        });
      }
      if (first + n < count) {
        advance(start, running, kq, deltas, decays, n, dk, dv);
        start = running;
      }
    }
    for (Index t = count; t < rows.size; ++t) {
      fill_zeros(output(0, t), dv);
      if (writes_keys) fill_zeros(output(1, t), dk);
      fill_zeros(output(2, t), dv);
      *output(3, t) = 0.0f;
    }
  });
}

// (state, path..., keys, deltas, log_decay) -> state
void delta_commit(const Call& call) {
  const Tensor &state = call.out[0], &all_keys = call.in[5];
  const Path path(call.in + 1);
  const Index heads = state.shape[1], dk = state.shape[2], dv = state.shape[3];
  const Index size = all_keys.shape[1], groups = all_keys.shape[2];

  parallel_for(path.batch * heads, dk * dv, [&](Index task) {
    const Index b = task / heads, head = task % heads, count = path.count(b);
    if (!path.writes(b, state)) return;
    const Buffers<3> buffers(Scratch::kTask, {kCommitBlock * dk, kCommitBlock * dv, kCommitBlock});
    const auto [keys, deltas, decays] = buffers.part;
    const float* from = state.as<float>() + (path.source(b, state) * heads + head) * dk * dv;
    float* to = state.as<float>() + (path.targets[b] * heads + head) * dk * dv;
    for (Index first = 0; first < max(count, 1); first += kCommitBlock, from = to) {
      const Index n = min(kCommitBlock, count - first);
      for (Index i = 0; i < n; ++i) {
        const Index row = path.row(b, first + i, size);
        scale_into(keys + i * dk, all_keys.as<float>() + (row * groups + head / (heads / groups)) * dk, 1.0f, dk);
        scale_into(deltas + i * dv, call.in[6].as<float>() + (row * heads + head) * dv, 1.0f, dv);
        decays[i] = __builtin_expf(call.in[7].as<float>()[row * heads + head]);
      }
      advance(from, to, keys, deltas, decays, n, dk, dv);
    }
  });
}

}  // namespace
}  // namespace jaxedge
