// What no transfer between two ranks can beat: each byte is copied once, by a plan made before,
// from a shared mapping, between two spin barriers. bench/limit.py loads it, and bench/memory.py
// takes its streaming copy.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <thread>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

constexpr std::size_t kLine = 64;

struct Rows {
  std::byte* target;
  const std::byte* source;
  std::size_t count;
  std::size_t bytes;
  std::size_t target_stride;
  std::size_t source_stride;
};

/// How many barriers a rank has reached. Each rank has a pair of cache lines.
struct alignas(2 * kLine) Counter {
  std::atomic<std::uint64_t> reached;
};

void copy_with_memcpy(std::span<const Rows> plan) {
  for (const Rows& rows : plan) {
    for (std::size_t i = 0; i < rows.count; ++i) {
      std::memcpy(rows.target + i * rows.target_stride, rows.source + i * rows.source_stride,
                  rows.bytes);
    }
  }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) void copy_with_avx2_streams(std::span<const Rows> plan) {
  for (const Rows& rows : plan) {
    for (std::size_t i = 0; i < rows.count; ++i) {
      std::byte* const to = rows.target + i * rows.target_stride;
      const std::byte* const from = rows.source + i * rows.source_stride;
      std::size_t at = std::min(-reinterpret_cast<std::uintptr_t>(to) % kLine, rows.bytes);
      if (at > 0) std::memcpy(to, from, at);
      for (; at + kLine <= rows.bytes; at += kLine) {
        const auto* in = reinterpret_cast<const __m256i*>(from + at);
        auto* out = reinterpret_cast<__m256i*>(to + at);
        _mm256_stream_si256(out, _mm256_loadu_si256(in));
        _mm256_stream_si256(out + 1, _mm256_loadu_si256(in + 1));
      }
      if (at < rows.bytes) std::memcpy(to + at, from + at, rows.bytes - at);
    }
  }
  _mm_sfence();
}
#endif

void copy_with_streams(std::span<const Rows> plan) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") != 0) return copy_with_avx2_streams(plan);
#endif
  copy_with_memcpy(plan);
}

/// All that a call needs, so that Python passes one argument.
struct Job {
  Counter* counters;
  std::size_t rank;
  const Rows* plan;
  std::size_t size;
  std::size_t streams;
};

}  // namespace

extern "C" void limit_barrier(const void* address) {
  constexpr int kSpins = 1 << 12;  // Then the peer may need this core.
  const Job& job = *static_cast<const Job*>(address);
  std::atomic<std::uint64_t>& own = job.counters[job.rank].reached;
  const std::uint64_t turn = own.load(std::memory_order_relaxed) + 1;
  own.store(turn, std::memory_order_release);
  const std::atomic<std::uint64_t>& other = job.counters[1 - job.rank].reached;
  for (int spins = 0; other.load(std::memory_order_acquire) < turn;) {
    if (spins < kSpins) {
      ++spins;
    } else {
      std::this_thread::yield();
    }
  }
}

extern "C" void limit_stream(std::byte* target, const std::byte* source, std::size_t bytes) {
  const Rows row{target, source, 1, bytes, 0, 0};
  copy_with_streams({&row, 1});
}

extern "C" void limit_run(const void* address) {
  const Job& job = *static_cast<const Job*>(address);
  limit_barrier(address);
  (job.streams != 0 ? copy_with_streams : copy_with_memcpy)({job.plan, job.size});
  limit_barrier(address);
}
