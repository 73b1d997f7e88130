#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <boost/container/static_vector.hpp>

#include <stridemesh/dist/layout/index_set.h>
#include <stridemesh/dist/layout/placement.h>
#include <stridemesh/dist/layout/process_mesh.h>
#include <stridemesh/dist/layout/split.h>

namespace stridemesh {
namespace detail {

/// The formula behind a DistAttr. No mesh axis is named twice; one named nowhere is replicated.
/// Functions that take a position expect one inside the mesh.
struct Distribution {
  ProcessMesh mesh;
  Dims shape;
  boost::container::static_vector<Split, kMaxMeshAxes> splits{};
  Axes partial{};
  ReduceOp reduce = ReduceOp::sum;

  /// Checks the placements, and names `op` if they are wrong.
  static Distribution from(std::string_view op, const ProcessMesh& mesh, const Dims& shape,
                           const Placements& placements);

  /// False where select() has left the tensor on other ranks, and for position -1.
  bool is_present(int position) const;
  IndexSet held(int position, int dim) const;
  Dims local_shape(int position) const;

  /// Whether ranks may hold some, but not all, of `dim`.
  bool is_sharded(int dim) const;
  /// A power of two that divides where any rank's runs of `dim` begin and end; 0 if unsharded.
  /// After a slice it may be smaller than it could be, unless `exact` pays O(parts).
  std::int64_t grain(int dim, bool exact = false) const;
  /// Whether more than one rank contributes to each value.
  bool is_pending() const { return partial.count(mesh) > 1; }
  Axes replicated_axes() const;

  /// The same shards, with the Partial axes replicated.
  Distribution reduced() const;
  /// Default shard boundaries on the same dims. Axes along which one rank holds all are replicated.
  Distribution balanced() const;

  friend bool operator==(const Distribution&, const Distribution&) = default;
};

std::size_t hash_value(const Distribution& distribution);
std::string to_string(const Distribution& distribution);

/// Whether the two give every index of a dim of `length` to the same ranks.
bool same_owners(const Split& a, const Split& b, std::int64_t length);

struct DistAccess;

}  // namespace detail

/// A layout: it says which rank holds which elements of a tensor. It is equal on all ranks, and can
/// describe any view of a sharded tensor, which placements cannot. No member communicates.
/// @code
/// const sm::DistAttr attr = x[sm::Slice(1, {})].dist_attr();
/// assert(attr.local_shape(0) == sm::Dims({1, 6}));
/// assert(to_string(attr.held(1, 0)) == "1:3");
/// @endcode
class DistAttr {
 public:
  /// The layout of a tensor of the global `shape`, with one placement for each axis of `mesh`.
  /// @throws ValueError if the placements do not fit the mesh or the shape.
  /// @throws IndexError if a Shard names a dim that the shape lacks.
  DistAttr(const ProcessMesh& mesh, const Dims& shape, const Placements& placements)
      : formula_(detail::Distribution::from("DistAttr", mesh, shape, placements)) {}
  /// @private
  explicit DistAttr(const detail::Distribution& formula)
      : formula_(formula) {}  // NOLINT(modernize-pass-by-value)

  /// The mesh(), and the tensor's global shape().
  const ProcessMesh& mesh() const { return formula_.mesh; }
  const Dims& shape() const { return formula_.shape; }

  /// The placements that give this layout; none if it is reversed, held by one rank, or striped but
  /// not block-cyclic.
  std::optional<Placements> placements() const;
  /// The op of the Partial axes, if there are any.
  std::optional<ReduceOp> pending() const;

  /// False outside the mesh, and where select() left the tensor on other ranks. A rank with an
  /// empty shard is present.
  bool is_present(int rank) const { return formula_.is_present(mesh().position_of(rank)); }
  /// The indices of `dim` that `rank` holds; none where it is absent.
  IndexSet held(int rank, std::int64_t dim) const;
  /// The shape of the shard of `rank`.
  Dims local_shape(int rank) const;
  /// The ranks that hold the same values as `rank`, itself included, in mesh order.
  std::vector<int> replicas(int rank) const;

  /// Whether each mesh axis shares out the same indices under both, however that came about.
  friend bool operator==(const DistAttr& a, const DistAttr& b);
  /// @private
  friend std::string to_string(const DistAttr& attr) { return to_string(attr.formula_); }

 private:
  friend struct detail::DistAccess;
  friend class LayoutSpec;

  detail::Distribution formula_;
};

/// One line, such as `(10, 4) on mesh(dp=2, tp=2): dim 0 over dp as 5:10|0:5, same on tp`.
std::string to_string(const DistAttr& attr);

}  // namespace stridemesh
