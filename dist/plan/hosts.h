#pragma once

#include <vector>

namespace stridemesh::detail {

/// Which ranks share a host. A host is named by its lowest rank.
class Hosts {
 public:
  explicit Hosts(std::vector<int> host_of_rank)
      : host_of_(std::move(host_of_rank)), ranks_on_(host_of_.size()) {
    for (std::size_t rank = 0; rank < host_of_.size(); ++rank) {
      std::vector<int>& ranks = ranks_on_[host_of_[rank]];
      ranks.push_back(static_cast<int>(rank));
      if (ranks.size() > most_ranks_) most_ranks_ = ranks.size();
    }
  }

  int ranks() const { return static_cast<int>(host_of_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& ranks_on(int host) const { return ranks_on_[host]; }
  int most_ranks_on_one() const { return static_cast<int>(most_ranks_); }
  bool is_single() const { return most_ranks_ == host_of_.size(); }

 private:
  std::vector<int> host_of_;
  std::vector<std::vector<int>> ranks_on_;
  std::size_t most_ranks_ = 0;
};

}  // namespace stridemesh::detail
