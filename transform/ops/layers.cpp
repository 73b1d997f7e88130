#include <algorithm>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/keys.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/layers.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

/// The rows of x along `dim`, each less its largest element, so that exp cannot overflow.
struct ShiftedRows {
  ReducedDims over;
  AnyTensor values;

  ShiftedRows(std::string_view op, const AnyTensor& x, std::int64_t dim)
      : over(op, x.shape(), {dim}), values(widened(op, x)) {
    values = values - over.statistic(values, ReduceOp::max);
  }

  AnyTensor log_of_sum() const { return log(over.statistic(exp(values), ReduceOp::sum)); }
  AnyTensor probabilities() const {
    const AnyTensor powers = exp(values);
    return div_(powers, over.statistic(powers, ReduceOp::sum));
  }
};

OpRule like_input(const OpArgs& args) {
  check_kind(args.name, args.tensor(0).dtype(), kFloats);
  return {.outputs = {{args.tensor(0).shape(), args.tensor(0).dtype()}}};
}

/// `formula` gets dout, the result and the dim, with the tensors in at least float32.
const OpDef& define_softmax(const char* name, const char* doc,
                            AnyTensor (*finish)(const ShiftedRows&),
                            AnyTensor (*formula)(const AnyTensor&, const AnyTensor&,
                                                 const ReducedDims&)) {
  const auto gradient = [=](const AnyTensor& dout, const GradientArgs& args) {
    const AnyTensor y = widened(args.name, args.result());
    return formula(dout, y, {args.name, y.shape(), args.dims("dim")});
  };
  return define_builtin({
      .name = name,
      .doc = doc,
      .params = {{"x"}, {"dim", ArgType::integer}},
      .rule =
          [](const OpArgs& args) {
            wrap_dim(args.name, args.integer(1), std::max(args.tensor(0).ndim(), 1));
            return like_input(args);
          },
      .composite = [=](const OpArgs& args) -> OpResults {
        const DType dtype = like_input(args).outputs[0].dtype;
        return {to(finish({args.name, args.tensor(0), args.integer(1)}), dtype)};
      },
      .gradients = {{"x", gradient, Names{"result"}}},
      .samples =
          [] {
            return OpSamples{{sample({3, 5}), -1}, {sample({3, 2, 4}), 0}};
          },
      .traits = {.is_method = true},
  });
}

/// The last dims of x, which must have the normalized shape, as must the weight and the bias.
Dims normalized_dims(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  const Dims wanted = args.dims(1);
  const int first = x.ndim() - wanted.ndim();
  if (wanted.empty() || first < 0 ||
      !std::equal(wanted.begin(), wanted.end(), x.shape().begin() + first)) {
    fail<ValueError>(args.name, "shape ", x.shape(), " does not end in the normalized shape ",
                     wanted);
  }
  args.for_each_tensor([&](std::size_t place, const AnyTensor& own) {
    check_kind(args.name, own.dtype(), kFloats);
    if (place > 0 && own.shape() != wanted) {
      fail<ValueError>(args.name, "the weight and bias must have the normalized shape ", wanted,
                       ", not ", own.shape());
    }
  });
  Dims dims;
  for (int d = first; d < x.ndim(); ++d) dims.push_back(d);
  return dims;
}

/// The rows of x with mean 0 and variance 1.
struct NormalizedRows {
  ReducedDims over;
  AnyTensor values;
  AnyTensor inverse_deviation;

  explicit NormalizedRows(const OpArgs& args)
      : over(args.name, args.tensor(0).shape(), normalized_dims(args)),
        values(centred(widened(args.name, args.tensor(0)))),
        inverse_deviation(rsqrt(mean_of(values * values) + args.real("eps"))) {
    values *= inverse_deviation;
  }

  static const NormalizedRows& of(const GradientArgs& args) {
    return args.once([&] { return NormalizedRows(args); });
  }
  AnyTensor mean_of(const AnyTensor& terms) const {
    return over.statistic(terms, ReduceOp::sum) / over.count();
  }
  AnyTensor centred(const AnyTensor& terms) const { return terms - mean_of(terms); }
};

OpResults normalize(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  args.for_each_tensor(
      [&](std::size_t, const AnyTensor& own) { x.type().check_together(args.name, x, own); });
  const AnyTensor result = NormalizedRows(args).values;
  if (args.has("weight")) result *= args["weight"];
  if (args.has("bias")) result += args["bias"];
  return {to(result, x.dtype())};
}

GradientValue normalized_gradient(const AnyTensor& dout, const GradientArgs& args) {
  const NormalizedRows& rows = NormalizedRows::of(args);
  const AnyTensor g = widened(args.name, dout);
  const AnyTensor scaled = args.has("weight") ? mul_(clone(g), args["weight"]) : g;
  const AnyTensor dx = rows.centred(scaled);
  dx -= rows.values * rows.mean_of(scaled * rows.values);
  return mul_(dx, rows.inverse_deviation);
}

Reduction reduction_of(const OpArgs& args) { return static_cast<Reduction>(args.integer(2)); }
int class_dim(const OpArgs& args) { return args.tensor(0).ndim() > 1 ? 1 : 0; }

OpRule loss_rule(const OpArgs& args) {
  const AnyTensor& logits = args.tensor(0);
  const AnyTensor& target = args.tensor(1);
  Dims rows = logits.shape();
  if (!rows.empty()) rows.erase_at(class_dim(args));
  if (logits.ndim() == 0 || rows != target.shape()) {
    fail<ValueError>(args.name, "logits of shape ", logits.shape(), ", with the classes in dim ",
                     class_dim(args), ", do not fit a target of shape ", target.shape());
  }
  logits.type().check_together(args.name, logits, target);
  check_kind(args.name, logits.dtype(), kFloats);
  if (kind_of(target.dtype()) != kIntegers) {
    fail<TypeError>(args.name, "the target must hold integer classes, not ", target.dtype());
  }
  return {.outputs = {{reduction_of(args) == Reduction::none ? rows : Dims(), logits.dtype()}}};
}

/// The checked target of a classification, lined up with the logits.
struct Classes {
  AnyTensor ids;      ///< With size 1 in the class dim.
  AnyTensor counted;  ///< False in the rows that are ignored.
  AnyTensor marks;    ///< True at each row's own class.

  explicit Classes(const OpArgs& args)
      : ids(placed_like(args.name, args.tensor(0), unsqueeze(args.tensor(1), class_dim(args)))),
        counted(ne(ids, args.integer("ignore_index"))),
        marks(eq(ids.type().positions(args.tensor(0), class_dim(args)), ids)) {
    if (!checks_indices()) return;
    const std::int64_t count = args.tensor(0).size(class_dim(args));
    const std::int64_t ignored = args.integer("ignore_index");
    ids.type().check_shards(args.name, ids, [&](const DenseTensor& shard) {
      for (const std::int64_t id : to_vector<std::int64_t>(shard)) {
        if (id == ignored || (id >= 0 && id < count)) continue;
        fail<IndexError>(args.name, "the target ", id, " is out of range for ", count, " classes");
      }
    });
  }
};

OpResults classification_loss(const OpArgs& args) {
  const DType dtype = loss_rule(args).outputs[0].dtype;
  const Classes classes(args);
  const ShiftedRows rows(args.name, args.tensor(0), class_dim(args));
  const AnyTensor spread = where(classes.counted, rows.log_of_sum(), 0);
  const AnyTensor own = where(classes.marks & classes.counted, rows.values, 0);
  if (reduction_of(args) == Reduction::none) {
    const AnyTensor losses = spread - rows.over.statistic(own, ReduceOp::sum);
    return {select(to(losses, dtype), class_dim(args), 0)};
  }
  const auto total_of = [&](const AnyTensor& terms) { return settled(args.name, sum(terms)); };
  const AnyTensor of_rows = total_of(spread);
  const AnyTensor total = of_rows - total_of(own);
  return {
      to(reduction_of(args) == Reduction::sum ? total : total / total_of(classes.counted), dtype)};
}

GradientValue logits_gradient(const AnyTensor& dout, const GradientArgs& args) {
  const AnyTensor& logits = args.tensor(0);
  const Classes classes(args);
  AnyTensor share = reduction_of(args) == Reduction::none ? unsqueeze(dout, class_dim(args)) : dout;
  share = widened(args.name, placed_like(args.name, logits, share));
  if (reduction_of(args) == Reduction::mean)
    share = share / settled(args.name, sum(classes.counted));
  const AnyTensor terms = ShiftedRows(args.name, logits, class_dim(args)).probabilities();
  terms -= classes.marks;
  terms *= share;
  return where_out(terms, classes.counted, terms, 0);
}

}  // namespace

const OpDef& kSoftmaxOp = define_softmax(
    "softmax", "exp(x) over its sum along `dim`.",
    [](const ShiftedRows& rows) { return rows.probabilities(); },
    [](const AnyTensor& g, const AnyTensor& y, const ReducedDims& over) {
      const AnyTensor terms = y * g;
      return terms - y * over.statistic(terms, ReduceOp::sum);
    });

const OpDef& kLogSoftmaxOp = define_softmax(
    "log_softmax", "log(softmax(x)), without overflow.",
    [](const ShiftedRows& rows) { return sub_(rows.values, rows.log_of_sum()); },
    [](const AnyTensor& g, const AnyTensor& y, const ReducedDims& over) {
      return g - mul_(exp(y), over.statistic(g, ReduceOp::sum));
    });

const OpDef& kLayerNormOp = define_builtin({
    .name = "layer_norm",
    .doc = "Normalizes over the last dims, which have `normalized_shape`, then scales and shifts.",
    .params = {{"x"},
               {"normalized_shape", ArgType::dims},
               {"weight", ArgType::tensor, kOptional},
               {"bias", ArgType::tensor, kOptional},
               {"eps", ArgType::real, 1e-5}},
    .rule =
        [](const OpArgs& args) {
          normalized_dims(args);
          return like_input(args);
        },
    .composite = normalize,
    .gradients = {{"x", normalized_gradient, Names{"x", "weight"}},
                  {"weight",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return dout * NormalizedRows::of(args).values;
                   },
                   Names{"x"}},
                  {"bias", [](const AnyTensor& dout, const GradientArgs&) { return dout; },
                   kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), Dims{5}, sample({5}), sample({5})},
                           {sample({2, 3, 2}), Dims{3, 2}}};
        },
});

const OpDef& kCrossEntropyOp = define_builtin({
    .name = "cross_entropy",
    .doc = "The loss of logits (rows, classes, ...) for the integer classes `target` (rows, ...).",
    .params = {{"logits"},
               {"target"},
               {"reduction", ArgType::choice, Reduction::mean, Access::in, {"mean", "sum", "none"}},
               {"ignore_index", ArgType::integer, -100}},
    .rule = loss_rule,
    .composite = classification_loss,
    .gradients = {{"logits", logits_gradient, Names{"logits", "target"}}},
    .samples =
        [] {
          return OpSamples{{sample({5, 4}), id_sample({5}, 4)},
                           {sample({2, 3, 4}), id_sample({2, 4}, 3), Reduction::none, 1}};
        },
});

}  // namespace stridemesh::detail
