#include <algorithm>
#include <cmath>

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/tools/verify/steps.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/grads.h>

namespace stridemesh::command::cases {
namespace {

using Row = std::vector<Number>;

Estimate sum_of(const Row& row) {
  Estimate total;
  for (const Number term : row) total.add(term);
  return total;
}

Estimate divided(const Estimate& total, std::int64_t count) {
  const auto divisor = static_cast<double>(std::max<std::int64_t>(count, 0));
  return {total.value / divisor, total.magnitude / divisor + kNearZero};
}

Estimate product_of(const Row& row) {
  Estimate product{1, 1};
  for (const Number factor : row) {
    product = {product.value * factor, product.magnitude * std::max(std::abs(factor), 1.0)};
  }
  return product;
}

Estimate variance_of(const Row& row) {
  const Number centre = divided(sum_of(row), std::ssize(row)).value;
  Estimate squares;
  for (const Number term : row) {
    squares.add(Estimate{std::norm(term - centre), std::pow(std::abs(term) + std::abs(centre), 2)});
  }
  return divided(squares, std::ssize(row) - 1);
}

Estimate norm_of(const Row& row, double p) {
  double total = 0;
  for (const Number term : row) total += std::pow(std::abs(term), p);
  return {std::pow(total, 1 / p), std::pow(total, 1 / p)};
}

/// Where the first largest element of `sign` times the row lies.
std::int64_t best_in(const Row& row, double sign) {
  const auto less = [sign](Number a, Number b) { return sign * a.real() < sign * b.real(); };
  return std::max_element(row.begin(), row.end(), less) - row.begin();
}

std::int64_t zeros_in(const Row& row) { return std::count(row.begin(), row.end(), 0.0); }

/// argmax and argmin take one dim, or none.
std::optional<std::int64_t> only_dim(const DimList& dims) {
  return dims.empty() ? std::nullopt : std::optional(dims[0]);
}

enum class Gives : std::uint8_t { same, sum, real, index, truth };

struct ReductionKind {
  const char* name;
  detail::Kinds kinds;
  Gives gives;
  DistTensor (*run)(const DistTensor& x, const DimList& dims, bool keepdim);
  Estimate (*reduce)(const Row& row);
};

// clang-format off
constexpr auto kReductions = std::to_array<ReductionKind>({
    {"sum", detail::kAllKinds, Gives::sum, sum, sum_of},
    {"prod", detail::kAllKinds, Gives::sum, prod, product_of},
    {"amax", detail::kOrdered, Gives::same, amax,
     [](const Row& row) { return Estimate{row[best_in(row, 1)]}; }},
    {"amin", detail::kOrdered, Gives::same, amin,
     [](const Row& row) { return Estimate{row[best_in(row, -1)]}; }},
    {"argmax", detail::kOrdered, Gives::index,
     [](const DistTensor& x, const DimList& d, bool keep) { return argmax(x, only_dim(d), keep); },
     [](const Row& row) { return Estimate{Number(best_in(row, 1))}; }},
    {"argmin", detail::kOrdered, Gives::index,
     [](const DistTensor& x, const DimList& d, bool keep) { return argmin(x, only_dim(d), keep); },
     [](const Row& row) { return Estimate{Number(best_in(row, -1))}; }},
    {"any", detail::kAllKinds, Gives::truth, any,
     [](const Row& row) { return Estimate{zeros_in(row) < std::ssize(row)}; }},
    {"all", detail::kAllKinds, Gives::truth, all,
     [](const Row& row) { return Estimate{zeros_in(row) == 0}; }},
    {"mean", detail::kInexact, Gives::same, mean,
     [](const Row& row) { return divided(sum_of(row), std::ssize(row)); }},
    {"var", detail::kInexact, Gives::real,
     [](const DistTensor& x, const DimList& d, bool keep) { return var(x, d, keep); }, variance_of},
    {"norm", detail::kInexact, Gives::real,
     [](const DistTensor& x, const DimList& d, bool keep) { return norm(x, 2, d, keep); },
     [](const Row& row) { return norm_of(row, 2); }},
});
// clang-format on

DType reduced_dtype(Gives gives, DType dtype) {
  const bool is_integral = dtype == DType::bool_ || is_integer(dtype);
  if (gives == Gives::index || (gives == Gives::sum && is_integral)) return DType::int64;
  if (gives == Gives::truth) return DType::bool_;
  return gives == Gives::real ? detail::real_dtype_of(dtype) : dtype;
}

struct DimsToReduce {
  Shape dims;  ///< None means all.
  bool keepdim;
  Shape kept;  ///< With size 1 in those dims.
  Shape result;

  DimsToReduce(Random& random, const Shape& shape, std::int64_t most)
      : dims(random.permutation(std::ssize(shape))), keepdim(random.one_in(3)), kept(shape) {
    dims.resize(random.between(0, std::min(most, std::ssize(shape))));
    for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      const bool is_reduced = dims.empty() || std::count(dims.begin(), dims.end(), dim) > 0;
      if (is_reduced) kept[dim] = 1;
      if (keepdim || !is_reduced) result.push_back(kept[dim]);
    }
  }
};

}  // namespace

void reduce_step(Case& c) {
  const ReductionKind& kind =
      kReductions[c.random.one_in(5) ? 0 : c.random.below(kReductions.size())];
  const Variable x = c.operand({.kinds = kind.kinds, .filled = kind.kinds == detail::kOrdered});
  const DimsToReduce over(c.random, x.shape(), kind.gives == Gives::index ? 1 : kMaxDims);
  const std::vector<Number> values = numbers_of(x.model);
  Estimates results;
  for (const Positions& positions : reduced_rows(x.shape(), over.kept)) {
    Row row;
    for (const std::int64_t position : positions) row.push_back(values[position]);
    results.push_back(kind.reduce(row));
  }
  c.define(kind.name, {x, over.dims, over.keepdim ? "keepdim" : "no keepdim"});
  c.expect(kind.run(x.tensor, Dims(over.dims), over.keepdim),
           c.estimated(over.result, reduced_dtype(kind.gives, x.dtype()), results,
                       kind.reduce == sum_of ? Rounding::of_sums : Rounding::of_any));
}

void reduce_grad_step(Case& c) {
  const bool averages = c.random.one_in(2);
  const Variable x = c.operand({.kinds = detail::kFloats, .filled = true});
  const DimsToReduce over(c.random, x.shape(), kMaxDims);
  const Variable dout = c.operand_like(x, over.result);
  const std::vector<Number> incoming = numbers_of(dout.model);
  const std::int64_t terms = count_of(x.shape()) / count_of(over.kept);
  Estimates results;
  for (const std::int64_t row : broadcast_positions(over.kept, x.shape())) {
    results.push_back(averages ? divided(sum_of({incoming[row]}), terms) : Estimate{incoming[row]});
  }
  c.define(averages ? "mean_grad" : "sum_grad",
           {x, dout, over.dims, over.keepdim ? "keepdim" : "no keepdim"});
  const auto run = averages ? mean_grad<DistTensor> : sum_grad<DistTensor>;
  c.check(run(x.tensor, dout.tensor, Dims(over.dims), over.keepdim),
          c.estimated(x.shape(), x.dtype(), results, Rounding::of_any));
}

void matmul_step(Case& c) {
  const bool differentiates = c.random.one_in(3);
  const Variable a =
      c.operand({.kinds = differentiates ? detail::kFloats : detail::kNumbers, .least_dims = 1});
  const Shape batch(a.shape().begin(), a.shape().end() - std::min<std::int64_t>(a.ndim(), 2));
  const std::int64_t rows = a.ndim() > 1 ? a.shape()[a.ndim() - 2] : 1;
  const std::int64_t inner = a.shape().back();
  const bool is_vector = c.random.one_in(5);
  const std::int64_t columns =
      is_vector ? 1 : c.random.between(1, inner > 16 && inner < 100 ? 20 : 6);
  const Shape b_batch = is_vector ? Shape() : c.draw_narrower(batch);
  Shape b_shape = b_batch;
  Shape shape = batch;
  b_shape.push_back(inner);
  if (a.ndim() > 1) shape.push_back(rows);
  if (!is_vector) {
    b_shape.push_back(columns);
    shape.push_back(columns);
  }
  const Variable b = c.operand_like(a, b_shape);
  const std::optional<Variable> dout =
      differentiates ? std::optional(c.operand_like(a, shape)) : std::nullopt;

  const std::vector<Number> left = numbers_of(a.model);
  const std::vector<Number> right = numbers_of(b.model);
  const std::vector<Number> incoming = dout ? numbers_of(dout->model) : std::vector<Number>();
  const Positions matrix_of_b = broadcast_positions(b_batch, batch);
  Estimates product(count_of(shape));
  Estimates da(left.size());
  Estimates db(right.size());
  for (std::int64_t out = 0; out < std::ssize(product); ++out) {
    for (std::int64_t k = 0; k < inner; ++k) {
      const std::int64_t in_a = out / columns * inner + k;
      const std::int64_t in_b =
          (matrix_of_b[out / columns / rows] * inner + k) * columns + out % columns;
      product[out].add(left[in_a] * right[in_b]);
      if (!dout) continue;
      da[in_a].add(incoming[out] * right[in_b]);
      db[in_b].add(incoming[out] * left[in_a]);
    }
  }
  if (!dout) {
    c.define("matmul", {a, b});
    c.expect(matmul(a.tensor, b.tensor), c.estimated(shape, a.dtype(), product, Rounding::of_sums));
    return;
  }
  c.define("matmul_grad", {a, *dout, b});
  const auto grads = matmul_grad(a.tensor, dout->tensor, b.tensor);
  c.check(grads.first, c.estimated(a.shape(), a.dtype(), da, Rounding::of_sums));
  c.check(grads.second, c.estimated(b.shape(), b.dtype(), db, Rounding::of_sums));
}

}  // namespace stridemesh::command::cases
