#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include <stridemesh/dist/plan/hosts.h>
#include <stridemesh/dist/plan/move_spec.h>

namespace stridemesh::detail {

/// Decides who sends what to whom, from metadata alone, so that both ends agree with no handshake.
/// One rank's plan and the tally over all ranks both ask it.
class Router {
  /// The ranks of one host, by what they hold and by what they want.
  struct HostRanks {
    std::unordered_map<int, std::vector<int>> by_source_block;
    std::unordered_map<int, std::vector<int>> by_group;
  };

 public:
  /// A rank of the target mesh. Its group is the replicas that end up with the same values, named
  /// by the first one's position.
  struct Receiver {
    int rank;
    int group;
    int source_block;    ///< -1 outside the source mesh.
    int replica_offset;  ///< Which replica of a source block it reads.
    const HostRanks* host = nullptr;
    const std::vector<int>* group_on_host = nullptr;
  };

  /// One source block's elements on their way to one group.
  struct Delivery {
    int source_block;
    int group;
    /// For a Partial source: each of these reduces one share, then passes it to the group.
    std::vector<Receiver> reducers{};
    int turn = 0;  ///< Rotates the work of forwarding through a host's ranks.

    int shares() const { return reducers.empty() ? 1 : static_cast<int>(reducers.size()); }
    Range share(int index, std::int64_t size) const;
  };

  struct Hop {
    int from;
    Phase phase;
  };

  Router(const MoveSpec& spec, const Hosts& hosts);

  bool reduces() const { return partial_values() > 1; }
  int partial_values() const { return partial_values_; }
  /// Source axes that are reduced, that stay Partial, and target axes that become Partial.
  const Axes& reduced_axes() const { return reduced_; }
  const Axes& kept_axes() const { return kept_; }
  const Axes& new_partial_axes() const { return new_partial_; }
  int group_size() const { return target_replicas_.count(target_); }

  int source_block_at(int position) const;
  int target_block_at(int position) const;

  Receiver receiver_at(int position);
  std::vector<Receiver> members_of(int group);

  /// Where the target becomes Partial, one group takes each element: if possible, one that has it.
  int group_for(int source_block, int target_block) const;

  /// `members` is members_of(group); only a Partial source needs it.
  Delivery delivery(int source_block, int group, std::span<const Receiver> members) const;

  /// Who sends the partial value of that number to `reducer`. It may be the reducer itself.
  int partial_value_sender(const Delivery& delivery, const Receiver& reducer,
                           int partial_value) const {
    return source_.ranks()[delivery.source_block + reducer.replica_offset +
                           reduced_.offset_of(source_, partial_value)];
  }

  /// Where `receiver` gets a share from. It is itself if it holds or reduces the share.
  Hop hop(const Delivery& delivery, int share, const Receiver& receiver) const {
    if (!reduces() && receiver.source_block == delivery.source_block) {
      return {receiver.rank, Phase::direct};
    }
    const int holder = reduces() ? delivery.reducers[share].rank
                                 : source_.ranks()[delivery.source_block + receiver.replica_offset];
    if (receiver.host == nullptr || hosts_.host_of(holder) == hosts_.host_of(receiver.rank)) {
      return {holder, Phase::direct};
    }
    if (has_spare_holders_) {
      const auto near = receiver.host->by_source_block.find(delivery.source_block);
      if (near != receiver.host->by_source_block.end()) {
        return {near->second[receiver.rank % near->second.size()], Phase::direct};
      }
    }
    const std::vector<int>& mates = *receiver.group_on_host;
    const int first = mates[static_cast<unsigned>(delivery.turn + share) % mates.size()];
    return first == receiver.rank ? Hop{holder, Phase::direct} : Hop{first, Phase::forward};
  }

 private:
  int group_at(int position) const;
  const HostRanks& ranks_on(int host);

  const ProcessMesh& source_;
  const ProcessMesh& target_;
  const Hosts& hosts_;
  Axes source_splits_;
  Axes source_replicas_;
  Axes target_replicas_;
  Axes reduced_;
  Axes kept_;
  Axes new_partial_;
  int partial_values_;
  bool has_spare_holders_;
  bool minds_hosts_;
  std::unordered_map<int, HostRanks> host_ranks_;
};

/// Calls `visit(block, size)` for each choice of one overlap per dim. `size` counts wire elements.
template <class Visit>
void for_each_block(std::span<const std::vector<Holdings::Overlap>* const> overlaps,
                    std::bitset<kMaxDims> repeated, int block, std::int64_t size, Visit& visit) {
  if (overlaps.empty()) return visit(block, size);
  for (const Holdings::Overlap& overlap : *overlaps.front()) {
    for_each_block(overlaps.subspan(1), repeated >> 1, block + overlap.offset,
                   repeated[0] ? size : size * overlap.count, visit);
  }
}

}  // namespace stridemesh::detail
