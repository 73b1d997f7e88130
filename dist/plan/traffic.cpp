#include <unordered_map>

#include <stridemesh/dist/plan/collective_pattern.h>
#include <stridemesh/dist/plan/traffic.h>

namespace stridemesh::detail {
namespace {

class Tally {
 public:
  Tally(const MoveSpec& spec, const Hosts& hosts, DType source, DType target)
      : spec_(spec), hosts_(hosts), router_(spec, hosts) {
    traffic_.ranks.resize(hosts.ranks());
    for (const Phase phase : kPhases) {
      element_bytes_[static_cast<int>(phase)] =
          element_size(wire_dtype(phase, router_.reduces(), source, target));
    }
  }

  Traffic finish() && {
    const Distribution& target = spec_.target.layout;
    members_.resize(target.mesh.size());
    for (int position = 0; position < target.mesh.size(); ++position) {
      const Router::Receiver receiver = router_.receiver_at(position);
      members_[receiver.group].push_back(receiver);
    }
    for (int position = 0; position < target.mesh.size(); ++position) {
      if (target.is_present(position) && router_.target_block_at(position) == position) {
        count_block(position);
      }
    }
    for (const RankTraffic& rank : traffic_.ranks) {
      traffic_.bytes += rank.bytes_sent;
      traffic_.messages += rank.messages_sent;
    }
    const std::optional<CollectivePattern> pattern = recognise_collective(spec_, router_);
    traffic_.collective = pattern ? collective_name(pattern->kind) : "send/recv";
    if (traffic_.messages == 0) traffic_.collective = "none";
    return std::move(traffic_);
  }

 private:
  /// Many target blocks share their indices on a dim, and so their overlaps.
  const std::vector<Holdings::Overlap>& overlaps(int target_block, int dim) {
    int offset = 0;
    for (const Split& split : spec_.target.layout.splits) {
      if (split.dim == dim) offset += split.axes.offset_at(spec_.target.layout.mesh, target_block);
    }
    const auto [entry, is_new] = overlaps_[dim].try_emplace(offset);
    if (is_new) entry->second = spec_.source.overlaps(dim, spec_.target.indices(offset, dim));
    return entry->second;
  }

  void count_block(int target_block) {
    std::vector<const std::vector<Holdings::Overlap>*> by_dim(spec_.target.layout.shape.size());
    for (std::size_t d = 0; d < by_dim.size(); ++d) {
      by_dim[d] = &overlaps(target_block, static_cast<int>(d));
    }
    auto visit = [&](int source_block, std::int64_t size) {
      const int group = router_.group_for(source_block, target_block);
      count_delivery(router_.delivery(source_block, group, members_[group]), size);
    };
    const int kept = router_.kept_axes().offset_at(spec_.target.layout.mesh, target_block);
    for_each_block(by_dim, spec_.repeated, spec_.source.held_by_one_offset() + kept, 1, visit);
  }

  void count_delivery(const Router::Delivery& delivery, std::int64_t size) {
    for (int share = 0; share < delivery.shares(); ++share) {
      const std::int64_t elements = delivery.share(share, size).size();
      if (elements == 0) continue;
      for (int partial_value = 0; router_.reduces() && partial_value < router_.partial_values();
           ++partial_value) {
        const Router::Receiver& reducer = delivery.reducers[share];
        count({router_.partial_value_sender(delivery, reducer, partial_value), Phase::reduce},
              reducer.rank, elements);
      }
      for (const Router::Receiver& member : members_[delivery.group]) {
        count(router_.hop(delivery, share, member), member.rank, elements);
      }
    }
  }

  void count(Router::Hop hop, int to, std::int64_t elements) {
    if (hop.from == to) return;
    const std::int64_t bytes = elements * element_bytes_[static_cast<int>(hop.phase)];
    traffic_.ranks[hop.from].bytes_sent += bytes;
    ++traffic_.ranks[hop.from].messages_sent;
    traffic_.ranks[to].bytes_received += bytes;
    ++traffic_.ranks[to].messages_received;
    if (hosts_.host_of(hop.from) != hosts_.host_of(to)) traffic_.bytes_between_hosts += bytes;
  }

  const MoveSpec& spec_;
  const Hosts& hosts_;
  Router router_;
  std::array<std::int64_t, kPhases.size()> element_bytes_{};
  std::vector<std::vector<Router::Receiver>> members_;  // By group.
  std::array<std::unordered_map<int, std::vector<Holdings::Overlap>>, kMaxDims> overlaps_;
  Traffic traffic_;
};

}  // namespace

Traffic tally(const MoveSpec& spec, const Hosts& hosts, DType source, DType target) {
  return Tally(spec, hosts, source, target).finish();
}

}  // namespace stridemesh::detail
