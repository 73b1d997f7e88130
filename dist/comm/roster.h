#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <stridemesh/dense/dims.h>

namespace stridemesh::detail {

/// A set of ranks that run ops together, and how far this rank has got with them.
class Roster {
 public:
  /// Where an op stands among those of the set.
  struct Turn {
    std::uint64_t number;  ///< Among the ops that communicate, from 1.
    std::uint64_t local;   ///< Ops of the same name since the last of those.
  };

  Roster(std::vector<int> sorted_ranks, int own_rank);

  const std::vector<int>& ranks() const { return ranks_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  /// This rank's place in ranks(), or -1.
  int place() const { return place_; }
  std::uint64_t digest() const { return digest_; }

  /// See Note [Fingerprints] in fingerprint.h.
  void count_local(std::string_view op);
  Turn take_turn(std::string_view op);

 private:
  std::uint64_t& local_count(std::string_view op);

  std::vector<int> ranks_;
  int place_;
  std::uint64_t digest_;
  std::uint64_t turns_ = 0;
  std::vector<std::pair<std::size_t, std::uint64_t>> local_counts_;  // By the hash of the name.
};

/// The sets of one context. Only the thread that issues ops uses it.
class Rosters {
 public:
  struct Mesh {
    Roster* roster = nullptr;
    std::uint64_t digest = 0;  ///< Of its shape and rank order. Unlike its id, equal on all ranks.
  };

  Rosters(int own_rank, int world_size) : own_rank_(own_rank), world_size_(world_size) {}

  /// `ranks` come in any order, and may repeat. Empty means every rank.
  Roster& of(std::span<const int> ranks);
  Roster& union_of(Roster& a, Roster& b);
  Mesh of_mesh(int id, const Dims& shape, const std::vector<int>& ranks);

 private:
  int own_rank_;
  int world_size_;
  std::map<std::vector<int>, Roster> by_ranks_;
  Roster* world_ = nullptr;
  std::map<std::pair<Roster*, Roster*>, Roster*> unions_;
  std::vector<Mesh> meshes_;  // By id.
};

}  // namespace stridemesh::detail
