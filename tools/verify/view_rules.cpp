#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/derived_views.h>
#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/layout/reshape_groups.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/tools/verify/view_rules.h>

namespace stridemesh::command::cases {
namespace {

using detail::DistAccess;

Promise alias_unless(bool may_copy) {
  return may_copy ? Promise::alias_or_snapshot : Promise::alias;
}

bool has_sharded_storage(const DistTensor& x) { return DistAccess::parts(x).mirrored_bytes < 0; }

bool steps_over_stripes(const DistTensor& x, const std::vector<Index>& entries) {
  int dim = 0;
  for (const Index& entry : entries) {
    const auto* range = std::get_if<Slice>(&entry);
    if (range != nullptr && std::abs(range->step) > 1 && is_striped(DistAccess::layout(x), dim)) {
      return true;
    }
    dim += std::holds_alternative<Ellipsis>(entry) ? detail::ellipsis_dims(entries, x.ndim())
                                                   : !std::holds_alternative<NewAxis>(entry);
  }
  return false;
}

/// Whether the reshape only merges dims, none of them striped, of contiguous shards.
bool merges_freely(const DistTensor& x, const Dims& shape) {
  if (x.numel() == 0) return true;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (is_striped(DistAccess::layout(x), dim)) return false;
  }
  const detail::ReshapeGroups groups = detail::reshape_groups(x.shape(), shape);
  return x.is_contiguous() && std::all_of(groups.begin(), groups.end(),
                                          [](const auto& group) { return group.to.size() == 1; });
}

Promise promise_for_retyping(const DistTensor& x, const std::optional<DType>& dtype) {
  detail::Geometry on_one_rank = DistAccess::parts(x).model;
  try {
    dtype ? retype(on_one_rank, x.dtype(), *dtype) : void(join_complex(on_one_rank, x.dtype()));
  } catch (const ValueError&) {
    return Promise::refusal;
  }
  return alias_unless(has_sharded_storage(x) || DistAccess::layout(x).is_pending());
}

}  // namespace

Promise promise_for(const DistTensor& x, const ViewStep& step, const Dims& shape) {
  const detail::Distribution& layout = DistAccess::layout(x);
  const auto dim = [&](const char* name) {
    return detail::wrap_dim("verify", step.number(name), x.ndim());
  };
  if (step.dtype || step.op == ViewOp::as_complex) return promise_for_retyping(x, step.dtype);
  switch (step.op) {
    case ViewOp::index:
      return alias_unless(steps_over_stripes(x, step.index));
    case ViewOp::diagonal:
      return alias_unless(is_striped(layout, dim("dim1")) || is_striped(layout, dim("dim2")));
    case ViewOp::unfold:
      return alias_unless(layout.is_sharded(dim("dim")));
    case ViewOp::as_real:
    case ViewOp::real:
    case ViewOp::imag:
      return alias_unless(layout.is_pending() && layout.reduce != ReduceOp::sum);
    case ViewOp::view:
    case ViewOp::reshape:
    case ViewOp::flatten:
      if (!try_view(DistAccess::parts(x).model, shape)) {
        return step.op == ViewOp::view ? Promise::refusal : Promise::copy;
      }
      return alias_unless(has_sharded_storage(x) && !merges_freely(x, shape));
    default:
      return Promise::alias;
  }
}

Promise promise_for_contiguous(const DistTensor& x, MemoryLayout order) {
  if (!DistAccess::parts(x).model.is_contiguous(order)) return Promise::copy;
  return alias_unless(has_sharded_storage(x));
}

}  // namespace stridemesh::command::cases
