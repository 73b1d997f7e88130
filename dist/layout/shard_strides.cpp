#include <algorithm>
#include <numeric>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dist/layout/reshape_groups.h>
#include <stridemesh/dist/layout/shard_strides.h>

namespace stridemesh::detail {

ShardStrides::Dim ShardStrides::dim_with(Term stride, const Distribution& layout, int dim,
                                         bool exact) {
  const std::int64_t grain = layout.grain(dim, exact);
  return {stride, grain > 0 ? multiple_of(stride.factor * grain) : stride * layout.shape[dim]};
}

void ShardStrides::advance(Term stride, std::int64_t count, std::int64_t grain) {
  blur_offset(stride.factor * grain);
  if (stride.unknown != 0) {
    blur_offset(stride.factor * count);
  } else {
    offset_ += stride.factor * count;
  }
}

ShardStrides ShardStrides::dense(const Distribution& layout, MemoryLayout order) {
  ShardStrides result;
  result.dims_.resize(layout.shape.size());
  const Dims dims = memory_order(layout.shape.ndim(), order);
  Term stride{1};
  for (int k = dims.ndim() - 1; k >= 0; --k) {
    result.dims_[dims[k]] = result.dim_with(stride, layout, static_cast<int>(dims[k]), true);
    if (layout.shape[dims[k]] > 0) stride = result.dims_[dims[k]].span;
  }
  return result;
}

ShardStrides ShardStrides::unknown(int ndim) {
  ShardStrides result;
  for (int d = 0; d < ndim; ++d) {
    result.dims_.push_back({result.multiple_of(1), result.multiple_of(1)});
  }
  result.blur_offset();
  return result;
}

ShardStrides ShardStrides::common_to(const Distribution& layout, std::span<const Geometry> shards) {
  ShardStrides result;
  result.set_offsets(shards);
  const int ndim = layout.shape.ndim();
  for (int d = 0; d < ndim; ++d) {
    const std::int64_t first = shards.front().strides[d];
    std::int64_t divisor = 0;
    bool differs = false;
    for (const Geometry& shard : shards) {
      differs = differs || shard.strides[d] != first;
      divisor = std::gcd(divisor, shard.strides[d]);
    }
    const Term stride = differs ? result.multiple_of(divisor) : Term{first};
    result.dims_.push_back(result.dim_with(stride, layout, d));
  }
  for (int inner = 0; inner < ndim; ++inner) {
    for (int outer = 0; outer < ndim; ++outer) {
      const auto continues = [&](const Geometry& shard) {
        return shard.strides[outer] == shard.strides[inner] * shard.shape[inner];
      };
      if (outer != inner && layout.shape[outer] > 1 && std::ranges::all_of(shards, continues)) {
        result.dims_[inner].span = result.dims_[outer].stride;
      }
    }
  }
  return result;
}

void ShardStrides::set_offsets(std::span<const Geometry> shards) {
  offset_ = shards.front().offset;
  offset_uncertainty_ = 0;
  for (const Geometry& shard : shards) offset_uncertainty_ |= shard.offset - offset_;
}

void ShardStrides::slice_dim(const Distribution& layout, int dim, std::int64_t old_length,
                             std::int64_t old_grain, const Progression& indices) {
  const bool whole = indices.length == old_length;
  if (whole && indices.step == 1) return;
  Dim& own = dims_[dim];
  // Each shard starts at the slice's start, or at the start of one of its own runs.
  const std::int64_t grain = indices.step == 1 ? old_grain | indices.start : 1;
  advance(own.stride, indices.start, old_grain == 0 ? 0 : grain);
  own = whole ? Dim{own.stride * -1, own.span * -1}
              : dim_with(own.stride * indices.step, layout, dim);
}

void ShardStrides::select_index(int dim, std::int64_t index, std::int64_t old_grain) {
  advance(dims_[dim].stride, index, old_grain);
  dims_.erase(dims_.begin() + dim);
}

void ShardStrides::insert_repeated_dim(int dim) { dims_.insert(dims_.begin() + dim, Dim{}); }

void ShardStrides::permute_dims(const Dims& order) {
  const auto before = dims_;
  for (int d = 0; d < order.ndim(); ++d) dims_[d] = before[order[d]];
}

void ShardStrides::take_diagonal(const Distribution& layout, const Diagonal& line) {
  const Term a = dims_[line.dim1].stride;
  const Term b = dims_[line.dim2].stride;
  const int last = layout.shape.ndim() - 1;
  advance(a, line.along1.start, 0);
  advance(b, line.along2.start, 0);
  // A shard may begin at any element of the diagonal.
  if (layout.is_sharded(last)) blur_offset(a.factor | b.factor);
  const Term sum = a.unknown == b.unknown || a.factor == 0 || b.factor == 0
                       ? Term{a.factor + b.factor, a.factor == 0 ? b.unknown : a.unknown}
                       : multiple_of(std::gcd(a.factor, b.factor));
  line.replace_dims(dims_, dim_with(sum, layout, last));
}

void ShardStrides::unfold_dim(const Distribution& layout, int dim, std::int64_t step) {
  const Term stride = dims_[dim].stride;
  dims_[dim] = dim_with(stride * (layout.shape[dim] > 1 ? step : 1), layout, dim);
  dims_.push_back(dim_with(stride, layout, layout.shape.ndim() - 1));
}

bool ShardStrides::try_view(const Dims& old_shape, const Distribution& layout) {
  if (old_shape == layout.shape) return true;
  if (old_shape.product() == 0) {
    *this = dense(layout, MemoryLayout::nchw);
    return true;
  }
  decltype(dims_) viewed(layout.shape.size());
  for (const ReshapeGroup& group : reshape_groups(old_shape, layout.shape)) {
    for (std::size_t k = 1; k < group.from.size(); ++k) {
      if (dims_[group.from[k - 1]].stride != dims_[group.from[k]].span) return false;
    }
    Term stride = dims_[group.from.back()].stride;
    for (std::size_t k = group.to.size() - 1; k > 0; --k) {
      viewed[group.to[k]] = dim_with(stride, layout, static_cast<int>(group.to[k]));
      stride = viewed[group.to[k]].span;
    }
    viewed[group.to.front()] = {stride, dims_[group.from.front()].span};
  }
  dims_ = viewed;
  return true;
}

void ShardStrides::split_elements(std::int64_t factor) {
  for (Dim& dim : dims_) dim = {dim.stride * factor, dim.span * factor};
  offset_ *= factor;
  offset_uncertainty_ *= factor;
  dims_.push_back({{1}, {factor}});
}

bool ShardStrides::try_join_elements(const Dims& old_shape) {
  const std::int64_t factor = old_shape.back();
  if (old_shape.product() > 0) {
    if (!has_unit_stride(old_shape.ndim() - 1) || (offset_ | offset_uncertainty_) % factor != 0) {
      return false;
    }
    for (int d = 0; d + 1 < old_shape.ndim(); ++d) {
      if (old_shape[d] > 1 && dims_[d].stride.factor % factor != 0) return false;
    }
  }
  dims_.pop_back();
  for (Dim& dim : dims_) {
    for (Term* term : {&dim.stride, &dim.span}) {
      *term =
          term->factor % factor == 0 ? Term{term->factor / factor, term->unknown} : multiple_of(1);
    }
  }
  offset_ /= factor;
  offset_uncertainty_ /= factor;
  return true;
}

bool ShardStrides::is_contiguous(const Dims& shape, MemoryLayout order) const {
  if (shape.product() == 0) return true;
  const Dims dims = memory_order(shape.ndim(), order);
  Term expected{1};
  for (int k = dims.ndim() - 1; k >= 0; --k) {
    if (shape[dims[k]] == 1) continue;
    if (dims_[dims[k]].stride != expected) return false;
    expected = dims_[dims[k]].span;
  }
  return true;
}

}  // namespace stridemesh::detail
