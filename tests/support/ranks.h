#pragma once

// Runs one test source on threads and under mpirun:
//
//   TEST(Barrier, Returns) {
//     on_ranks(3, [](const Context& ctx) { ctx.barrier(); });
//   }
//
//   dist_tests [--device=cuda]                                      ranks are threads
//   stridemesh launch -n 4 dist_tests --comm=mpi|nccl [--device=cuda]    ranks are processes

#include <filesystem>
#include <functional>

#include <stridemesh/launch/run_threads.h>

namespace stridemesh::test {

/// Calls `body` on `ranks` ranks, with a new context, and returns once all are through. Failures
/// are tagged by rank. Check inside `body`, since ranks may not share memory, and set traces there
/// too, since they do not cross threads. --device=cuda replaces the CPU as the device.
///
/// Under mpirun every rank of the job makes the same calls, and the first `ranks` of them run
/// `body`. None does if the job is too small, or if `options` has made-up hosts.
void on_ranks(int ranks, const std::function<void(const Context&)>& body,
              ThreadOptions options = {});

/// The most ranks that on_ranks() should be asked for: 8 on threads, or else the job's size.
int ranks_available();

/// Whether ranks are processes.
bool under_mpirun();

/// A folder for the current test, the same on every rank. It is empty at first.
std::filesystem::path scratch_folder();

}  // namespace stridemesh::test
