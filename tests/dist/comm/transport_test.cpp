// A program's own transport, written from the public header alone.

#include <algorithm>
#include <condition_variable>
#include <latch>
#include <map>
#include <mutex>
#include <thread>

#include <gtest/gtest.h>

#include <stridemesh/stridemesh.h>

#include "support/refusals.h"

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;

/// The messages between threads, by sender and receiver, in the order in which they were sent.
struct Queues {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::vector<std::vector<std::byte>>> sent;
  std::string failure;
  int broken_rank = -1;
};

class QueueTransport final : public Transport {
 public:
  QueueTransport(Queues& queues, int rank, int size) : queues_(queues), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string name() const override { return "queues"; }
  std::string host() const override { return rank_ < 2 ? "left" : "right"; }

  std::unique_ptr<Exchange> start(std::span<const Send> sends,
                                  std::span<const Receive> receives) override {
    const std::lock_guard lock(queues_.mutex);
    if (queues_.broken_rank == rank_) throw std::runtime_error("the cable is out");
    for (const Send& send : sends) {
      queues_.sent[{rank_, send.peer}].emplace_back(send.data, send.data + send.bytes);
    }
    queues_.changed.notify_all();
    auto exchange = std::make_unique<Pending>(queues_, rank_);
    for (const Receive& receive : receives)
      exchange->wanted.emplace_back(receive, taken_[receive.peer]++);
    return exchange;
  }

  void abort(const std::string& cause) noexcept override {
    const std::lock_guard lock(queues_.mutex);
    if (queues_.failure.empty()) queues_.failure = cause;
    queues_.changed.notify_all();
  }

 private:
  struct Pending final : Exchange {
    Pending(Queues& shared, int own_rank) : queues(shared), rank(own_rank) {}

    bool wait_for(std::chrono::duration<double> limit) override {
      std::unique_lock lock(queues.mutex);
      const auto have_come = [&] {
        return std::all_of(wanted.begin(), wanted.end(), [&](const auto& entry) {
          return entry.second < queues.sent[{entry.first.peer, rank}].size();
        });
      };
      queues.changed.wait_for(lock, limit, [&] { return have_come() || !queues.failure.empty(); });
      if (!have_come() && !queues.failure.empty()) throw std::runtime_error(queues.failure);
      if (!have_come()) return false;
      for (const auto& [receive, place] : wanted) {
        const std::vector<std::byte>& bytes = queues.sent[{receive.peer, rank}][place];
        EXPECT_EQ(bytes.size(), receive.bytes);
        std::copy_n(bytes.begin(), std::min(bytes.size(), receive.bytes), receive.data);
      }
      return true;
    }

    Queues& queues;
    int rank;
    std::vector<std::pair<Receive, std::size_t>> wanted;
  };

  Queues& queues_;
  int rank_;
  int size_;
  std::map<int, std::size_t> taken_;
};

template <class Body>
void on_queues(Queues& queues, int ranks, const Body& body,
               std::chrono::duration<double> timeout = 60s) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const InitOptions options{.device = DeviceChoice::cpu,
                                .context = {.timeout = timeout, .staging_bytes = 256}};
      EXPECT_NO_THROW(body(
          init_from_transport(std::make_unique<QueueTransport>(queues, rank, ranks), options)));
    });
  }
}

TEST(Transport, CarriesReshardsAndReductions) {
  Queues queues;
  on_queues(queues, 3, [](const Context& ctx) {
    EXPECT_EQ(ctx.comm_name(), "queues");
    const DenseTensor values = reshape(arange(600), {20, 30});
    const DistTensor x = distribute(values, ProcessMesh(ctx, {3}), {Shard(0)});
    const DistTensor y = reshard_async(flip(x, {0}), {Shard(1)}).wait();
    // Rank 2 is alone on its host.
    EXPECT_GT(ctx.stats().bytes_sent_off_host, 0);
    EXPECT_EQ(ctx.stats().bytes_sent_off_host == ctx.stats().bytes_sent, ctx.rank() == 2);
    EXPECT_EQ(to_vector<int>(gather(y)), to_vector<int>(flip(values, {0})));
    EXPECT_EQ(item(sum(y))->to<int>(), 599 * 300);
  });
}

TEST(Transport, ItsExceptionIsACommErrorOnEveryRank) {
  Queues queues;
  std::latch started(3);
  on_queues(queues, 3, [&](const Context& ctx) {
    started.arrive_and_wait();
    if (ctx.rank() == 1) {
      const std::lock_guard lock(queues.mutex);
      queues.broken_rank = 1;
    }
    EXPECT_REFUSED(CommError, "'queues' failed on rank 1: the cable is out", ctx.barrier());
    EXPECT_REFUSED(CommError, "failed earlier", ctx.barrier());
  });
}

TEST(Transport, TheContextAddsTimeoutsAndMismatchChecks) {
  Queues silent;
  const auto wait_alone = [](const Context& ctx) {
    if (ctx.rank() == 1) return;
    EXPECT_REFUSED(CommError, "of waiting for rank 1", ctx.barrier());
  };
  on_queues(silent, 2, wait_alone, 2s);

  Queues queues;
  on_queues(queues, 2, [](const Context& ctx) {
    const DistTensor x = zeros({4 + ctx.rank()}, ProcessMesh(ctx, {2}), {Shard(0)});
    EXPECT_REFUSED(CommError, "not running the same op", gather(x));
  });
}

TEST(Transport, ABadOneIsRefused) {
  Queues queues;
  EXPECT_REFUSED(ValueError, "is null", init_from_transport(nullptr));
  EXPECT_REFUSED(ValueError, "rank 2 of 2",
                 init_from_transport(std::make_unique<QueueTransport>(queues, 2, 2)));
}

}  // namespace
}  // namespace stridemesh::test
