#include <algorithm>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/sync/fingerprint.h>
#include <stridemesh/dist/sync/supervisor.h>

namespace stridemesh::detail {
namespace {

Supervisor::Lock lock_if_supervised(Communicator& comm, std::string_view op) {
  auto* const supervisor = dynamic_cast<Supervisor*>(&comm);
  return supervisor != nullptr ? supervisor->lock_for(op) : Supervisor::Lock();
}

/// Checks that all are in the same `step` of the op. Returns false if it is known that no rank
/// `has_failed`.
bool check_for(Communicator& comm, std::string_view op, std::span<const int> ranks,
               std::string_view step, bool has_failed = false) {
  auto* const supervisor = dynamic_cast<Supervisor*>(&comm);
  if (supervisor == nullptr) return true;
  RankSet& rank_set = supervisor->rank_sets().of(ranks);
  if (rank_set.place() < 0) return true;  // The ring refuses this rank.
  std::size_t digest = std::hash<std::string_view>()(step);
  if (!std::is_sorted(ranks.begin(), ranks.end())) {
    boost::hash_range(digest, ranks.begin(), ranks.end());
  }
  const auto describe = [&] { return std::string(step); };
  return MismatchCheck(op, rank_set, {digest, describe}).hold(*supervisor, has_failed);
}

}  // namespace

std::vector<std::string> all_gather_bytes(Communicator& comm, std::string_view op,
                                          std::string_view mine, std::span<const int> ranks) {
  const Supervisor::Lock lock = lock_if_supervised(comm, op);
  check_for(comm, op, ranks, "to share metadata");
  return all_gather_unchecked(comm, op, mine, ranks);
}

std::string broadcast_bytes(Communicator& comm, std::string_view op, int root,
                            std::string_view bytes, std::span<const int> ranks) {
  const Supervisor::Lock lock = lock_if_supervised(comm, op);
  check_for(comm, op, ranks, concat("to hear from rank ", root));
  return broadcast_unchecked(comm, op, root, bytes, ranks);
}

// Where ranks compare fingerprints, that alone tells them that none has failed.
void agree(Communicator& comm, std::string_view op, const std::function<void()>& work,
           std::span<const int> ranks) {
  const std::string failure = failure_of(op, work);
  const Supervisor::Lock lock = lock_if_supervised(comm, op);
  if (check_for(comm, op, ranks, "", !failure.empty()))
    throw_first_failure(comm, op, failure, ranks);
}

}  // namespace stridemesh::detail
