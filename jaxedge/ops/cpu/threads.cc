// The kernels' threads. A decode step has hundreds of parallel regions of a few microseconds each, so between them the
// threads spin. A millisecond without work puts them to sleep, and an idle process uses no CPU.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "call.h"

namespace jaxedge {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Gives way now and then, in case the thread that is being waited for needs this core.
void relax(unsigned spins) {
  if (spins % 256 == 255) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Pool {
 public:
  void set_threads(int threads) {
    std::lock_guard<std::mutex> turn(turn_);
    threads_ = threads;
  }

  void run(Index count, void (*run)(const void*, Index, Index), const void* context) {
    std::unique_lock<std::mutex> turn(turn_, std::defer_lock);
    if (count <= 1 || threads_ == 1) return run(context, 0, count);
    turn.lock();  // XLA may run independent calls on several of its own threads
    // A helper starts inside a call, and so inherits XLA's floating-point mode.
    for (; helpers_ + 1 < threads_; ++helpers_) std::thread(&Pool::help, this, helpers_ + 1).detach();
    job_ = {run, context, count};
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work();
    for (unsigned spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) relax(spins);
  }

 private:
  // Runs shrink as the job ends, so the threads finish together. The job is read only after a claim, which keeps it alive.
  void work() {
    for (Index left = unclaimed_; left > 0; left = unclaimed_) {
      const Index taken = std::max<Index>(left / (2 * threads_), 1);
      if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
      job_.run(job_.context, job_.count - left, job_.count - left + taken);
      unfinished_ -= taken;
    }
  }

  void help(int rank) {
    const auto has_work = [&] { return unclaimed_ > 0 && rank < threads_; };
    for (;;) {
      const auto deadline = Clock::now() + kSpinTime;
      for (unsigned spins = 0; !has_work(); ++spins) {
        relax(spins);
        if (spins % 256 == 0 && Clock::now() > deadline) {
          std::unique_lock<std::mutex> lock(sleep_);
          ++sleepers_;
          wake_.wait(lock, has_work);
          --sleepers_;
        }
      }
      work();
    }
  }

  struct Job {
    void (*run)(const void*, Index, Index);
    const void* context;
    Index count;
  };

  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> threads_{1}, sleepers_{0};
  int helpers_ = 0;
  alignas(64) std::atomic<Index> unclaimed_{0};
  Job job_{};
  alignas(64) std::atomic<Index> unfinished_{0};
};

Pool& pool() {
  static Pool* const instance = new Pool;  // never destroyed: its threads outlive main
  return *instance;
}

}  // namespace

void run_parallel(Index count, void (*run)(const void*, Index, Index), const void* context) {
  pool().run(count, run, context);
}

void* scratch(Scratch kind, std::size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::unique_ptr<Line[]> buffers[2];
  thread_local std::size_t sizes[2];
  const auto which = static_cast<std::size_t>(kind);
  if (const std::size_t lines = bytes / sizeof(Line) + 1; lines > sizes[which]) {
    sizes[which] = 0;
    buffers[which].reset(new Line[lines]);
    sizes[which] = lines;
  }
  return buffers[which].get();
}

extern "C" __attribute__((visibility("default"))) void jaxedge_set_threads(int threads) { pool().set_threads(threads); }

}  // namespace jaxedge
