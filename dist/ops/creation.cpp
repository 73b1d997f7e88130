#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/transform/generate.h>

namespace stridemesh {
namespace {

DistTensor create(std::string_view op, const Dims& shape, const ProcessMesh& mesh,
                  const Placements& placements, DType dtype) {
  return detail::allocate(op, detail::Distribution::from(op, mesh, shape, placements), dtype,
                          mesh.context().device());
}

DistTensor filled(std::string_view op, DistTensor x, const Scalar& value) {
  detail::fill_shard(x, detail::checked_cast(op, value, x.dtype()));
  return detail::recorded("full", std::move(x), value);
}

/// Has `write(shard, corner)` fill each shard, given the global index of its first element. Under
/// Partial only the first partial value is written.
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
  DistTensor x = generated(create(op, shape, mesh, placements, dtype),
                           [&](const DenseTensor& shard, const Dims& corner) {
                             detail::write_random(op, shard, seed, shape, corner);
                           });
  return detail::recorded(op, std::move(x), Scalar(seed));
}

}  // namespace

DistTensor empty(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype) {
  return detail::recorded("empty", create("empty", shape, mesh, placements, dtype));
}

DistTensor empty(const DistAttr& dist_attr, DType dtype) {
  return detail::recorded("empty", detail::allocate("empty", detail::DistAccess::layout(dist_attr),
                                                    dtype, dist_attr.mesh().context().device()));
}

DistTensor zeros(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype) {
  return filled("zeros", create("zeros", shape, mesh, placements, dtype), 0);
}

DistTensor ones(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                DType dtype) {
  return filled("ones", create("ones", shape, mesh, placements, dtype), 1);
}

DistTensor full(const Dims& shape, const Scalar& value, const ProcessMesh& mesh,
                const Placements& placements, DType dtype) {
  return filled("full", create("full", shape, mesh, placements, dtype), value);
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
  DistTensor x = generated(
      create("arange", {sequence.count}, mesh, placements, sequence.dtype),
      [&](const DenseTensor& shard, const Dims& corner) { sequence.write(shard, corner[0]); });
  return detail::recorded("arange", std::move(x), start, step);
}

DistTensor rand(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                const Placements& placements, DType dtype) {
  return drawn_shards("rand", shape, seed, mesh, placements, dtype);
}

DistTensor randn(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                 const Placements& placements, DType dtype) {
  return drawn_shards("randn", shape, seed, mesh, placements, dtype);
}

std::uint64_t detail::next_seed(const ProcessMesh& mesh) {
  // A program that spans its job draws the same tensors on any number of ranks.
  constexpr std::uint32_t kWholeJob = 2;
  RankSet& rank_set = rank_set_of(mesh);
  const bool spans_job = rank_set.size() == mesh.context().world_size();
  return default_seed(spans_job ? kWholeJob : static_cast<std::uint32_t>(rank_set.digest()),
                      rank_set.count_draw());
}

DistTensor empty_like(const DistTensor& x) {
  return detail::recorded("empty", detail::allocate_like("empty_like", x, x.dtype()));
}

DistTensor zeros_like(const DistTensor& x) { return full_like(x, 0); }

DistTensor ones_like(const DistTensor& x) { return full_like(x, 1); }

DistTensor full_like(const DistTensor& x, const Scalar& value) {
  return filled("full_like", detail::allocate_like("full_like", x, x.dtype()), value);
}

}  // namespace stridemesh
