#include <stridemesh/transform/ops/grads.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/nn.h>

namespace stridemesh::detail {
namespace {

OpRule swiglu_rule(const OpArgs& args) {
  const AnyTensor& gate = args.tensor(0);
  const AnyTensor& up = args.tensor(1);
  check_floats(args.name, gate);
  check_floats(args.name, up);
  if (gate.shape() != up.shape()) {
    fail<ValueError>(args.name, "the gate has shape ", gate.shape(), ", but up has shape ",
                     up.shape());
  }
  return {.outputs = {{gate.shape(), promote_types(gate.dtype(), up.dtype())}}};
}

/// The width of the rows of a fused kernel, or 0 if there is none. The halves of one projection
/// have rows that lie apart.
std::int64_t swiglu_width(const KernelArgs& local) {
  const DenseTensor& out = local.output();
  bool is_flat = true;
  for (const DenseTensor* x : local.inputs) {
    if (!can_fuse(out.device().type, {x->dtype()})) return 0;
    is_flat &= x->is_contiguous();
  }
  if (!out.is_contiguous() || out.numel() == 0) return 0;
  return is_flat ? out.numel() : out.size(-1);
}

DenseTensor swiglu_input(const KernelArgs& local, int place) {
  return widened_on(local.output().device(), local.input(place), local.output().dtype());
}

void swiglu_kernel(const KernelArgs& local) {
  const DenseTensor& out = local.output();
  if (const std::int64_t width = swiglu_width(local); width > 0 && local.args.outputs.empty()) {
    FusedCall call(local);
    return call.run(layers::Swiglu{{out.numel() / width, width},
                                   call.rows(out, width),
                                   call.rows(local, 0, width),
                                   call.rows(local, 1, width)});
  }
  mul_out(out, silu(swiglu_input(local, 0)), swiglu_input(local, 1));
}

void swiglu_grad_kernel(const KernelArgs& local) {
  if (const std::int64_t width = swiglu_width(local); width > 0) {
    FusedCall call(local);
    return call.run(layers::SwigluGrad{{local.output().numel() / width, width},
                                       call.rows(local.output(0), width),
                                       call.rows(local.output(1), width),
                                       call.rows(local, 0, width),
                                       call.rows(local, 1, width),
                                       call.rows(local, 2, width)});
  }
  const DenseTensor gate = swiglu_input(local, 0);
  const DenseTensor dout = swiglu_input(local, 2);
  copy_(local.output(0), silu_grad(gate, dout * swiglu_input(local, 1)));
  mul_out(local.output(1), dout, silu(gate));
}

const OpDef& swiglu_gradients = define_builtin({
    .name = "_swiglu_grad",
    .params = {{"gate"}, {"up"}, {"dout"}},
    .rule =
        [](const OpArgs& args) {
          OpRule rule = swiglu_rule(args);
          rule.outputs.push_back(OpOutput(rule.outputs[0]));
          return rule;
        },
    .kernels = {on_any_device(swiglu_grad_kernel)},
});

OpGradient swiglu_gradient(const char* of, std::size_t place) {
  const auto formula = [place](const AnyTensor& dout, const GradientArgs& args) {
    return args.once([&] {
      const std::array<OpArg, 3> values{OpArg::borrow(args.tensor(0)),
                                        OpArg::borrow(args.tensor(1)), OpArg::borrow(dout)};
      return dispatch({swiglu_gradients, args.name, values});
    })[place];
  };
  return {of, formula, Names{"gate", "up"}};
}

}  // namespace

const OpDef& kSwigluOp = define_builtin({
    .name = "swiglu",
    .doc = R"(
Returns `silu(gate) * up` in one pass, as in the feed-forward block of Llama.
gate: The floats that go through `silu()`.
up: Floats of the same shape.
Returns: A tensor of that shape.
Communicates: Nothing if the operands are sharded alike. Otherwise one moves to the other's
  layout.
ValueError: The shapes differ.
>>> gate = np.array([0.0, 1.0])
>>> sm.swiglu(gate, [5.0, 2.0]).numpy()
array([0.        , 1.46211716]))",
    .params = {{"gate"}, {"up"}},
    .rule = swiglu_rule,
    .kernels = {on_any_device(swiglu_kernel)},
    .gradients = {swiglu_gradient("gate", 0), swiglu_gradient("up", 1)},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), sample({3, 5})}};
        },
});

}  // namespace stridemesh::detail
