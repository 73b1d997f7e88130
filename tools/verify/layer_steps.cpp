// Each step checks a layer and its gradient.

#include <algorithm>
#include <cmath>

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/tools/verify/steps.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/grads.h>

namespace stridemesh::command::cases {
namespace {

std::vector<double> reals_of(const Variable& x) {
  std::vector<double> reals;
  for (const Number number : numbers_of(x.model)) reals.push_back(number.real());
  return reals;
}

std::vector<Positions> rows_along(const Shape& shape, std::int64_t dim) {
  Shape kept = shape;
  kept[dim] = 1;
  return reduced_rows(shape, kept);
}

/// Tame numbers are too small to overflow, so nothing is subtracted first.
std::vector<double> probabilities_of(const Variable& x, std::int64_t dim) {
  std::vector<double> powers = reals_of(x);
  for (const Positions& row : rows_along(x.shape(), dim)) {
    double total = 0;
    for (const std::int64_t i : row) total += powers[i] = std::exp(powers[i]);
    for (const std::int64_t i : row) powers[i] /= total;
  }
  return powers;
}

void check_like(Case& c, const DistTensor& result, const Variable& x, Estimates estimates) {
  for (Estimate& estimate : estimates) estimate.magnitude += kNearZero;
  c.check(result, c.estimated(x.shape(), x.dtype(), estimates, Rounding::of_any));
}

}  // namespace

void softmax_step(Case& c) {
  const bool takes_log = c.random.one_in(2);
  const Variable x = c.operand({.kinds = detail::kFloats, .least_dims = 1, .filled = true});
  const Variable dout = c.operand_like(x, x.shape());
  const std::int64_t dim = c.random.below(x.ndim());

  const std::vector<double> p = probabilities_of(x, dim);
  const std::vector<double> g = reals_of(dout);
  Estimates y(p.size());
  Estimates dx(p.size());
  for (const Positions& row : rows_along(x.shape(), dim)) {
    Estimate total;
    for (const std::int64_t i : row) total.add(takes_log ? g[i] : g[i] * p[i]);
    for (const std::int64_t i : row) {
      y[i] = takes_log ? Estimate{std::log(p[i]), 1 - std::log(p[i])} : Estimate{p[i], p[i]};
      dx[i].add(takes_log ? g[i] : g[i] * p[i]);
      dx[i].add(Estimate{-p[i] * total.value, p[i] * total.magnitude});
    }
  }
  c.define(takes_log ? "log_softmax" : "softmax", {x, dim});
  check_like(c, takes_log ? log_softmax(x.tensor, dim) : softmax(x.tensor, dim), x, y);
  c.define(takes_log ? "log_softmax_grad" : "softmax_grad", {x, dout, dim});
  const auto grad = takes_log ? log_softmax_grad<DistTensor> : softmax_grad<DistTensor>;
  check_like(c, grad(x.tensor, dout.tensor, dim), x, dx);
}

void layer_norm_step(Case& c) {
  const Variable x = c.operand({.kinds = detail::kFloats, .least_dims = 1, .filled = true});
  const Shape normalized(x.shape().begin() + c.random.below(x.ndim()), x.shape().end());
  const Variable weight = c.operand_like(x, normalized);
  const Variable bias = c.operand_like(x, normalized);
  const Variable dout = c.operand_like(x, x.shape());

  const std::vector<double> values = reals_of(x);
  const std::vector<double> w = reals_of(weight);
  const std::vector<double> b = reals_of(bias);
  const std::vector<double> incoming = reals_of(dout);
  const std::size_t length = w.size();
  const auto count = static_cast<double>(length);
  Estimates y;
  Estimates dx;
  Estimates dw(length);
  Estimates db(length);
  for (std::size_t first = 0; first < values.size(); first += length) {
    const double* v = &values[first];
    const double* g = &incoming[first];
    double centre = 0;
    double variance = 0;
    // The sum is exact, so a mean of 0 is too.
    for (std::size_t i = 0; i < length; ++i) centre += v[i];
    centre /= count;
    for (std::size_t i = 0; i < length; ++i) variance += (v[i] - centre) * (v[i] - centre) / count;
    const double scale = 1 / std::sqrt(variance + 1e-5);
    const auto normal_times = [&](std::size_t i, double factor) {
      return Estimate{(v[i] - centre) * scale * factor,
                      (std::abs(v[i]) + std::abs(centre)) * scale * std::abs(factor)};
    };
    Estimate shift;
    Estimate tilt;
    for (std::size_t i = 0; i < length; ++i) {
      y.emplace_back(normal_times(i, w[i])).add(b[i]);
      dw[i].add(normal_times(i, g[i]));
      db[i].add(g[i]);
      shift.add(-g[i] * w[i] * scale / count);
      tilt.add(normal_times(i, -g[i] * w[i] * scale / count));
    }
    for (std::size_t i = 0; i < length; ++i) {
      const Estimate normal = normal_times(i, 1);
      dx.emplace_back(shift).add(g[i] * w[i] * scale);
      dx.back().add(Estimate{normal.value * tilt.value, normal.magnitude * tilt.magnitude});
    }
  }
  c.define("layer_norm", {x, normalized, weight, bias});
  check_like(c, layer_norm(x.tensor, normalized, weight.tensor, bias.tensor), x, y);
  c.define("layer_norm_grad", {x, dout, normalized, weight, bias});
  const auto grads = layer_norm_grad(x.tensor, dout.tensor, normalized, weight.tensor, bias.tensor);
  check_like(c, grads.x, x, dx);
  check_like(c, grads.weight.value(), weight, dw);
  check_like(c, grads.bias.value(), bias, db);
}

void cross_entropy_step(Case& c) {
  const Variable logits = c.operand({.kinds = detail::kFloats, .least_dims = 2, .filled = true});
  Shape rows_shape = logits.shape();
  rows_shape.erase(rows_shape.begin() + 1);
  constexpr std::int64_t kIgnored = -1;
  const Variable target = c.fresh({.shape = rows_shape,
                                   .dtype = DType::int64,
                                   .mesh = logits.tensor.mesh(),
                                   .range = std::pair(kIgnored, logits.shape()[1] - 1)});
  const auto reduction = c.random.among({Reduction::mean, Reduction::sum, Reduction::none});
  const bool by_row = reduction == Reduction::none;
  const Variable dout = c.operand_like(logits, by_row ? rows_shape : Shape());

  const std::vector<double> p = probabilities_of(logits, 1);
  const std::vector<double> classes = reals_of(target);
  const std::vector<double> g = reals_of(dout);
  const std::int64_t counted = std::ssize(classes) - std::ranges::count(classes, kIgnored);
  const double share = reduction == Reduction::mean ? 1 / static_cast<double>(counted) : 1;
  Estimates loss(g.size(), {0, std::isinf(share) ? kUnknown : 0});
  Estimates dx(p.size());
  const std::vector<Positions> rows = rows_along(logits.shape(), 1);
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (classes[row] == kIgnored) continue;
    const std::size_t out = by_row ? row : 0;
    const std::int64_t right = rows[row][static_cast<std::size_t>(classes[row])];
    loss[out].add(Estimate{-std::log(p[right]) * share, (1 - std::log(p[right])) * share});
    for (const std::int64_t i : rows[row]) dx[i].add(p[i] * g[out] * share);
    dx[right].add(-g[out] * share);
  }
  const char* how = by_row ? "none" : (reduction == Reduction::sum ? "sum" : "mean");
  c.define("cross_entropy", {logits, target, how, kIgnored});
  check_like(c, cross_entropy(logits.tensor, target.tensor, reduction, kIgnored), dout, loss);
  c.define("cross_entropy_grad", {logits, dout, target, how, kIgnored});
  check_like(c, cross_entropy_grad(logits.tensor, dout.tensor, target.tensor, reduction, kIgnored),
             logits, dx);
}

}  // namespace stridemesh::command::cases
