// A user's kernel with a dim rule gives the one-rank answer in every layout.

#include <algorithm>
#include <mutex>
#include <numeric>

#include "operands.h"

namespace stridemesh::test {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

/// x (..., b, d), weight (d), state (..., b, d) in and out, and totals (d).
void scale_and_total(Tensors t, Attributes /*attributes*/) {
  const std::int64_t width = t[1].numel();
  std::fill_n(t[3].data<double>(), width, 0.0);
  for (std::int64_t i = 0; i < t[0].numel(); ++i) {
    t[2].data<double>()[i] += t[0].data<double>()[i] * t[1].data<double>()[i % width];
    t[3].data<double>()[i % width] += t[0].data<double>()[i];
  }
}

void running_sums(Tensors t, Attributes /*attributes*/) {
  for (std::int64_t i = 0; i < t[0].numel(); ++i) {
    const bool starts_row = i % t[0].size(-1) == 0;
    t[1].data<double>()[i] = t[0].data<double>()[i] + (starts_row ? 0 : t[1].data<double>()[i - 1]);
  }
}

void refuse_wide_rows(Tensors t, Attributes /*attributes*/) {
  if (t[0].size(0) > 90) throw ValueError("too many rows");
}

/// The kernels run on the host, whatever device the tensors are on.
ArgNeeds host_block(Access access) { return {access, true, DType::float64, Device::cpu()}; }

void register_test_kernels(DeviceType backend) {
  static std::array<std::once_flag, 3> once;
  std::call_once(once.at(static_cast<int>(backend)), [&] {
    const ArgNeeds in = host_block(Access::in);
    const ArgNeeds out = host_block(Access::out);
    const std::vector dtypes{DType::float64, DType::int32};
    const std::vector args{in, in, host_block(Access::in_out), out};
    const std::string dims = "...bd,d,...bd->...bd,d";
    register_kernel({"split_rows",
                     backend,
                     dtypes,
                     args,
                     scale_and_total,
                     nullptr,
                     {.dims = dims, .reduce = ReduceOp::sum}});
    register_kernel({"whole_rows", backend, dtypes, args, scale_and_total, nullptr, {dims}});
    register_kernel({"running_sums",
                     backend,
                     dtypes,
                     {in, out},
                     running_sums,
                     refuse_wide_rows,
                     {.dims = "bd->bd", .whole = "d"}});
  });
}

TEST(UserKernels, MatchPlainLoopsInEveryLayout) {
  for_each_seed(160, [](const Context& ctx, Random& random) {
    register_test_kernels(ctx.device().type);
    Sampler sampler(ctx, random);
    const Ints shape = random.values(random.between(2, 3), random.one_in(6) ? 0 : 1, 5);
    const auto dtype = [&] { return random.one_in(3) ? DType::int32 : DType::float64; };
    const Sample x = sampler.draw(shape, dtype());
    const Sample weight = sampler.draw({shape.back()}, dtype());
    const Sample state = sampler.draw_beside(x, shape, dtype());
    DistTensor totals = sampler.draw({shape.back()}, dtype()).tensor;
    const char* op = random.one_in(3) ? "whole_rows" : "split_rows";
    SCOPED_TRACE(detail::concat(op, "\n", x.tensor, "\n", state.tensor, "\n", totals));
    if (random.one_in(2)) {
      call_kernel(op, {x.tensor, weight.tensor, state.tensor, totals});
    } else {
      const std::vector<DistTensor> written = call_op(op, {x.tensor, weight.tensor, state.tensor});
      EXPECT_EQ(written.at(0).local().raw_data(), state.tensor.local().raw_data());
      totals = written.at(1);
    }
    const Array updated = Array::of(shape, [&](const Ints& i) {
      return state.array.at(i) + x.array.at(i) * weight.array.at(i);
    });
    expect_close(state.tensor, updated, state.tensor.dtype());
    Array columns = folded(x.array, iota(std::ssize(shape) - 1), [](const std::vector<double>& g) {
      return std::accumulate(g.begin(), g.end(), 0.0);
    });
    columns.shape = {shape.back()};
    expect_close(totals, columns, totals.dtype());
  });
}

TEST(UserKernels, GatherUnshardedLabelsAndMoveNothingElse) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    register_test_kernels(mesh.context().device().type);
    const DenseTensor unsharded = counting({2, 4}, DType::float64);
    const Ints sums{0, 1, 3, 6, 4, 9, 15, 22};
    EXPECT_EQ(to_vector<std::int64_t>(
                  call_op("running_sums", {to(unsharded, mesh.context().device())})[0]),
              sums);
    const DistTensor columns = distribute(unsharded, mesh, {Shard(1)});
    EXPECT_EQ(call_op("running_sums", {columns})[0].dist_attr(),
              DistAttr(mesh, {2, 4}, {Shard(0)}));
    call_kernel("running_sums", {columns, columns});
    EXPECT_EQ(values_of(columns), sums);

    const DistTensor rows = distribute(unsharded, mesh, {Shard(0)});
    const NoCommunication guard(mesh.context());
    EXPECT_EQ(call_op("running_sums", {rows})[0].dist_attr(), rows.dist_attr());
    EXPECT_EQ(
        call_op("split_rows", {rows, ones({4}, mesh, {Replicate()}), clone(rows)})[1].dist_attr(),
        DistAttr(mesh, {4}, {Partial()}));
  });
}

TEST(UserKernels, RefuseBadRulesAndCalls) {
  const auto with_rule = [](const DimRule& rule) {
    register_kernel({"bad",
                     DeviceType::cpu,
                     {DType::float64},
                     {host_block(Access::in_out)},
                     running_sums,
                     nullptr,
                     rule});
  };
  EXPECT_REFUSED(ValueError, "[bad] under the rule \"ab\"", with_rule({"ab"}));
  EXPECT_REFUSED(ValueError, "would read 2 tensors", with_rule({"a,a->a"}));
  EXPECT_REFUSED(ValueError, "differs on the two sides", with_rule({"ab->ba"}));
  EXPECT_REFUSED(ValueError, "distinct letters", with_rule({"aa->aa"}));
  EXPECT_REFUSED(ValueError, "distinct letters", with_rule({"a...->a..."}));
  EXPECT_REFUSED(ValueError, "no label 'c'", with_rule({"ab->ab", "c"}));

  on_mesh({3}, [](const ProcessMesh& mesh) {
    register_test_kernels(mesh.context().device().type);
    const DistTensor x = ones({91, 2}, mesh, {Shard(0)}, DType::float64);
    EXPECT_REFUSED(ValueError, "too many rows", call_op("running_sums", {x}));
    EXPECT_REFUSED(ValueError, "(91, 2) and (2, 91) do not fit",
                   call_kernel("running_sums", {x, transpose(x)}));
    EXPECT_REFUSED(ValueError, "reads 1 tensors, not 2", call_op("running_sums", {x, x}));
    EXPECT_REFUSED(TypeError, "kernel for float32",
                   call_op("running_sums", {to(x, DType::float32)}));
    EXPECT_REFUSED(ValueError, "read-only",
                   call_kernel("running_sums", {x[Slice(1, {})], x[Slice(1, {})].as_read_only()}));
    EXPECT_REFUSED(ValueError, "has no dim rule", call_kernel("checksum", {x, x}));
  });
}

}  // namespace
}  // namespace stridemesh::test
