// The kernels of ops/memory.py.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "vector.h"

namespace jaxedge {
namespace {

// () -> zeros. Linux takes back the whole pages, and supplies zeroed ones when they are first touched.
void zeros(const Call& call) {
  char* const data = call.out[0].as<char>();
  const Index size = call.out[0].size() * call.out[0].item_size;
#if defined(__linux__)
  const Index page = sysconf(_SC_PAGESIZE), head = -reinterpret_cast<std::uintptr_t>(data) % page;
  const Index whole = (size - head) / page * page;
  if (whole > 0 && madvise(data + head, whole, MADV_DONTNEED) == 0) {
    madvise(data + head, whole, MADV_HUGEPAGE);
    std::memset(data, 0, head);
    std::memset(data + head + whole, 0, size - head - whole);
    return;
  }
#endif
  std::memset(data, 0, size);
}

// (x, source, target) -> x
void copy_entry(const Call& call) {
  constexpr Index kPiece = 1 << 16;
  const Tensor& x = call.out[0];
  const Index bytes = x.size() / x.shape[0] * x.item_size;
  const auto entry = [&](int input) { return x.as<char>() + clamp(*call.in[input].as<std::int32_t>(), 0, x.shape[0] - 1) * bytes; };
  parallel_for(divide_up(bytes, kPiece), kPiece / sizeof(float), [&](Index piece) {
    std::memmove(entry(2) + piece * kPiece, entry(1) + piece * kPiece, min(kPiece, bytes - piece * kPiece));
  });
}

}  // namespace
}  // namespace jaxedge
