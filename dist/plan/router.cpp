#include <algorithm>

#include <stridemesh/dist/plan/router.h>

namespace stridemesh::detail {

Range Router::Delivery::share(int index, std::int64_t size) const {
  if (reducers.size() <= 1) return {0, size};
  const std::int64_t small = size / shares();
  const std::int64_t larger_ones = size % shares();
  const std::int64_t begin = index * small + std::min<std::int64_t>(index, larger_ones);
  return {begin, begin + small + (index < larger_ones ? 1 : 0)};
}

Router::Router(const MoveSpec& spec, const Hosts& hosts)
    : source_(spec.source.layout.mesh),
      target_(spec.target.layout.mesh),
      hosts_(hosts),
      source_replicas_(spec.source.layout.replicated_axes()),
      target_replicas_(spec.target.layout.replicated_axes()) {
  const Distribution& from = spec.source.layout;
  const Distribution& to = spec.target.layout;
  const bool may_keep = spec.may_stay_partial && source_ == target_ && from.reduce == to.reduce;
  for (const int axis : from.partial) {
    if (source_.shape()[axis] == 1) continue;
    (may_keep && to.partial.contains(axis) ? kept_ : reduced_).push_back(axis);
  }
  for (const int axis : to.partial) {
    if (target_.shape()[axis] > 1 && !kept_.contains(axis)) new_partial_.push_back(axis);
  }
  for (const Split& split : from.splits) {
    source_splits_.insert(source_splits_.end(), split.axes.begin(), split.axes.end());
  }
  partial_values_ = reduced_.count(source_);
  has_spare_holders_ = !reduces() && source_replicas_.count(source_) > 1;
  // A sum that is building up in the target cannot be forwarded from there.
  minds_hosts_ = !hosts.is_single() && !spec.accumulates();
}

int Router::source_block_at(int position) const {
  if (position < 0) return -1;
  return position - source_replicas_.offset_at(source_, position) -
         reduced_.offset_at(source_, position);
}

int Router::group_at(int position) const {
  return position < 0 ? -1 : position - target_replicas_.offset_at(target_, position);
}

int Router::target_block_at(int position) const {
  return group_at(position) - new_partial_.offset_at(target_, position);
}

const Router::HostRanks& Router::ranks_on(int host) {
  const auto [entry, is_new] = host_ranks_.try_emplace(host);
  if (is_new) {
    for (const int rank : hosts_.ranks_on(host)) {
      entry->second.by_source_block[source_block_at(source_.position_of(rank))].push_back(rank);
      entry->second.by_group[group_at(target_.position_of(rank))].push_back(rank);
    }
  }
  return entry->second;
}

Router::Receiver Router::receiver_at(int position) {
  const int rank = target_.ranks()[position];
  const int in_source = source_.position_of(rank);
  // A rank of the source mesh reads the replica at its own coordinates. Others spread out.
  const int replica = in_source >= 0 ? source_replicas_.index_at(source_, in_source)
                                     : position % source_replicas_.count(source_);
  Receiver receiver{rank, group_at(position), source_block_at(in_source),
                    source_replicas_.offset_of(source_, replica)};
  if (minds_hosts_) {
    receiver.host = &ranks_on(hosts_.host_of(rank));
    receiver.group_on_host = &receiver.host->by_group.at(receiver.group);
  }
  return receiver;
}

std::vector<Router::Receiver> Router::members_of(int group) {
  std::vector<Receiver> members;
  members.reserve(group_size());
  for (int k = 0; k < group_size(); ++k) {
    members.push_back(receiver_at(group + target_replicas_.offset_of(target_, k)));
  }
  return members;
}

int Router::group_for(int source_block, int target_block) const {
  if (new_partial_.empty()) return target_block;
  const int holder = target_.position_of(source_.ranks()[source_block]);
  return target_block + (holder < 0 ? 0 : new_partial_.offset_at(target_, holder));
}

Router::Delivery Router::delivery(int source_block, int group,
                                  std::span<const Receiver> members) const {
  Delivery result{source_block, group};
  if (minds_hosts_ && !target_replicas_.empty()) {
    result.turn = source_splits_.index_at(source_, source_block);
  }
  if (!reduces()) return result;
  // A member that holds a partial value needs one fewer sent to it.
  std::copy_if(members.begin(), members.end(), std::back_inserter(result.reducers),
               [&](const Receiver& member) { return member.source_block == source_block; });
  if (result.reducers.empty()) result.reducers.assign(members.begin(), members.end());
  return result;
}

}  // namespace stridemesh::detail
