// Whole MPI jobs that end well or badly, for mpi_job_test.py.

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>
#include <map>
#include <optional>
#include <thread>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/comm/mpi_communicator.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/launch/mpi_init.h>

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;

Context join() { return init({.device = DeviceChoice::cpu}); }

void require(bool condition, std::string_view what) {
  if (!condition) detail::fail<Error>("scenario", "expected ", what);
}

/// Rank 0 sends a pattern, and rank 1 checks it.
void transfer(detail::Communicator& comm, std::size_t sent, std::size_t expected) {
  const auto pattern = [at = std::size_t{0}]() mutable {
    return static_cast<std::byte>(at++ % 251);
  };
  std::vector<std::byte> bytes(comm.rank() == 0 ? sent : expected);
  if (comm.rank() == 0) {
    std::generate(bytes.begin(), bytes.end(), pattern);
    comm.start_exchange("probe", {}, std::array{detail::Send{1, bytes.data(), sent}}, {})->wait();
  } else if (comm.rank() == 1) {
    const std::array receives{detail::Receive{0, bytes.data(), expected}};
    comm.start_exchange("probe", {}, {}, receives)->wait();
    auto next = pattern;
    require(std::all_of(bytes.begin(), bytes.end(), [&](std::byte byte) { return byte == next(); }),
            "the pattern");
  }
}

/// Rank 1 does `trouble` in place of the barrier in which the others wait.
void barrier_with(void (*trouble)()) {
  const Context ctx = join();
  ctx.rank() == 1 ? trouble() : ctx.barrier();
}

void ranks_finish_far_apart() {
  const Context ctx = join();
  // Long enough for the others to ask to hear when this rank leaves.
  if (ctx.rank() == 0) std::this_thread::sleep_for(700ms);
  ctx.barrier();
  if (ctx.rank() == 1) std::this_thread::sleep_for(1200ms);
  if (ctx.rank() == 0) return;
  std::byte byte{};
  const std::array sends{detail::Send{3 - ctx.rank(), &byte, 1}};
  std::byte answer{};
  const std::array receives{detail::Receive{3 - ctx.rank(), &answer, 1}};
  ctx.state().comm().start_exchange("probe", {}, sends, receives)->wait();
}

void chunked_messages() {
  const Context ctx = join();
  const auto comm = detail::make_mpi_communicator(MPI_COMM_WORLD, 60s, /*chunk_bytes=*/1000);
  for (const std::size_t bytes : {999, 1000, 1001, 12345}) transfer(*comm, bytes, bytes);
}

void guest_of_a_host_program() {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  MPI_Request own_receive = MPI_REQUEST_NULL;
  MPI_Irecv(nullptr, 0, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &own_receive);

  const Context ctx = init_from_mpi(half, {.device = DeviceChoice::cpu});
  require(ctx.rank() == rank / 2 && ctx.world_size() == 2, "the ranks of the given communicator");
  require(!ctx.state().comm().allows_background_thread(), "no second thread after MPI_Init");
  transfer(ctx.state().comm(), 100, 100);
  int matched = 0;
  MPI_Test(&own_receive, &matched, MPI_STATUS_IGNORE);
  require(matched == 0, "the program's own receive to be left alone");
  MPI_Cancel(&own_receive);
  MPI_Wait(&own_receive, MPI_STATUS_IGNORE);
  MPI_Comm_free(&half);
  ctx.barrier();
  join().barrier();

  MPI_Finalize();
  try {
    ctx.barrier();
  } catch (const CommError& error) {
    std::cout << detail::concat(error.what(), "\n");
  }
}

void context_outlives_main() {
  static std::optional<Context> kept;  // Destroyed after the finalizer that join() registers.
  kept = join();
  require(kept->state().comm().allows_background_thread(), "a second thread to be allowed");
  kept->barrier();
}

constexpr std::size_t kPast2GiB = (std::size_t{1} << 31) + 16;

const std::map<std::string_view, void (*)()> kScenarios{
    {"throws", [] { barrier_with([] { throw std::logic_error("the cause"); }); }},
    {"returns", [] { barrier_with([] {}); }},
    {"killed", [] { barrier_with([] { std::raise(SIGKILL); }); }},
    {"late", [] { barrier_with([] { std::this_thread::sleep_for(1h); }); }},
    {"short", [] { transfer(join().state().comm(), 4, 8); }},
    {"long", [] { transfer(join().state().comm(), 8, 4); }},
    {"huge", [] { transfer(join().state().comm(), kPast2GiB, kPast2GiB); }},
    {"apart", ranks_finish_far_apart},
    {"chunks", chunked_messages},
    {"guest", guest_of_a_host_program},
    {"static", context_outlives_main},
};

}  // namespace
}  // namespace stridemesh::test

int main(int /*argc*/, char** argv) {
  try {
    stridemesh::test::kScenarios.at(argv[1])();
  } catch (const stridemesh::CommError& error) {
    std::cerr << stridemesh::detail::concat(error.what(), "\n");
    return 3;
  }
}
