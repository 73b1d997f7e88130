// Each rank reduces its own shard, which leaves a Partial result.

#include <algorithm>
#include <array>
#include <cmath>

#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

constexpr std::array kReductionNames{"sum", "prod", "amax", "amin"};

bool compares(ReduceOp how) { return how == ReduceOp::max || how == ReduceOp::min; }

ReducedDims reduced_by(const OpArgs& args) {
  return {args.name, args.tensor(0).shape(), args.dims("dim")};
}

std::vector<OpParam> reduction_params() {
  return {{"x"}, {"dim", ArgType::dims, kOptional}, {"keepdim", ArgType::flag, false}};
}

OpSamples reduction_samples(DenseTensor (*draw)(const Dims&)) {
  return {{draw({3, 5})}, {draw({3, 5}), 1}, {draw({3, 2, 4}), Dims{0, -1}, true}};
}

/// With `is_wide`, a narrow float's result stays in float32 and a dim may have no elements.
OpRule reduction_rule(const OpArgs& args, ReduceOp how, bool is_wide) {
  const AnyTensor& x = args.tensor(0);
  check_kind(args.name, x.dtype(), compares(how) ? kOrdered : kAllKinds);
  const ReducedDims over(args.name, x.shape(), args.dims(1));  // A small op feels a search by name.
  if (compares(how) && !is_wide) over.check_not_empty();
  const DType carried = compares(how) ? x.dtype() : sum_dtype_of(x.dtype());
  OpRule rule =
      over.rule(is_wide || !is_floating_point(carried) ? carried : x.dtype(), args.flag(2));
  rule.outputs[0].partial_dtype = rule.compute_dtype = carried;
  rule.reduce = how;
  static constinit std::array<KernelCache, kReductionNames.size()> kernels;
  const auto which = static_cast<int>(how);
  rule.device_kernel = &kernels[which].find(kReductionNames[which], x.device().type, x.dtype());
  return rule;
}

void run_reduction(const KernelArgs& local) {
  const DenseTensor& x = *local.inputs[0];
  if (local.output().numel() == 0) return;
  const DenseTensor& given = local.output();
  const bool fits = given.dtype() == local.rule.compute_dtype && local.args.outputs.empty();
  Dims kept = x.shape();
  for (int d = 0; d < x.ndim(); ++d) {
    if (std::ranges::count(local.rule.outputs[0].labels, d) == 0) kept[d] = 1;
  }
  std::array tensors{fits ? given : empty(kept, local.rule.compute_dtype, x.device()), x};
  // A new output is one block, so it takes its dims of size 1 without the work of view().
  DenseAccess::shard_geometry(tensors[0]) = Geometry::dense(kept);
  local.rule.device_kernel->function(tensors, {});
  if (!fits) copy_(given, view(tensors[0], given.shape()));
}

/// Partial values that wrap in a narrow integer add up to another value in a wide one.
bool reduction_commutes(const OpArgs& args, const OpRule& rule, ReduceOp reduce) {
  return reduce == rule.reduce &&
         (rule.compute_dtype == args.tensor(0).dtype() || is_floating_point(rule.compute_dtype));
}

AnyTensor spread(const AnyTensor& dout, const OpArgs& args) {
  return reduced_by(args).beside_input(args.tensor(0), dout);
}

GradientValue sum_gradient(const AnyTensor& dout, const GradientArgs& args) {
  return expand(spread(dout, args), args.tensor(0).shape());
}

/// The product of the others. It divides, but never by 0.
GradientValue prod_gradient(const AnyTensor& dout, const GradientArgs& args) {
  const ReducedDims over = reduced_by(args);
  const AnyTensor x = widened(args.name, args.tensor(0));
  const AnyTensor is_zero = x == 0;
  const AnyTensor factors = where(is_zero, 1, x);
  const AnyTensor has_other_zero = over.statistic(is_zero, ReduceOp::sum) > is_zero;
  return spread(dout, args) *
         where(has_other_zero, 0, over.statistic(factors, ReduceOp::prod) / factors);
}

/// Equal elements share it.
AnyTensor shared_among_best(const AnyTensor& x, const AnyTensor& dout, const GradientArgs& args) {
  const AnyTensor is_best = x == spread(args.result(), args);
  return spread(dout, args) / reduced_by(args).statistic(is_best, ReduceOp::sum) * is_best;
}

const OpDef& define_reduction(ReduceOp how, const char* doc, OpGradient gradient) {
  return define_builtin({
      .name = kReductionNames[static_cast<int>(how)],
      .doc = doc,
      .params = reduction_params(),
      .rule = [how](const OpArgs& args) { return reduction_rule(args, how, false); },
      .commutes = reduction_commutes,
      .kernels = {on_any_device(run_reduction)},
      .gradients = {std::move(gradient)},
      .samples = [] { return reduction_samples(sample); },
      .traits = {.is_method = true},
  });
}

OpGradient gradient_of_best() {
  const auto formula = [](const AnyTensor& dout, const GradientArgs& args) {
    return shared_among_best(settled(args.name, args.tensor(0)), dout, args);
  };
  return {"x", formula, Names{"x", "result"}};
}

/// Only sums of it are differentiated.
const OpDef& wide_reduction = define_builtin({
    .name = "_reduce",
    .params = {{"x"}, {"dim", ArgType::dims}, {"keepdim", ArgType::flag}, {"how", ArgType::choice}},
    .rule =
        [](const OpArgs& args) {
          return reduction_rule(args, static_cast<ReduceOp>(args.integer(3)), true);
        },
    .commutes = reduction_commutes,
    .kernels = {on_any_device(run_reduction)},
    .gradients = {{"x", sum_gradient, kReadsNothing}},
});

const OpDef& define_truth(const char* name, ReduceOp how, const char* doc) {
  return define_builtin({
      .name = name,
      .doc = doc,
      .params = reduction_params(),
      .composite = [how](const OpArgs& args) -> OpResults {
        if (args.has(1) && args.dims(1).empty() && args.tensor(0).ndim() > 0) {
          fail<ValueError>(args.name, "with dim=() PyTorch reduces no dims; pass None for all");
        }
        return {reduced_by(args).reduce(to(args.tensor(0), DType::bool_), how, args.flag(2))};
      },
      .samples = [] { return reduction_samples(mask_sample); },
      .traits = {.is_method = true},
  });
}

/// The rule of a reduction that is made of others.
OpRule inexact_rule(const OpArgs& args) {
  check_kind(args.name, args.tensor(0).dtype(), kInexact);
  return reduced_by(args).rule(args.tensor(0).dtype(), args.flag("keepdim"));
}

AnyTensor squared_magnitude(const AnyTensor& x) {
  const AnyTensor size = is_complex(x.dtype()) ? abs(x) : x;
  return size * size;
}

OpResults variance(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  inexact_rule(args);
  const ReducedDims over = reduced_by(args);
  const AnyTensor values = widened(args.name, x);
  const AnyTensor centred = values - over.statistic(values, ReduceOp::sum) / over.count();
  const double divisor = std::max(static_cast<double>(over.count()) - args.real(3), 0.0);
  const AnyTensor total = over.reduce(squared_magnitude(centred), ReduceOp::sum, args.flag(2));
  return {to(total / divisor, real_dtype_of(x.dtype()))};
}

OpResults vector_norm(const OpArgs& args) {
  inexact_rule(args);
  const ReducedDims over = reduced_by(args);
  const double p = args.real("p");
  const bool keepdim = args.flag("keepdim");
  if (std::isinf(p)) over.check_not_empty();
  const AnyTensor x = widened(args.name, args.tensor(0));
  const auto total = [&](const AnyTensor& terms) {
    return settled(args.name, over.reduce(terms, ReduceOp::sum, keepdim));
  };
  const auto result = [&] {
    if (std::isinf(p)) return over.reduce(abs(x), p > 0 ? ReduceOp::max : ReduceOp::min, keepdim);
    if (p == 0) return total(ne(x, 0));
    if (p == 1) return total(abs(x));
    if (p == 2) return sqrt(total(squared_magnitude(x)));
    return pow(total(pow_(abs(x), p)), 1 / p);
  };
  return {to(result(), real_dtype_of(args.tensor(0).dtype()))};
}

GradientValue norm_gradient(const AnyTensor& dout, const GradientArgs& args) {
  const double p = args.real("p");
  if (p == 0) return zeros_like(args.tensor(0));
  const AnyTensor x = widened(args.name, args.tensor(0));
  if (std::isinf(p)) return sign_of(x) * shared_among_best(abs(x), dout, args);
  const AnyTensor size = spread(args.result(), args);
  const AnyTensor slope = p == 2 ? x / size : sign_of(x) * pow(abs(x) / size, p - 1);
  return where((x == 0) | (size == 0), 0, slope * spread(dout, args));
}

}  // namespace

ReducedDims::ReducedDims(std::string_view op, const Dims& shape, const Dims& dims)
    : op_(op), shape_(shape), dims_(wrap_dims(op, dims, std::max(shape.ndim(), 1))) {
  std::sort(dims_.begin(), dims_.end());
  if (dims.empty() || shape.empty()) dims_ = memory_order(shape.ndim(), MemoryLayout::nchw);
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

Dims ReducedDims::result_shape(bool keepdim) const {
  Dims shape = shape_;
  for (int k = dims_.ndim() - 1; k >= 0; --k)
    keepdim ? void(shape[dims_[k]] = 1) : shape.erase_at(dims_[k]);
  return shape;
}

OpRule ReducedDims::rule(DType dtype, bool keepdim) const {
  OpRule rule;
  Dims labels = rule.labels.emplace_back(broadcast_labels(shape_, shape_));
  for (int k = dims_.ndim() - 1; k >= 0; --k) {
    keepdim ? void(labels[dims_[k]] = kNoLabel) : labels.erase_at(dims_[k]);
  }
  rule.outputs.push_back({result_shape(keepdim), dtype, labels});
  return rule;
}

AnyTensor ReducedDims::reduce(const AnyTensor& x, ReduceOp how, bool keepdim) const {
  return run_as(op_, wide_reduction, x, dims_, keepdim, how);
}

AnyTensor ReducedDims::statistic(const AnyTensor& x, ReduceOp how) const {
  return settled(op_, reduce(x, how));
}

AnyTensor ReducedDims::beside_input(const AnyTensor& x, AnyTensor reduced) const {
  if (reduced.ndim() < shape_.ndim()) {
    for (const std::int64_t d : dims_) reduced = unsqueeze(reduced, d);
  }
  return placed_like(op_, x, reduced);
}

const OpDef& kSumOp = define_reduction(ReduceOp::sum, R"(
Returns the sum of the elements over some dims. Bool and integers give int64.
dim: The dim or dims to reduce. None means all.
keepdim: Whether the reduced dims stay in the result, with size 1.
Returns: A tensor without the reduced dims, unless `keepdim` is set.
Communicates: Nothing at first: over a sharded dim the result is Partial, and is reduced
  when an op needs its value. float16 and bfloat16 are reduced at once.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.sum(x, 1).numpy()
array([ 3., 12.])
>>> total = sm.arange(6, mesh, 'S0').sum()
>>> total.placements, total.item()
([Partial('sum')], 15))",
                                       {"x", sum_gradient, kReadsNothing});
const OpDef& kProdOp = define_reduction(ReduceOp::prod, R"(
Returns the product of the elements over some dims. Bool and integers give int64.
Like: sum
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.prod(x, 1).numpy()
array([ 0., 60.]))",
                                        holomorphic({"x", prod_gradient, Names{"x"}}));
const OpDef& kAmaxOp = define_reduction(ReduceOp::max, R"(
Returns the largest element over some dims, or NaN if there is one.
Like: sum
Communicates: Nothing at first: over a sharded dim the result is Partial, and is reduced
  when an op needs its value.
ValueError: A reduced dim has no elements.
TypeError: `x` is complex.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.amax(x, 1).numpy()
array([2., 5.]))",
                                        gradient_of_best());
const OpDef& kAminOp = define_reduction(ReduceOp::min, R"(
Returns the smallest element over some dims, or NaN if there is one.
Like: amax
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.amin(x, 1).numpy()
array([0., 3.]))",
                                        gradient_of_best());
const OpDef& kAnyOp = define_truth("any", ReduceOp::max, R"(
Returns whether any element is nonzero over some dims, as a tensor of bool.
Like: sum
Communicates: Nothing at first: over a sharded dim the result is Partial, and is reduced
  when an op needs its value.
ValueError: `dim` is an empty tuple, which means something else in PyTorch.
>>> sm.any([[0, 0], [0, 3]], 1).numpy()
array([False,  True]))");
const OpDef& kAllOp = define_truth("all", ReduceOp::min, R"(
Returns whether all elements are nonzero over some dims, as a tensor of bool.
Like: any
>>> sm.all([[1, 2], [0, 3]], 1).numpy()
array([ True, False]))");

const OpDef& kMeanOp = define_builtin({
    .name = "mean",
    .doc = R"(
Returns the mean of the elements over some dims.
Like: sum
TypeError: `x` holds neither floats nor complex numbers.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.mean(x, 1).numpy()
array([1., 4.]))",
    .params = reduction_params(),
    .rule = inexact_rule,
    .composite = [](const OpArgs& args) -> OpResults {
      const AnyTensor& x = args.tensor(0);
      check_kind(args.name, x.dtype(), kInexact);
      const ReducedDims over = reduced_by(args);
      return {to(over.reduce(x, ReduceOp::sum, args.flag(2)) / over.count(), x.dtype())};
    },
    .gradients = {{"x",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return expand(spread(dout, args) / reduced_by(args).count(),
                                   args.tensor(0).shape());
                   },
                   kReadsNothing}},
    .samples = [] { return reduction_samples(sample); },
    .traits = {.is_method = true},
});

const OpDef& kVarOp = define_builtin({
    .name = "var",
    .doc = R"(
Returns the variance: the sum of the squared distances from the mean, divided by the number of
elements less `correction`.
correction: What to subtract from the number of elements, by default 1.
Like: mean
Communicates: Over a sharded dim, one number for each result to find the mean. The result
  may then be Partial.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.var(x, 1).numpy()
array([1., 1.]))",
    .params = {{"x"},
               {"dim", ArgType::dims, kOptional},
               {"keepdim", ArgType::flag, false},
               {"correction", ArgType::real, 1}},
    .composite = variance,
    .samples = [] { return reduction_samples(sample); },
    .traits = {.is_method = true},
});

const OpDef& kNormOp = define_builtin({
    .name = "norm",
    .doc = R"(
Returns the vector p-norm over some dims, `sum(abs(x) ** p) ** (1 / p)`.
p: The order. Infinity gives the largest magnitude, and 0 counts the nonzero elements.
Like: mean
Communicates: Over a sharded dim, one number for each result.
>>> x = np.array([[3.0, 4.0], [5.0, 12.0]])
>>> sm.norm(x, 2, 1).numpy()
array([ 5., 13.]))",
    .params = {{"x"},
               {"p", ArgType::real, 2},
               {"dim", ArgType::dims, kOptional},
               {"keepdim", ArgType::flag, false}},
    .rule = inexact_rule,
    .composite = vector_norm,
    .gradients = {{"x", norm_gradient, Names{"x", "result"}}},
    .samples =
        [] {
          return OpSamples{{sample({3, 5})},
                           {sample({3, 5}), 1, 0},
                           {sample({3, 5}), 2.5, 1, true},
                           {sample({3, 5}), HUGE_VAL, 1}};
        },
    .traits = {.is_method = true},
});

}  // namespace stridemesh::detail
