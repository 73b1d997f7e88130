#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/dry_run.h>

namespace stridemesh::detail {
namespace {

class DetachedCommunicator final : public Communicator {
 public:
  using Communicator::Communicator;

  std::unique_ptr<Request> start_exchange(std::string_view op, Device /*device*/,
                                          std::span<const Send> /*sends*/,
                                          std::span<const Receive> /*receives*/) override {
    fail<CommError>(op, "this context only plans: its other ranks do not exist");
  }
};

}  // namespace

Context detached_context(int rank, int ranks, int ranks_per_host) {
  if (ranks < 1 || ranks_per_host < 1) {
    fail<ValueError>("plan", "the number of ranks, ", ranks, ", and of ranks per host, ",
                     ranks_per_host, ", must be positive");
  }
  Endpoint endpoint{"none", rank, std::vector<int>(ranks)};
  for (int r = 0; r < ranks; ++r) endpoint.hosts[r] = r / ranks_per_host * ranks_per_host;
  return make_context(std::make_unique<DetachedCommunicator>(std::move(endpoint)), Device::cpu(),
                      {});
}

DryRun::DryRun(int ranks, int ranks_per_host)
    : context_(detached_context(-1, ranks, ranks_per_host)) {
  context_.state().dry_run = std::make_unique<std::vector<Traffic>>();
}

const std::vector<Traffic>& DryRun::moves() const { return *context_.state().dry_run; }

}  // namespace stridemesh::detail
