// The cost of a view of a DistTensor, at 4 and at 16,384 ranks. Views need no message, so one rank
// of a made-up job runs them. Exits with 1 if a view touches the heap.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>

#include <benchmark/benchmark.h>

#include <stridemesh/dist/dry_run.h>
#include <stridemesh/stridemesh.h>

namespace {
std::int64_t allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, std::size_t /*bytes*/) noexcept {
  std::free(block);
}

namespace {

namespace sm = stridemesh;
using sm::DistTensor;

struct View {
  const char* name;
  std::function<DistTensor(const DistTensor&)> apply;
  bool of_flattened = false;
};

template <class Work>
double median_nanoseconds(Work work) {
  constexpr int kCalls = 2000;
  std::array<double, 51> samples{};
  for (double& sample : samples) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) work();
    sample =
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2] / kCalls;
}

/// [B/dp, S/tp, H], as seen by rank 0 of a square mesh.
DistTensor activations(int side) {
  const sm::Context ctx = sm::detail::detached_context(0, side * side, 8);
  return sm::empty({4 * side, 4 * side, 2}, sm::ProcessMesh(ctx, {side, side}),
                   {sm::Shard(0), sm::Shard(1)});
}

std::vector<View> views() {
  return {
      {"slice", [](const auto& x) { return slice(x, 0, sm::Slice(1, {}, 3)); }},
      {"x[1::3]", [](const auto& x) { return x[sm::Slice(1, {}, 3)]; }},
      {"select", [](const auto& x) { return select(x, 1, 2); }},
      {"flip", [](const auto& x) { return flip(x, {1}); }},
      {"permute",
       [](const auto& x) {
         return permute(x, {2, 0, 1});
       }},
      {"unsqueeze", [](const auto& x) { return unsqueeze(x, 0); }},
      {"expand",
       [](const auto& x) {
         return expand(x, {3, -1, -1, -1});
       }},
      {"diagonal", [](const auto& x) { return diagonal(x, 1); }},
      {"as_complex", [](const auto& x) { return as_complex(x); }},
      {"flatten",
       [](const auto& x) {
         return view(x, {-1, 2});
       }},
      {"unflatten",
       [](const auto& x) {
         return view(x, {-1, 4 * x.mesh().shape()[1], 2});
       },
       true},
  };
}

}  // namespace

int main() {
  const double pair = median_nanoseconds([] {
    void* block = std::malloc(48);
    benchmark::DoNotOptimize(block);
    std::free(block);
  });
  std::printf("%-11s %12s %17s %7s %19s %12s\n", "view", "4 ranks, ns", "16,384 ranks, ns", "ratio",
              "malloc/free pairs", "allocations");
  const std::array tensors{activations(2), activations(128)};
  std::int64_t all_allocations = 0;
  for (const View& view : views()) {
    std::array<double, 2> times{};
    std::int64_t made = 0;
    for (std::size_t k = 0; k < times.size(); ++k) {
      const DistTensor x = view.of_flattened ? flatten(tensors[k], 0, 1) : tensors[k];
      const std::int64_t before = allocations;
      times[k] = median_nanoseconds([&] { benchmark::DoNotOptimize(view.apply(x)); });
      made += allocations - before;
    }
    std::printf("%-11s %12.0f %17.0f %7.2f %19.1f %12ld\n", view.name, times[0], times[1],
                times[1] / times[0], times[0] / pair, made);
    all_allocations += made;
  }
  std::printf("Goal: at most 15 malloc/free pairs, which take %.1f ns each here.\n", pair);
  return all_allocations == 0 ? 0 : 1;
}
