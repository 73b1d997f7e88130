// DistTensor, as the ops see it.

#include <algorithm>
#include <array>
#include <set>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/attention.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/dist_type.h>
#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/accumulate.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/tensor_functions.h>

namespace stridemesh {
namespace detail {
namespace {

DenseTensor members_of(const IndexSet& set, Device device) {
  if (set.is_interval()) return arange(set.bounds().begin, set.bounds().end, 1, {}, device);
  std::vector<std::int64_t> members;
  for (Range run = set.next_run(); !run.empty(); run = set.next_run(run.end)) {
    for (std::int64_t index = run.begin; index < run.end; ++index) members.push_back(index);
  }
  return to(from_vector(members), device);
}

class DistType final : public TensorType {
 public:
  DistType() { functions = functions_of<DistTensor>(); }

  OpResults run(const OpArgs& args, X leader, const OpRule& rule,
                const OpKernel& kernel) const override {
    return run_on_shards(args, own(leader), rule, kernel);
  }

  OpResults attend(const AttentionCall& call) const override { return attend_on_shards(call); }

  void check_together(Op op, X a, X b) const override {
    if (b.is_distributed()) detail::check_together(op, own(a), own(b));
  }

  AnyTensor beside(Op op, X leader, X dense) const override {
    if (own(leader).mesh().position() >= 0) check_has_storage(op, dense.as<DenseTensor>());
    return AnyTensor(
        to(replicated(dense.as<DenseTensor>(), own(leader).mesh()), leader.device().type));
  }

  AnyTensor settled(Op op, X x) const override {
    return AnyTensor(aligned(op, own(x), layout(x).reduced(), x.dtype()));
  }

  AnyTensor placed_like(Op op, X x, X value) const override {
    const Distribution wanted = part_of(op, x, value.shape());
    return AnyTensor(aligned(op, own(detail::beside(op, x, value)), wanted, value.dtype()));
  }

  AnyTensor in_intervals(Op op, X x) const override {
    if (!has_stripes(own(x))) return x;
    return AnyTensor(moved_to(op, own(x), layout(x).balanced(), x.dtype()));
  }

  std::vector<Int> shard_starts(X x, int dim) const override {
    std::set<Int> starts{0};
    for (int position = 0; position < own(x).mesh().size(); ++position) {
      const IndexSet held = layout(x).held(position, dim);
      if (layout(x).is_present(position) && held.size() > 0) starts.insert(held.bounds().begin);
    }
    return {starts.begin(), starts.end()};
  }

  bool is_sharded(X x, int dim) const override { return layout(x).is_sharded(dim); }

  AnyTensor positions(X x, int dim) const override {
    Dims shape = Dims::filled(x.ndim(), 1);
    shape[dim] = x.shape()[dim];
    Distribution part = part_of("positions", x, shape);
    DenseTensor shard({}, DType::int64, {}, {});
    if (const int position = part.mesh.position(); part.is_present(position)) {
      const Dims local = part.local_shape(position);
      shard = local.product() > 0 ? view(members_of(part.held(position, dim), x.device()), local)
                                  : empty(local, DType::int64, x.device());
    }
    return AnyTensor(from_dense_shards(part, shard, x.device()));
  }

  AnyTensor empty_as(Op op, X x, const Dims& shape, DType dtype) const override {
    check_shape(op, shape, element_size(dtype));
    Distribution wanted = layout(x).reduced();
    if (shape != x.shape() && has_stripes(own(x))) wanted = wanted.balanced();
    for (Split& split : wanted.splits) {
      if (split.dim == Split::kHeldByOne || shape[split.dim] == x.shape()[split.dim]) continue;
      split = Split::even(wanted.mesh, split.axes, split.dim, shape[split.dim]);
    }
    wanted.shape = shape;
    return AnyTensor(recorded(op, allocate(op, wanted, dtype, x.device())));
  }

  std::uint64_t next_seed(X x) const override { return detail::next_seed(own(x).mesh()); }

  void check_shards(Op op, X x,
                    const std::function<void(const DenseTensor&)>& check) const override {
    const auto check_own = [&] {
      if (own(x).has_local()) check(own(x).local());
    };
    layout(x).splits.empty() ? check_own() : check_on_all_ranks(op, std::array{&x}, check_own);
  }

  void check_on_all_ranks(Op op, std::span<const AnyTensor* const> tensors,
                          const std::function<void()>& check) const override {
    const Context& context = own(*tensors.front()).context();
    std::set<int> ranks;
    const ProcessMesh* last = nullptr;
    for (const AnyTensor* x : tensors) {
      const ProcessMesh& mesh = own(*x).mesh();
      if (mesh.context() != context || (last != nullptr && *last == mesh)) continue;
      ranks.insert(mesh.ranks().begin(), mesh.ranks().end());
      last = &mesh;
    }
    if (ranks.size() == 1 || !ranks.contains(context.rank())) return check();
    agree(context.state().comm(), op, check, std::vector(ranks.begin(), ranks.end()));
  }

  AnyTensor metadata_of(X x) const override {
    DistParts parts = DistAccess::parts(own(x));
    parts.local = DenseAccess::metadata_of(parts.local);
    parts.history = nullptr;
    parts.snapshot_of = unsaved_elements();
    return AnyTensor(DistTensor(std::move(parts)));
  }
  AnyTensor stand_in(X x) const override {
    return AnyTensor(from_dense_shards(layout(x), DenseTensor({}, x.dtype(), {}, {}), x.device()));
  }
  const Geometry& geometry(X x) const override { return DistAccess::parts(own(x)).model; }
  const void* storage_id(X x) const override { return DistAccess::parts(own(x)).history.get(); }

  std::uint64_t version(X x) const override {
    const DistParts& parts = DistAccess::parts(own(x));
    const std::shared_ptr<const History>& base = parts.snapshot_of.history;
    return parts.history->writes + parts.local.storage().version() + (base ? base->writes : 0);
  }

  bool is_partial(X x) const override { return layout(x).is_pending(); }
  bool have_one_layout(X a, X b) const override {
    return own(a).dist_attr() == own(b).dist_attr() && a.device().type == b.device().type;
  }

  DenseTensor gathered(Op op, X x) const override {
    const DistTensor whole = moved_to(op, own(x), {own(x).mesh(), x.shape()}, x.dtype());
    // A rank outside the mesh must still run the same nodes.
    return whole.has_local() ? whole.local() : zeros(x.shape(), x.dtype(), x.device());
  }

  std::optional<AnyTensor> view_if_any(X x, const Dims& shape) const override {
    const auto alias = try_view(own(x), shape);
    return alias ? std::optional(AnyTensor(*alias)) : std::nullopt;
  }

  AnyTensor empty_grad(Op op, X x, Device device, GradLayout how) const override {
    DistTensor grad = allocate(op, grad_layout(x, how), x.dtype(), device, x.memory_layout());
    if (how != GradLayout::balanced) share_shard_lod(grad, own(x));
    return AnyTensor(std::move(grad));
  }

  AnyTensor as_grad(Op op, X x, X value, Device device, GradLayout how,
                    bool must_copy) const override {
    const AnyTensor source = detail::beside(op, x, value);
    if (!must_copy && value.is_distributed() && value.dtype() == x.dtype() &&
        value.device().type == device.type &&
        own(value).dist_attr() == DistAttr(grad_layout(x, how))) {
      DistTensor grad = own(value);
      share_shard_lod(grad, own(x));
      return AnyTensor(std::move(grad));
    }
    AnyTensor grad = empty_grad(op, x, device, how);
    move_into_new(op, own(grad), own(source));
    return grad;
  }

  AnyTensor shadow_of(X x, const AnyTensor* root, Shadow& shadow) const override {
    if (!shadow.shared) shadow.shared = new_history();
    DistParts parts = DistAccess::parts(own(x));
    DistAccess::layout(parts) = layout(x).reduced();
    parts.history = std::static_pointer_cast<History>(shadow.shared);
    parts.snapshot_of = {};
    parts.mirrored_bytes = -1;
    parts.base = reinterpret_cast<std::uintptr_t>(shadow.shared.get());
    parts.strides.blur_offset(16 / element_size(x.dtype()));
    if (layout(x).is_present(layout(x).mesh.position())) {
      const DenseTensor* shard = root != nullptr ? &DistAccess::parts(own(*root)).local : nullptr;
      parts.local = shadow_view(parts.local, shard, shadow);
    } else {
      parts.local = DenseTensor({}, x.dtype(), parts.local.shape(), parts.local.strides());
    }
    return AnyTensor(DistTensor(std::move(parts)));
  }

  void accumulate(Op op, X target, X value) const override {
    const AnyTensor terms = as_grad(op, target, value, target.device(), GradLayout::same, false);
    if (own(target).has_local()) accumulate_(own(target).local(), own(terms).local());
    record_write(op, own(target), own(terms));
  }

  AnyTensor take(Op op, X x) const override {
    AnyTensor copy = empty_grad(op, x, x.device(), GradLayout::same);
    if (own(x).has_local()) take_into(own(copy).local(), own(x).local());
    Origin(op, own(x).mesh()).add(own(x)).record_result(own(copy));
    return copy;
  }

 private:
  static const DistTensor& own(X x) { return x.as<DistTensor>(); }
  static const Distribution& layout(X x) { return DistAccess::layout(own(x)); }

  static Distribution grad_layout(X x, GradLayout how) {
    if (how == GradLayout::same) return layout(x);
    return how == GradLayout::reduced ? layout(x).reduced() : layout(x).reduced().balanced();
  }

  /// The layout in which a tensor that broadcasts to x lies beside it.
  static Distribution part_of(Op op, X x, const Dims& shape) {
    const std::array target{Labelled{&own(x), broadcast_labels(x.shape(), x.shape())}};
    return Alignment(op, {}, target, {}).operand_layout(broadcast_labels(shape, x.shape()), shape);
  }
};

}  // namespace

void check_together(std::string_view op, const DistTensor& a, const DistTensor& b) {
  if (a.mesh() != b.mesh()) {
    fail<ValueError>(
        op, "an operand of shape ", a.shape(), " is on ", a.mesh(), ", but one of shape ",
        b.shape(), " is on ", b.mesh(),
        a.context() != b.context() ? " of another context" : "; move it with reshard()");
  }
  if (a.device().type != b.device().type) {
    fail<ValueError>(op, "an operand of shape ", a.shape(), " is on ", a.device().type,
                     ", but one of shape ", b.shape(), " is on ", b.device().type,
                     "; move it with to()");
  }
}

bool has_stripes(const DistTensor& x) {
  const auto& splits = DistAccess::layout(x).splits;
  return std::any_of(splits.begin(), splits.end(), [](const Split& split) {
    return split.dim != Split::kHeldByOne && split.period != 0;
  });
}

}  // namespace detail

const detail::TensorType& tensor_type_of(const DistTensor& /*x*/) {
  return detail::lasting([] { return detail::DistType(); });
}

}  // namespace stridemesh
