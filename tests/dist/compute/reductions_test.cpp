// Reductions, matmul and the layers over random views and layouts, against plain doubles.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "operands.h"

namespace stridemesh::test {
namespace {

using Group = std::vector<double>;

double sum_of(const Group& g) { return std::accumulate(g.begin(), g.end(), 0.0); }
double mean_of(const Group& g) { return sum_of(g) / static_cast<double>(g.size()); }

double power_sum(const Group& g, double p, double centre = 0) {
  double total = 0;
  for (const double x : g) total += std::pow(std::abs(x - centre), p);
  return total;
}

double log_sum_exp(const Group& g) {
  double total = 0;
  for (const double x : g) total += std::exp(x);
  return std::log(total);
}

Array without_dims(Array x, const Ints& dims) {
  for (std::size_t k = dims.size(); k-- > 0;) x.shape.erase(x.shape.begin() + dims[k]);
  return x;
}

DType random_float(Random& random) {
  constexpr std::array kFloats{DType::float16, DType::bfloat16, DType::float32, DType::float64};
  return kFloats.at(random.between(0, 3));
}

Ints shape_with_dims(Random& random) {
  Ints shape = random_shape(random);
  if (shape.empty()) shape.push_back(random.between(1, 7));
  return shape;
}

void check_a_reduction(const Context& ctx, Random& random) {
  Sampler sampler(ctx, random);
  const Ints shape = random_shape(random);
  const DType dtype = random.one_in(3) ? DType::int8 : random_float(random);
  const DType summed = is_integer(dtype) ? DType::int64 : dtype;
  const Sample x = sampler.draw(shape, dtype);
  const Ints dims = sampler.some_dims(shape);
  const bool keep = random.one_in(2);
  SCOPED_TRACE(detail::concat(x.tensor, " over ", Dims(dims)));
  const auto check = [&](const char* name, const DistTensor& got, DType wanted, const Ints& over,
                         const std::function<double(const Group&)>& fold) {
    SCOPED_TRACE(name);
    const Array kept = folded(x.array, over, fold);
    expect_close(got, keep ? kept : without_dims(kept, over), wanted, 4);
  };
  const Dims list(dims);
  const auto count_of = [](const Group& g) { return std::count(g.begin(), g.end(), 0.0); };

  check("sum", sum(x.tensor, list, keep), summed, dims, sum_of);
  check("any", any(x.tensor, list, keep), DType::bool_, dims,
        [&](const Group& g) { return count_of(g) < std::ssize(g); });
  check("all", all(x.tensor, list, keep), DType::bool_, dims,
        [&](const Group& g) { return count_of(g) == 0; });
  if (x.array.values.size() <= 24) {
    check("prod", prod(x.tensor, list, keep), summed, dims, [](const Group& g) {
      return std::accumulate(g.begin(), g.end(), 1.0, std::multiplies());
    });
  }
  if (!is_integer(dtype)) {
    check("mean", mean(x.tensor, list, keep), dtype, dims, mean_of);
    check("var", var(x.tensor, list, keep), dtype, dims, [](const Group& g) {
      return power_sum(g, 2, mean_of(g)) / std::max(static_cast<double>(g.size()) - 1, 0.0);
    });
    const double p = random.between(1, 3);
    check("norm", norm(x.tensor, p, list, keep), dtype, dims,
          [&](const Group& g) { return std::pow(power_sum(g, p), 1 / p); });
  }
  if (product(shape) == 0) return;

  const auto largest = [](const Group& g) { return std::max_element(g.begin(), g.end()); };
  const auto smallest = [](const Group& g) { return std::min_element(g.begin(), g.end()); };
  check("amax", amax(x.tensor, list, keep), dtype, dims,
        [&](const Group& g) { return *largest(g); });
  check("amin", amin(x.tensor, list, keep), dtype, dims,
        [&](const Group& g) { return *smallest(g); });
  std::optional<std::int64_t> dim;
  if (dims.size() == 1) dim = dims[0];
  const Ints searched = dim ? dims : iota(std::ssize(shape));
  check("argmax", argmax(x.tensor, dim, keep), DType::int64, searched,
        [&](const Group& g) { return static_cast<double>(largest(g) - g.begin()); });
  check("argmin", argmin(x.tensor, dim, keep), DType::int64, searched,
        [&](const Group& g) { return static_cast<double>(smallest(g) - g.begin()); });
}

TEST(ComputeProperty, ReductionsMatchPlainLoops) { for_each_seed(160, check_a_reduction); }

TEST(ComputeProperty, MatmulMatchesPlainLoops) {
  for_each_seed(200, [](const Context& ctx, Random& random) {
    Sampler sampler(ctx, random);
    const DType dtype = random.one_in(5) ? DType::int32 : random_float(random);
    const Ints batch = random.values(random.between(0, 2), 1, 3);
    const auto with = [](Ints shape, const Ints& more) {
      shape.insert(shape.end(), more.begin(), more.end());
      return shape;
    };
    const Ints sizes = random.values(3, random.one_in(8) ? 0 : 1, 6);  // m, k, n
    const bool left_is_full = random.one_in(2);
    const Ints narrow_batch = sampler.narrower(batch);
    const Sample a =
        sampler.draw(with(left_is_full ? batch : narrow_batch, {sizes[0], sizes[1]}), dtype);
    const Sample b =
        sampler.draw(with(left_is_full ? narrow_batch : batch, {sizes[1], sizes[2]}), dtype);
    SCOPED_TRACE(detail::concat(a.tensor, " @ ", b.tensor));
    const Array expected = Array::of(with(batch, {sizes[0], sizes[2]}), [&](const Ints& index) {
      double total = 0;
      for (std::int64_t k = 0; k < sizes[1]; ++k) {
        Ints left = index;
        Ints right = index;
        left.back() = right[index.size() - 2] = k;
        total += a.array.at(left) * b.array.at(right);
      }
      return total;
    });
    expect_close(matmul(a.tensor, b.tensor), expected, dtype);
  });
}

TEST(ComputeProperty, SoftmaxAndCrossEntropyMatchPlainLoops) {
  for_each_seed(120, [](const Context& ctx, Random& random) {
    Sampler sampler(ctx, random);
    const Ints shape = shape_with_dims(random);
    const DType dtype = random_float(random);
    const Sample x = sampler.draw(shape, dtype);
    SCOPED_TRACE(to_string(x.tensor));
    const auto logs_along = [&](int dim) {
      const Array totals = folded(x.array, {dim}, log_sum_exp);
      return Array::of(shape, [&](const Ints& i) { return x.array.at(i) - totals.at(i); });
    };
    const int dim = random.between(0, std::ssize(shape) - 1);
    const Array logs = logs_along(dim);
    expect_close(log_softmax(x.tensor, dim), logs, dtype);
    expect_close(softmax(x.tensor, dim),
                 Array::of(shape, [&](const Ints& i) { return std::exp(logs.at(i)); }), dtype);

    const int class_dim = shape.size() > 1 ? 1 : 0;
    const Ints rows = without_dims(x.array, {class_dim}).shape;
    constexpr int kIgnored = -1;
    const Sample target =
        sampler.draw(rows, DType::int64, kIgnored, static_cast<int>(shape[class_dim]) - 1);
    const Array class_logs = logs_along(class_dim);
    double counted = 0;
    const Array losses = Array::of(rows, [&](Ints index) {
      const auto id = static_cast<std::int64_t>(target.array.at(index));
      if (id == kIgnored || product(shape) == 0) return 0.0;
      ++counted;
      index.insert(index.begin() + class_dim, id);
      return -class_logs.at(index);
    });
    const auto loss = [&](Reduction how) {
      return cross_entropy(x.tensor, target.tensor, how, kIgnored);
    };
    expect_close(loss(Reduction::none), losses, dtype);
    expect_close(loss(Reduction::sum), {{}, {sum_of(losses.values)}}, dtype, 4);
    expect_close(loss(Reduction::mean), {{}, {sum_of(losses.values) / counted}}, dtype, 4);
  });
}

TEST(ComputeProperty, LayerNormMatchesPlainLoops) {
  for_each_seed(100, [](const Context& ctx, Random& random) {
    constexpr double kEps = 0.25;
    Sampler sampler(ctx, random);
    const Ints shape = shape_with_dims(random);
    const int first = random.between(0, std::ssize(shape) - 1);
    const Ints row(shape.begin() + first, shape.end());
    const Ints dims = iota(std::ssize(row), first);
    const DType dtype = random_float(random);
    const Sample x = sampler.draw(shape, dtype);
    const Sample weight = sampler.draw(row, dtype);
    const Sample bias = sampler.draw(row, dtype);
    const Array means = folded(x.array, dims, mean_of);
    const Array deviations = folded(x.array, dims, [](const Group& g) {
      return std::sqrt(power_sum(g, 2, mean_of(g)) / static_cast<double>(g.size()) + kEps);
    });
    const Array expected = Array::of(shape, [&](const Ints& i) {
      return (x.array.at(i) - means.at(i)) / deviations.at(i) * weight.array.at(i) +
             bias.array.at(i);
    });
    expect_close(layer_norm(x.tensor, row, weight.tensor, bias.tensor, kEps), expected, dtype, 2);
  });
}

}  // namespace
}  // namespace stridemesh::test
