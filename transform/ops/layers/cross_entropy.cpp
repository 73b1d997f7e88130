// With the smoothed and weighted target q, and a row's largest logit `top`, a row's loss is
//
//   sum(q) * log(sum(exp(x - top))) - sum(q * (x - top)).
//
// Each sum can be taken shard by shard, so the ranks of a sharded vocabulary exchange only numbers.

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/layers.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

/// The fused ops take the logits with the classes last. `classes` and `tops` are given if those are
/// sharded. A tensor with a number for each row has size 1 in the last dim.
std::vector<OpParam> fused_loss_params(std::initializer_list<OpParam> more) {
  std::vector<OpParam> params{{"logits"},
                              {"targets"},
                              {"weight", ArgType::tensor, kOptional},
                              {"classes", ArgType::tensor, kOptional},
                              {"tops", ArgType::tensor, kOptional},
                              {"ignore_index", ArgType::integer},
                              {"smoothing", ArgType::real}};
  params.insert(params.end(), more);
  return params;
}

OpRule fused_loss_rule(const OpArgs& args) {
  const int last = args.tensor(0).ndim() - 1;
  OpRule rule = row_rule(args);
  auto labels = rule.labels.begin();
  args.for_each_tensor([&](std::size_t place, const AnyTensor& /*x*/) {
    if (place == 1 || place > 3) (*labels)[last] = kNoLabel;
    ++labels;
  });
  return rule;
}

layers::Classes classes_of(FusedCall& call, const KernelArgs& local) {
  const std::int64_t width = local.input(0).size(-1);
  const double smoothing = local.args.real("smoothing");
  return {{local.input(0).numel() / width, width},
          call.rows(local, 0, width),
          call.rows(local, "weight", width),
          call.list<std::int64_t>(local, "targets"),
          local.args.integer("ignore_index"),
          static_cast<float>(1 - smoothing),
          static_cast<float>(smoothing / static_cast<double>(local.args.tensor(0).size(-1))),
          call.list<std::int64_t>(local, "classes"),
          call.list<float>(local, "tops")};
}

const OpDef& fused_loss = define_builtin({
    .name = "_loss_sums",
    .params = fused_loss_params({}),
    .rule =
        [](const OpArgs& args) {
          OpRule rule = fused_loss_rule(args);
          rule.outputs.assign(2, {args.tensor(1).shape(), DType::float32, rule.labels[1]});
          return rule;
        },
    .kernels = {on_any_device([](const KernelArgs& local) {
      FusedCall call(local);
      call.run(layers::Loss{classes_of(call, local), call.list<float>(local.output(0)),
                            call.list<float>(local.output(1))});
    })},
});

const OpDef& fused_loss_grad = define_builtin({
    .name = "_loss_grad",
    .params = fused_loss_params({{"shares"},
                                 {"masses", ArgType::tensor, kOptional},
                                 {"totals", ArgType::tensor, kOptional}}),
    .rule = fused_loss_rule,
    .kernels = {on_any_device([](const KernelArgs& local) {
      FusedCall call(local);
      call.run(layers::LossGrad{
          classes_of(call, local), call.rows(local.output(), local.output().size(-1)),
          call.list<float>(local, "shares"), call.list<float>(local, "masses"),
          call.list<float>(local, "totals")});
    })},
});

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
  if (args.has("weight")) {
    const AnyTensor& weight = args.tensor("weight");
    logits.type().check_together(args.name, logits, weight);
    check_kind(args.name, weight.dtype(), kFloats);
    if (weight.shape() != Dims{logits.size(class_dim(args))}) {
      fail<ValueError>(args.name, "the weight has shape ", weight.shape(), ", but there are ",
                       logits.size(class_dim(args)), " classes");
    }
  }
  if (const double smoothing = args.real("label_smoothing"); !(smoothing >= 0 && smoothing <= 1)) {
    fail<ValueError>(args.name, "label_smoothing must be from 0 to 1, not ", Scalar(smoothing));
  }
  return {.outputs = {{reduction_of(args) == Reduction::none ? rows : Dims(), logits.dtype()}}};
}

AnyTensor with_dim_moved(const AnyTensor& x, int from, int to) {
  if (from == to) return x;
  Dims order = broadcast_labels(x.shape(), x.shape());
  order.erase_at(from);
  order.insert_at(to, from);
  return permute(x, order);
}

/// A checked call, with the classes in the last dim and the targets lined up with the logits.
class Classification {
 public:
  explicit Classification(const OpArgs& args)
      : args_(args),
        op_(args.name),
        last_(args.tensor(0).ndim() - 1),
        logits_(with_dim_moved(settled(op_, args.tensor(0)), class_dim(args), last_)),
        over_(op_, logits_.shape(), {last_}),
        ids_(placed_like(op_, logits_, unsqueeze(args.tensor(1), -1))),
        counted_(ne(ids_, args.integer("ignore_index"))),
        smoothing_(args.real("label_smoothing")) {
    check_targets();
    if (args.has("weight")) weigh(beside(op_, logits_, args.tensor("weight")));
  }

  AnyTensor loss() const {
    const OpResults sums = can_fuse(logits_) ? run_fused(fused_loss, tops()) : composite_sums();
    AnyTensor spread = where(counted_, log(settled(op_, sums[0])), 0);
    if (masses_) spread = spread * *masses_;
    const DType dtype = logits_.dtype();
    if (reduction_of(args_) == Reduction::none) return select(to(spread - sums[1], dtype), -1, 0);
    const AnyTensor of_rows = total_of(spread);
    const AnyTensor total = of_rows - total_of(sums[1]);
    return to(reduction_of(args_) == Reduction::sum ? total : total / divisor(), dtype);
  }

  AnyTensor gradient(const AnyTensor& dout) const {
    AnyTensor share = reduction_of(args_) == Reduction::none ? unsqueeze(dout, -1) : dout;
    share = widened(op_, placed_like(op_, logits_, share));
    if (reduction_of(args_) == Reduction::mean) share = share / divisor();
    share = where(counted_, share, 0);
    return with_dim_moved(can_fuse(logits_) ? fused_gradient(share) : composite_gradient(share),
                          last_, class_dim(args_));
  }

 private:
  using MaybeTensor = std::optional<AnyTensor>;

  void check_targets() const {
    if (!checks_indices()) return;
    const std::int64_t ignored = args_.integer("ignore_index");
    ids_.type().check_shards(op_, ids_, [&](const DenseTensor& shard) {
      for (const std::int64_t id : to_vector<std::int64_t>(shard)) {
        if (id == ignored || (id >= 0 && id < over_.count())) continue;
        fail<IndexError>(op_, "the target ", id, " is out of range for ", over_.count(),
                         " classes");
      }
    });
  }

  void weigh(const AnyTensor& given) {
    const AnyTensor weight = to(settled(op_, given), accumulator_of(logits_.dtype()));
    weight_ = placed_like(op_, logits_, weight);
    const UncheckedIndices are_checked;
    const AnyTensor own = embedding(weight, where(counted_, ids_, 0));
    own_weights_ = where(counted_, placed_like(op_, logits_, own), 0);
    masses_ = *own_weights_ * (1 - smoothing_);
    if (smoothing_ > 0) masses_ = where(counted_, *masses_ + total_of(weight) * spread(), 0);
  }

  double spread() const { return smoothing_ / static_cast<double>(over_.count()); }
  AnyTensor total_of(const AnyTensor& terms) const { return settled(op_, sum(terms)); }
  AnyTensor divisor() const { return total_of(own_weights_ ? *own_weights_ : counted_); }
  AnyTensor classes() const { return logits_.type().positions(logits_, last_); }

  /// A kernel finds them itself in unsharded rows.
  MaybeTensor tops() const {
    if (has_local_rows(logits_, last_)) return std::nullopt;
    return to(over_.statistic(logits_, ReduceOp::max), DType::float32);
  }

  template <class... More>
  OpResults run_fused(const OpDef& op, const MaybeTensor& top, const More&... more) const {
    const std::array<OpArg, 7 + sizeof...(More)> values{OpArg::borrow(logits_),
                                                        OpArg::borrow(ids_),
                                                        weight_,
                                                        top ? OpArg(classes()) : OpArg(),
                                                        top,
                                                        args_["ignore_index"],
                                                        smoothing_,
                                                        OpArg::borrow(more)...};
    return dispatch({op, op_, values});
  }

  AnyTensor fused_gradient(const AnyTensor& share) const {
    const MaybeTensor top = tops();
    MaybeTensor totals;
    if (top) totals = settled(op_, run_fused(fused_loss, top)[0]);
    return run_fused(fused_loss_grad, top, share, masses_, totals)[0];
  }

  AnyTensor shifted() const {
    const AnyTensor values = widened(op_, logits_);
    return values - over_.statistic(values, ReduceOp::max);
  }

  /// q * terms, and 0 where q is: a masked class has the logit -inf.
  AnyTensor times_target(const AnyTensor& terms) const {
    AnyTensor product = where(eq(classes(), ids_), terms, 0);
    if (smoothing_ > 0) product = product * (1 - smoothing_) + terms * spread();
    if (weight_) product = product * *weight_;
    return product;
  }

  OpResults composite_sums() const {
    const AnyTensor values = shifted();
    return {over_.reduce(exp(values), ReduceOp::sum),
            over_.reduce(where(counted_, times_target(values), 0), ReduceOp::sum)};
  }

  AnyTensor composite_gradient(const AnyTensor& share) const {
    const AnyTensor terms = exp(shifted());
    terms /= over_.statistic(terms, ReduceOp::sum);
    if (masses_) terms *= *masses_;
    terms -= times_target(to(counted_, terms.dtype()));
    terms *= share;
    return where_out(terms, counted_, terms, 0);
  }

  const OpArgs& args_;
  std::string_view op_;
  int last_;
  AnyTensor logits_;
  ReducedDims over_;
  AnyTensor ids_;      // With size 1 in the class dim, like all that has a number for each row.
  AnyTensor counted_;  // False in the rows that are ignored.
  double smoothing_;
  MaybeTensor weight_;
  MaybeTensor own_weights_;  // That of each row's class.
  MaybeTensor masses_;       // sum(q), which is 1 without weights.
};

}  // namespace

const OpDef& kCrossEntropyOp = define_builtin({
    .name = "cross_entropy",
    .doc = R"(
Returns the cross-entropy loss of logits for integer classes.
logits: Unnormalized scores of shape (rows, classes, ...).
target: The right class of each row, of shape (rows, ...).
reduction: 'mean' or 'sum' of the losses, or 'none' for one loss for each row.
ignore_index: Rows with this target count for nothing, and get the gradient 0.
weight: A factor for each class. Pass it by name, since PyTorch has it in another place.
label_smoothing: The share of the target's probability that is spread over all classes.
Returns: A tensor with no dims, or with `reduction='none'` one of the target's shape.
Communicates: With sharded classes, two or three numbers a row. The logits are never
  gathered.
IndexError: A target is out of range.
ValueError: The shapes do not fit.
>>> logits = np.array([[0.0, 0.0], [0.0, 2.0]])
>>> sm.cross_entropy(logits, [0, 1], reduction='none').numpy()
array([0.69314718, 0.12692801]))",
    .params = {{"logits"},
               {"target"},
               {"reduction", ArgType::choice, Reduction::mean, Access::in, {"mean", "sum", "none"}},
               {"ignore_index", ArgType::integer, -100},
               {"weight", ArgType::tensor, kOptional},
               {"label_smoothing", ArgType::real, 0.0}},
    .rule = loss_rule,
    .composite = [](const OpArgs& args) -> OpResults {
      loss_rule(args);
      return {Classification(args).loss()};
    },
    .gradients = {{"logits",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return Classification(args).gradient(dout);
                   },
                   Names{"logits", "target", "weight"}}},
    .samples =
        [] {
          return OpSamples{{sample({5, 4}), id_sample({5}, 4)},
                           {sample({2, 3, 4}), id_sample({2, 4}, 3), Reduction::none, 1}};
        },
});

}  // namespace stridemesh::detail
