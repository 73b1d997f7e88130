#pragma once

// How an op keeps its ranks in step. run_moves() and the control collectives do this themselves.
// See Note [Fingerprints] in dist/comm/fingerprint.h.

#include <cstdint>
#include <new>
#include <string_view>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/comm/fingerprint.h>
#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

Roster& roster_of(const ProcessMesh& mesh);

/// Covers the shape, the mesh and the cuts.
std::uint64_t digest_of(const Distribution& layout);

/// For an op that skips run_moves() where it finds that nothing has to move.
void count_local_op(std::string_view op, const ProcessMesh& mesh);

/// The ranks of `mesh`, of which this is one, check that they are in the same op.
void meet(std::string_view op, const ProcessMesh& mesh, Subject subject);

/// In a catch block, for an error of this rank alone in an op that communicates. Breaks the
/// context, so that no peer waits. An error of memory or of a device becomes CommError.
[[noreturn]] void abandon_op(std::string_view op, const Context& context);

/// Returns `work()`, which communicates and may run out of memory on some ranks only.
template <class Work>
auto among_peers(std::string_view op, const Context& context, const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    abandon_op(op, context);
  } catch (const DeviceError&) {
    abandon_op(op, context);
  }
}

}  // namespace stridemesh::detail
