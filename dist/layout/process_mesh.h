#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stridemesh/dense/dims.h>

namespace stridemesh {

/// The most axes that a mesh can have.
inline constexpr int kMaxMeshAxes = 8;

class Context;
class ProcessMesh;

namespace detail {
/// A mesh that belongs to no context, for a LayoutSpec. Layouts and plans work on it; tensors do
/// not.
ProcessMesh unbound_mesh(const Dims& shape, std::vector<int> ranks);
/// Equal for equal meshes of one context. Unlike a mesh, it does not keep the context alive.
int mesh_id(const ProcessMesh& mesh);
}  // namespace detail

/// Ranks of a context, arranged as a grid. It is a cheap handle, and making one does not
/// communicate. A rank's position is its place in ranks(), which runs through the grid row by row.
class ProcessMesh {
 public:
  /// Arranges ranks of `context` in a grid of `shape`.
  /// @param names One for each axis, or none.
  /// @param ranks Any of the context's ranks, in any order. By default it takes all of them.
  /// @throws ValueError if the shape does not fit the ranks or the names, if one of these is
  ///     repeated, or if a rank is not in the job.
  ///
  /// @code
  /// const sm::ProcessMesh grid(ctx, {1, 2}, {"dp", "tp"});
  /// assert(grid.coordinate(grid.position(), 1) == ctx.rank());
  /// @endcode
  ProcessMesh(const Context& context, const Dims& shape, std::vector<std::string> names = {},
              std::optional<std::vector<int>> ranks = std::nullopt);

  /// The context that the ranks belong to.
  const Context& context() const {
    if (!data_->binding.context) refuse_unbound();
    return *data_->binding.context;
  }
  /// The grid has this shape(), with ndim() axes that may have names(). Its size() is the number of
  /// its ranks().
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
  /// Whether `rank` is in the mesh.
  bool contains(int rank) const { return position_of(rank) >= 0; }

  /// How far positions lie apart along `axis`.
  int stride(int axis) const { return static_cast<int>(data_->strides[axis]); }
  /// The index along `axis` of the rank at `position`.
  int coordinate(int position, int axis) const {
    if (position == data_->position) return static_cast<int>(data_->coordinates[axis]);
    return position / stride(axis) % static_cast<int>(shape()[axis]);
  }

  /// Equal in context, shape and rank order. Names do not count.
  friend bool operator==(const ProcessMesh& a, const ProcessMesh& b) {
    const Binding& left = a.data_->binding;
    const Binding& right = b.data_->binding;
    if (left.state != right.state) return false;
    return left.context ? left.id == right.id : a.shape() == b.shape() && a.ranks() == b.ranks();
  }

 private:
  friend int detail::mesh_id(const ProcessMesh& mesh);
  friend ProcessMesh detail::unbound_mesh(const Dims& shape, std::vector<int> ranks);

  /// All that ties a layout to a running job. The public constructor, in dist/execute, fills it in;
  /// layouts and plans only carry it.
  struct Binding {
    std::shared_ptr<const Context> context;
    const void* state = nullptr;  // Equal for handles of one context.
    int id = -1;
  };
  struct Data {
    Binding binding;
    Dims shape;
    Dims strides;
    std::vector<std::string> names;
    std::vector<int> ranks;
    std::vector<int> positions;  // By rank.
    int position;
    Dims coordinates;  // Of this rank. Every view asks for them.
  };

  explicit ProcessMesh(Data data) : data_(std::make_shared<const Data>(std::move(data))) {}
  /// Checks and lays out the grid, as rank `own_rank` of a job of `world_size` sees it.
  static Data arrange(const Dims& shape, std::vector<std::string> names,
                      std::optional<std::vector<int>> ranks, int world_size, int own_rank);
  [[noreturn]] void refuse_unbound() const;

  std::shared_ptr<const Data> data_;
};

/// "mesh(dp=2, tp=2)", with the ranks if they are not 0, 1, 2, ...
std::string to_string(const ProcessMesh& mesh);

namespace detail {
/// The axis's name, or "axis0" and so on.
std::string axis_name(const ProcessMesh& mesh, int axis);
}  // namespace detail

}  // namespace stridemesh
