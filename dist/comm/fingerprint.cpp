// See Note [Fingerprints] in fingerprint.h.

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/comm/control.h>
#include <stridemesh/dist/comm/fingerprint.h>
#include <stridemesh/dist/comm/supervisor.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kMismatch = "the ranks are not running the same op:";
constexpr std::size_t kMostRequestsShown = 6;

struct Fingerprint {
  std::uint64_t roster;
  std::uint64_t digest;
  std::uint64_t local_ops;
  std::int32_t ranks;
  bool differs;  // These three gather what the sender has heard.
  bool local_ops_differ;
  bool has_failed;
  std::array<char, 33> op;  // Ends in 0.
};
static_assert(sizeof(Fingerprint) == 64, "padding would travel uninitialised");

/// Ranks that asked for the same.
struct Faction {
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
std::size_t telling_line(const std::vector<Faction>& factions) {
  for (std::size_t k = 1; k < factions.front().lines.size(); ++k) {
    for (const Faction& faction : factions) {
      if (faction.line(k) != factions.front().line(k)) return k;
    }
  }
  return 1;
}

std::string mismatch_cause(const std::vector<Faction>& factions, std::size_t left_out) {
  const std::size_t k = telling_line(factions);
  std::string cause(kMismatch);
  for (const Faction& faction : factions) {
    cause += concat("\n  ", name_ranks(faction.ranks), " asked for ", faction.line(0),
                    faction.line(k).empty() ? "" : " ", faction.line(k));
    if (&faction != &factions.front() && faction.lines == factions.front().lines) {
      cause += ", but with other cuts, strides or order of ranks";
    }
  }
  return left_out == 0 ? cause : concat(cause, "\n  and there are ", left_out, " more requests");
}

}  // namespace

Meeting::Meeting(std::string_view op, Roster& roster, Subject subject)
    : op_(op), roster_(roster), turn_(roster.take_turn(op)), subject_(std::move(subject)) {
  std::size_t digest = std::hash<std::string_view>()(op);
  boost::hash_combine(digest, turn_.number);
  boost::hash_combine(digest, subject_.digest);
  digest_ = digest;
}

// A dissemination barrier. Each rank hears of every other through a chain of direct comparisons.
bool Meeting::hold(Supervisor& comm, bool has_failed) const {
  comm.check_usable(op_);
  if (!comm.checks_fingerprints()) return true;
  const int size = roster_.size();
  if (size == 1) return has_failed;
  const TraceScope span(TraceKind::message, "fingerprint");
  const Supervisor::Occasion occasion{op_, roster_.digest() + turn_.number, roster_.ranks()};
  Fingerprint own{roster_.digest(), digest_, turn_.local, size, false, false, has_failed, {}};
  op_.copy(own.op.data(), own.op.size() - 1);
  for (int distance = 1; distance < size; distance *= 2) {
    const int to = roster_.ranks()[(roster_.place() + distance) % size];
    const int from = roster_.ranks()[(roster_.place() + size - distance) % size];
    Fingerprint other{};
    comm.swap(occasion, {to, reinterpret_cast<const std::byte*>(&own), sizeof own},
              {from, reinterpret_cast<std::byte*>(&other), sizeof other});
    if (other.roster != own.roster) {
      // The two do not agree on who sends to whom, so they cannot even finish the meeting.
      other.op.back() = '\0';
      comm.give_up(op_, concat(kMismatch, "\n  rank ", comm.rank(), " asked for ", op_, " on ",
                               name_ranks(roster_.ranks()), "\n  rank ", from, " asked for ",
                               other.op.data(), " on another set of ", other.ranks, " ranks"));
    }
    own.differs = own.differs || other.differs || other.digest != own.digest;
    own.local_ops_differ =
        own.local_ops_differ || other.local_ops_differ || other.local_ops != own.local_ops;
    own.has_failed = own.has_failed || other.has_failed;
  }
  // A failed allocation counts as a local op, which is no matter if all are about to hear of it.
  if (own.differs || (own.local_ops_differ && !own.has_failed)) report_mismatch(comm);
  return own.has_failed;
}

std::string Meeting::request() const {
  return concat(op_, " (op ", turn_.number,
                turn_.local == 0 ? "" : concat(", after ", turn_.local, " that moved no data"),
                ")\n", subject_.describe ? subject_.describe() : "");
}

void Meeting::report_mismatch(Supervisor& comm) const {
  const std::vector<int>& ranks = roster_.ranks();
  const std::vector<std::string> digests =
      all_gather_unchecked(comm, op_, concat(digest_, " ", turn_.local), ranks);
  std::map<std::string_view, std::size_t> by_digest;
  std::vector<Faction> factions;
  for (std::size_t place = 0; place < ranks.size(); ++place) {
    const auto [entry, is_new] = by_digest.try_emplace(digests[place], factions.size());
    if (is_new) factions.push_back({{}, place, {}});
    factions[entry->second].ranks.push_back(ranks[place]);
  }
  factions.resize(std::min(factions.size(), kMostRequestsShown));

  const bool speaks = std::any_of(factions.begin(), factions.end(), [&](const Faction& faction) {
    return faction.ranks.front() == comm.rank();
  });
  const std::vector<std::string> requests =
      all_gather_unchecked(comm, op_, speaks ? request() : "", ranks);
  for (Faction& faction : factions) faction.lines = lines_of(requests[faction.speaker]);

  const std::string cause = mismatch_cause(factions, by_digest.size() - factions.size());
  comm.close(cause, ranks);
  fail<CommError>(op_, cause);
}

}  // namespace stridemesh::detail
