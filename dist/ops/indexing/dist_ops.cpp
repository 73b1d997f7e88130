#include <stridemesh/dense/lod.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/indexing/requests.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/transform/creation.h>

namespace stridemesh {

DistTensor distribute_sequences(const DenseTensor& batch, const ProcessMesh& mesh, int axis) {
  constexpr std::string_view kOp = "distribute_sequences";
  if (batch.lod() == nullptr) {
    detail::fail<ValueError>(kOp, "the batch of shape ", batch.shape(),
                             " has no LoD; call with_lod() first");
  }
  axis = detail::wrap_dim(kOp, axis, mesh.ndim());
  const std::vector<LoD> groups = batch.lod()->split(static_cast<int>(mesh.shape()[axis]));
  std::vector<std::int64_t> sizes;
  sizes.reserve(groups.size());
  for (const LoD& group : groups) sizes.push_back(group.rows());
  Placements placements(mesh.ndim(), Replicate());
  placements[axis] = Shard(0, sizes);
  DistTensor result = distribute(batch, mesh, placements);
  if (result.has_local()) {
    detail::DistAccess::parts(result).local =
        result.local().with_lod(groups[mesh.coordinate(mesh.position(), axis)]);
  }
  return result;
}

namespace detail {

using Ops = IndexOps<DistTensor>;

DistTensor Ops::operand(std::string_view op, const T& x, const T& value) {
  if (value.context() != x.context()) {
    fail<ValueError>(op, "the tensors belong to different contexts");
  }
  return value;
}

DistTensor Ops::operand(std::string_view op, const T& x, const DenseTensor& value) {
  if (x.mesh().position() >= 0) check_has_storage(op, value);
  return replicated(value, x.mesh());
}

DistTensor Ops::operand(std::string_view op, const T& x, const Scalar& value) {
  return fill_(allocate(op, {x.mesh(), {}}, x.dtype(), x.device()),
               checked_cast(op, value, x.dtype()));
}

DistTensor Ops::scaled(std::string_view op, const T& values, const Scalar& alpha, DType dtype) {
  if (!needs_scaling(op, alpha, dtype)) return values;
  const Distribution layout = DistAccess::layout(values).reduced();
  const DistTensor terms = aligned(op, values, layout, values.dtype());
  const DenseTensor shard =
      terms.has_local() ? contiguous(IndexOps<DenseTensor>::scaled(op, terms.local(), alpha, dtype))
                        : DenseTensor({}, accumulator_of(dtype), {}, {});
  return recorded(op, from_dense_shards(layout, shard, values.device()), terms, alpha);
}

DistTensor Ops::stand_in(const DistSelectedRows& sparse) {
  Distribution layout = DistAccess::layout(sparse.values()).reduced();
  layout.shape = sparse.shape();
  return from_dense_shards(layout.balanced(), DenseTensor({}, sparse.values().dtype(), {}, {}),
                           sparse.values().device());
}

Selection<DistTensor> Ops::resolve(std::string_view op, const T& x,
                                   std::span<const AdvancedIndex<T>> entries,
                                   const Dims* assigned) {
  return SelectionBuilder<T>(op, x, entries).finish(assigned);
}

void Ops::check(const Selection<T>& selection) {
  const Requests checked(selection, DistAccess::layout(selection.table), nullptr, true);
}

}  // namespace detail
}  // namespace stridemesh
