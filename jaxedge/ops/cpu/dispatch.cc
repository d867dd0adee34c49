// Chooses among the builds of kernels.cc at run time. This file is compiled for the platform's baseline.

#include <cstring>
#include <string>
#include <vector>

#include "call.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace jaxedge {

extern const NamedKernel kernels_avx512[], kernels_avx2[], kernels_neon[];

namespace {

struct InstructionSet {
  const char* name;
  const NamedKernel* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
#ifdef BUILT_avx512
  if (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni") && HAS("avx512vbmi") && HAS("avx512bf16"))
    found.push_back({"avx512", kernels_avx512});
#endif
#ifdef BUILT_avx2
  if (HAS("avx2") && HAS("fma")) found.push_back({"avx2", kernels_avx2});  // every such processor has F16C
#endif
#elif defined(BUILT_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", kernels_neon});
#elif defined(BUILT_neon) && defined(__APPLE__)
  found.push_back({"neon", kernels_neon});
#endif
  return found;
}

const std::vector<InstructionSet>& available() {
  static const auto sets = detect();
  return sets;
}

}  // namespace

Kernel find_kernel(const char* instruction_set, const char* name) {
  for (const InstructionSet& set : available()) {
    if (std::strcmp(set.name, instruction_set) != 0) continue;
    for (const NamedKernel* kernel = set.kernels; kernel->name; ++kernel)
      if (std::strcmp(kernel->name, name) == 0) return kernel->run;
  }
  return nullptr;
}

// Best first, with spaces between.
extern "C" __attribute__((visibility("default"))) const char* jaxedge_instruction_sets() {
  static const std::string names = [] {
    std::string text;
    for (const InstructionSet& set : available()) text += std::string(set.name) + " ";
    return text;
  }();
  return names.c_str();
}

}  // namespace jaxedge
