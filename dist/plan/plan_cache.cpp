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
  const auto found = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const auto& entry) { return entry.first == key; });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    entries_.emplace_front(std::move(key), std::make_shared<Plan>(make_plan(spec, hosts, rank)));
    if (entries_.size() > kCapacity) entries_.pop_back();
  }
  return entries_.front().second;
}

}  // namespace stridemesh::detail
