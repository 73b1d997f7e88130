// The checks of shapes that the reductions, matmul and the layers make for both tensor types.

#include <algorithm>

#include <stridemesh/transform/compute/layers.h>
#include <stridemesh/transform/compute/matmul.h>

namespace stridemesh::detail {

ReducedDims::ReducedDims(std::string_view op, const Dims& shape, const Dims& dims)
    : op_(op), shape_(shape), dims_(wrap_dims(op, dims, std::max(shape.ndim(), 1))) {
  if (dims.empty() || shape.empty()) dims_ = memory_order(shape.ndim(), MemoryLayout::nchw);
  std::sort(dims_.begin(), dims_.end());
  Dims sizes;
  for (const std::int64_t d : dims_) sizes.push_back(shape[d]);
  count_ = sizes.product();
}

void ReducedDims::check_not_empty() const {
  if (count_ == 0) {
    fail<ValueError>(op_, "there are no elements to choose from in dims ", dims_, " of shape ",
                     shape_);
  }
}

Dims product_shape(std::string_view op, const Dims& a, const Dims& b) {
  const auto refuse = [&](std::string_view why) {
    fail<ValueError>(op, "cannot multiply shapes ", a, " and ", b, ": ", why);
  };
  if (a.empty() || b.empty()) refuse("each needs at least one dim");
  if (a.back() != b[std::max(b.ndim() - 2, 0)]) refuse("the inner sizes differ");
  const auto batch_of = [](Dims shape) {
    shape.resize(std::max(shape.ndim() - 2, 0));
    return shape;
  };
  Dims shape = batch_of(a);
  if (!broadcast_with(shape, batch_of(b))) refuse("the batch dims do not broadcast");
  shape.push_back(a.ndim() > 1 ? a[a.ndim() - 2] : 1);
  shape.push_back(b.ndim() > 1 ? b.back() : 1);
  return shape;
}

Dims normalized_dims(std::string_view op, const Dims& shape, const Dims& normalized_shape) {
  const int first = shape.ndim() - normalized_shape.ndim();
  if (normalized_shape.empty() || first < 0 ||
      !std::equal(normalized_shape.begin(), normalized_shape.end(), shape.begin() + first)) {
    fail<ValueError>(op, "shape ", shape, " does not end in the normalized shape ",
                     normalized_shape);
  }
  Dims dims;
  for (int d = first; d < shape.ndim(); ++d) dims.push_back(d);
  return dims;
}

int class_dim(std::string_view op, const Dims& logits, const Dims& target) {
  const int dim = logits.ndim() > 1 ? 1 : 0;
  Dims rows = logits;
  if (!rows.empty()) rows.erase(rows.begin() + dim);
  if (logits.empty() || rows != target) {
    fail<ValueError>(op, "logits of shape ", logits, ", with the classes in dim ", dim,
                     ", do not fit a target of shape ", target);
  }
  return dim;
}

}  // namespace stridemesh::detail
