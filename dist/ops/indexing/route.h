#pragma once

// Sends each distinct key of a rank to the ranks that own it, and carries data along the same ways.

#include <functional>
#include <span>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dist/layout/axes.h>
#include <stridemesh/dist/layout/shard_bounds.h>

namespace stridemesh::detail {

class Route {
 public:
  using List = std::vector<std::int64_t>;

  struct Peer {
    int position;
    Range sent;      ///< Among this rank's outgoing keys. Peers that own the same keys share it.
    Range received;  ///< Among the incoming ones.
  };

  /// A rank's peers are those, itself included, that differ from it only along `group`. A key goes
  /// to each peer to whose position `owner_axes` add `owner_of(key)`. All ranks of the mesh call
  /// this, and all throw inside no_communication() if any key would leave its rank.
  Route(std::string_view op, const ProcessMesh& mesh, const Axes& group, const Axes& owner_axes,
        std::span<const std::int64_t> keys, const std::function<int(std::int64_t)>& owner_of);

  /// From one number for each outgoing key to one for each incoming key, and the other way.
  List forward(const List& of_outgoing) const;
  List backward(const List& of_incoming) const;

  /// Swaps contiguous tensors on one device with each peer. Empty ones do not travel.
  void exchange(const std::vector<DenseTensor>& sent,
                const std::vector<DenseTensor>& received) const;

  /// Swaps a list of any length with each peer. It is metadata, which Stats leaves out.
  std::vector<List> swap_metadata(const std::vector<List>& mine) const;

  std::vector<Peer> peers;
  List outgoing;  ///< The distinct keys that some peer owns, in order for each owner.
  List last;      ///< For each of those, its last position among the keys.
  List slots;     ///< For each key, its place in `outgoing`, or -1.
  List incoming;  ///< In the order of the peers.

 private:
  void check_stays_home() const;
  void exchange_counts();
  /// `theirs` has the lengths that will come.
  void swap_lists(const std::vector<List>& mine, std::vector<List>& theirs) const;
  void exchange_lists(const List& from, Range Peer::*sent, List& to, Range Peer::*received) const;

  std::string_view op_;
  ProcessMesh mesh_;
};

/// The rows `range` of x.
DenseTensor rows_in(const DenseTensor& x, Range range);

}  // namespace stridemesh::detail
