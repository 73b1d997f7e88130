#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/fork.h>

namespace stridemesh::detail {

/// A set of ranks that run ops together, and how far this rank has got with them.
class RankSet {
 public:
  RankSet(std::vector<int> sorted_ranks, int own_rank);

  const std::vector<int>& ranks() const { return ranks_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  /// This rank's place in ranks(), or -1.
  int place() const { return place_; }
  std::uint64_t digest() const { return digest_; }

  /// The ops that the set runs together are numbered from 1.
  std::uint64_t take_turn() { return ++turns_; }
  std::uint64_t last_turn() const { return turns_; }
  /// Numbers the random tensors that the set draws without a seed.
  std::uint32_t count_draw() { return draws_++; }

 private:
  std::vector<int> ranks_;
  int place_;
  std::uint64_t digest_;
  std::atomic<std::uint64_t> turns_ = 0;
  std::atomic<std::uint32_t> draws_ = 0;
};

/// The sets of one context. Any thread may use it.
class RankSets {
 public:
  struct Mesh {
    RankSet* rank_set = nullptr;
    std::uint64_t digest = 0;  ///< Of its shape and rank order. Unlike its id, equal on all ranks.
  };

  RankSets(int own_rank, int world_size) : own_rank_(own_rank), world_size_(world_size) {}

  /// `ranks` come in any order, and may repeat. Empty means every rank.
  RankSet& of(std::span<const int> ranks);
  RankSet& union_of(RankSet& a, RankSet& b);
  Mesh of_mesh(int id, const Dims& shape, const std::vector<int>& ranks);

 private:
  RankSet& find(std::span<const int> ranks);

  ForkSafe<> mutex_;
  int own_rank_;
  int world_size_;
  std::map<std::vector<int>, RankSet> by_ranks_;
  RankSet* world_ = nullptr;
  std::map<std::pair<RankSet*, RankSet*>, RankSet*> unions_;
  std::vector<Mesh> meshes_;  // By id.
};

}  // namespace stridemesh::detail
