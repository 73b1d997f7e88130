#pragma once

// Sends each distinct key of a rank to the ranks that own it, and carries data along the same ways.
//
// Keys travel in batches, so that only their sorted order takes memory for every item. A batch
// holds one range of each owner's keys, the same on all ranks. So all the items of a key are in one
// batch.

#include <functional>
#include <optional>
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

  using OwnerOf = std::function<int(std::int64_t key)>;

  /// A rank's peers are those, itself included, that differ from it only along `group`. A key goes
  /// to each peer to whose position `owner_axes` add `owner_of(key)`, and in a batch at most `most`
  /// go to one peer. All ranks of the mesh call this, and all throw inside no_communication() if
  /// any key would leave its rank.
  Route(std::string_view op, const ProcessMesh& mesh, const Axes& group, const Axes& owner_axes,
        const DenseTensor& keys, const OwnerOf& owner_of, std::optional<std::int64_t> most);

  /// Sends the next batch, unless the peers have no keys left. There is at least one.
  bool next_batch();
  bool is_only_batch() const { return batches_ == 1 && is_last_; }
  bool has_items_without_key() const { return order_.size() < keys_.size(); }

  /// For each item, the place of its key in `outgoing`, or -1.
  DenseTensor slots() const;

  /// Visits the items of some ranges of `outgoing`, up to `size` at a time and in order for each
  /// key. A slot is the place of an item's key in those ranges.
  using VisitItems = std::function<void(const List& items, const List& slots)>;
  void for_each_chunk(const std::vector<Range>& ranges, std::int64_t size, bool skips_last,
                      const VisitItems& visit) const;

  /// From one number for each outgoing key to one for each incoming key, and the other way.
  List forward(const List& of_outgoing) const;
  List backward(const List& of_incoming) const;

  /// Swaps contiguous tensors on one device with each peer. Empty ones do not travel.
  void exchange(const std::vector<DenseTensor>& sent,
                const std::vector<DenseTensor>& received) const;

  /// Swaps a list of any length with each peer. It is metadata, which Stats leaves out.
  std::vector<List> swap_metadata(const std::vector<List>& mine) const;

  // These describe the present batch.
  std::vector<Peer> peers;
  List outgoing;  ///< The distinct keys that some peer owns, in order for each owner.
  List last;      ///< For each of those, its last item.
  List incoming;  ///< In the order of the peers.

 private:
  // A place is an index into order_.
  std::int64_t key_at(std::int64_t place) const { return keys_[order_[place]]; }
  /// The first of `places` that have one key.
  Range first_run(Range places) const;
  void group_by_owner(const OwnerOf& owner_of);
  void check_stays_local() const;
  /// For each peer, the first of its keys that must wait for a later batch.
  List agree_on_ends() const;
  List swap_numbers(const List& mine) const;
  /// `theirs` has the lengths that will come.
  void swap_lists(const std::vector<List>& mine, std::vector<List>& theirs) const;
  void exchange_lists(const List& from, Range Peer::*sent, List& to, Range Peer::*received) const;

  std::string_view op_;
  ProcessMesh mesh_;
  std::optional<std::int64_t> most_;
  DenseTensor host_keys_;
  std::span<const std::int64_t> keys_;
  List order_;               // The items that have a key, by owner, key and position.
  std::vector<int> owners_;  // For each peer.
  std::vector<Range> left_;  // For each owner, the places that no batch has taken.
  std::vector<Range> runs_;  // For each outgoing key, its places.
  std::int64_t batches_ = 0;
  bool is_last_ = false;
};

/// The rows `range` of x.
DenseTensor rows_in(const DenseTensor& x, Range range);

}  // namespace stridemesh::detail
