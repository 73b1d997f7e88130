// DenseTensor, as the ops see it.

#include <stridemesh/dense/fork.h>
#include <stridemesh/transform/accumulate.h>
#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/indexing/dense_ops.h>
#include <stridemesh/transform/ops/attention_block.h>
#include <stridemesh/transform/tensor_functions.h>

namespace stridemesh {
namespace detail {
namespace {

class DenseType final : public TensorType {
 public:
  DenseType() { functions = functions_of<DenseTensor>(); }

  OpResults run(const OpArgs& args, X leader, const OpRule& rule,
                const OpKernel& kernel) const override {
    boost::container::small_vector<const DenseTensor*, 4> inputs;
    boost::container::small_vector<const DenseTensor*, 2> outputs;
    const AnyTensor* host = &leader;
    args.for_each_tensor([&](std::size_t, X x) {
      if (rule.takes_any_device && inputs.empty()) host = &x;
      if (!rule.takes_any_device) check_together(args.name, leader, x);
      inputs.push_back(&own(x));
    });
    OpResults results;
    for (const OpOutput& output : rule.outputs) {
      const AnyTensor* given = given_output(args, rule, results.size());
      if (given != nullptr && !rule.takes_any_device) {
        check_together(args.name, leader, *given);
        check_writable(args.name, own(*given));
      }
      results.push_back(given != nullptr ? AnyTensor::borrow(*given) : AnyTensor::made_by([&] {
        const DenseTensor& like = own(*host);
        return empty(output.shape, output.dtype, like.device(),
                     rule.labels.empty() ? like.memory_layout() : MemoryLayout::nchw);
      }));
      outputs.push_back(&own(results.back()));
    }
    const KernelArgs local{
        args, rule, {inputs.data(), inputs.size()}, {outputs.data(), outputs.size()}};
    run_kernel(kernel, local);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (given_output(args, rule, i) == nullptr) pass_lod_on(local, i, edit(results[i]));
    }
    return results;
  }

  OpResults attend(const AttentionCall& call) const override { return attend_dense(call); }

  void check_together(Op op, X a, X b) const override {
    if (b.is_distributed()) fail<TypeError>(op, "a DistTensor cannot stand beside a dense tensor");
    check_has_storage(op, own(a));
    check_has_storage(op, own(b));
    const Device device = own(b).device();
    if (own(a).device() != device && (b.ndim() > 0 || !device.is_cpu())) {
      fail<ValueError>(op, "an operand of shape ", a.shape(), " is on ", a.device(),
                       ", but one of shape ", b.shape(), " is on ", device, "; move it with to()");
    }
  }

  AnyTensor positions(X x, int dim) const override {
    Dims shape = Dims::filled(x.ndim(), 1);
    shape[dim] = x.shape()[dim];
    return AnyTensor(view(arange(shape[dim], DType::int64, x.device()), shape));
  }

  AnyTensor empty_as(Op /*op*/, X x, const Dims& shape, DType dtype) const override {
    return AnyTensor(empty(shape, dtype, x.device()));
  }

  std::uint64_t next_seed(X /*x*/) const override { return detail::next_seed(); }

  void check_shards(Op /*op*/, X x,
                    const std::function<void(const DenseTensor&)>& check) const override {
    check(own(x));
  }

  AnyTensor metadata_of(X x) const override { return AnyTensor(DenseAccess::metadata_of(own(x))); }
  const Geometry& geometry(X x) const override { return DenseAccess::geometry(own(x)); }
  const void* storage_id(X x) const override { return own(x).storage().block(); }
  std::uint64_t version(X x) const override { return own(x).storage().version(); }

  std::optional<AnyTensor> view_if_any(X x, const Dims& shape) const override {
    const auto alias = try_view(own(x), shape);
    return alias ? std::optional(AnyTensor(*alias)) : std::nullopt;
  }

  AnyTensor empty_grad(Op /*op*/, X x, Device device, GradLayout /*layout*/) const override {
    DenseTensor grad = empty(x.shape(), x.dtype(), device, x.memory_layout());
    DenseAccess::share_lod(grad, own(x));
    return AnyTensor(std::move(grad));
  }

  AnyTensor as_grad(Op op, X x, X value, Device device, GradLayout layout,
                    bool must_copy) const override {
    if (must_copy || value.dtype() != x.dtype() || value.device() != device) {
      return copy_(empty_grad(op, x, device, layout), value);
    }
    DenseTensor grad = own(value);
    if (grad.is_contiguous(x.memory_layout())) grad = retagged(grad, x.memory_layout());
    DenseAccess::share_lod(grad, own(x));
    return AnyTensor(std::move(grad));
  }

  AnyTensor shadow_of(X x, const AnyTensor* root, Shadow& shadow) const override {
    return AnyTensor(shadow_view(own(x), root != nullptr ? &own(*root) : nullptr, shadow));
  }

  void accumulate(Op /*op*/, X target, X value) const override {
    accumulate_(own(target), to(to(own(value), target.device()), target.dtype()));
  }

  AnyTensor take(Op op, X x) const override {
    AnyTensor copy = empty_grad(op, x, x.device(), GradLayout::same);
    take_into(own(copy), own(x));
    return copy;
  }

 private:
  static DenseTensor& edit(X x) { return *static_cast<DenseTensor*>(x.handle()); }
  static const DenseTensor& own(X x) { return edit(x); }
};

}  // namespace

DenseTensor shadow_view(const DenseTensor& x, const DenseTensor* root, Shadow& shadow) {
  constexpr std::int64_t kWidestElement = 16;
  if (!shadow.storage) {
    std::int64_t end = x.storage().nbytes();
    if (root != nullptr) {
      const Geometry::Reach reach = DenseAccess::geometry(*root).reach("backward");
      const std::int64_t size = element_size(root->dtype());
      shadow.first_byte = reach.begin * size / kWidestElement * kWidestElement;
      end = reach.end * size;
    }
    shadow.storage = zeros({end - shadow.first_byte}, DType::uint8, x.device()).storage();
  }
  const std::int64_t offset = x.offset() - shadow.first_byte / element_size(x.dtype());
  DenseTensor view(shadow.storage, x.dtype(), x.shape(), x.strides(), x.numel() > 0 ? offset : 0,
                   x.memory_layout());
  DenseAccess::share_lod(view, x);
  return view;
}

void take_into(const DenseTensor& copy, const DenseTensor& x) {
  for_each_untangled(x, copy, [](const DenseTensor& source, const DenseTensor& part) {
    copy_(part, source);
    fill_(source, 0);
  });
}

}  // namespace detail

const detail::TensorType& tensor_type_of(const DenseTensor& /*x*/) {
  return detail::lasting([] { return detail::DenseType(); });
}

}  // namespace stridemesh
