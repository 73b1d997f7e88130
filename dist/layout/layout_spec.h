#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh {

/// A DistAttr as plain data. It has no Context, so it can be kept, or sent to another job as text.
/// @code
/// const std::string text = to_string(sm::LayoutSpec(x.dist_attr()));
/// assert(sm::LayoutSpec::parse(text).bind(mesh) == x.dist_attr());
/// @endcode
class LayoutSpec {
 public:
  /// The layout that `attr` describes.
  explicit LayoutSpec(const DistAttr& attr);

  /// Reads what to_string() wrote. Throws ValueError unless every element has exactly one owner.
  static LayoutSpec parse(std::string_view text);

  /// This layout on `mesh`, which has mesh_shape() and may have other ranks.
  DistAttr bind(const ProcessMesh& mesh) const;

  /// shape() is that of the tensor, and mesh_shape() that of its mesh.
  const Dims& shape() const { return attr_.shape(); }
  const Dims& mesh_shape() const { return attr_.mesh().shape(); }
  /// The ranks of the mesh that it came from.
  const std::vector<int>& ranks() const { return attr_.mesh().ranks(); }

  /// placements(), pending(), is_present(), held(), local_shape() and replicas() are as in
  /// DistAttr.
  std::optional<Placements> placements() const { return attr_.placements(); }
  std::optional<ReduceOp> pending() const { return attr_.pending(); }
  bool is_present(int rank) const { return attr_.is_present(rank); }
  IndexSet held(int rank, std::int64_t dim) const { return attr_.held(rank, dim); }
  Dims local_shape(int rank) const { return attr_.local_shape(rank); }
  std::vector<int> replicas(int rank) const { return attr_.replicas(rank); }

  /// @private
  const detail::Distribution& formula() const { return attr_.formula_; }

  friend bool operator==(const LayoutSpec&, const LayoutSpec&) = default;

 private:
  DistAttr attr_;
};

/// The layout on one line, in the format of docs/layouts.md:
/// `shape 10,4; mesh 2,2; dim 0 over 0 even 10 offset 9 step -1; partial sum over 1`.
std::string to_string(const LayoutSpec& spec);

}  // namespace stridemesh
