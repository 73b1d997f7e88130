#pragma once

// How an op keeps its ranks in step. run_moves() and the control collectives do this themselves.
// See Note [Fingerprints] in dist/sync/fingerprint.h.

#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <string_view>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/sync/fingerprint.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

class HistoryCheck;

RankSet& rank_set_of(const ProcessMesh& mesh);

/// Covers the shape, the mesh and the shard boundaries.
std::uint64_t digest_of(const Distribution& layout);

/// The ranks of `mesh`, of which this is one, check that they are in the same op. The op keeps the
/// lock until its last message.
[[nodiscard]] std::unique_lock<std::recursive_mutex> check_same_op(std::string_view op,
                                                                   const ProcessMesh& mesh,
                                                                   OpDescription description);

/// For an op that mixes the ranks' data other than by a move: the ranks of x's mesh check that they
/// mean the same tensor. Other ranks may call it too.
void check_same_tensor(std::string_view op, const DistTensor& x);
/// The same for several tensors, among all ranks of the context.
void check_same_tensors(std::string_view op, const Context& context,
                        std::shared_ptr<HistoryCheck> check);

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
