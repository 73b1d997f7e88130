// See Note [Fingerprints] in fingerprint.h.

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>
#include <vector>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/sync/fingerprint.h>
#include <stridemesh/dist/sync/supervisor.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kMismatch = "the ranks are not running the same op:";
constexpr std::string_view kAdvice =
    "\nThe ranks of a mesh must pass the same tensors in the same order, with equal numbers and "
    "arrays, and make the same writes. Values that differ by rank go through from_local() or "
    "local().";
constexpr std::size_t kMostRequestsShown = 6;

struct Fingerprint {
  std::uint64_t rank_set;
  std::uint64_t digest;
  // The shares of the last `distance` ranks up to the sender, and of the last `ranks % distance`.
  Residue window;
  Residue remainder;
  std::int32_t ranks;
  bool differs;  // These two gather what the sender has heard.
  bool has_failed;
  std::array<char, 26> op;  // Ends in 0.
};
static_assert(sizeof(Fingerprint) == 64, "padding would travel uninitialised");

/// Ranks that asked for the same.
struct AgreeingRanks {
  std::vector<int> ranks;
  std::size_t speaker;             // The place of the first.
  std::vector<std::string> lines;  // The op, and then its tensors.

  std::string line(std::size_t k) const { return k < lines.size() ? lines[k] : ""; }
};

std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string& line = lines.emplace_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return lines;
}

/// Of many tensors, only the first that differs is shown.
std::size_t telling_line(const std::vector<AgreeingRanks>& groups) {
  for (std::size_t k = 1; k < groups.front().lines.size(); ++k) {
    for (const AgreeingRanks& group : groups) {
      if (group.line(k) != groups.front().line(k)) return k;
    }
  }
  return 1;
}

std::string mismatch_cause(const std::vector<AgreeingRanks>& groups, std::size_t left_out) {
  const std::size_t k = telling_line(groups);
  std::string cause(kMismatch);
  for (const AgreeingRanks& group : groups) {
    cause += concat("\n  ", name_ranks(group.ranks), " asked for ", group.line(0),
                    group.line(k).empty() ? "" : " ", group.line(k));
    if (&group != &groups.front() && group.lines == groups.front().lines) {
      cause += ", but with other shard boundaries, strides or order of ranks";
    }
  }
  return left_out == 0 ? cause : concat(cause, "\n  and there are ", left_out, " more requests");
}

}  // namespace

MismatchCheck::MismatchCheck(std::string_view op, RankSet& rank_set, OpDescription description)
    : op_(op),
      rank_set_(rank_set),
      turn_(rank_set.take_turn()),
      description_(std::move(description)) {
  std::size_t digest = std::hash<std::string_view>()(op);
  boost::hash_combine(digest, turn_);
  boost::hash_combine(digest, description_.digest);
  digest_ = digest;
}

// A dissemination barrier. Each rank hears of every other through a chain of direct comparisons.
bool MismatchCheck::hold(Supervisor& comm, bool has_failed) const {
  comm.check_usable(op_);
  if (!comm.checks_fingerprints()) return true;
  const int size = rank_set_.size();
  if (size == 1) return has_failed;
  const TraceScope span(TraceKind::message, "fingerprint");
  const Supervisor::CheckInProgress check{op_, rank_set_.digest() + turn_, rank_set_.ranks()};
  const Residue share = description_.operands ? description_.operands->share() : Residue();
  Fingerprint own{rank_set_.digest(), digest_, share, {}, size, false, has_failed, {}};
  op_.copy(own.op.data(), own.op.size() - 1);
  for (int distance = 1; distance < size; distance *= 2) {
    const int to = rank_set_.ranks()[(rank_set_.place() + distance) % size];
    const int from = rank_set_.ranks()[(rank_set_.place() + size - distance) % size];
    Fingerprint other{};
    comm.swap(check, {to, reinterpret_cast<const std::byte*>(&own), sizeof own},
              {from, reinterpret_cast<std::byte*>(&other), sizeof other});
    if (other.rank_set != own.rank_set) {
      // The two do not agree on who sends to whom, so they cannot even finish the check.
      other.op.back() = '\0';
      comm.give_up(op_, concat(kMismatch, "\n  rank ", comm.rank(), " asked for ", op_, " on ",
                               name_ranks(rank_set_.ranks()), "\n  rank ", from, " asked for ",
                               other.op.data(), " on another set of ", other.ranks, " ranks"));
    }
    own.differs = own.differs || other.differs || other.digest != own.digest;
    if ((size & distance) != 0) own.remainder = own.window + other.remainder;
    own.window += other.window;
    own.has_failed = own.has_failed || other.has_failed;
  }
  const Residue sum = std::has_single_bit(static_cast<unsigned>(size)) ? own.window : own.remainder;
  if (own.differs || sum) report_mismatch(comm, !own.differs);
  return own.has_failed;
}

std::string MismatchCheck::other_requests(const OperandCheck::AllGather& all_gather) const {
  const std::vector<int>& ranks = rank_set_.ranks();
  const std::vector<std::string> digests = all_gather(concat(digest_));
  std::map<std::string_view, std::size_t> by_digest;
  std::vector<AgreeingRanks> groups;
  for (std::size_t place = 0; place < ranks.size(); ++place) {
    const auto [entry, is_new] = by_digest.try_emplace(digests[place], groups.size());
    if (is_new) groups.push_back({{}, place, {}});
    groups[entry->second].ranks.push_back(ranks[place]);
  }
  groups.resize(std::min(groups.size(), kMostRequestsShown));

  const bool speaks = std::any_of(groups.begin(), groups.end(), [&](const AgreeingRanks& group) {
    return group.ranks.front() == ranks[rank_set_.place()];
  });
  const std::vector<std::string> requests =
      all_gather(speaks ? concat(op_, " (op ", turn_, ")\n",
                                 description_.describe ? description_.describe() : "")
                        : "");
  for (AgreeingRanks& group : groups) group.lines = lines_of(requests[group.speaker]);
  return mismatch_cause(groups, by_digest.size() - groups.size());
}

void MismatchCheck::report_mismatch(Supervisor& comm, bool is_same_op) const {
  const std::vector<int>& ranks = rank_set_.ranks();
  const auto all_gather = [&](std::string_view mine) {
    return all_gather_unchecked(comm, op_, mine, ranks);
  };
  std::string cause =
      is_same_op ? description_.operands->explain(all_gather, ranks) : other_requests(all_gather);
  if (cause.empty()) return;
  const std::vector<std::string> thrown = all_gather(comm.kernel_error());
  const auto first = std::find_if(thrown.begin(), thrown.end(),
                                  [](const std::string& text) { return !text.empty(); });
  if (first != thrown.end()) cause += concat("\n  earlier, ", *first);
  if (is_same_op) cause += kAdvice;
  comm.close(cause, ranks);
  fail<CommError>(op_, cause);
}

}  // namespace stridemesh::detail
