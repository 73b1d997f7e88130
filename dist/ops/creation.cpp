#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>

namespace stridemesh {
namespace {

DistTensor create(std::string_view op, const Dims& shape, const ProcessMesh& mesh,
                  const Placements& placements, DType dtype) {
  return detail::allocate(op, detail::Distribution::from(op, mesh, shape, placements), dtype,
                          mesh.context().device());
}

}  // namespace

DistTensor empty(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype) {
  return create("empty", shape, mesh, placements, dtype);
}

DistTensor zeros(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype) {
  return fill_(create("zeros", shape, mesh, placements, dtype), 0);
}

DistTensor full(const Dims& shape, const Scalar& value, const ProcessMesh& mesh,
                const Placements& placements, DType dtype) {
  return fill_(create("full", shape, mesh, placements, dtype),
               detail::checked_cast("full", value, dtype));
}

DistTensor empty_like(const DistTensor& x) {
  return detail::allocate("empty_like", detail::DistAccess::layout(x), x.dtype(), x.device(),
                          x.memory_layout());
}

DistTensor zeros_like(const DistTensor& x) { return fill_(empty_like(x), 0); }

}  // namespace stridemesh
