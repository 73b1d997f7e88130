// Times ops on tiny shards, for op_costs.py. They need no message, so one rank of a made-up job
// runs them. Each line has a name, the seconds of a call, and the calls of `new` in it.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <new>
#include <string>
#include <vector>

#include <stridemesh/dist/execute/dry_run.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/views.h>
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

template <class T>
void keep(const T& value) {
  asm volatile("" : : "r"(&value) : "memory");
}

class Timings {
 public:
  /// Takes one sample of `work(call)`.
  template <class Work>
  void sample(const std::string& name, int calls, const Work& work) {
    Entry& entry = entries_[name];
    const std::int64_t before = allocations;
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) keep(work(call));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    entry.allocations = static_cast<double>(allocations - before) / calls;
    entry.seconds.push_back(taken.count() / calls);
  }

  void print() {
    for (auto& [name, entry] : entries_) {
      std::sort(entry.seconds.begin(), entry.seconds.end());
      std::printf("%s\t%g\t%g\n", name.c_str(), entry.seconds[entry.seconds.size() / 2],
                  entry.allocations);
    }
  }

 private:
  struct Entry {
    std::vector<double> seconds;
    double allocations = 0;
  };
  std::map<std::string, Entry> entries_;
};

sm::ProcessMesh square_mesh(int side) {
  return {sm::detail::detached_context(0, side * side, 8), {side, side}};
}

/// [B/dp, S/tp, H]
sm::DistTensor activations(const sm::ProcessMesh& mesh, std::int64_t batch, std::int64_t length) {
  return sm::zeros({batch, length, 2}, mesh, {sm::Shard(0), sm::Shard(1)});
}

void sample_ops(Timings& timings, const sm::ProcessMesh& mesh) {
  const std::int64_t side = 4 * mesh.shape()[0];
  const sm::DistTensor x = activations(mesh, side, side);
  const sm::DistTensor y = activations(mesh, side, side);
  const sm::DistTensor flat = view(x, {-1, 2});
  const auto sample = [&](const char* name, const auto& op) {
    timings.sample(sm::detail::concat(name, "@", mesh.size()), 200, [&](int) { return op(); });
  };
  sample("add", [&] { return add(x, y); });
  sample("as_complex", [&] { return as_complex(x); });
  sample("diagonal", [&] { return diagonal(x, 1); });
  sample("expand", [&] { return expand(x, {3, -1, -1, -1}); });
  sample("flip", [&] { return flip(x, {1}); });
  sample("permute", [&] { return permute(x, {2, 0, 1}); });
  sample("select", [&] { return select(x, 1, 2); });
  sample("slice", [&] { return slice(x, 0, sm::Slice(1, {}, 3)); });
  sample("unsqueeze", [&] { return unsqueeze(x, 0); });
  sample("view [B*S, H]", [&] { return view(x, {-1, 2}); });
  sample("view back", [&] { return view(flat, {-1, side, 2}); });
  sample("x[1::3]", [&] { return x[sm::Slice(1, {}, 3)]; });
}

/// A view and an add on shapes that no earlier round has used, and then again.
void sample_new_shapes(Timings& timings, const sm::ProcessMesh& mesh, int round) {
  constexpr int kShapes = 64;
  std::vector<sm::DistTensor> tensors;
  tensors.reserve(kShapes);
  for (int k = 0; k < kShapes; ++k) tensors.push_back(activations(mesh, 129 + round, 129 + k));
  for (const char* name : {"new shape", "repeated shape"}) {
    timings.sample(name, kShapes, [&](int k) { return add(tensors[k], flip(tensors[k], {2})); });
  }
}

}  // namespace

int main() {
  constexpr int kRounds = 101;
  const sm::ProcessMesh small = square_mesh(2);
  const sm::ProcessMesh large = square_mesh(128);
  Timings timings;
  for (int round = 0; round < kRounds; ++round) {
    timings.sample("pair", 2000, [](int) {
      void* block = std::malloc(48);
      keep(block);
      std::free(block);
      return 0;
    });
    sample_ops(timings, small);
    sample_ops(timings, large);
    sample_new_shapes(timings, large, round);
  }
  timings.print();
}
