#include "dist/comm/ucx_ranks.h"

#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include <stridemesh/dist/transport/thread_communicator.h>
#include <stridemesh/dist/transport/ucx_communicator.h>

#include "support/ranks.h"

namespace stridemesh::test {

bool can_test_ucx() {
#ifdef STRIDEMESH_TESTS_UCX
  return !under_mpirun();
#else
  return false;
#endif
}

void on_ucx_ranks(int ranks,
                  const std::function<void(std::unique_ptr<detail::Communicator>&)>& body,
                  double timeout) {
  std::vector<std::string> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = std::to_string(rank);
  const detail::ThreadGroup group(hosts, detail::Seconds(timeout));
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      try {
        auto bootstrap = group.communicator(rank);
        const detail::Communicator* const before = bootstrap.get();
        auto comm = detail::over_ucx(std::move(bootstrap), detail::Seconds(timeout), "lo");
        ASSERT_NE(comm.get(), before) << "it fell back";
        body(comm);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

}  // namespace stridemesh::test
