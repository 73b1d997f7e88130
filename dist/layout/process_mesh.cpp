#include <algorithm>
#include <numeric>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/geometry.h>
#include <stridemesh/dist/layout/process_mesh.h>

namespace stridemesh {
namespace {

using detail::fail;

constexpr std::string_view kOp = "ProcessMesh";

void check_axes(const Dims& shape, const std::vector<std::string>& names) {
  if (shape.empty() || shape.ndim() > kMaxMeshAxes) {
    fail<ValueError>(kOp, "a mesh has 1 to ", kMaxMeshAxes, " axes, but the shape is ", shape);
  }
  if (*std::min_element(shape.begin(), shape.end()) < 1) {
    fail<ValueError>(kOp, "every axis needs at least one rank, but the shape is ", shape);
  }
  detail::check_shape(kOp, shape);
  if (!names.empty() && names.size() != shape.size()) {
    fail<ValueError>(kOp, "the names (", detail::join(names), ") do not fit shape ", shape);
  }
  for (const std::string& name : names) {
    if (std::count(names.begin(), names.end(), name) > 1) {
      fail<ValueError>(kOp, "two axes are named '", name, "'");
    }
  }
}

std::vector<int> positions_by_rank(const std::vector<int>& ranks, int world_size) {
  std::vector<int> positions(world_size, -1);
  for (std::size_t position = 0; position < ranks.size(); ++position) {
    const int rank = ranks[position];
    if (rank < 0 || rank >= world_size) {
      fail<ValueError>(kOp, "rank ", rank, " is not among the job's ", world_size, " ranks");
    }
    if (positions[rank] >= 0) fail<ValueError>(kOp, "rank ", rank, " is named twice");
    positions[rank] = static_cast<int>(position);
  }
  return positions;
}

}  // namespace

ProcessMesh::Data ProcessMesh::arrange(const Dims& shape, std::vector<std::string> names,
                                       std::optional<std::vector<int>> ranks, int world_size,
                                       int own_rank) {
  check_axes(shape, names);
  const auto given = ranks ? static_cast<std::int64_t>(ranks->size()) : world_size;
  if (given != shape.product()) {
    fail<ValueError>(kOp, "a ", detail::join(shape, "x"), " mesh needs ", shape.product(),
                     " ranks, but ", ranks ? "the list has " : "the job has ", given);
  }
  if (!ranks) {
    ranks.emplace(given);
    std::iota(ranks->begin(), ranks->end(), 0);
  }
  std::vector<int> positions = positions_by_rank(*ranks, world_size);
  const int position = own_rank < 0 ? -1 : positions[own_rank];
  const Dims strides = detail::Geometry::dense(shape).strides;
  Dims coordinates;
  for (int axis = 0; axis < shape.ndim(); ++axis) {
    coordinates.push_back(position / strides[axis] % shape[axis]);
  }
  return {{},       shape,      strides, std::move(names), std::move(*ranks), std::move(positions),
          position, coordinates};
}

void ProcessMesh::refuse_unbound() const { fail<ValueError>(kOp, *this, " belongs to no context"); }

ProcessMesh detail::unbound_mesh(const Dims& shape, std::vector<int> ranks) {
  const int world_size = ranks.empty() ? 0 : *std::max_element(ranks.begin(), ranks.end()) + 1;
  return ProcessMesh(ProcessMesh::arrange(shape, {}, std::move(ranks), world_size, -1));
}

int detail::mesh_id(const ProcessMesh& mesh) {
  if (!mesh.data_->binding.context) mesh.refuse_unbound();
  return mesh.data_->binding.id;
}

std::string to_string(const ProcessMesh& mesh) {
  std::vector<std::string> axes;
  axes.reserve(mesh.ndim());
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    axes.push_back(detail::concat(detail::axis_name(mesh, axis), "=", mesh.shape()[axis]));
  }
  std::string text = "mesh(" + detail::join(axes);
  const std::vector<int>& ranks = mesh.ranks();
  if (!std::is_sorted(ranks.begin(), ranks.end()) || ranks.back() != mesh.size() - 1) {
    text += "; ranks " + detail::abbreviate(ranks);
  }
  return text + ")";
}

std::string detail::axis_name(const ProcessMesh& mesh, int axis) {
  return mesh.names().empty() ? concat("axis", axis) : mesh.names()[axis];
}

}  // namespace stridemesh
