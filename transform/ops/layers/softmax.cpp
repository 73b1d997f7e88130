#include <algorithm>

#include <stridemesh/transform/ops/layers.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

const OpDef& fused_softmax = define_builtin({
    .name = "_softmax",
    .params = {{"x"}, {"takes_log", ArgType::flag}},
    .rule = row_rule,
    .kernels = {on_any_device([](const KernelArgs& local) {
      FusedCall call(local);
      const std::int64_t width = local.output().size(-1);
      call.run(layers::Softmax{{local.output().numel() / width, width},
                               local.args.flag(1),
                               call.rows(local.output(), width),
                               call.rows(local, 0, width)});
    })},
});

const OpDef& fused_softmax_grad = define_builtin({
    .name = "_softmax_grad",
    .params = {{"y"}, {"dout"}, {"takes_log", ArgType::flag}},
    .rule = row_rule,
    .kernels = {on_any_device([](const KernelArgs& local) {
      FusedCall call(local);
      const std::int64_t width = local.output().size(-1);
      call.run(layers::SoftmaxGrad{{local.output().numel() / width, width},
                                   local.args.flag(2),
                                   call.rows(local.output(), width),
                                   call.rows(local, 0, width),
                                   call.rows(local, 1, width)});
    })},
});

int softmax_dim(const OpArgs& args) {
  return wrap_dim(args.name, args.integer(1), std::max(args.tensor(0).ndim(), 1));
}

OpRule softmax_rule(const OpArgs& args) {
  softmax_dim(args);
  check_kind(args.name, args.tensor(0).dtype(), kFloats);
  return {.outputs = {{args.tensor(0).shape(), args.tensor(0).dtype()}}};
}

bool fuses_softmax(const AnyTensor& x, int dim) {
  return dim == x.ndim() - 1 && can_fuse(x) && has_local_rows(x, dim);
}

AnyTensor softmax_of(const OpArgs& args, bool takes_log) {
  const DType dtype = softmax_rule(args).outputs[0].dtype;
  const AnyTensor& x = args.tensor(0);
  if (fuses_softmax(x, softmax_dim(args))) return run_as(args.name, fused_softmax, x, takes_log);
  const ReducedDims over(args.name, x.shape(), args.dims(1));
  AnyTensor shifted = widened(args.name, x);
  shifted = shifted - over.statistic(shifted, ReduceOp::max);
  const AnyTensor powers = exp(shifted);
  const AnyTensor totals = over.statistic(powers, ReduceOp::sum);
  return to(takes_log ? sub_(shifted, log(totals)) : div_(powers, totals), dtype);
}

AnyTensor softmax_gradient(const AnyTensor& dout, const GradientArgs& args, bool takes_log) {
  if (fuses_softmax(args.result(), softmax_dim(args)) && can_fuse(dout)) {
    const AnyTensor& y = args.result();
    return run_as(args.name, fused_softmax_grad, y, placed_like(args.name, y, dout), takes_log);
  }
  const AnyTensor y = widened(args.name, args.result());
  const ReducedDims over(args.name, y.shape(), args.dims(1));
  if (takes_log) return dout - mul_(exp(y), over.statistic(dout, ReduceOp::sum));
  const AnyTensor terms = y * dout;
  return terms - y * over.statistic(terms, ReduceOp::sum);
}

const OpDef& define_softmax(const char* name, const char* doc, bool takes_log) {
  return define_builtin({
      .name = name,
      .doc = doc,
      .params = {{"x"}, {"dim", ArgType::integer}},
      .rule = softmax_rule,
      .composite = [=](const OpArgs& args) -> OpResults { return {softmax_of(args, takes_log)}; },
      .gradients = {{"x",
                     [=](const AnyTensor& dout, const GradientArgs& args) {
                       return softmax_gradient(dout, args, takes_log);
                     },
                     Names{"result"}}},
      .samples =
          [] {
            return OpSamples{{sample({3, 5}), -1}, {sample({3, 2, 4}), 0}};
          },
      .traits = {.is_method = true},
  });
}

}  // namespace

const OpDef& kSoftmaxOp = define_softmax("softmax", R"(
Returns `exp(x)` divided by its sum along a dim, without overflow.
dim: The dim along which the result sums to 1.
Returns: A tensor of the shape of `x`, sharded like it.
Communicates: Two numbers a row if `dim` is sharded.
>>> x = np.log([1.0, 3.0])
>>> sm.softmax(x, 0).numpy()
array([0.25, 0.75]))",
                                         false);
const OpDef& kLogSoftmaxOp = define_softmax("log_softmax", R"(
Returns `log(softmax(x, dim))`, without overflow or underflow.
dim: The dim to normalize along.
Like: softmax
>>> x = np.array([0.0, 1000.0])
>>> sm.log_softmax(x, 0).numpy()
array([-1000.,     0.]))",
                                            true);

}  // namespace stridemesh::detail
