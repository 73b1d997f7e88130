// Along a sharded dim each rank scans its own shard, and adds the totals of the shards before it.
// Only those totals move.

#include <algorithm>

#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

int scanned_dim(const OpArgs& args) {
  return wrap_dim(args.name, args.integer("dim"), std::max(args.tensor(0).ndim(), 1));
}

DType scanned_dtype(const OpArgs& args) {
  const DType dtype = args.tensor(0).dtype();
  check_kind(args.name, dtype, kAllKinds);
  return is_floating_point(dtype) ? dtype : sum_dtype_of(dtype);
}

/// With `is_global`, the kernel sees all of the dim.
OpRule scan_rule(const OpArgs& args, bool is_global) {
  const AnyTensor& x = args.tensor(0);
  const Dims labels = broadcast_labels(x.shape(), x.shape());
  return {.outputs = {{x.shape(), scanned_dtype(args), labels}},
          .labels = {labels},
          .unsharded = is_global ? label_bits({scanned_dim(args)}) : 0,
          .uses_offsets = !is_global};
}

/// Integers are carried unsigned, so that they wrap.
template <class Stored, class Carried>
OpKernel cpu_scan() {
  const auto scan = [](const KernelArgs& local) {
    const DenseTensor& x = *local.inputs[0];
    if (x.numel() == 0) return;
    const int dim = scanned_dim(local.args);
    const std::int64_t length = x.ndim() > 0 ? x.size(dim) : 1;
    const std::int64_t width = x.ndim() > 0 ? Geometry::dense(x.shape()).strides[dim] : 1;
    const Stored* in = x.data<Stored>();
    auto* out = local.output().data<Stored>();
    std::vector<Carried> totals(width);
    for (std::int64_t row = 0; row < x.numel() / width; ++row) {
      if (row % length == 0) std::fill(totals.begin(), totals.end(), 0);
      for (Carried& total : totals)
        *out++ = static_cast<Stored>(total += static_cast<Carried>(*in++));
    }
  };
  return {scan, DeviceType::cpu, {dtype_of<Stored>()}};
}

const OpDef& scan_each_shard = define_builtin({
    .name = "_scan_each_shard",
    .params = {{"x"}, {"dim", ArgType::integer}},
    .rule = [](const OpArgs& args) { return scan_rule(args, false); },
    .kernels = {on_any_device([](const KernelArgs& local) {
      copy_(local.output(), cumsum(*local.inputs[0], local.args.integer("dim")));
    })},
});

/// `totals` has the last sum of every shard but the last, and `ends` says where each lies.
const OpDef& add_earlier_totals = define_builtin({
    .name = "_add_earlier_totals",
    .params = {{"sums", ArgType::tensor, {}, Access::in_out},
               {"totals"},
               {"dim", ArgType::integer},
               {"ends", ArgType::object}},
    .rule =
        [](const OpArgs& args) {
          OpRule rule = scan_rule(args, false);
          rule.outputs[0].param = 0;
          rule.labels.push_back(rule.labels[0]);
          rule.labels[1][scanned_dim(args)] = kMaxDims;
          rule.unsharded = label_bits({kMaxDims});
          return rule;
        },
    .kernels = {on_any_device([](const KernelArgs& local) {
      const int dim = scanned_dim(local.args);
      const auto& ends = local.args.object<std::vector<std::int64_t>>("ends");
      const auto earlier =
          std::ranges::lower_bound(ends, local.output_offset()[dim]) - ends.begin();
      local.output() += sum(narrow(local.input("totals"), dim, 0, earlier), dim, true);
    })},
});

AnyTensor scan_across_shards(std::string_view op, const AnyTensor& x, int dim) {
  AnyTensor sums = run_as(op, scan_each_shard, x, dim);
  std::vector<std::int64_t> ends;
  for (const std::int64_t start : sums.type().shard_starts(sums, dim)) {
    if (start > 0) ends.push_back(start - 1);
  }
  if (ends.empty()) return sums;
  const AnyTensor totals = index_select(sums, dim, from_vector(ends));
  return run_as(op, add_earlier_totals, sums, totals, dim, std::any(ends));
}

/// For any device: each step doubles how many elements a sum covers.
AnyTensor scan_by_doubling(const AnyTensor& x, int dim) {
  AnyTensor sums = clone(x);
  const std::int64_t length = x.ndim() > 0 ? x.size(dim) : 1;
  for (std::int64_t step = 1; step < length; step *= 2) {
    narrow(sums, dim, step, length - step) += narrow(sums, dim, 0, length - step);
  }
  return sums;
}

OpResults scan(const OpArgs& args) {
  const DType dtype = scanned_dtype(args);
  const int dim = scanned_dim(args);
  const AnyTensor x = to(settled(args.name, args.tensor(0)), sum_dtype_of(dtype));
  if (x.ndim() > 0 && x.type().is_sharded(x, dim)) {
    return {to(scan_across_shards(args.name, x, dim), dtype)};
  }
  const bool was_cast = x.dtype() != args.tensor(0).dtype();
  return {to(was_cast ? cumsum(x, dim) : scan_by_doubling(x, dim), dtype)};
}

}  // namespace

const OpDef& kCumsumOp = define_builtin({
    .name = "cumsum",
    .doc = R"(
Returns the running sums along a dim. Bool and integers give int64.
dim: The dim to sum along.
Returns: A tensor of the shape of `x`.
Communicates: Along a sharded dim, each rank sends the total of its shard to the others.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.cumsum(x, 1).numpy()
array([[ 0.,  1.,  3.],
       [ 3.,  7., 12.]]))",
    .params = {{"x"}, {"dim", ArgType::integer}},
    .rule = [](const OpArgs& args) { return scan_rule(args, true); },
    .kernels = {cpu_scan<float, double>(), cpu_scan<double, double>(),
                cpu_scan<std::int64_t, std::uint64_t>()},
    .composite = scan,
    .gradients = {{"x",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     const Dims dims = dout.ndim() > 0 ? Dims{scanned_dim(args)} : Dims();
                     return flip(cumsum(flip(dout, dims), scanned_dim(args)), dims);
                   },
                   kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{sample({7, 3}), 0},
                           {sample({2, 5, 2}), -2},
                           {sample({}), 0},
                           {sample({0, 3}), 1},
                           {mask_sample({9}), 0}};
        },
    .traits = {.is_method = true},
});

}  // namespace stridemesh::detail
