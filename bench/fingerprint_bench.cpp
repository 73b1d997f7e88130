// What the check before each op costs, on ranks that are bound to a core each:
//
//   mpirun -n 2 --bind-to core build/bin/fingerprint_bench
//
// The same tiny reshard runs on a context with fingerprints and on one without, in turns.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include <stridemesh/stridemesh.h>

namespace {

namespace sm = stridemesh;

constexpr double kGoalMicroseconds = 5;
constexpr int kBatches = 1001;
/// Few, so that most batches fit between two turns of any other process.
constexpr int kOpsPerBatch = 10;

class Series {
 public:
  explicit Series(bool fingerprints)
      : context_(
            sm::init({.device = sm::DeviceChoice::cpu, .context = {.fingerprints = fingerprints}})),
        x_(sm::zeros({8, 8}, sm::ProcessMesh(context_, {context_.world_size()}), {sm::Shard(0)})),
        y_(reshard(x_, {sm::Shard(1)})) {}

  void run_batch() {
    context_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kOpsPerBatch; ++i) reshard_into(y_, x_);
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    times_.push_back(time.count() / kOpsPerBatch);
  }

  double median() {
    std::sort(times_.begin(), times_.end());
    return times_[times_.size() / 2];
  }

  const sm::Context& context() const { return context_; }

 private:
  sm::Context context_;
  sm::DistTensor x_;
  sm::DistTensor y_;
  std::vector<double> times_;
};

}  // namespace

int main() try {
  Series with(true);
  Series without(false);
  for (int batch = 0; batch < kBatches; ++batch) {
    with.run_batch();
    without.run_batch();
  }
  if (with.context().rank() == 0) {
    std::printf("%5s %9s %12s %9s %9s\n", "ranks", "with, us", "without, us", "cost, us",
                "goal, us");
    std::printf("%5d %9.2f %12.2f %9.2f %9.1f\n", with.context().world_size(), with.median(),
                without.median(), with.median() - without.median(), kGoalMicroseconds);
  }
  return 0;
} catch (const sm::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
