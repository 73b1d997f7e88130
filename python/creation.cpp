#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/transform/creation.h>

#include "families.h"

namespace stridemesh::python {

void check_destination(std::string_view op, bool has_mesh, bool has_placements, bool has_device) {
  if (has_placements && !has_mesh) fail<TypeError>(op, "placements need a mesh");
  if (has_mesh && has_device) fail<TypeError>(op, "with a mesh, the device is the context's");
}

Placements or_replicated(const std::optional<Placements>& placements, const ProcessMesh& mesh) {
  return placements.value_or(Placements(mesh.ndim(), Replicate()));
}

void bind_creation(const Scopes& in) {
  in.functions.def<Tensor>("empty_like(x)", "An uninitialised tensor with x's layout and dtype.",
                           [](const auto& x) { return empty_like(x); });
  in.functions.def<Tensor>("zeros_like(x)", "Zeros with x's layout and dtype.",
                           [](const auto& x) { return zeros_like(x); });
}

}  // namespace stridemesh::python
