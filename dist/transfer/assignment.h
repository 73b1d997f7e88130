#pragma once

// Note [Planning a transfer]
//
// A sharded target with a sharded source is a move between layouts, which every rank plans alone
// (dist/plan). Where either side is blocks, the receiver plans: it covers what it wants with the
// nearest copies, and asks their holders for those boxes. So a rank's work grows with what it wants
// and sends, and with the size of the catalog, but not with what other ranks want.
//
// Names whose sources are tied in memory count as one. A rank that wants the same elements twice
// receives them once, and a target that a tied, later one will overwrite is left out.
//
// Where the blocks of several ranks of one host have an element in common, in one dtype, only the
// first of them takes it from another host. It is the relay of the others, which then fetch the
// element from its target. All of the host's ranks work out the same order.

#include <map>
#include <string>
#include <vector>

#include <stridemesh/dist/plan/hosts.h>
#include <stridemesh/dist/transfer/catalog.h>

namespace stridemesh::detail {

/// What is written where, before any memory is known. A slot is a part of one of this rank's
/// targets, or a buffer; slots are in the order of their targets.
struct Assignment {
  static constexpr int kNone = -1;

  struct Slot {
    int entry;      ///< Among this rank's targets, or kNone for a buffer.
    Bounds bounds;  ///< It has the entry's elements inside these.
  };

  /// All ranks have the same ones, but for the slot.
  struct LayoutMove {
    const Version* source;
    const Version* target;  ///< Null: the source is reduced into a buffer, for blocks to read.
    int slot = kNone;
  };

  /// A slot that this rank fills from a version, or else from one rank's block.
  struct Fetch {
    int slot;
    const Version* version;
    Holder block{};
    int rank = kNone;
    /// The target of a rank on this host, which stands in for the sources on other hosts.
    Holder relay{};
    int relay_rank = kNone;
  };

  struct Repeat {
    int slot;
    int from_slot;
    bool is_relayed = false;
  };

  bool has_checksums = false;  ///< Then all that travels to a target is a fetch.
  std::vector<Slot> slots;
  std::vector<LayoutMove> moves;
  std::vector<Fetch> fetches;
  std::vector<Repeat> repeats;
  std::vector<int> identities;  ///< Slots of a Partial target whose values another rank takes.
  std::vector<bool> is_read;    ///< For each of this rank's sources, whether it may be.

  std::map<std::string, std::int64_t> unwritten;  ///< Of this rank's targets.
  std::vector<std::string> unread;
};

/// It throws where check_scales() does, and with `strict` if nobody holds an element that this rank
/// wants.
Assignment make_assignment(std::string_view op, const Catalog& catalog, const Hosts& hosts,
                           int rank, bool strict, bool checksums,
                           const std::vector<const TransferEntry*>& targets);

/// The global indices of an entry's elements, within `bounds` if given.
Region region_of(const TransferEntry& target, const Bounds* bounds = nullptr);

/// 0 for `rank` itself, 1 on its host, and 2 elsewhere.
inline int distance_to(const Hosts& hosts, int rank, int other) {
  return other == rank ? 0 : (hosts.host_of(other) == hosts.host_of(rank) ? 1 : 2);
}

}  // namespace stridemesh::detail
