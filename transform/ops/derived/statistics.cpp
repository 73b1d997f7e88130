// Reductions and scans that are made of the basic ones.

#include <algorithm>
#include <cmath>

#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

AnyTensor as_asked(X x, A a) { return to(x, dtype_or(a, x.dtype())); }

/// Integers are carried in int64, so they are narrowed again.
AnyTensor reduced_as_asked(X x, A a, const OpDef& op) {
  return as_asked(run_as(a.name, op, as_asked(x, a), a["dim"], a["keepdim"]), a);
}

OpResults extremes(X x, A a, bool largest) {
  if (!a.has("dim")) return {largest ? amax(x) : amin(x)};
  if (a[1].get_if<AnyTensor>() != nullptr) return {largest ? maximum(x, a[1]) : minimum(x, a[1])};
  if (!is_integer(a.number(1).dtype())) {
    fail<TypeError>(a.name, "dim must be an integer or a tensor, not ", a.number(1));
  }
  const int dim = dim_of(x, a);
  const AnyTensor indices = largest ? argmax(x, dim, true) : argmin(x, dim, true);
  const AnyTensor values = gather(x, dim, indices);
  if (a.flag("keepdim")) return {values, indices};
  return {squeeze(values, dim), squeeze(indices, dim)};
}

double correction_of(A a) {
  if (a.has("correction") && a.has("unbiased")) {
    fail<TypeError>(a.name, "pass `unbiased` or `correction`, not both");
  }
  return a.has("correction") ? a.real("correction") : a.has("unbiased") ? a.real("unbiased") : 1;
}

/// As a norm, whose gradient at 0 is 0.
AnyTensor deviation(X x, A a) {
  check_kind(a.name, x.dtype(), kInexact);
  const ReducedDims over(a.name, x.shape(), a.dims("dim"));
  const AnyTensor centred = x - over.statistic(x, ReduceOp::sum) / over.count();
  const double divisor = std::max(static_cast<double>(over.count()) - correction_of(a), 0.0);
  return norm(centred, 2, over.dims(), a.flag("keepdim")) / std::sqrt(divisor);
}

AnyTensor mean_of(X x, A a) { return mean(x, a.dims("dim"), a.flag("keepdim")); }

AnyTensor log_sum_exp(X x, A a) {
  const ReducedDims over(a.name, x.shape(), a.dims("dim"));
  const AnyTensor shift = [&] {
    const GradMode off(false);
    const AnyTensor largest = over.statistic(real(x), ReduceOp::max);
    return where(isinf(largest), 0, largest);
  }();
  const AnyTensor total = log(over.statistic(exp(x - shift), ReduceOp::sum)) + shift;
  return a.flag("keepdim") ? total : squeeze(total, over.dims());
}

AnyTensor zero_for_nan(X x) { return where(isnan(x), false, x); }

AnyTensor mean_without_nan(X given, A a) {
  const AnyTensor x = as_asked(given, a);
  check_kind(a.name, x.dtype(), kInexact);
  const ReducedDims over(a.name, x.shape(), a.dims("dim"));
  const bool keepdim = a.flag("keepdim");
  const AnyTensor total = over.reduce(zero_for_nan(x), ReduceOp::sum, keepdim);
  return to(total / over.reduce(eq(x, x), ReduceOp::sum, keepdim), x.dtype());
}

AnyTensor norm_as_asked(X x, A a) {
  return norm(as_asked(x, a), a.real(1), a.dims("dim"), a.flag("keepdim"));
}

/// Each step doubles how many elements a product covers. It never divides, so the gradient is right
/// at zeros.
AnyTensor running_products(X given, A a) {
  const AnyTensor x = as_asked(given, a);
  check_kind(a.name, x.dtype(), kAllKinds);
  const int dim = dim_of(x, a);
  const Int length = with_dim(x).size(dim);
  AnyTensor products = to(x, sum_dtype_of(x.dtype()));
  for (Int step = 1; step < length; step *= 2) {
    const AnyTensor earlier = full_as(a, x, x.shape(), 1, products.dtype());
    copy_(narrow(earlier, dim, step, length - step), narrow(products, dim, 0, length - step));
    products = products * earlier;
  }
  return a.has("dtype") || is_floating_point(x.dtype()) ? to(products, x.dtype()) : products;
}

AnyTensor differences(X x, A a) {
  const int dim = wrap_dim(a.name, a.integer("dim"), x.ndim());
  if (a.integer("n") < 0)
    fail<ValueError>(a.name, "n must not be negative, but it is ", a.integer("n"));
  if (a.integer("n") == 0) return x;
  std::vector<AnyTensor> parts{x};
  if (a.has("prepend")) parts.insert(parts.begin(), a.tensor("prepend"));
  if (a.has("append")) parts.push_back(a.tensor("append"));
  AnyTensor result = parts.size() > 1 ? cat(parts, dim) : x;
  for (Int left = std::min(a.integer("n"), result.size(dim)); left > 0; --left) {
    const AnyTensor later = slice(result, dim, Slice(1, {}));
    const AnyTensor earlier = slice(result, dim, Slice({}, -1));
    result = result.dtype() == DType::bool_ ? later ^ earlier : later - earlier;
  }
  return result;
}

AnyTensor counts_of_bins(X x, A a) {
  if (x.ndim() != 1 || a.integer("minlength") < 0 ||
      (a.has("weights") && a.tensor("weights").shape() != x.shape())) {
    fail<ValueError>(a.name, "x of shape ", x.shape(),
                     " must be a vector, as long as any weights, ", "and minlength ",
                     a.integer("minlength"), " must not be negative");
  }
  check_ids(a, x, INT64_MAX);
  const Int bins = std::max(x.numel() > 0 ? integer_in(a, amax(x)) + 1 : 0, a.integer("minlength"));
  DType dtype = DType::int64;
  if (a.has("weights"))
    dtype = a.tensor(1).dtype() == DType::float32 ? DType::float32 : DType::float64;
  const AnyTensor counts = full_as(a, x, {bins}, 0, dtype);
  return index_put_(counts, {x}, a.has("weights") ? OpArg(to(a.tensor(1), dtype)) : OpArg(1), true);
}

// clang-format off
constexpr auto kStatisticsRows = std::to_array<Row>({
    {"x.sum.dtype(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "The sum of x cast to `dtype`.", viewed,
     [](X x, A a) { return reduced_as_asked(x, a, kSumOp); }, "9(2,3) 1 True int32"},
    {"x.prod.dtype(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "The product of x cast to `dtype`.", viewed,
     [](X x, A a) { return reduced_as_asked(x, a, kProdOp); }, "9(2,3) 1 False float64"},
    {"x.mean.dtype(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "The mean of x cast to `dtype`.", viewed,
     [](X x, A a) { return reduced_as_asked(x, a, kMeanOp); }, "9(2,3) 1 False float64"},
    {"x.cumsum.dtype(dim:integer, dtype:dtype=None)", "The running sums of x cast to `dtype`.",
     viewed, [](X x, A a) { return as_asked(cumsum(as_asked(x, a), a.integer(1)), a); },
     "9(5) 0 int32"},
    {"x.norm.dtype(p:real=2, dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "The p-norm of x cast to `dtype`.", viewed, norm_as_asked, "(2,3) 2 1 False float64"},
    {"x.softmax.dtype(dim:integer, dtype:dtype=None)", "The softmax of x cast to `dtype`.", viewed,
     [](X x, A a) { return softmax(as_asked(x, a), a.integer(1)); }, "3(4) 0 float64"},
    {"x.log_softmax.dtype(dim:integer, dtype:dtype=None)", "The log_softmax of x cast to `dtype`.",
     viewed, [](X x, A a) { return log_softmax(as_asked(x, a), a.integer(1)); }, "3(4) 0 float64"},
    {"vector_norm(x, ord:real=2, dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "norm(), under the names of torch.linalg.", viewed, norm_as_asked, "(2,3) 3 1"},
    {"x.dist(other, p:real=2)", "The p-norm of x - other.", promoted,
     [](X x, A a) { return norm(x - a[1], a.real(2)); }, "(2,3) (3)"},
    {"x.max(dim:operand=None, keepdim:flag=False) -> any",
     "The largest element, or along `dim` those and their indices. With a tensor it is maximum().",
     copied, [](X x, A a) { return extremes(x, a, true); }, "(2,4) 1; (3)"},
    {"x.min(dim:operand=None, keepdim:flag=False) -> any",
     "The smallest element, or along `dim` those and their indices. With a tensor it is minimum().",
     copied, [](X x, A a) { return extremes(x, a, false); }, "(4,2) 0 True; (3) (3)"},
    {"x.aminmax(dim:dims=None, keepdim:flag=False) -> pair", "amin() and amax().", copied,
     [](X x, A a) {
       return OpResults{amin(x, a.dims(1), a.flag(2)), amax(x, a.dims(1), a.flag(2))};
     }, "(2,3) 1"},
    {"x.std(dim:dims=None, unbiased:flag=None, keepdim:flag=False, correction:real=None)",
     "The square root of var().", promoted, deviation, "(2,4) 1 False True"},
    {"std_mean(x, dim:dims=None, unbiased:flag=None, keepdim:flag=False, correction:real=None)"
     " -> pair", "std() and mean().", promoted,
     [](X x, A a) { return OpResults{deviation(x, a), mean_of(x, a)}; }, "(4,2) 0"},
    {"var_mean(x, dim:dims=None, unbiased:flag=None, keepdim:flag=False, correction:real=None)"
     " -> pair", "var() and mean().", promoted,
     [](X x, A a) {
       return OpResults{var(x, a.dims(1), a.flag("keepdim"), correction_of(a)), mean_of(x, a)};
     }, "(4,2) 0"},
    {"x.logsumexp(dim:dims, keepdim:flag=False)", "log(sum(exp(x))), without overflow.", floats,
     log_sum_exp, "(2,4) 1"},
    {"x.count_nonzero(dim:dims=None)", "How many elements are not 0.", copied,
     [](X x, A a) { return sum(x != 0, a.dims(1)); }, "3(2,4) 1"},
    {"x.nansum(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "The sum of the elements that are not NaN.", copied,
     [](X x, A a) { return reduced_as_asked(zero_for_nan(x), a, kSumOp); }, "(2,3) 1"},
    {"x.nanmean(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "The mean of the elements that are not NaN.", copied, mean_without_nan, "(2,3) 1"},
    {"x.cumprod(dim:integer, dtype:dtype=None)", "The running products along `dim`.", copied,
     running_products, "(5) 0"},
    {"x.diff(n:integer=1, dim:integer=-1, prepend=None, append=None)",
     "The differences of neighbours along `dim`, taken n times.", copied, differences,
     "(2,4) 2 1 (2,1)"},
    {"x.bincount(weights=None, minlength:integer=0)",
     "How often each integer from 0 on occurs in a vector, or the sum of its weights.", copied,
     counts_of_bins, "4(7); 4(5) 9(5) 6"},
});
// clang-format on

[[maybe_unused]] const bool has_statistics = define_rows(kStatisticsRows);

}  // namespace
}  // namespace stridemesh::detail::derived
