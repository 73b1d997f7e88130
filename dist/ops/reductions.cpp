// Each rank reduces its own shard, which leaves a Partial result.

#include <array>
#include <cstdint>
#include <vector>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/ops/compute.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/indexing.h>

namespace stridemesh::detail {
namespace {

Distribution reduced_layout(const Alignment& alignment, const Labelled& x, const Dims& dims) {
  Dims labels = x.labels;
  for (const std::int64_t d : dims) labels[d] = kNoLabel;
  return alignment.result_layout(labels, reduced_shape(x.tensor->shape(), dims));
}

DenseTensor members_of(const IndexSet& set, Device device) {
  if (set.is_interval()) return arange(set.bounds().begin, set.bounds().end, 1, {}, device);
  std::vector<std::int64_t> members;
  for (Range run = set.next_run(); !run.empty(); run = set.next_run(run.end)) {
    for (std::int64_t index = run.begin; index < run.end; ++index) members.push_back(index);
  }
  return to(from_vector(members), device);
}

/// From row-major positions among the `dims` of this rank's shard to those in the whole tensor.
DenseTensor global_positions(DenseTensor local, const Distribution& layout, const Dims& dims) {
  const UncheckedIndices in_range;
  DenseTensor global = zeros_like(local);
  std::int64_t unit = 1;
  for (int k = dims.ndim() - 1; k >= 0; --k) {
    const auto d = static_cast<int>(dims[k]);
    const IndexSet held = layout.held(layout.mesh.position(), d);
    const DenseTensor place = remainder(local, held.size());
    global += unit * (held.is_interval() ? place + held.bounds().begin
                                         : embedding(members_of(held, local.device()), place));
    local = floor_divide(local, held.size());
    unit *= layout.shape[d];
  }
  return global;
}

}  // namespace

using DistOps = ComputeOps<DistTensor>;

DistTensor DistOps::reduce(std::string_view op, const T& x, ReduceOp how, const Dims& dims) {
  const TraceScope span(op);
  find_kernel(reduction_name(how), x.device().type, x.dtype());
  const std::array input{Labelled{&x, broadcast_labels(x.shape(), x.shape())}};
  const DType dtype = reduced_dtype(how, x.dtype());
  // Addends that wrap in a narrow integer add up to another value in a wide one.
  const bool commutes =
      shared_partial(input) == how && (dtype == x.dtype() || is_floating_point(dtype));
  const Alignment alignment(op, input, {}, {.reduce = how, .keeps_partial = commutes});
  T result = allocate(op, reduced_layout(alignment, input[0], dims), dtype, x.device());
  const PerOperand<DenseTensor> shards = alignment.fetch();
  if (result.has_local()) reduce_into(result.local(), shards[0], how);
  Origin(op, x.mesh()).add(x).add_hash(static_cast<std::uint64_t>(how)).record_result(result);
  return result;
}

DistTensor DistOps::find_best(std::string_view op, const T& x, ReduceOp how,
                              std::optional<int> dim) {
  const TraceScope span(op);
  constexpr std::int64_t kNowhere = INT64_MAX;
  find_kernel(search_name(how), x.device().type, x.dtype());
  const std::array input{Labelled{&x, broadcast_labels(x.shape(), x.shape())}};
  const Dims dims = dim ? Dims{*dim} : input[0].labels;
  const Alignment alignment(op, input, {}, {.reduce = how});
  Distribution layout = reduced_layout(alignment, input[0], dims);
  const T values = allocate(op, layout, x.dtype(), x.device());
  layout.reduce = layout.partial.empty() ? ReduceOp::sum : ReduceOp::min;
  const T indices = allocate(op, layout, DType::int64, x.device());

  const DenseTensor shard = alignment.fetch()[0];
  if (values.has_local() && shard.numel() == 0) {
    fill_(values.local(), identity_of(how, x.dtype()));
    fill_(indices.local(), kNowhere);
  } else if (values.has_local()) {
    const auto [best, places] = best_of(shard, how, dim);
    copy_(values.local(), best);
    copy_(indices.local(), global_positions(places, DistAccess::layout(x), dims));
  }
  for (const T* result : {&values, &indices}) Origin(op, x.mesh()).add(x).record_result(*result);
  if (layout.is_pending()) {
    // Of the ranks that hold the best value, or a NaN, the one with the lowest index wins.
    const T best = settled(op, values);
    if (values.has_local()) {
      const DenseTensor& own = values.local();
      where_out(indices.local(), (own == best.local()) | ne(own, own), indices.local(), kNowhere);
    }
  }
  return settled(op, indices);
}

DistTensor DistOps::positions(const T& x, int dim) {
  const std::array input{Labelled{&x, broadcast_labels(x.shape(), x.shape())}};
  Dims shape = Dims::filled(x.ndim(), 1);
  Dims labels = Dims::filled(x.ndim(), kNoLabel);
  shape[dim] = x.shape()[dim];
  labels[dim] = dim;
  Distribution layout = Alignment("positions", input, {}, {}).operand_layout(labels, shape);
  DenseTensor shard({}, DType::int64, {}, {});
  if (const int position = x.mesh().position(); layout.is_present(position)) {
    shard = view(members_of(layout.held(position, dim), x.device()), layout.local_shape(position));
  }
  return from_dense_shards(std::move(layout), shard, x.device());
}

}  // namespace stridemesh::detail
