#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/transform/generate.h>

namespace stridemesh {
namespace {

DistTensor create(std::string_view op, const Dims& shape, const ProcessMesh& mesh,
                  const Placements& placements, DType dtype) {
  return detail::allocate(op, detail::Distribution::from(op, mesh, shape, placements), dtype,
                          mesh.context().device());
}

/// Has `write(shard, corner)` fill each shard, given the global index of its first element. Under
/// Partial only the first addend is written.
template <class Write>
DistTensor generated(const DistTensor& x, Write write) {
  if (!x.has_local()) return x;
  const detail::Distribution& layout = detail::DistAccess::layout(x);
  const int position = layout.mesh.position();
  if (layout.partial.index_at(layout.mesh, position) != 0) {
    fill_(x.local(), detail::identity_of(layout.reduce, x.dtype()));
    return x;
  }
  Dims corner;
  for (int d = 0; d < x.ndim(); ++d) corner.push_back(layout.held(position, d).bounds().begin);
  write(x.local(), corner);
  return x;
}

DistTensor drawn_shards(std::string_view op, const Dims& shape, std::uint64_t seed,
                        const ProcessMesh& mesh, const Placements& placements, DType dtype) {
  detail::check_random(op, dtype, mesh.context().device());
  return generated(create(op, shape, mesh, placements, dtype),
                   [&](const DenseTensor& shard, const Dims& corner) {
                     detail::write_random(op, shard, seed, shape, corner);
                   });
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

DistTensor ones(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                DType dtype) {
  return fill_(create("ones", shape, mesh, placements, dtype), 1);
}

DistTensor full(const Dims& shape, const Scalar& value, const ProcessMesh& mesh,
                const Placements& placements, DType dtype) {
  return fill_(create("full", shape, mesh, placements, dtype),
               detail::checked_cast("full", value, dtype));
}

DistTensor arange(std::int64_t count, const ProcessMesh& mesh, const Placements& placements,
                  DType dtype) {
  return arange(0, count, 1, mesh, placements, dtype);
}

DistTensor arange(const Scalar& start, const Scalar& end, const Scalar& step,
                  const ProcessMesh& mesh, const Placements& placements,
                  std::optional<DType> dtype) {
  const detail::Sequence sequence(start, end, step, dtype);
  sequence.check_kernel(mesh.context().device());
  return generated(
      create("arange", {sequence.count}, mesh, placements, sequence.dtype),
      [&](const DenseTensor& shard, const Dims& corner) { sequence.write(shard, corner[0]); });
}

DistTensor rand(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                const Placements& placements, DType dtype) {
  return drawn_shards("rand", shape, seed, mesh, placements, dtype);
}

DistTensor randn(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                 const Placements& placements, DType dtype) {
  return drawn_shards("randn", shape, seed, mesh, placements, dtype);
}

DistTensor empty_like(const DistTensor& x) {
  return detail::allocate_like("empty_like", x, x.dtype());
}

DistTensor zeros_like(const DistTensor& x) { return fill_(empty_like(x), 0); }

DistTensor ones_like(const DistTensor& x) { return fill_(empty_like(x), 1); }

DistTensor full_like(const DistTensor& x, const Scalar& value) {
  return fill_(empty_like(x), detail::checked_cast("full_like", value, x.dtype()));
}

}  // namespace stridemesh
