#include <algorithm>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dist/plan/plan_cache.h>

namespace stridemesh::detail {

PlanCache::SideKey::SideKey(const Holdings& holdings)
    : mesh(mesh_id(holdings.layout.mesh)),
      shape(holdings.layout.shape),
      splits(holdings.layout.splits),
      partial(holdings.layout.partial),
      reduce(holdings.layout.reduce),
      windows(holdings.windows) {}

std::shared_ptr<const Plan> PlanCache::get(const MoveSpec& spec, const Hosts& hosts, int rank) {
  std::size_t hash = hash_value(spec.source.layout);
  boost::hash_combine(hash, hash_value(spec.target.layout));
  Key key{hash, SideKey(spec.source), SideKey(spec.target), spec.repeated, spec.may_stay_partial};
  for (auto [each, end] = by_hash_.equal_range(hash); each != end; ++each) {
    if (each->second->first != key) continue;
    entries_.splice(entries_.begin(), entries_, each->second);
    return entries_.front().second;
  }
  entries_.emplace_front(std::move(key), std::make_shared<Plan>(make_plan(spec, hosts, rank)));
  by_hash_.emplace(hash, entries_.begin());
  if (entries_.size() > kCapacity) {
    const auto oldest = std::prev(entries_.end());
    const auto [first, end] = by_hash_.equal_range(oldest->first.hash);
    by_hash_.erase(
        std::find_if(first, end, [&](const auto& item) { return item.second == oldest; }));
    entries_.pop_back();
  }
  return entries_.front().second;
}

}  // namespace stridemesh::detail
