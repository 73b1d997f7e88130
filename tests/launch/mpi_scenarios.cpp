// Whole MPI jobs that end well or badly, for mpi_job_test.py and joining_test.py.

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <iostream>
#include <map>
#include <optional>
#include <thread>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/transport/mpi_communicator.h>
#include <stridemesh/dist/transport/mpi_world.h>
#include <stridemesh/launch/mpi_init.h>
#include <stridemesh/stridemesh.h>

#include "support/test_device.h"

// By default AddressSanitizer ends a process that asks for too much memory, as a case here does.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;

Context join() { return init({.device = DeviceChoice::cpu}); }

/// The timeout holds only for ops, since the start may take long on a busy machine.
Context join_impatiently(const ContextOptions& options = {}) {
  init({.device = DeviceChoice::cpu, .context = {.timeout = 10min}});
  return detail::make_context(detail::make_mpi_world_communicator(10min), Device::cpu(), options);
}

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

void rank_is_late() {
  const Context ctx = join_impatiently();
  MPI_Barrier(MPI_COMM_WORLD);
  if (ctx.rank() == 1) std::this_thread::sleep_for(1h);
  ctx.barrier();
}

void say(const std::exception& error) {
  std::cout << detail::concat(error.what(), "\n") << std::flush;
}

/// Rank 1 differs in `step`. Every rank catches the error, and the program goes on to a good end.
void caught(void (*step)(const ProcessMesh&, bool differs)) {
  // Handlers run in reverse, so this one comes after the library's.
  std::atexit([] {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) std::cout << "finalized\n";
  });
  const Context ctx = join();
  const ProcessMesh mesh(ctx, {ctx.world_size()});
  try {
    step(mesh, ctx.rank() == 1);
  } catch (const CommError& error) {
    say(error);
  }
  try {
    ctx.barrier();
  } catch (const CommError& error) {
    require(std::string_view(error.what()).starts_with("[barrier] the context has failed earlier"),
            "a refusal");
    return join().barrier();
  }
  require(false, "a broken context");
}

DistTensor matrix(const ProcessMesh& mesh, const Placement& placement = Shard(0),
                  DType dtype = DType::float16, std::int64_t rows = 6) {
  return zeros({rows, 6}, mesh, {placement}, dtype);
}

void another_op(const ProcessMesh& mesh, bool differs) {
  differs ? mesh.context().barrier() : void(gather(matrix(mesh)));
}

void another_shape(const ProcessMesh& mesh, bool differs) {
  reshard_async(matrix(mesh, Shard(0), DType::float16, differs ? 9 : 6), {Shard(1)}).wait();
}

void another_dtype(const ProcessMesh& mesh, bool differs) {
  gather(matrix(mesh, Partial(), differs ? DType::bfloat16 : DType::float16));
}

void another_layout(const ProcessMesh& mesh, bool differs) {
  gather(matrix(mesh, Shard(differs ? 1 : 0)));
}

void layout_that_needs_no_peer(const ProcessMesh& mesh, bool differs) {
  gather(differs ? matrix(mesh, Replicate()) : matrix(mesh));
  gather(matrix(mesh) + 1);
}

void another_mesh() {
  const Context ctx = join();
  gather(matrix(ctx.rank() == 0 ? ProcessMesh(ctx, {2}, {}, std::vector{0, 1})
                                : ProcessMesh(ctx, {3})));
}

/// Each rank says what it was told, and none leaves before the late one has.
void late_rank_comes_after_all() {
  const Context ctx = join_impatiently({.timeout = 3s});
  MPI_Barrier(MPI_COMM_WORLD);
  if (ctx.rank() == 1) MPI_Barrier(MPI_COMM_WORLD);
  try {
    gather(matrix(ProcessMesh(ctx, {ctx.world_size()})));
  } catch (const CommError& error) {
    say(error);
  }
  if (ctx.rank() != 1) MPI_Barrier(MPI_COMM_WORLD);
  MPI_Barrier(MPI_COMM_WORLD);
}

void out_of_memory() {
  const ProcessMesh mesh(join(), {2});
  const std::int64_t too_many = std::int64_t{1} << 58;
  reshard(expand(zeros({1}, mesh, {Shard(0)}, DType::uint8), {too_many}),
          {Shard(0, {1, too_many - 1})});
}

void exit_while_nobody_waits() {
  if (join().rank() == 1) std::exit(7);
  std::this_thread::sleep_for(1h);
}

void interrupted_wait() {
  const Context ctx = join();
  if (ctx.rank() == 1) std::this_thread::sleep_for(1h);
  detail::set_interrupt_check([] { throw std::logic_error("the user's interrupt"); });
  ctx.barrier();
}

void host_finalizes_early() {
  MPI_Init(nullptr, nullptr);
  barrier_with([] { MPI_Finalize(); });
}

/// An op with messages, one in the background, and both hidden copies.
void traced_ops() {
  const ProcessMesh mesh(join(), {2});
  const DistTensor x = matrix(mesh);
  gather(x);
  reshard_async(x, {Shard(1)}).wait();
  const DistTensor strided = transpose(x);
  write_back(strided, prepare_data(strided, {.access = Access::in_out, .contiguous = true}));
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

void say_size(const Context& ctx) { std::printf("%d of %d\n", ctx.rank(), ctx.world_size()); }

void use_caller_owned_world() {
  MPI_Init(nullptr, nullptr);
  say_size(init_from_mpi(MPI_COMM_WORLD));
}

void use_another_thread() {
  MPI_Init(nullptr, nullptr);
  const Context ctx = join();
  std::async(std::launch::async, [&] { ctx.barrier(); }).get();
}

void start_a_child() {
  const Context ctx = join();
  require(std::system(std::getenv("CHILD")) == 0, "the child to succeed");
  ctx.barrier();
}

/// One half makes its context while the other waits, so no call may involve the whole job.
void devices_of_two_halves() {
  test_device();
  const int rank = join().rank();
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &half);
  if (rank >= 2) MPI_Barrier(MPI_COMM_WORLD);
  const auto take = [&](std::optional<int> index) {
    return init_from_mpi(half, {.device = DeviceChoice::custom, .device_index = index})
        .device()
        .index;
  };
  const int usual = take(std::nullopt);
  std::printf("rank %d takes %d, or %d\n", rank, usual, take(7 - rank));
  if (rank < 2) MPI_Barrier(MPI_COMM_WORLD);
  try {
    take(rank % 2 == 0 ? 0 : kTestDeviceCount);
    require(false, "a refusal on both ranks");
  } catch (const DeviceError& error) {
    require(std::string_view(error.what()).ends_with(":8; this rank sees 8"), error.what());
  }
}

void one_process_never_starts_mpi() {
  if (std::filesystem::create_directory("first")) std::this_thread::sleep_for(1h);
  join();
}

void one_rank_never_makes_a_context() {
  if (join().rank() == 1) std::this_thread::sleep_for(1h);
  init({.device = DeviceChoice::cpu, .context = {.timeout = 500ms}});
}

constexpr std::size_t kPast2GiB = (std::size_t{1} << 31) + 16;

const std::map<std::string_view, void (*)()> kScenarios{
    {"throws", [] { barrier_with([] { throw std::logic_error("the cause"); }); }},
    {"returns", [] { barrier_with([] {}); }},
    {"killed", [] { barrier_with([] { std::raise(SIGKILL); }); }},
    {"late", rank_is_late},
    {"exits", [] { barrier_with([] { std::exit(7); }); }},
    {"exits_unseen", exit_while_nobody_waits},
    {"comes_after_all", late_rank_comes_after_all},
    {"memory", out_of_memory},
    {"interrupted", interrupted_wait},
    {"op", [] { caught(another_op); }},
    {"shape", [] { caught(another_shape); }},
    {"dtype", [] { caught(another_dtype); }},
    {"layout", [] { caught(another_layout); }},
    {"local", [] { caught(layout_that_needs_no_peer); }},
    {"own_status", [] { caught(another_op), std::exit(42); }},
    {"mesh", another_mesh},
    {"guest_leaves", host_finalizes_early},
    {"traced", traced_ops},
    {"short", [] { transfer(join().state().comm(), 4, 8); }},
    {"long", [] { transfer(join().state().comm(), 8, 4); }},
    {"huge", [] { transfer(join().state().comm(), kPast2GiB, kPast2GiB); }},
    {"apart", ranks_finish_far_apart},
    {"chunks", chunked_messages},
    {"guest", guest_of_a_host_program},
    {"static", context_outlives_main},
    {"size", [] { say_size(join()); }},
    {"alone", [] { say_size(init({.device = DeviceChoice::cpu, .alone = true})); }},
    {"caller_owned_world", use_caller_owned_world},
    {"wrong_thread", use_another_thread},
    {"parent", start_a_child},
    {"devices", devices_of_two_halves},
    {"never_starts", one_process_never_starts_mpi},
    {"never_comes", one_rank_never_makes_a_context},
    {"left_before", [] { join().rank() == 1 ? void() : void(join()); }},
};

}  // namespace
}  // namespace stridemesh::test

int main(int /*argc*/, char** argv) {
  // A file for each process, since mpirun mixes their output. Its name lets the test see that the
  // process has gone.
  const std::string output = stridemesh::detail::concat(getpid(), ".out");
  if (std::freopen(output.c_str(), "w", stdout) == nullptr) return 1;
  try {
    stridemesh::test::kScenarios.at(argv[1])();
  } catch (const stridemesh::CommError& error) {
    std::cerr << stridemesh::detail::concat(error.what(), "\n");
    return 3;
  }
}
