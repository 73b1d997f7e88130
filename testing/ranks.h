#pragma once

/// @file
/// Runs one test source on threads and on processes. Started as `my_tests`, its ranks are threads,
/// and as `stridemesh launch -n 4 my_tests` they are processes. It takes `--device=cuda`, and on
/// processes `--comm=nccl`.

#include <filesystem>
#include <functional>

#include <stridemesh/launch/run_threads.h>

namespace stridemesh::test {

/// Calls `body` on `ranks` ranks, with a new context, and returns once all have finished. Failures
/// are tagged by rank, and an exception that leaves `body` is one. Check inside `body`, since ranks
/// may not share memory, and set traces there too, since they do not cross threads. `--device`
/// replaces the CPU as the device.
///
/// Under mpirun every rank of the job makes the same calls, and the first `ranks` of them run
/// `body`. None does if the job is too small, or if `options` has made-up hosts; a test in which no
/// body ran is reported as skipped. A rank that fails or skips stops the others' waits for it.
void on_ranks(int ranks, const std::function<void(const Context&)>& body,
              ThreadOptions options = {});

/// The most ranks that on_ranks() should be asked for: 8 on threads, or else the job's size.
int ranks_available();

/// Whether ranks are processes.
bool under_mpirun();

/// A folder for the current test, the same on every rank. It is empty at first. It lies in
/// rank 0's TMPDIR, which a job on several hosts must point at a shared file system.
std::filesystem::path scratch_folder();

/// The kit's main(), for a program that has its own. It returns the same exit code on every rank.
/// With `custom_device`, which installs a back end and returns its device, `--device=custom` works.
int run_tests(int argc, char** argv, const std::function<Device()>& custom_device = {});

}  // namespace stridemesh::test
