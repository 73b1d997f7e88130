// `verify` passes where all is well, and fails where a kernel or a transfer is corrupted.

#include <cstring>
#include <set>
#include <sstream>

#include <gmock/gmock.h>
#include <malloc.h>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/kernels/backend.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/verify/run_cases.h>

#include "support/ranks.h"
#include "support/test_device.h"

namespace stridemesh::command {
namespace {

using ::testing::ContainsRegex;
using ::testing::EndsWith;
using ::testing::HasSubstr;

/// What rank 0 prints. Every rank must return `exit_code`.
std::string verify_on_threads(int ranks, const VerifyOptions& options, int exit_code,
                              const detail::CommunicatorWrapper& wrap = {}) {
  std::ostringstream out;
  detail::run_on_threads(
      ranks, [&](const Context& ctx) { EXPECT_EQ(verify_on(ctx, options, out), exit_code); }, {},
      wrap);
  return out.str();
}

/// While it lives, the CPU's kernels for an op get the first element of their output wrong.
class CorruptKernels {
 public:
  explicit CorruptKernels(const std::string& op) {
    for (const Kernel& listed : reference_kernels()) {
      if (listed.op != op) continue;
      auto& kernel =
          const_cast<Kernel&>(detail::device_kernel(op, DeviceType::cpu, listed.dtypes.front()));
      originals_.emplace_back(&kernel, kernel.function);
      kernel.function = [run = kernel.function](std::span<const DenseTensor> tensors,
                                                std::span<const Scalar> attributes) {
        run(tensors, attributes);
        const DenseTensor& out = tensors.front();
        if (out.numel() == 0) return;
        const bool was_zero = !Scalar(out.dtype(), out.raw_data()).to<bool>();
        std::memcpy(out.raw_data(), Scalar(was_zero).to(out.dtype()).data(),
                    element_size(out.dtype()));
      };
    }
  }
  CorruptKernels(const CorruptKernels&) = delete;
  CorruptKernels& operator=(const CorruptKernels&) = delete;
  ~CorruptKernels() {
    for (auto& [kernel, function] : originals_) kernel->function = function;
  }

 private:
  std::vector<std::pair<Kernel*, KernelFunction>> originals_;
};

/// Flips one bit in each long message of a reshard from rank 2 to rank 1.
class NoisyLink : public detail::Communicator {
 public:
  explicit NoisyLink(std::unique_ptr<Communicator> inner)
      : Communicator(inner->endpoint()), inner_(std::move(inner)) {}

  std::unique_ptr<detail::Request> start_exchange(
      std::string_view op, Device device, std::span<const detail::Send> sends,
      std::span<const detail::Receive> receives) override {
    auto request = std::make_unique<NoisyRequest>();
    request->inner = inner_->start_exchange(op, device, sends, receives);
    for (const detail::Receive& receive : receives) {
      // Shorter ones may be metadata, which would end the job before any value is compared.
      if (op == "reshard" && rank() == 1 && receive.peer == 2 && receive.bytes >= 256) {
        request->victim = receive.data + receive.bytes - 1;
      }
    }
    return request;
  }

 private:
  struct NoisyRequest : detail::Request {
    std::unique_ptr<Request> inner;
    std::byte* victim = nullptr;

    void wait() override {
      inner->wait();
      if (victim != nullptr) *std::exchange(victim, nullptr) ^= std::byte{1};
    }
  };

  std::unique_ptr<Communicator> inner_;
};

std::uint64_t seed_to_repeat(const std::string& report) {
  return std::stoull(report.substr(report.rfind("--seed ") + std::strlen("--seed ")));
}

TEST(Verify, PassesOnEveryBackEnd) {
  for (const Device device : {Device::cpu(), test::test_device()}) {
    const auto check = [&](const Context& ctx) {
      const std::int64_t count = ctx.comm_name() == "nccl" ? 3 : 20;
      const cases::Outcome outcome = cases::run_cases(ctx, device.is_cpu() ? 0 : 1000, count);
      ASSERT_FALSE(outcome.failure) << outcome.failure->seed << ": " << outcome.failure->fault;
      EXPECT_EQ(outcome.tally.cases, count);
      EXPECT_GT(outcome.tally.tensors, 20 * count);
    };
    test::on_ranks(std::min(test::ranks_available(), 6), check, {.device = device});
  }
}

TEST(Verify, TakesNoMoreMemoryAsCasesGoBy) {
  if (test::under_mpirun()) GTEST_SKIP() << "it runs on threads";
  release_cached_memory(Device::cpu());
  std::vector<double> heap;
  run_threads(2, [&](const Context& ctx) {
    // The first round fills the context's caches.
    for (const std::uint64_t seed : {10000, 20000}) {
      EXPECT_FALSE(cases::run_cases(ctx, seed, 200).failure);
      // Both rounds end alike, so that the cache of recent plans holds the same ones.
      EXPECT_FALSE(cases::run_cases(ctx, 30000, 60).failure);
      ctx.barrier();
      if (ctx.rank() == 0) {
        release_cached_memory(Device::cpu());
        heap.push_back(static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd));
      }
      ctx.barrier();
    }
  });
  EXPECT_LT(heap.at(1) - heap.at(0), 200e3);
}

TEST(Verify, FailsForEachCorruptKernel) {
  if (test::under_mpirun()) GTEST_SKIP() << "it runs on threads";
  std::set<std::string> ops;
  for (const Kernel& kernel : reference_kernels()) ops.insert(kernel.op);
  ops.erase("checksum");  // Only `run` calls it.
  for (const std::string& op : ops) {
    const CorruptKernels corruption(op);
    // These have work only where a tensor is spread over ranks.
    const bool needs_peers = op == "combine" || op == "index_digits" || op.starts_with("arg");
    EXPECT_THAT(verify_on_threads(needs_peers ? 2 : 1, {.cases = 3000}, kFailure),
                EndsWith("FAILED\n"))
        << op;
  }
}

TEST(Verify, ShowsTheProgramAndTheFirstWrongIndex) {
  if (test::under_mpirun()) GTEST_SKIP() << "it runs on threads";
  std::optional<CorruptKernels> corruption("maximum");
  const std::string report = verify_on_threads(2, {}, kFailure);
  EXPECT_THAT(report,
              ContainsRegex("    t1 = .*maximum[a-z_]*\\(t[^\n]*\n[^\n]*element \\([0-9, ]*\\)"));
  // Shrunk, it has one step: the op, its operands and their views.
  EXPECT_THAT(report, ::testing::Not(HasSubstr("t8 = ")));
  const VerifyOptions again{.seed = seed_to_repeat(report), .cases = 1, .json = true};
  EXPECT_THAT(verify_on_threads(2, again, kFailure), HasSubstr("{\"verified\":false,"));
  corruption.reset();
  EXPECT_THAT(verify_on_threads(2, again, kSuccess), HasSubstr("{\"verified\":true,"));
}

TEST(Verify, FailsForOneFlippedBitInATransfer) {
  if (test::under_mpirun()) GTEST_SKIP() << "it runs on threads";
  const auto add_noise = [](std::unique_ptr<detail::Communicator> link) {
    return std::make_unique<NoisyLink>(std::move(link));
  };
  const std::string report = verify_on_threads(3, {.cases = 3000}, kFailure, add_noise);
  EXPECT_THAT(report, ContainsRegex("= reshard\\([^\n]*\nelement \\([0-9, ]*\\) "));
  const VerifyOptions again{.seed = seed_to_repeat(report), .cases = 1};
  EXPECT_THAT(verify_on_threads(3, again, kFailure, add_noise),
              EndsWith(report.substr(report.find("the case of seed"))));
  EXPECT_THAT(verify_on_threads(3, again, kSuccess), EndsWith("verified\n"));
}

}  // namespace
}  // namespace stridemesh::command
