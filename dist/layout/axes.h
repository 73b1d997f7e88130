#pragma once

#include <algorithm>
#include <cstdint>

#include <stridemesh/dist/layout/process_mesh.h>

namespace stridemesh::detail {

/// Some axes of a mesh, outermost first. Their coordinates count like the digits of one index.
class Axes : public InlineVector<std::uint8_t, kMaxMeshAxes> {
 public:
  bool contains(int axis) const { return std::find(begin(), end(), axis) != end(); }

  /// How many indices there are.
  int count(const ProcessMesh& mesh) const {
    int result = 1;
    for (const int axis : *this) result *= static_cast<int>(mesh.shape()[axis]);
    return result;
  }

  /// The index of the rank at `position`.
  int index_at(const ProcessMesh& mesh, int position) const {
    int index = 0;
    for (const int axis : *this) {
      index = index * static_cast<int>(mesh.shape()[axis]) + mesh.coordinate(position, axis);
    }
    return index;
  }

  /// What `index` adds to a position whose coordinates on these axes are 0.
  int offset_of(const ProcessMesh& mesh, int index) const {
    int offset = 0;
    for (std::size_t k = size(); k > 1; --k) {
      const auto length = static_cast<int>(mesh.shape()[(*this)[k - 1]]);
      offset += index % length * mesh.stride((*this)[k - 1]);
      index /= length;
    }
    return empty() ? 0 : offset + index * mesh.stride(front());
  }

  /// What these axes add to `position`.
  int offset_at(const ProcessMesh& mesh, int position) const {
    return offset_of(mesh, index_at(mesh, position));
  }
};

}  // namespace stridemesh::detail
