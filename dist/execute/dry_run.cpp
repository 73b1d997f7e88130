#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/dry_run.h>

namespace stridemesh::detail {
namespace {

class DetachedCommunicator final : public Communicator {
 public:
  DetachedCommunicator(int rank, int ranks, int ranks_per_host) : rank_(rank), hosts_(ranks) {
    for (int r = 0; r < ranks; ++r) hosts_[r] = r / ranks_per_host * ranks_per_host;
  }

  std::string name() const override { return "none"; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(hosts_.size()); }
  const std::vector<int>& hosts() const override { return hosts_; }

  std::unique_ptr<Request> start_exchange(std::string_view op, Device /*device*/,
                                          std::span<const Send> /*sends*/,
                                          std::span<const Receive> /*receives*/) override {
    fail<CommError>(op, "this context only plans: its other ranks do not exist");
  }

 private:
  int rank_;
  std::vector<int> hosts_;
};

}  // namespace

Context detached_context(int rank, int ranks, int ranks_per_host) {
  if (ranks < 1 || ranks_per_host < 1) {
    fail<ValueError>("plan", "the number of ranks, ", ranks, ", and of ranks per host, ",
                     ranks_per_host, ", must be positive");
  }
  return make_context(std::make_unique<DetachedCommunicator>(rank, ranks, ranks_per_host),
                      Device::cpu(), {});
}

DryRun::DryRun(int ranks, int ranks_per_host)
    : context_(detached_context(-1, ranks, ranks_per_host)) {
  context_.state().dry_run = std::make_unique<std::vector<Traffic>>();
}

const std::vector<Traffic>& DryRun::moves() const { return *context_.state().dry_run; }

}  // namespace stridemesh::detail
