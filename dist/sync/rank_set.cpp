#include <algorithm>
#include <numeric>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dist/sync/rank_set.h>

namespace stridemesh::detail {

RankSet::RankSet(std::vector<int> sorted_ranks, int own_rank)
    : ranks_(std::move(sorted_ranks)), digest_(boost::hash_value(ranks_)) {
  const auto own = std::find(ranks_.begin(), ranks_.end(), own_rank);
  place_ = own == ranks_.end() ? -1 : static_cast<int>(own - ranks_.begin());
}

RankSet& RankSets::of(std::span<const int> ranks) {
  const std::lock_guard lock(mutex_);
  return find(ranks);
}

RankSet& RankSets::find(std::span<const int> ranks) {
  if (ranks.empty() && world_ != nullptr) return *world_;
  std::vector<int> sorted(ranks.begin(), ranks.end());
  if (ranks.empty()) {
    sorted.resize(world_size_);
    std::iota(sorted.begin(), sorted.end(), 0);
  }
  std::sort(sorted.begin(), sorted.end());
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  RankSet& rank_set = by_ranks_.try_emplace(sorted, sorted, own_rank_).first->second;
  if (ranks.empty()) world_ = &rank_set;
  return rank_set;
}

RankSet& RankSets::union_of(RankSet& a, RankSet& b) {
  if (&a == &b) return a;
  const std::lock_guard lock(mutex_);
  RankSet*& both = unions_[{&a, &b}];
  if (both == nullptr) {
    std::vector<int> ranks = a.ranks();
    ranks.insert(ranks.end(), b.ranks().begin(), b.ranks().end());
    both = &find(ranks);
  }
  return *both;
}

RankSets::Mesh RankSets::of_mesh(int id, const Dims& shape, const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  if (id >= std::ssize(meshes_)) meshes_.resize(id + 1);
  if (meshes_[id].rank_set == nullptr) {
    std::size_t digest = boost::hash_value(ranks);
    boost::hash_range(digest, shape.begin(), shape.end());
    meshes_[id] = {&find(ranks), digest};
  }
  return meshes_[id];
}

}  // namespace stridemesh::detail
