#include <algorithm>
#include <array>

#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/matmul.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

Dims batch_of(Dims shape) {
  shape.resize(std::max(shape.ndim() - 2, 0));
  return shape;
}

OpRule product_rule(const OpArgs& args) {
  const AnyTensor& a = args.tensor(0);
  const AnyTensor& b = args.tensor(1);
  const auto refuse = [&](std::string_view why) {
    fail<ValueError>(args.name, "cannot multiply shapes ", a.shape(), " and ", b.shape(), ": ",
                     why);
  };
  if (a.ndim() == 0 || b.ndim() == 0) refuse("each needs at least one dim");
  if (a.size(-1) != b.size(std::max(b.ndim() - 2, 0))) refuse("the inner sizes differ");
  Dims batch = batch_of(a.shape());
  if (!broadcast_with(batch, batch_of(b.shape()))) refuse("the batch dims do not broadcast");
  if (a.dtype() != b.dtype()) {
    fail<TypeError>(args.name, "the operands must have one dtype, not ", a.dtype(), " and ",
                    b.dtype());
  }
  check_kind(args.name, a.dtype(), kNumbers);

  // Partial values that cancel could each overflow a narrow float, or lose the total's digits.
  OpOutput out{batch, a.dtype(), broadcast_labels(batch, batch), accumulator_of(a.dtype())};
  Dims left = broadcast_labels(batch_of(a.shape()), batch);
  Dims right = broadcast_labels(batch_of(b.shape()), batch);
  const auto add_outer = [&](Dims& labels, std::int64_t size) {
    labels.push_back(out.shape.ndim());
    out.labels.push_back(out.shape.ndim());
    out.shape.push_back(size);
  };
  if (a.ndim() > 1) add_outer(left, a.size(-2));
  left.push_back(kMaxDims);
  right.push_back(kMaxDims);
  if (b.ndim() > 1) add_outer(right, b.size(-1));
  return {.outputs = {out},
          .labels = {left, right},
          .device_kernel = &device_kernel("matmul", leader_of(args).device().type, a.dtype())};
}

void multiply_into(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b) {
  // The library's own kernels take 16-bit operands and can still give float32.
  const DeviceType device = out.device().type;
  const bool widens = a.dtype() != out.dtype() && device != DeviceType::custom;
  const DType dtype = widens ? a.dtype() : out.dtype();
  const Kernel& kernel =
      device_kernel(widens && device == DeviceType::cuda ? "matmul_wide" : "matmul", device, dtype);
  const auto for_blas = [&](const DenseTensor& x) {
    return prepare_data(x, {.contiguous = !blas_form(x), .dtype = dtype, .device = out.device()});
  };
  const DenseTensor left = for_blas(a);
  const DenseTensor right = for_blas(b);
  // A batch against one matrix is one large product, if the batch's rows line up.
  if (out.ndim() > 2 && b.ndim() == 2) {
    const std::optional<DenseTensor> rows = try_view(left, {a.numel() / a.size(-1), a.size(-1)});
    if (rows && blas_form(*rows)) {
      return kernel.function(std::array{view(out, {-1, b.size(1)}), *rows, right}, {});
    }
  }
  const auto with_batch = [&](const DenseTensor& x) {
    Dims shape = out.shape();
    std::copy(x.shape().end() - 2, x.shape().end(), shape.end() - 2);
    return expand(x, shape);
  };
  kernel.function(std::array{out, with_batch(left), with_batch(right)}, {});
}

/// A tensor of the product's shape, in which a vector counts as a matrix.
template <class T>
T as_matrices(T product, const OpArgs& args) {
  if (args.tensor(1).ndim() == 1) product = unsqueeze(product, -1);
  return args.tensor(0).ndim() == 1 ? unsqueeze(product, -2) : product;
}

void run_product(const KernelArgs& local) {
  const DenseTensor& a = *local.inputs[0];
  const DenseTensor& b = *local.inputs[1];
  const DenseTensor& given = local.output();
  if (given.numel() == 0) return;
  if (a.size(-1) == 0) return void(fill_(given, 0));
  const bool is_new = local.args.outputs.empty();
  const DenseTensor out =
      is_new ? given
             : empty(given.shape(),
                     given.dtype() == accumulator_of(a.dtype()) ? given.dtype() : a.dtype(),
                     given.device());
  multiply_into(as_matrices(out, local.args), a.ndim() == 1 ? unsqueeze(a, 0) : a,
                b.ndim() == 1 ? unsqueeze(b, 1) : b);
  if (!is_new) copy_(given, out);
}

GradientValue left_gradient(const AnyTensor& dout, const GradientArgs& args) {
  const AnyTensor& b = args.tensor(1);
  return matmul(as_matrices(to(dout, b.dtype()), args),
                b.ndim() == 1 ? unsqueeze(b, 0) : transpose(b, -1, -2));
}

GradientValue right_gradient(const AnyTensor& dout, const GradientArgs& args) {
  AnyTensor a = args.tensor(0).ndim() == 1 ? unsqueeze(args.tensor(0), 0) : args.tensor(0);
  AnyTensor g = as_matrices(to(dout, a.dtype()), args);
  // Against one matrix, the batch is more rows: one product, and no gradient for each batch entry.
  if (args.tensor(1).ndim() <= 2) {
    a = flatten(a, 0, -2);
    g = flatten(g, 0, -2);
  }
  const AnyTensor& b = args.tensor(1);
  if (b.ndim() == 1) return select(matmul(transpose(a), g), 1, 0);
  // The gradient of a transposed weight is made in the weight's own order, which spares a copy.
  const Dims& strides = b.type().geometry(b).strides;
  if (strides[b.ndim() - 2] == 1 && strides.back() > 1) {
    return transpose(matmul(transpose(g, -1, -2), a), -1, -2);
  }
  return matmul(transpose(a, -1, -2), g);
}

}  // namespace

DenseTensor wide_product(const DenseTensor& a, const DenseTensor& b) {
  Dims shape = a.shape();
  shape.back() = b.size(-1);
  DenseTensor out = empty(shape, accumulator_of(a.dtype()), a.device());
  if (a.numel() == 0 || b.numel() == 0) return fill_(out, 0);
  multiply_into(out, a, b);
  return out;
}

const OpDef& kMatmulOp = define_builtin({
    .name = "matmul",
    .doc = R"(
Returns the matrix product `x @ other` of the last two dims. The leading dims broadcast.
x: Matrices of shape (..., m, k), or a vector of k.
other: Matrices of shape (..., k, n), or a vector of k.
Returns: A tensor of shape (..., m, n). A vector operand contributes no dim.
Communicates: Nothing if rows, columns and batch dims are sharded on different mesh axes. If
  the inner dim is sharded, the result is Partial, or is reduced at once in float16 and
  bfloat16. An operand is all-gathered when that costs less than all-reducing the result.
ValueError: The shapes do not fit.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.matmul(x, x.T).numpy()
array([[ 5., 14.],
       [14., 50.]])
>>> (sm.ones((4, 8), mesh, 'S1') @ sm.ones((8, 4), mesh, 'S0')).placements
[Partial('sum')])",
    .params = {{"x"}, {"other"}},
    .rule = product_rule,
    .kernels = {on_any_device(run_product)},
    .gradients = {holomorphic({"x", left_gradient, Names{"other"}}),
                  holomorphic({"other", right_gradient, Names{"x"}})},
    .samples =
        [] {
          return OpSamples{{sample({3, 4}), sample({4, 5})},
                           {sample({2, 3, 4}), sample({4})},
                           {sample({4}), sample({2, 4, 3})},
                           {sample({2, 1, 2, 3}), sample({3, 3, 2})}};
        },
    .traits = {.is_method = true, .symbol = "matmul"},
});

}  // namespace stridemesh::detail
