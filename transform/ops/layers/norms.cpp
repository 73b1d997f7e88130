// layer_norm, and rms_norm, which is the same but for the centring and the bias.

#include <algorithm>
#include <limits>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/nn.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

std::int64_t row_width(const OpArgs& args) {
  const Dims& shape = args.tensor(0).shape();
  return Dims(std::span(shape.begin() + args.integer("first_dim"), shape.end())).product();
}

const OpDef& fused_norm = define_builtin({
    .name = "_norm",
    .params = {{"x"},
               {"weight", ArgType::tensor, kOptional},
               {"bias", ArgType::tensor, kOptional},
               {"first_dim", ArgType::integer},
               {"centres", ArgType::flag},
               {"eps", ArgType::real}},
    .rule = row_rule,
    .kernels = {on_any_device([](const KernelArgs& local) {
      FusedCall call(local);
      const std::int64_t width = row_width(local.args);
      call.run(layers::Norm{{local.output().numel() / width, width},
                            local.args.flag(4),
                            static_cast<float>(local.args.real(5)),
                            call.rows(local.output(), width),
                            call.rows(local, 0, width),
                            call.rows(local, 1, width),
                            call.rows(local, 2, width)});
    })},
});

void norm_grad_kernel(const KernelArgs& local) {
  const DenseTensor& dx = local.output();
  const std::int64_t width = row_width(local.args);
  const std::int64_t rows = dx.numel() / width;
  // Each part of the rows has its own sums, so that threads need no atomics. A GPU has more
  // threads.
  const std::int64_t rows_per_sum =
      dx.device().is_cpu() ? std::max<std::int64_t>(128, ceil_div(rows, 256)) : 32;
  const std::int64_t parts = ceil_div(rows, rows_per_sum);
  FusedCall call(local);
  std::vector<DenseTensor> sums;
  const auto sums_if = [&](bool is_wanted) {
    if (!is_wanted) return layers::FloatRows();
    const DenseTensor& out = local.output(1 + sums.size());
    sums.push_back(parts == 1 ? out : empty({parts, width}, DType::float32, dx.device()));
    return call.rows(sums.back(), width);
  };
  call.run(layers::NormGrad{{rows, width},
                            local.args.flag("centres"),
                            static_cast<float>(local.args.real("eps")),
                            call.rows(dx, width),
                            call.rows(local, 0, width),
                            call.rows(local, 1, width),
                            call.rows(local, 2, width),
                            sums_if(local.args.has(2)),
                            sums_if(local.args.flag("has_bias")),
                            rows_per_sum});
  for (std::size_t i = 0; i < sums.size() && parts > 1; ++i) {
    copy_(view(local.output(1 + i), {width}), sum(sums[i], 0));
  }
}

/// The gradients of x, and of the weight and the bias if there are those.
const OpDef& fused_norm_grad = define_builtin({
    .name = "_norm_grad",
    .params = {{"x"},
               {"dout"},
               {"weight", ArgType::tensor, kOptional},
               {"first_dim", ArgType::integer},
               {"centres", ArgType::flag},
               {"eps", ArgType::real},
               {"has_bias", ArgType::flag}},
    .rule =
        [](const OpArgs& args) {
          const Dims& shape = args.tensor(0).shape();
          const Dims row(std::span(shape.begin() + args.integer(3), shape.end()));
          OpRule rule = row_rule(args);
          for (const bool is_wanted : {args.has(2), args.flag("has_bias")}) {
            if (is_wanted)
              rule.outputs.push_back({row, DType::float32, broadcast_labels(row, shape)});
          }
          return rule;
        },
    .kernels = {on_any_device(norm_grad_kernel)},
});

/// A checked call of either op.
class Normalization {
 public:
  explicit Normalization(const OpArgs& args)
      : args_(args), x_(args.tensor(0)), centres_(&args.op == &kLayerNormOp) {
    const Dims wanted = args.dims(1);
    first_dim_ = x_.ndim() - wanted.ndim();
    if (wanted.empty() || first_dim_ < 0 ||
        !std::equal(wanted.begin(), wanted.end(), x_.shape().begin() + first_dim_)) {
      fail<ValueError>(args.name, "shape ", x_.shape(), " does not end in the normalized shape ",
                       wanted);
    }
    args.for_each_tensor([&](std::size_t place, const AnyTensor& own) {
      check_kind(args.name, own.dtype(), kFloats);
      if (place > 0 && own.shape() != wanted) {
        fail<ValueError>(args.name, "the ", args.op.params[place].name,
                         " must have the normalized shape ", wanted, ", not ", own.shape());
      }
    });
  }

  AnyTensor result() const {
    args_.for_each_tensor(
        [&](std::size_t, const AnyTensor& own) { x_.type().check_together(args_.name, x_, own); });
    if (fuses()) {
      return run_as(args_.name, fused_norm, x_, beside_rows(args_.name, x_, weight()),
                    beside_rows(args_.name, x_, bias()), first_dim_, centres_, eps());
    }
    const AnyTensor values = rows().values;
    if (!weight().is_none()) values *= weight();
    if (!bias().is_none()) values += bias();
    return to(values, x_.dtype());
  }

  /// The gradient of the parameter at `place`, before it is summed to that shape.
  AnyTensor gradient(const AnyTensor& dout, const GradientArgs& args, std::size_t place) const {
    if (fuses() && can_fuse(dout)) {
      const OpResults& all = args.once([&] {
        const std::array<OpArg, 7> values{OpArg::borrow(x_),
                                          placed_like(args.name, x_, dout),
                                          beside_rows(args.name, x_, weight()),
                                          first_dim_,
                                          centres_,
                                          eps(),
                                          !bias().is_none()};
        return dispatch({fused_norm_grad, args.name, values});
      });
      return place == 0 ? all.front() : place == kWeight ? all[1] : all.back();
    }
    if (place == kBias) return dout;
    const NormalizedRows& own = args.once([&] { return rows(); });
    if (place == kWeight) return dout * own.values;
    const AnyTensor g = widened(args.name, dout);
    const AnyTensor scaled = weight().is_none() ? g : mul_(clone(g), weight());
    const AnyTensor dx =
        (centres_ ? scaled - mean_of(scaled) : scaled) - own.values * mean_of(scaled * own.values);
    return mul_(dx, own.scale);
  }

  static constexpr std::size_t kWeight = 2;
  static constexpr std::size_t kBias = 3;

 private:
  struct NormalizedRows {
    AnyTensor values;
    AnyTensor scale;
  };

  const OpArg& weight() const { return args_[kWeight]; }
  const OpArg& bias() const {
    return centres_ ? args_[kBias] : lasting([] { return OpArg(); });
  }
  double eps() const {
    if (args_.has("eps")) return args_.real("eps");
    return x_.dtype() == DType::float64 ? std::numeric_limits<double>::epsilon()
                                        : std::numeric_limits<float>::epsilon();
  }

  bool fuses() const {
    bool serves = can_fuse(x_) && has_local_rows(x_, first_dim_);
    args_.for_each_tensor([&](std::size_t, const AnyTensor& own) {
      serves = serves && can_fuse(x_.device().type, {own.dtype()});
    });
    return serves;
  }

  AnyTensor mean_of(const AnyTensor& terms) const {
    Dims dims;
    for (int d = first_dim_; d < x_.ndim(); ++d) dims.push_back(d);
    const ReducedDims over(args_.name, x_.shape(), dims);
    return over.statistic(terms, ReduceOp::sum) / over.count();
  }

  NormalizedRows rows() const {
    AnyTensor values = widened(args_.name, x_);
    if (centres_) values = values - mean_of(values);
    const AnyTensor scale = rsqrt(mean_of(values * values) + eps());
    return {centres_ ? mul_(values, scale) : values * scale, scale};
  }

  const OpArgs& args_;
  const AnyTensor& x_;
  bool centres_;
  int first_dim_ = 0;
};

OpRule norm_rule_of(const OpArgs& args) {
  const Normalization checked(args);
  return {.outputs = {{args.tensor(0).shape(), args.tensor(0).dtype()}}};
}

OpResults normalize(const OpArgs& args) { return {Normalization(args).result()}; }

/// One kernel gives all the gradients, so each reads what any does.
OpGradient normalized_gradient(const char* of, std::size_t place) {
  return {of,
          [place](const AnyTensor& dout, const GradientArgs& args) {
            return Normalization(args).gradient(dout, args, place);
          },
          Names{"x", "weight"}};
}

}  // namespace

const OpDef& kLayerNormOp = define_builtin({
    .name = "layer_norm",
    .doc = R"(
Normalizes the last dims to mean 0 and variance 1, and then scales and shifts them.
normalized_shape: The sizes of the last dims, which are normalized together.
weight: Factors of that shape, or None.
bias: Terms of that shape that are added last, or None.
eps: It is added to the variance.
Returns: A tensor of the shape and dtype of `x`, sharded like it.
Communicates: Two numbers a row if a normalized dim is sharded. Otherwise only a sharded
  weight or bias moves.
ValueError: A shape does not fit `normalized_shape`.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.layer_norm(x, 3).numpy()
array([[-1.22473569,  0.        ,  1.22473569],
       [-1.22473569,  0.        ,  1.22473569]]))",
    .params = {{"x"},
               {"normalized_shape", ArgType::dims},
               {"weight", ArgType::tensor, kOptional},
               {"bias", ArgType::tensor, kOptional},
               {"eps", ArgType::real, 1e-5}},
    .rule = norm_rule_of,
    .composite = normalize,
    .gradients = {normalized_gradient("x", 0),
                  normalized_gradient("weight", Normalization::kWeight),
                  normalized_gradient("bias", Normalization::kBias)},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), Dims{5}, sample({5}), sample({5})},
                           {sample({2, 3, 2}), Dims{3, 2}}};
        },
});

const OpDef& kRmsNormOp = define_builtin({
    .name = "rms_norm",
    .doc = R"(
Divides the last dims by their root mean square, and then scales them.
eps: It is added to the mean square. The default is the machine epsilon of float32, or of
  float64 for that dtype.
Like: layer_norm
Communicates: One number a row if a normalized dim is sharded. Otherwise only a sharded
  weight moves.
>>> x = np.array([[3.0, -3.0], [1.0, 7.0]])
>>> sm.rms_norm(x, 2).numpy()
array([[ 1. , -1. ],
       [ 0.2,  1.4]]))",
    .params = {{"x"},
               {"normalized_shape", ArgType::dims},
               {"weight", ArgType::tensor, kOptional},
               {"eps", ArgType::real, kOptional}},
    .rule = norm_rule_of,
    .composite = normalize,
    .gradients = {normalized_gradient("x", 0),
                  normalized_gradient("weight", Normalization::kWeight)},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), Dims{5}, sample({5}), 0.1},
                           {sample({2, 3, 2}), Dims{3, 2}}};
        },
});

}  // namespace stridemesh::detail
