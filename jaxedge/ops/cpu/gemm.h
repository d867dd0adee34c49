// A small float matmul on one thread, for attention and the delta rule.
#pragma once

#include "vector.h"

namespace jaxedge {
namespace {

// C = start_scale * start + A B. A may be transposed through its strides, and `start` may be C itself, or null for 0.
template <class T>
struct Gemm {
  const float* a;
  Index a_row, a_column;
  const T* b;
  Index b_row;
  float* c;
  Index c_row;
  const float* start = nullptr;  // with C's stride
  float start_scale = 1.0f;

  void operator()(Index m, Index n, Index k) const {
    constexpr int kRows = 6, kVectors = kRegisters / 8;
    Index column = 0;
    if (m <= 2) {  // few rows need more columns to hide the latency
      for (; column + 2 * kVectors * kLanes <= n; column += 2 * kVectors * kLanes) panel<2, 2 * kVectors>(m, column, k, kLanes);
    }
    for (; column + kVectors * kLanes <= n; column += kVectors * kLanes) panel<kRows, kVectors>(m, column, k, kLanes);
    for (; column + kLanes <= n; column += kLanes) panel<8, 1>(m, column, k, kLanes);
    if (column < n) panel<1, 1, true>(m, column, k, n - column);
  }

 private:
  template <int MostRows, int Vectors, bool Partial = false>
  void panel(Index m, Index column, Index k, Index lanes) const {
    for (Index row = 0; row < m; row += MostRows) {
      with_constant<MostRows>(m - row, [&](auto rows) {
        block<decltype(rows)::value, Vectors>(row, column, k, Partial ? lanes : kLanes);
      });
    }
  }

  template <int R, int V>
  INLINE void block(Index row, Index column, Index k, Index lanes) const {
    F32 sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v)
        sums[r][v] = start ? start_scale * load(start + (row + r) * c_row + column + v * kLanes, lanes) : F32{};
    }
    const float* left = a + row * a_row;
    const T* right = b + column;
    for (Index i = 0; i < k; ++i, left += a_column, right += b_row) {
      F32 across[V];
      UNROLL for (int v = 0; v < V; ++v) across[v] = load(right + v * kLanes, lanes);
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] += left[r * a_row] * across[v];
      }
    }
    float* const corner = c + row * c_row + column;
    const Index stride = c_row;
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) store(corner + r * stride + v * kLanes, sums[r][v], lanes);
    }
  }
};

}  // namespace
}  // namespace jaxedge
