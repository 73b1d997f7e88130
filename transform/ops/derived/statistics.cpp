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
     "dtype: A dtype that `x` is cast to first, and that the result has.",
     viewed,
     [](X x, A a) { return reduced_as_asked(x, a, kSumOp); }, "9(2,3) 1 True int32"},
    {"x.prod.dtype(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "dtype: A dtype that `x` is cast to first, and that the result has.",
     viewed,
     [](X x, A a) { return reduced_as_asked(x, a, kProdOp); }, "9(2,3) 1 False float64"},
    {"x.mean.dtype(dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "dtype: A dtype that `x` is cast to first.",
     viewed,
     [](X x, A a) { return reduced_as_asked(x, a, kMeanOp); }, "9(2,3) 1 False float64"},
    {"x.cumsum.dtype(dim:integer, dtype:dtype=None)",
     "dtype: A dtype that `x` is cast to first, and that the result has.",
     viewed, [](X x, A a) { return as_asked(cumsum(as_asked(x, a), a.integer(1)), a); },
     "9(5) 0 int32"},
    {"x.norm.dtype(p:real=2, dim:dims=None, keepdim:flag=False, dtype:dtype=None)",
     "dtype: A dtype that `x` is cast to first.",
     viewed, norm_as_asked, "(2,3) 2 1 False float64"},
    {"x.softmax.dtype(dim:integer, dtype:dtype=None)",
     "dtype: A dtype that `x` is cast to first.",
     viewed,
     [](X x, A a) { return softmax(as_asked(x, a), a.integer(1)); }, "3(4) 0 float64"},
    {"x.log_softmax.dtype(dim:integer, dtype:dtype=None)",
     "dtype: A dtype that `x` is cast to first.",
     viewed, [](X x, A a) { return log_softmax(as_asked(x, a), a.integer(1)); }, "3(4) 0 float64"},
    {"vector_norm(x, ord:real=2, dim:dims=None, keepdim:flag=False, dtype:dtype=None)", R"(
Returns `norm()`, under the names of `torch.linalg.vector_norm`.
ord: The order. Infinity gives the largest magnitude, and 0 counts the nonzero elements.
dtype: A dtype that `x` is cast to first.
Like: norm
>>> sm.vector_norm([3.0, -4.0], ord=1).item()
7.0)",
     viewed, norm_as_asked, "(2,3) 3 1"},
    {"x.dist(other, p:real=2)", R"(
Returns the distance between two tensors: the p-norm of `x - other`.
other: A tensor that broadcasts against `x`.
p: The order of the norm.
Returns: A tensor with no dims.
Communicates: An operand whose layout differs from the other's, and one number if they are
  sharded.
ValueError: The shapes do not broadcast.
>>> sm.dist([1.0, 1.0], [4.0, 5.0]).item()
5.0)",
     promoted,
     [](X x, A a) { return norm(x - a[1], a.real(2)); }, "(2,3) (3)"},
    {"x.max(dim:operand=None, keepdim:flag=False) -> any", R"(
Returns the largest element, or the largest ones along a dim with their indices.
dim: The dim to reduce, or None for all elements. A tensor in its place gives `maximum()`.
Returns: A tensor with no dims. With a dim, a named tuple `(values, indices)`.
Like: argmax
>>> sm.max([[1, 7], [4, 2]]).item(), sm.max([[1, 7], [4, 2]], 1).indices.tolist()
(7, [1, 0]))",
     copied, [](X x, A a) { return extremes(x, a, true); }, "(2,4) 1; (3)"},
    {"x.min(dim:operand=None, keepdim:flag=False) -> any", R"(
Returns the smallest element, or the smallest ones along a dim with their indices.
dim: The dim to reduce, or None for all elements. A tensor in its place gives `minimum()`.
Like: max
>>> sm.min([[1, 7], [4, 2]]).item(), sm.min([[1, 7], [4, 2]], 1).indices.tolist()
(1, [0, 1]))",
     copied, [](X x, A a) { return extremes(x, a, false); }, "(4,2) 0 True; (3) (3)"},
    {"x.aminmax(dim:dims=None, keepdim:flag=False) -> pair", R"(
Returns the smallest and the largest element over some dims.
Returns: The pair of `amin()` and `amax()`.
Like: amax
>>> [bound.item() for bound in sm.aminmax([3, -1, 7])]
[-1, 7])",
     copied,
     [](X x, A a) {
       return OpResults{amin(x, a.dims(1), a.flag(2)), amax(x, a.dims(1), a.flag(2))};
     }, "(2,3) 1"},
    {"x.std(dim:dims=None, unbiased:flag=None, keepdim:flag=False, correction:real=None)", R"(
Returns the standard deviation, which is the square root of `var()`.
unbiased: True means `correction=1`, and False means `correction=0`.
Like: var
Communicates: Over a sharded dim, two numbers for each result.
TypeError: `x` holds integers or bool, or both `unbiased` and `correction` are given.
>>> sm.std([1.0, 3.0, 5.0]).item()
2.0)",
     promoted, deviation, "(2,4) 1 False True"},
    {"std_mean(x, dim:dims=None, unbiased:flag=None, keepdim:flag=False, correction:real=None)"
     " -> pair", R"(
Returns the standard deviation and the mean over some dims.
Returns: The pair of `std()` and `mean()`.
Like: std
>>> [value.item() for value in sm.std_mean([1.0, 3.0, 5.0])]
[2.0, 3.0])",
     promoted,
     [](X x, A a) { return OpResults{deviation(x, a), mean_of(x, a)}; }, "(4,2) 0"},
    {"var_mean(x, dim:dims=None, unbiased:flag=None, keepdim:flag=False, correction:real=None)"
     " -> pair", R"(
Returns the variance and the mean over some dims.
Returns: The pair of `var()` and `mean()`.
Communicates: As those two do.
Like: std
>>> [value.item() for value in sm.var_mean([1.0, 3.0, 5.0])]
[4.0, 3.0])",
     promoted,
     [](X x, A a) {
       return OpResults{var(x, a.dims(1), a.flag("keepdim"), correction_of(a)), mean_of(x, a)};
     }, "(4,2) 0"},
    {"x.logsumexp(dim:dims, keepdim:flag=False)", R"(
Returns `log(sum(exp(x)))` over some dims, without overflow.
dim: The dim or dims to reduce.
Like: sum
Communicates: Over a sharded dim, two numbers for each result.
>>> sm.logsumexp([[1000.0, 1000.0]], 1).numpy()
array([1000.69314718]))",
     floats,
     log_sum_exp, "(2,4) 1"},
    {"x.count_nonzero(dim:dims=None)", R"(
Counts the elements that are not 0 over some dims.
Like: sum
Returns: A tensor of int64 without the reduced dims.
Communicates: As `sum()`.
>>> sm.count_nonzero([[0, 5], [7, 1]], 1).tolist()
[1, 2])",
     copied,
     [](X x, A a) { return sum(x != 0, a.dims(1)); }, "3(2,4) 1"},
    {"x.nansum(dim:dims=None, keepdim:flag=False, dtype:dtype=None)", R"(
Returns the sum of the elements that are not NaN, over some dims.
dtype: A dtype that `x` is cast to first, and that the result has.
Like: sum
>>> sm.nansum([1.0, np.nan, 3.0]).item()
4.0)",
     copied,
     [](X x, A a) { return reduced_as_asked(zero_for_nan(x), a, kSumOp); }, "(2,3) 1"},
    {"x.nanmean(dim:dims=None, keepdim:flag=False, dtype:dtype=None)", R"(
Returns the mean of the elements that are not NaN, over some dims.
dtype: A dtype that `x` is cast to first.
Like: mean
Communicates: Over a sharded dim, a sum and a count for each result.
>>> sm.nanmean([1.0, np.nan, 3.0]).item()
2.0)",
     copied, mean_without_nan, "(2,3) 1"},
    {"x.cumprod(dim:integer, dtype:dtype=None)", R"(
Returns the running products along a dim. Bool and integers give int64.
dim: The dim to multiply along.
dtype: A dtype that `x` is cast to first, and that the result has.
Returns: A tensor of the shape of `x`.
Communicates: Along a sharded dim, up to a shard for each doubling of the number of shards.
>>> sm.cumprod([1, 2, 3, 4], 0).tolist()
[1, 2, 6, 24])",
     copied,
     running_products, "(5) 0"},
    {"x.diff(n:integer=1, dim:integer=-1, prepend=None, append=None)", R"(
Returns the differences between neighbours along a dim. For bool they are exclusive ors.
n: How often to take differences.
dim: The dim to take them along.
prepend: A tensor that is first joined to the start of `dim`.
append: A tensor that is first joined to its end.
Returns: A tensor whose `dim` is `n` shorter than the joined one.
Communicates: Along a sharded dim, the elements at the shard boundaries.
ValueError: `n` is negative.
>>> sm.diff([1, 4, 9, 16]).tolist()
[3, 5, 7])",
     copied, differences,
     "(2,4) 2 1 (2,1)"},
    {"x.bincount(weights=None, minlength:integer=0)", R"(
Counts how often each integer from 0 on occurs in a vector.
x: A vector of integers that are not negative.
weights: A vector of the same length. Each integer then gets the sum of its weights.
minlength: The least length of the result.
Returns: A vector that reaches to the largest integer: of int64, or with weights of floats.
Communicates: The ranks agree on the largest integer, and send their counts to the bins'
  owners.
IndexError: An integer is negative.
ValueError: `x` is not a vector, or the weights have another shape.
>>> sm.bincount([0, 3, 3, 1]).tolist()
[1, 1, 0, 2])",
     copied,
     counts_of_bins, "4(7); 4(5) 9(5) 6"},
});
// clang-format on

[[maybe_unused]] const bool has_statistics = define_rows(kStatisticsRows);

}  // namespace
}  // namespace stridemesh::detail::derived
