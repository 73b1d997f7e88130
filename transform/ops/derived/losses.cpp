// Losses, and the small layers that work along a dim.

#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

Reduction reduction_of(A a) { return static_cast<Reduction>(a.integer("reduction")); }

AnyTensor joined(X losses, A a) {
  if (reduction_of(a) == Reduction::none) return losses;
  return reduction_of(a) == Reduction::mean ? mean(losses) : sum(losses);
}

AnyTensor weighted(X losses, A a) {
  if (a.tensor(0).shape() != a.tensor(1).shape() ||
      (a.has("weight") && !broadcasts_to(a.tensor("weight").shape(), losses.shape()))) {
    fail<ValueError>(a.name, "the target must have x's shape ", a.tensor(0).shape(), ", not ",
                     a.tensor(1).shape(), ", and a weight must broadcast to it");
  }
  return joined(a.has("weight") ? losses * a["weight"] : losses, a);
}

/// Half the squared error up to `width`, and a line from there on.
AnyTensor huber(X x, A a, double width) {
  const AnyTensor error = abs(x - a[1]);
  return where(error < width, 0.5 * error * error, width * (error - 0.5 * width));
}

AnyTensor smooth_l1(X x, A a) {
  const double beta = a.real("beta");
  if (beta < 0) fail<ValueError>(a.name, "beta must not be negative, but it is ", a.number("beta"));
  return joined(beta == 0 ? abs(x - a[1]) : huber(x, a, beta) / beta, a);
}

AnyTensor binary_loss(X x, A a) {
  refuse_any(a, ~((x >= 0) & (x <= 1)), "the probabilities must lie between 0 and 1");
  return weighted(call_op(builtin_op("_binary_cross_entropy"), x, a.tensor(1)), a);
}

AnyTensor binary_loss_of_logits(X x, A a) {
  const AnyTensor positive = a.has("pos_weight") ? a[1] * a["pos_weight"] : a.tensor(1);
  return weighted((1 - a[1]) * logaddexp(x, 0) + positive * logaddexp(-x, 0), a);
}

AnyTensor divergence(X x, A a) {
  X target = a.tensor(1);
  const AnyTensor losses =
      a.flag("log_target") ? exp(target) * (target - x) : xlogy(target, target) - target * x;
  if (static_cast<nn::KlReduction>(a.integer("reduction")) != nn::KlReduction::batchmean)
    return joined(losses, a);
  return sum(losses) / with_dim(x).size(0);
}

AnyTensor likelihood_loss(X x, A a) {
  const int dim = x.ndim() > 1 ? 1 : 0;
  X target = a.tensor("target");
  Dims rows = x.shape();
  if (!rows.empty()) rows.erase_at(dim);
  if (x.ndim() == 0 || rows != target.shape() ||
      (a.has("weight") && a.tensor("weight").shape() != Dims{x.size(dim)})) {
    fail<ValueError>(a.name, "x of shape ", x.shape(), ", with the classes in dim ", dim,
                     ", does not fit a target of shape ", target.shape(), " or the weights");
  }
  const AnyTensor counts = target != a.integer("ignore_index");
  const AnyTensor ids = where(counts, target, false);
  check_ids(a, ids, x.size(dim));
  const AnyTensor own = select(gather(x, dim, unsqueeze(ids, dim)), dim, 0);
  const AnyTensor shares =
      a.has("weight") ? where(counts, embedding(a.tensor("weight"), ids), 0) : counts;
  const AnyTensor losses = -where(counts, own, 0) * shares;
  return reduction_of(a) == Reduction::mean ? sum(losses) / sum(shares) : joined(losses, a);
}

AnyTensor gated(X x, A a) {
  const Int size = x.size(a.integer("dim"));
  if (size % 2 != 0) fail<ValueError>(a.name, "dim ", a.integer("dim"), " has the odd size ", size);
  const std::vector<AnyTensor> halves = split(x, {size / 2, size / 2}, a.integer("dim"));
  return halves[0] * sigmoid(halves[1]);
}

AnyTensor cosines(X x, A a) {
  Dims shape = x.shape();
  if (!broadcast_with(shape, a.tensor(1).shape())) {
    fail<ValueError>(a.name, "the shapes ", x.shape(), " and ", a.tensor(1).shape(),
                     " do not broadcast");
  }
  const auto unit = [&](X own) {
    return nn::normalize(expand(own, shape), 2, a.integer("dim"), a.real("eps"));
  };
  return sum(unit(x) * unit(a.tensor(1)), a.integer("dim"));
}

AnyTensor normalized_groups(X x, A a) {
  check_kind(a.name, x.dtype(), kFloats);
  const Int groups = a.integer("num_groups");
  if (x.ndim() < 2 || groups <= 0 || x.size(1) % groups != 0) {
    fail<ValueError>(a.name, "dim 1 of shape ", x.shape(), " does not divide into ", groups,
                     " groups");
  }
  const AnyTensor parts = unflatten(widened(a.name, x), 1, {groups, x.size(1) / groups});
  Dims dims;
  for (int d = 2; d < parts.ndim(); ++d) dims.push_back(d);
  const AnyTensor centred = parts - mean(parts, dims, true);
  AnyTensor result =
      flatten(centred * rsqrt(mean(centred * centred, dims, true) + a.real("eps")), 1, 2);
  const auto for_channels = [&](const char* name) {
    AnyTensor values = a.tensor(name);
    if (values.shape() != Dims{x.size(1)}) {
      fail<ValueError>(a.name, "the ", name, " has shape ", values.shape(), ", not (", x.size(1),
                       ",)");
    }
    while (values.ndim() < x.ndim() - 1) values = unsqueeze(values, -1);
    return values;
  };
  if (a.has("weight")) result = result * for_channels("weight");
  if (a.has("bias")) result = result + for_channels("bias");
  return to(result, x.dtype());
}

// clang-format off
constexpr auto kLossRows = std::to_array<Row>({
    {"mse_loss(x, target, reduction:mean|sum|none=mean)", R"(
Returns the squared error, `(x - target) ** 2`.
x: The predictions.
target: The right values, which broadcast against `x`.
reduction: 'mean' or 'sum' of the losses, or 'none' for one loss for each element.
Returns: A tensor with no dims, or with `reduction='none'` the loss of each element.
Communicates: Nothing if the operands are sharded alike or replicated. A mean or sum over
  shards is Partial, and is reduced when an op needs its value.
ValueError: The shapes do not fit.
>>> sm.mse_loss([1.0, 2.0], [1.0, 5.0]).item()
4.5)",
     floats,
     [](X x, A a) { return joined(square(x - a[1]), a); }, "(2,2) (2,2)"},
    {"l1_loss(x, target, reduction:mean|sum|none=mean)", R"(
Returns the absolute error, `abs(x - target)`.
Like: mse_loss
>>> sm.l1_loss([1.0, 2.0], [1.0, 5.0]).item()
1.5)",
     floats,
     [](X x, A a) { return joined(abs(x - a[1]), a); }, "(4) (4) sum"},
    {"smooth_l1_loss(x, target, reduction:mean|sum|none=mean, beta:real=1.0)", R"(
Returns `huber_loss()` with `delta=beta`, divided by `beta`.
beta: The error at which the loss turns from quadratic to linear. 0 gives `l1_loss()`.
Like: mse_loss
ValueError: `beta` is negative, or the shapes do not fit.
>>> sm.smooth_l1_loss([0.5, 3.0], [0.0, 0.0], 'none').numpy()
array([0.125, 2.5  ]))",
     floats, smooth_l1, "(4) (4) none 1.5"},
    {"huber_loss(x, target, reduction:mean|sum|none=mean, delta:real=1.0)", R"(
Returns half the squared error where the error is small, and a linear loss beyond that.
delta: The error at which the loss turns from quadratic to linear.
Like: mse_loss
ValueError: `delta` is not positive, or the shapes do not fit.
>>> sm.huber_loss([0.5, 3.0], [0.0, 0.0], 'none', delta=2).numpy()
array([0.125, 4.   ]))",
     floats,
     [](X x, A a) {
       if (a.real("delta") > 0) return joined(huber(x, a, a.real("delta")), a);
       fail<ValueError>(a.name, "delta must be positive, but it is ", a.number("delta"));
     }, "(4) (4) mean 1.5"},
    {"_binary_cross_entropy(x, target)", "", floats,
     [](X x, A a) {
       return (a[1] - 1) * maximum(log1p(-x), -100) - a[1] * maximum(log(x), -100);
     }, "",
     {[](X g, X x, X y) { return g * (x - y) / maximum((1 - x) * x, 1e-12); },
      [](X g, X x, X) { return -g * logit(x); }}},
    {"binary_cross_entropy(x, target, weight=None, reduction:mean|sum|none=mean)", R"(
Returns `-target * log(x) - (1 - target) * log(1 - x)`. As in PyTorch, a logarithm is at least
-100.
x: Predicted probabilities.
target: The right probabilities, in the shape of `x`.
weight: A factor for each loss, which broadcasts to the shape of `x`.
Like: mse_loss
Communicates: As `mse_loss()`. The ranks also agree that the probabilities are in range.
ValueError: An element of `x` is not between 0 and 1, or the shapes do not fit.
>>> sm.binary_cross_entropy([0.5, 0.9], [1.0, 1.0], reduction='none').numpy()
array([0.69314718, 0.10536052]))",
     floats, binary_loss,
     "u(4) u(4)"},
    {"binary_cross_entropy_with_logits(x, target, weight=None, reduction:mean|sum|none=mean,"
     " pos_weight=None)", R"(
Returns `binary_cross_entropy()` of `sigmoid(x)`, without overflow.
x: Predicted logits.
target: The right probabilities, in the shape of `x`.
weight: A factor for each loss, which broadcasts to the shape of `x`.
pos_weight: A factor for the positive term, which broadcasts against `target`.
Like: mse_loss
>>> sm.binary_cross_entropy_with_logits([0.0, 2.0], [1.0, 1.0], reduction='none').numpy()
array([0.69314718, 0.12692801]))",
     floats,
     binary_loss_of_logits, "(4) u(4) None sum"},
    {"kl_div(x, target, reduction:mean|sum|none|batchmean=mean, log_target:flag=False)", R"(
Returns the terms of the Kullback-Leibler divergence, `target * (log(target) - x)`.
x: Predicted log-probabilities.
target: The right probabilities.
reduction: 'mean', 'sum' or 'none', or 'batchmean' for the sum divided by the size of dim 0.
log_target: Whether `target` holds log-probabilities too.
Like: mse_loss
>>> sm.kl_div(np.log([0.5, 0.5]), [1.0, 0.0], 'none').numpy()
array([0.69314718, 0.        ]))",
     floats, divergence,
     "(2,2) u(2,2) batchmean"},
    {"nll_loss(x, target:ids, weight=None, reduction:mean|sum|none=mean,"
     " ignore_index:integer=-100)", R"(
Returns the negative log-likelihood: minus the log-probability of each row's right class.
x: Log-probabilities of shape (rows, classes, ...).
weight: A factor for each class.
Like: cross_entropy
Communicates: Each row's log-probability of its target, if another rank holds it, and the
  sums.
>>> sm.nll_loss([[-1.0, -2.0], [-3.0, -4.0]], [0, 1]).item()
2.5)",
     floats, likelihood_loss, "(4,3) 3(4) None mean 1"},
    {"glu(x, dim:integer=-1)", R"(
Returns the gated linear unit: the first half of a dim times the sigmoid of its second half.
dim: The dim to halve.
Returns: A tensor whose `dim` is half as long.
Communicates: Nothing, unless `dim` is sharded. Then one half moves to the other.
ValueError: The size of `dim` is odd.
>>> sm.glu([2.0, 4.0, 0.0, 0.0]).numpy()
array([1., 2.]))",
     floats,
     gated, "(2,4)"},
    {"normalize(x, p:real=2.0, dim:dims=1, eps:real=1e-12)", R"(
Divides vectors by their p-norm.
p: The order of the norm.
dim: The dim or dims that a vector lies along.
eps: The smallest divisor, so that a vector of zeros stays zero.
Returns: A tensor of the shape of `x`.
Communicates: One number for each vector if `dim` is sharded.
>>> sm.normalize([[3.0, 4.0]]).numpy()
array([[0.6, 0.8]]))",
     floats,
     [](X x, A a) { return x / clamp_min(norm(x, a.real(1), a.dims(2), true), a.real(3)); },
     "(2,3)"},
    {"cosine_similarity(x1, x2, dim:integer=1, eps:real=1e-8)", R"(
Returns the cosine of the angle between pairs of vectors.
x1: The first vectors.
x2: The second vectors, which broadcast against the first.
dim: The dim that a vector lies along.
eps: The smallest norm to divide by.
Returns: A tensor of the broadcast shape without `dim`.
Communicates: The norms if `dim` is sharded, and an operand whose layout differs from the
  other's.
ValueError: The shapes do not broadcast.
>>> sm.cosine_similarity([[3.0, 4.0], [0.0, 2.0]], [[1.0, 0.0]]).numpy()
array([0.6, 0. ]))",
     floats, cosines, "(2,3) (1,3)"},
    {"group_norm(x, num_groups:integer, weight=None, bias=None, eps:real=1e-5)", R"(
Normalizes groups of channels to mean 0 and variance 1, and then scales and shifts each channel.
x: Floats of shape (batch, channels, ...).
num_groups: The number of groups that the channels are divided into.
weight: A factor for each channel, or None.
bias: A term for each channel, or None.
eps: It is added to the variance.
Returns: A tensor of the shape and dtype of `x`.
Communicates: Nothing if only the batch is sharded. Otherwise the statistics of each group,
  and the channels of a group that a shard boundary divides.
ValueError: The channels do not divide into the groups, or the weight or bias has another
  shape.
>>> sm.group_norm([[0.0, 2.0, 10.0, 30.0]], 2, eps=0).numpy()
array([[-1.,  1., -1.,  1.]]))",
     copied,
     normalized_groups, "(1,4,2) 2 (4) (4)"},
});
// clang-format on

[[maybe_unused]] const bool has_losses = define_rows(kLossRows);

}  // namespace
}  // namespace stridemesh::detail::derived
