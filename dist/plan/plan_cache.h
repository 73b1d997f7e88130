#pragma once

#include <list>
#include <memory>
#include <unordered_map>

#include <stridemesh/dist/plan/plan.h>

namespace stridemesh::detail {

/// One rank's most recently used plans. A miss only computes; it never communicates.
class PlanCache {
 public:
  static constexpr std::size_t kCapacity = 256;

  std::shared_ptr<const Plan> get(const MoveSpec& spec, const Hosts& hosts, int rank);
  std::size_t size() const { return entries_.size(); }

 private:
  /// Holdings without the mesh, which would keep this cache's own context alive.
  struct SideKey {
    int mesh;
    Dims shape;
    decltype(Distribution::splits) splits;
    Axes partial;
    ReduceOp reduce;
    std::optional<Windows> windows;

    explicit SideKey(const Holdings& holdings);
    friend bool operator==(const SideKey&, const SideKey&) = default;
  };
  struct Key {
    std::size_t hash;
    SideKey source;
    SideKey target;
    std::bitset<kMaxDims> repeated;
    bool may_stay_partial;

    friend bool operator==(const Key&, const Key&) = default;
  };

  using Entries = std::list<std::pair<Key, std::shared_ptr<const Plan>>>;

  Entries entries_;  // Most recently used first.
  std::unordered_multimap<std::size_t, Entries::iterator> by_hash_;
};

}  // namespace stridemesh::detail
