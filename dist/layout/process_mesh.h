#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dist/execute/context.h>

namespace stridemesh {

inline constexpr int kMaxMeshAxes = 8;

class ProcessMesh;

namespace detail {
/// Equal for equal meshes of one context. Unlike a mesh, it does not keep the context alive.
int mesh_id(const ProcessMesh& mesh);
}  // namespace detail

/// Ranks of a context, arranged as a grid. It is a cheap handle, and making one does not
/// communicate. A rank's position is its place in ranks(), which runs through the grid row by row.
class ProcessMesh {
 public:
  /// `ranks` is any subset of the context's, in any order; by default all of them.
  ProcessMesh(const Context& context, const Dims& shape, std::vector<std::string> names = {},
              std::optional<std::vector<int>> ranks = std::nullopt);

  const Context& context() const { return data_->context; }
  const Dims& shape() const { return data_->shape; }
  int ndim() const { return shape().ndim(); }
  int size() const { return static_cast<int>(ranks().size()); }
  const std::vector<std::string>& names() const { return data_->names; }
  const std::vector<int>& ranks() const { return data_->ranks; }

  /// The position of `rank`, or -1 outside the mesh.
  int position_of(int rank) const {
    return static_cast<std::size_t>(rank) < data_->positions.size() ? data_->positions[rank] : -1;
  }
  /// This rank's position, or -1.
  int position() const { return data_->position; }
  bool contains(int rank) const { return position_of(rank) >= 0; }

  /// How far positions lie apart along `axis`.
  int stride(int axis) const { return static_cast<int>(data_->strides[axis]); }
  int coordinate(int position, int axis) const {
    if (position == data_->position) return static_cast<int>(data_->coordinates[axis]);
    return position / stride(axis) % static_cast<int>(shape()[axis]);
  }

  /// Equal in context, shape and rank order. Names do not count.
  friend bool operator==(const ProcessMesh& a, const ProcessMesh& b) {
    return a.context() == b.context() && a.data_->id == b.data_->id;
  }

 private:
  friend int detail::mesh_id(const ProcessMesh& mesh);

  struct Data {
    Context context;
    Dims shape;
    Dims strides;
    std::vector<std::string> names;
    std::vector<int> ranks;
    std::vector<int> positions;  // By rank.
    int position;
    Dims coordinates;  // Of this rank. Every view asks for them.
    int id;
  };
  std::shared_ptr<const Data> data_;
};

/// "mesh(dp=2, tp=2)", with the ranks if they are not 0, 1, 2, ...
std::string to_string(const ProcessMesh& mesh);

namespace detail {
/// The axis's name, or "axis0" and so on.
std::string axis_name(const ProcessMesh& mesh, int axis);
}  // namespace detail

}  // namespace stridemesh
