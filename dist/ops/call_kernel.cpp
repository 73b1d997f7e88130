#include <algorithm>
#include <exception>
#include <optional>
#include <string>
#include <utility>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/call_kernel.h>
#include <stridemesh/dist/ops/compute.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>

namespace stridemesh {
namespace detail {
namespace {

/// One call of a kernel. An argument that is not given is a new output.
class KernelCall {
 public:
  KernelCall(const Kernel& kernel, std::vector<const DistTensor*> given, const DistTensor& leader)
      : kernel_(kernel),
        given_(std::move(given)),
        leader_(leader),
        rule_(bind_rule(kernel, given_)) {
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (given_[i] == nullptr) continue;
      ComputeOps<DistTensor>::check_together(kernel.op, leader, *given_[i]);
      if (access(i) != Access::in) check_writable(kernel.op, *given_[i]);
      (access(i) == Access::in ? inputs_ : targets_).push_back({given_[i], rule_.labels[i]});
    }
  }

  /// Returns the arguments that the kernel writes.
  std::vector<DistTensor> run(std::span<const Scalar> attributes, TransformFlag flag) const {
    const TraceScope span(kernel_.op);
    check_arguments(attributes, flag);
    const Alignment alignment(kernel_.op, inputs_, targets_, options());
    std::vector<DistTensor> written;
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (access(i) != Access::in) written.push_back(place_output(alignment, i, flag));
    }
    const PerOperand<DenseTensor> shards = alignment.fetch();
    for_each_moved(written, [&](std::size_t i, const DistTensor& stand_in) {
      if (access(i) == Access::in_out) move_into_new(kernel_.op, stand_in, *given_[i]);
    });
    // A rank whose kernel throws still goes to the moves below, where its peers would wait for it.
    std::exception_ptr failure;
    std::string cause;
    try {
      if (alignment.is_present()) run_locally(shards, written, attributes, flag);
      record_outputs(written, attributes);
    } catch (const std::exception& error) {
      cause = error.what();
      failure = record_exception(written, cause);
    } catch (...) {
      failure = record_exception(written, cause);
    }
    for_each_moved(written, [&](std::size_t i, DistTensor& stand_in) {
      move_into(kernel_.op, *given_[i], stand_in);
      stand_in = *given_[i];
      if (failure) record_failure(kernel_.op, stand_in, cause);
    });
    if (failure) std::rethrow_exception(failure);
    return written;
  }

 private:
  Access access(std::size_t i) const { return kernel_.args[i].access; }
  DType dtype(std::size_t i) const {
    return given_[i] != nullptr ? given_[i]->dtype()
                                : kernel_.args[i].dtype.value_or(leader_.dtype());
  }

  RuleOptions options() const {
    RuleOptions result{rule_.whole, kernel_.rule.reduce.value_or(ReduceOp::sum)};
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (access(i) == Access::in || rule_.shapes[i].product() < result.result_size) continue;
      result.result_size = rule_.shapes[i].product();
      result.contracted = ~label_bits(rule_.labels[i]);
    }
    return result;
  }

  /// The check sees the global shapes and no data, so that all ranks throw or none does.
  void check_arguments(std::span<const Scalar> attributes, TransformFlag flag) const {
    for (const ArgNeeds& needs : kernel_.args) {
      if (flag.device || !needs.device || needs.device->type == leader_.device().type) continue;
      fail<ValueError>(kernel_.op, "the tensors are on ", leader_.device().type, ", not on ",
                       needs.device->type, ", and the device transform is switched off");
    }
    if (!kernel_.check) return;
    std::vector<DenseTensor> metadata;
    for (std::size_t i = 0; i < given_.size(); ++i) {
      const Dims& shape = rule_.shapes[i];
      metadata.emplace_back(Storage(), dtype(i), shape, Geometry::dense(shape).strides);
    }
    kernel_.check(metadata, attributes);
  }

  /// The given output itself, if the kernel can write it where it lies.
  DistTensor place_output(const Alignment& alignment, std::size_t i, TransformFlag flag) const {
    Distribution layout = alignment.result_layout(rule_.labels[i], rule_.shapes[i]);
    const DType computed = flag.dtype ? kernel_.args[i].dtype.value_or(dtype(i)) : dtype(i);
    if (given_[i] != nullptr && given_[i]->dist_attr() == DistAttr(layout) &&
        (computed == dtype(i) || !layout.is_pending())) {
      return *given_[i];
    }
    return allocate(kernel_.op, std::move(layout), computed, leader_.device());
  }

  bool stands_in(const DistTensor& output, std::size_t i) const {
    return given_[i] != nullptr &&
           DistAccess::parts(output).base != DistAccess::parts(*given_[i]).base;
  }

  void record_outputs(const std::vector<DistTensor>& written,
                      std::span<const Scalar> attributes) const {
    Origin origin(kernel_.op, leader_.mesh());
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (access(i) != Access::out) origin.add(*given_[i]);
    }
    for (const Scalar& attribute : attributes) origin.add(attribute);
    auto output = written.begin();
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (access(i) == Access::in) continue;
      const DistTensor& x = *output++;
      origin.add_hash(i);
      given_[i] == nullptr || stands_in(x, i) ? origin.record_result(x) : origin.record_write(x);
    }
  }

  /// In a catch block. The other ranks hear of the error before they get any of these outputs.
  std::exception_ptr record_exception(const std::vector<DistTensor>& written,
                                      std::string_view cause) const {
    leader_.context().state().supervisor().remember_kernel_error(kernel_.op);
    for (const DistTensor& x : written) record_failure(kernel_.op, x, cause);
    return std::current_exception();
  }

  /// Visits the outputs that stand in for given ones.
  template <class Visit>
  void for_each_moved(std::vector<DistTensor>& written, Visit visit) const {
    auto output = written.begin();
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (access(i) == Access::in) continue;
      DistTensor& placed = *output++;
      if (stands_in(placed, i)) visit(i, placed);
    }
  }

  void run_locally(const PerOperand<DenseTensor>& shards, const std::vector<DistTensor>& written,
                   std::span<const Scalar> attributes, TransformFlag flag) const {
    std::vector<DenseTensor> tensors;
    auto input = shards.begin();
    auto output = written.begin();
    bool has_share = true;
    for (std::size_t i = 0; i < given_.size(); ++i) {
      tensors.push_back(access(i) == Access::in ? *input++ : (output++)->local());
      for (int d = 0; d < tensors[i].ndim(); ++d) {
        has_share = has_share && (tensors[i].shape()[d] > 0 || rule_.shapes[i][d] == 0);
      }
    }
    if (has_share) return run_kernel(kernel_, tensors, attributes, flag);
    // Any output that has elements here is Partial over the label of which this rank has nothing.
    for (const DistTensor& x : written) {
      if (x.local().numel() > 0)
        fill_(x.local(), identity_of(DistAccess::layout(x).reduce, x.dtype()));
    }
  }

  const Kernel& kernel_;
  std::vector<const DistTensor*> given_;
  const DistTensor& leader_;
  BoundRule rule_;
  std::vector<Labelled> inputs_;
  std::vector<Labelled> targets_;
};

}  // namespace
}  // namespace detail

void call_kernel(std::string_view op, const std::vector<DistTensor>& tensors,
                 const std::vector<Scalar>& attributes, TransformFlag flag) {
  const Kernel& kernel = detail::kernel_for(op, tensors);
  detail::KernelCall(kernel, detail::arguments_of(kernel, tensors, true), tensors.front())
      .run(attributes, flag);
}

std::vector<DistTensor> call_op(std::string_view op, const std::vector<DistTensor>& inputs,
                                const std::vector<Scalar>& attributes) {
  const Kernel& kernel = detail::kernel_for(op, inputs);
  return detail::KernelCall(kernel, detail::arguments_of(kernel, inputs, false), inputs.front())
      .run(attributes, {});
}

}  // namespace stridemesh
