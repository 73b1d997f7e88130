#include <algorithm>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/kernels/element_op.h>
#include <stridemesh/transform/autograd/gradient_sum.h>
#include <stridemesh/transform/ops/overlap_grads.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

bool can_add_to(const GradientTerm& term) {
  return term.is_new && !term.value.is_read_only() &&
         term.value.is_contiguous(term.value.memory_layout());
}

void add_term(std::optional<GradientTerm>& sum, GradientTerm term) {
  if (sum && !can_add_to(*sum)) std::swap(*sum, term);
  if (!sum) {
    sum = std::move(term);
  } else if (can_add_to(*sum)) {
    add_(sum->value, term.value);
  } else {
    sum = {sum->value + term.value, true};
  }
}

/// `value` as the same type of tensor as x.
AnyTensor of_type(std::string_view op, const AnyTensor& x, const AnyTensor& value) {
  if (x.is_distributed() || !value.is_distributed()) return beside(op, x, value);
  return AnyTensor(value.type().gathered(op, value));
}

/// If `view` only permutes and reshapes `root`, its gradient in the root's shape, as a view.
std::optional<AnyTensor> rearranged_for(const AnyTensor& root, const AnyTensor& view,
                                        const AnyTensor& value) {
  const Geometry& base = root.type().geometry(root);
  const Geometry& seen = view.type().geometry(view);
  if (view.dtype() != root.dtype() || seen.numel() != base.numel() || seen.numel() == 0 ||
      seen.offset != base.offset || !base.is_contiguous()) {
    return std::nullopt;
  }
  Dims order = memory_order(seen.ndim(), MemoryLayout::nchw);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return seen.strides[a] > seen.strides[b]; });
  Geometry sorted;
  for (const std::int64_t d : order) {
    sorted.shape.push_back(seen.shape[d]);
    sorted.strides.push_back(seen.strides[d]);
  }
  if (!sorted.is_contiguous()) return std::nullopt;
  return value.type().view_if_any(permute(value, order), root.shape());
}

/// If `view` unfolds one dim of the dense `root`, its gradient as one for the root.
std::optional<AnyTensor> folded_for(const AnyTensor& root, const AnyTensor& view,
                                    const AnyTensor& value) {
  const Geometry& base = root.type().geometry(root);
  const Geometry& seen = view.type().geometry(view);
  if (root.is_distributed() || view.dtype() != root.dtype() || seen.ndim() != base.ndim() + 1 ||
      seen.numel() == 0 || !base.is_contiguous(base.layout)) {
    return std::nullopt;
  }
  const std::int64_t size = seen.shape.back();
  for (int d = 0; d < base.ndim(); ++d) {
    const std::int64_t step = base.strides[d] > 0 ? seen.strides[d] / base.strides[d] : 0;
    if (step < 1 || size > base.shape[d]) continue;
    Geometry unfolded = base;
    unfold_dim(unfolded, d, size, step);
    unfolded.layout = seen.layout;
    if (unfolded != seen) continue;
    return AnyTensor(unfold_grad(root.as<DenseTensor>(), value.as<DenseTensor>(), d, size, step));
  }
  return std::nullopt;
}

std::unique_ptr<AnySelection> rows_of(std::string_view op, const AnyTensor& table,
                                      const AnyTensor& ids) {
  return table.type().functions.resolve(op, table, {ids}, nullptr);
}

}  // namespace

AnyTensor summed_for(std::string_view op, const AnyTensor& x, AnyTensor terms) {
  if (!is_complex(x.dtype()) && is_complex(terms.dtype())) terms = real(terms);
  if (terms.shape() == x.shape()) return terms;
  // An assignment drops leading dims of size 1.
  while (terms.ndim() < x.ndim() && x.shape()[x.ndim() - terms.ndim() - 1] == 1) {
    terms = unsqueeze(terms, 0);
  }
  if (!broadcasts_to(x.shape(), terms.shape())) {
    fail<ValueError>(op, "a gradient of shape ", terms.shape(), " does not fit an input of shape ",
                     x.shape());
  }
  const int added = terms.ndim() - x.ndim();
  Dims dims;
  for (int d = 0; d < terms.ndim(); ++d) {
    if (d < added || terms.shape()[d] != x.shape()[d - added]) dims.push_back(d);
  }
  if (std::any_of(dims.begin(), dims.end(), [&](auto d) { return terms.shape()[d] != 1; })) {
    // Float8 and the wider unsigned types have no sum of their own.
    if (kind_of(terms.dtype()) == 0) terms = to(terms, sum_dtype_of(terms.dtype()));
    terms = ReducedDims(op, terms.shape(), dims).reduce(terms, ReduceOp::sum);
  }
  for (int d = 0; d < added; ++d) terms = select(terms, 0, 0);
  return terms;
}

AnyTensor own_gradient(std::string_view op, const AnyTensor& x, const GradientTerm& term,
                       Device device, GradLayout layout) {
  const bool fits = can_add_to(term) && term.value.memory_layout() == x.memory_layout();
  return x.type().as_grad(op, x, term.value, device, layout, !fits);
}

void add_sparse(std::string_view op, const AnyTensor& target,
                const SelectedRowsOf<AnyTensor>& rows) {
  rows_of(op, target, rows.rows())->write(rows.values(), true);
}

void GradientSum::add(const GradEdge& edge, GradientTerm term) {
  const AnyTensor summed = summed_for(op_, edge.view, term.value);
  term.is_new |= summed.type().storage_id(summed) != term.value.type().storage_id(term.value);
  term.value = of_type(op_, edge.view, summed);
  if (!reads_root(edge)) {
    if (root_ == nullptr) return add_to_shadow(edge.view, term.value);
    // A shadow would take three passes over memory.
    if (const auto alias = rearranged_for(*root_, edge.view, term.value)) {
      term.value = *alias;
    } else if (const auto folded = folded_for(*root_, edge.view, term.value)) {
      term = {*folded, true};
    } else {
      return add_to_shadow(edge.view, term.value);
    }
  }

  const TensorType& type = root_->type();
  if (!unmoved_ || (type.have_one_layout(unmoved_->value, term.value) &&
                    unmoved_->value.dtype() == term.value.dtype())) {
    return add_term(unmoved_, std::move(term));
  }
  if (type.is_partial(term.value) && !type.is_partial(unmoved_->value)) std::swap(term, *unmoved_);
  add_term(moved_, moved(term));
}

void GradientSum::add(const GradEdge& edge, const SelectedRowsOf<AnyTensor>& rows) {
  if (reads_root(edge)) return add_rows(rows);
  const AnyTensor table = zeros_like(edge.view);
  add_sparse(op_, table, rows);
  add(edge, {table, true});
}

GradientTerm GradientSum::moved(const GradientTerm& term) const {
  const TensorType& type = root_->type();
  AnyTensor value =
      type.as_grad(op_, *root_, term.value, root_->device(), GradLayout::reduced, false);
  const bool is_new = term.is_new || type.storage_id(value) != type.storage_id(term.value);
  return {std::move(value), is_new};
}

AnyTensor GradientSum::shadow_of(const AnyTensor& view) {
  return view.type().shadow_of(view, root_, shadow_ ? *shadow_ : shadow_.emplace());
}

void GradientSum::add_to_shadow(const AnyTensor& view, AnyTensor value) {
  AnyTensor place = shadow_of(view);
  // Repeats are summed where their terms lie, before anything moves.
  for (int d = 0; d < view.ndim(); ++d) {
    if (view.shape()[d] > 1 && view.type().geometry(view).strides[d] == 0) {
      place = narrow(place, d, 0, 1);
    }
  }
  view.type().accumulate(op_, place, summed_for(op_, place, std::move(value)));
}

std::optional<GradientTerm> GradientSum::without_shadow(bool in_any_layout) {
  if (in_any_layout && !moved_ && sparse_.empty()) return std::exchange(unmoved_, std::nullopt);
  if (unmoved_) add_term(moved_, moved(*std::exchange(unmoved_, std::nullopt)));
  if (!sparse_.empty()) {
    const AnyTensor table =
        moved_ ? own_gradient(op_, *root_, *moved_, root_->device(), GradLayout::reduced)
               : zeros_like(*root_);
    for (const auto& rows : std::exchange(sparse_, {})) add_sparse(op_, table, rows);
    moved_ = {table, true};
  }
  return std::exchange(moved_, std::nullopt);
}

GradientTerm GradientSum::total(bool in_any_layout) {
  if (shadow_) {
    const AnyTensor sums = shadow_of(*root_);
    const bool is_block = sums.is_contiguous(sums.memory_layout());
    add_term(moved_, {is_block ? sums : sums.type().take(op_, sums), true});
    shadow_.reset();
  }
  return without_shadow(in_any_layout).value();
}

GradientValue GradientSum::total_to_keep() {
  if (unmoved_ || moved_ || shadow_) {
    return own_gradient(op_, *root_, total(true), root_->device(), GradLayout::reduced);
  }
  if (sparse_.size() == 1) return sparse_.front();
  std::vector<AnyTensor> ids;
  std::vector<AnyTensor> values;
  for (const SelectedRowsOf<AnyTensor>& rows : sparse_) {
    ids.push_back(rows.rows());
    values.push_back(rows.values());
  }
  return rows_of(op_, root_->type().stand_in(*root_), cat(ids))->collect(cat(values));
}

GradientTerm GradientSum::take(const AnyTensor& view, GradientSum* former) {
  if (const std::optional<GradientTerm> rest = without_shadow(true)) {
    add_to_shadow(*root_, rest->value);
  }
  AnyTensor part = view.type().take(op_, shadow_of(view));
  // Every node that has read the former value is older, so none has added to it yet.
  if (former != nullptr) former->shadow_ = std::move(shadow_);
  return {std::move(part), true};
}

}  // namespace stridemesh::detail
