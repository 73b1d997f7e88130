// The one way from an op's rule to the rule engine, the kernel and the results' histories.

#include <algorithm>
#include <array>
#include <exception>
#include <string>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/dist_type.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh::detail {
namespace {

/// A tensor that every rank has, as an operand beside `leader`.
DistTensor as_operand(std::string_view op, const DistTensor& leader, const DenseTensor& dense) {
  if (leader.mesh().position() >= 0) check_has_storage(op, dense);
  // prepare_data copies only the part that this rank reads to the leader's device.
  DistTensor result = replicated(dense, leader.mesh());
  DistAccess::parts(result).device = leader.device();
  return result;
}

class ShardedCall {
 public:
  ShardedCall(const OpArgs& args, const DistTensor& leader, const OpRule& rule,
              const OpKernel& kernel, OpResults& results)
      : args_(args),
        op_(args.name),
        leader_(leader),
        rule_(rule),
        kernel_(kernel),
        results_(results) {
    args.for_each_tensor([&](std::size_t place, const AnyTensor& x) {
      if (!x.is_distributed())
        stand_ins_.emplace_back(as_operand(op_, leader, x.as<DenseTensor>()));
      const DistTensor& input = (x.is_distributed() ? x : stand_ins_.back()).as<DistTensor>();
      if (&input != &leader) check_together(op_, leader, input);
      check_readable(op_, input);
      inputs_.push_back({&input, place});
    });
    for (std::size_t i = 0; i < rule.outputs.size(); ++i) {
      const AnyTensor* given = given_output(args, rule, i);
      if (given != nullptr && !given->is_distributed()) {
        fail<TypeError>(op_, "the target is dense, but an operand is a DistTensor");
      }
      given_.push_back(given != nullptr ? &given->as<DistTensor>() : nullptr);
      if (given == nullptr) continue;
      if (given_[i] != &leader) check_together(op_, leader, *given_[i]);
      check_writable(op_, *given_[i]);
    }
  }

  void run() {
    if (all_lie_alike()) {
      add_output(given_[0], [&] { return allocate_like(op_, leader_, rule_.outputs[0].dtype); });
      PerOperand<const DenseTensor*> shards;
      for (const Input& input : inputs_) shards.push_back(&input.tensor->local());
      run_here(shards, output(0).has_local(), {});
    } else {
      run_aligned();
    }
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Input {
    const DistTensor* tensor;
    std::size_t param;
  };

  bool is_elementwise() const { return rule_.labels.empty() && !inputs_.empty(); }
  bool is_written(const Input& input) const {
    return args_.op.params[input.param].access != Access::in;
  }
  DistTensor& output(std::size_t i) { return *static_cast<DistTensor*>(results_[i].handle()); }
  bool is_direct(std::size_t i) { return &output(i) == given_[i]; }
  template <class Allocate>
  void add_output(const DistTensor* given, const Allocate& allocate_it) {
    results_.push_back(given != nullptr ? AnyTensor::borrow(*given)
                                        : AnyTensor::made_by(allocate_it));
  }
  Dims output_labels(std::size_t i) const {
    const OpOutput& own = rule_.outputs[i];
    return is_elementwise() ? broadcast_labels(own.shape, own.shape) : own.labels;
  }

  /// The usual case of an elementwise op, which needs no alignment.
  bool all_lie_alike() const {
    const Distribution& layout = DistAccess::layout(leader_);
    return is_elementwise() && !rule_.uses_offsets && given_.size() == 1 &&
           layout.partial.empty() &&
           std::all_of(inputs_.begin(), inputs_.end(), [&](const Input& input) {
             return input.tensor == &leader_ || DistAccess::layout(*input.tensor) == layout;
           });
  }

  void run_aligned() {
    PerOperand<Labelled> read;
    PerOperand<Labelled> targets;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (is_written(inputs_[i])) continue;
      const DistTensor* x = inputs_[i].tensor;
      if (rule_.uses_offsets && has_stripes(*x)) {
        x = &stand_ins_
                 .emplace_back(moved_to(op_, *x, DistAccess::layout(*x).balanced(), x->dtype()))
                 .as<DistTensor>();
      }
      read.push_back({x, is_elementwise() ? broadcast_labels(x->shape(), rule_.outputs[0].shape)
                                          : rule_.labels[i]});
    }
    for (std::size_t i = 0; i < given_.size(); ++i) {
      const DistTensor* x = given_[i];
      if (x != nullptr && rule_.uses_offsets && has_stripes(*x)) {
        x = &stand_ins_
                 .emplace_back(from_dense_shards(DistAccess::layout(*x).balanced(), DenseTensor(),
                                                 x->device()))
                 .as<DistTensor>();
      }
      if (x != nullptr) targets.push_back({x, output_labels(i)});
    }
    const std::span<const Labelled> inputs(read.data(), read.size());
    const RuleOptions options = choose_options(read);
    const Alignment alignment(op_, inputs, {targets.data(), targets.size()}, options);
    for (std::size_t i = 0; i < given_.size(); ++i) place_output(alignment, i, options);

    const PerOperand<DenseTensor> fetched = alignment.fetch();
    PerOperand<const DenseTensor*> shards;
    auto next = fetched.begin();
    for (const Input& input : inputs_) {
      shards.push_back(is_written(input) ? &start_from(input).local() : &*next++);
    }
    std::vector<std::int64_t> offsets(rule_.uses_offsets ? 64 : 0);
    if (rule_.uses_offsets && alignment.is_present()) find_offsets(alignment, read, offsets);
    const bool runs = alignment.is_present() && has_share(read, fetched);
    if (alignment.is_present() && !runs) fill_with_identities();
    run_here(shards, runs, offsets);
    for (std::size_t i = 0; i < given_.size(); ++i) deliver(i);
  }

  bool commutes(ReduceOp reduce) const {
    return args_.op.commutes && args_.op.commutes(args_, rule_, reduce);
  }

  RuleOptions choose_options(PerOperand<Labelled>& read) {
    RuleOptions options{rule_.unsharded, rule_.reduce};
    std::uint64_t labels = 0;
    for (const Labelled& input : read) labels |= label_bits(input.labels);
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (rule_.outputs[i].shape.product() < options.result_size) continue;
      options.result_size = rule_.outputs[i].shape.product();
      options.contracted = labels & ~label_bits(output_labels(i));
    }
    if (read.size() == 1 && options.unsharded == 0) options.contracted = 0;
    if (read.empty()) return options;

    const std::span<const Labelled> inputs(read.data(), read.size());
    const DistTensor* out = given_[0];
    // A tensor that is added to a Partial one becomes partial values where it lies: nothing moves.
    if (is_elementwise() && read.size() == 2 && read[0].tensor == out && !shared_partial(inputs) &&
        shared_partial(inputs.first(1)) == ReduceOp::sum && commutes(ReduceOp::sum)) {
      const auto& terms =
          stand_ins_.emplace_back(allocate_like(op_, *out, out->dtype())).as<DistTensor>();
      move_into_new(op_, terms, expand(*read[1].tensor, out->shape()));
      read[1] = {&terms, read[0].labels};
    }
    const std::optional<ReduceOp> pending = shared_partial(inputs);
    options.keeps_partial =
        pending && commutes(*pending) &&
        (out == nullptr || (out->dtype() == rule_.outputs[0].dtype &&
                            shared_partial(std::array{Labelled{out, {}}, read[0]})));
    return options;
  }

  /// The given output itself, if the kernel can write it where it lies.
  void place_output(const Alignment& alignment, std::size_t i, const RuleOptions& options) {
    const OpOutput& wanted = rule_.outputs[i];
    Distribution layout = alignment.result_layout(output_labels(i), wanted.shape);
    const DType dtype =
        layout.is_pending() ? wanted.partial_dtype.value_or(wanted.dtype) : wanted.dtype;
    const DistTensor* given = given_[i];
    // The partial values of a target cannot take a value one by one.
    const bool fits =
        given != nullptr && (is_elementwise() && !rule_.uses_offsets
                                 ? options.keeps_partial || !DistAccess::layout(*given).is_pending()
                                 : given->dist_attr() == DistAttr(layout) &&
                                       (dtype == given->dtype() || !layout.is_pending()));
    add_output(fits ? given : nullptr, [&] {
      return allocate(op_, layout, dtype, leader_.device(),
                      is_elementwise() ? leader_.memory_layout() : MemoryLayout::nchw);
    });
  }

  /// The output for an argument that is read and written, with the value that the kernel reads.
  const DistTensor& start_from(const Input& input) {
    const std::size_t i =
        std::ranges::find(rule_.outputs, input.param, &OpOutput::param) - rule_.outputs.begin();
    if (is_direct(i)) return output(i);
    rule_.accumulates ? fill_shard(output(i), Scalar(0).to(output(i).dtype()))
                      : move_into_new(op_, output(i), *input.tensor);
    return output(i);
  }

  void find_offsets(const Alignment& alignment, const PerOperand<Labelled>& read,
                    std::span<std::int64_t> offsets) {
    const auto note = [&](const Distribution& layout, const Dims& labels) {
      for (int d = 0; d < labels.ndim(); ++d) {
        if (labels[d] == kNoLabel) continue;
        offsets[labels[d]] = layout.held(layout.mesh.position(), d).bounds().begin;
      }
    };
    for (const auto& [x, labels] : read) note(alignment.operand_layout(labels, x->shape()), labels);
    for (std::size_t i = 0; i < given_.size(); ++i) {
      note(DistAccess::layout(output(i)), output_labels(i));
    }
  }

  /// False if this rank has nothing of a sharded dim.
  bool has_share(const PerOperand<Labelled>& read, const PerOperand<DenseTensor>& shards) {
    bool has_all = true;
    const auto check = [&](const DenseTensor& shard, const DistTensor& x) {
      for (int d = 0; d < x.ndim(); ++d) has_all &= shard.shape()[d] > 0 || x.shape()[d] == 0;
    };
    for (std::size_t i = 0; i < read.size(); ++i) check(shards[i], *read[i].tensor);
    for (std::size_t i = 0; i < given_.size(); ++i) check(output(i).local(), output(i));
    return has_all;
  }

  /// A new output that has elements here is Partial over the label of which this rank has nothing.
  void fill_with_identities() {
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (rule_.outputs[i].param || output(i).local().numel() == 0) continue;
      fill_(output(i).local(), identity_of(rule_.reduce, output(i).dtype()));
    }
  }

  /// A rank whose kernel throws still goes on to any moves, where its peers would wait for it. They
  /// hear of the error before they get any of its output.
  void run_here(const PerOperand<const DenseTensor*>& shards, bool runs,
                std::span<const std::int64_t> offsets) {
    PerOperand<const DenseTensor*> written;
    for (std::size_t i = 0; i < given_.size(); ++i) written.push_back(&output(i).local());
    const KernelArgs local{
        args_, rule_, {shards.data(), shards.size()}, {written.data(), written.size()}, offsets};
    try {
      if (runs) run_kernel(kernel_, local);
    } catch (const std::exception& error) {
      return remember_failure(error.what());
    } catch (...) {
      return remember_failure({});
    }
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (given_[i] != nullptr || !output(i).has_local()) continue;
      pass_lod_on(local, i, DistAccess::parts(output(i)).local);
    }
    record_history();
  }

  void remember_failure(std::string_view cause) {
    failure_ = std::current_exception();
    cause_ = cause;
    leader_.context().state().supervisor().remember_kernel_error(op_);
    for (std::size_t i = 0; i < given_.size(); ++i) record_failure(op_, output(i), cause);
  }

  void record_history() {
    Origin origin(op_, leader_.mesh());
    auto input = inputs_.begin();
    for (std::size_t place = 0; place < args_.values.size(); ++place) {
      for (; input != inputs_.end() && input->param == place; ++input) origin.add(*input->tensor);
      const ArgType type = args_.op.params[place].type;
      if (type == ArgType::flag || type == ArgType::choice || type == ArgType::dims) {
        for (const std::int64_t value : args_.dims(place)) origin.add_hash(value);
      } else if (const auto* number = args_[place].get_if<Scalar>()) {
        origin.add(*number);
      }
    }
    for (std::size_t i = 0; i < given_.size(); ++i) {
      if (i > 0) origin.add_hash(i);
      is_direct(i) ? origin.record_write(output(i)) : origin.record_result(output(i));
    }
  }

  /// Brings an output that stands in for another to where it belongs.
  void deliver(std::size_t i) {
    DistTensor& result = output(i);
    const OpOutput& wanted = rule_.outputs[i];
    if (given_[i] == nullptr) {
      if (result.dtype() == wanted.dtype) return;
      results_[i] =
          AnyTensor(moved_to(op_, result, DistAccess::layout(result).reduced(), wanted.dtype));
    } else if (!is_direct(i)) {
      if (rule_.accumulates && wanted.param) {
        add_(*given_[i], result);
      } else {
        move_into(op_, *given_[i], result);
      }
      if (failure_) record_failure(op_, *given_[i], cause_);
      results_[i] = AnyTensor::borrow(*given_[i]);
    }
  }

  const OpArgs& args_;
  std::string_view op_;
  const DistTensor& leader_;
  const OpRule& rule_;
  const OpKernel& kernel_;
  OpResults& results_;
  std::vector<AnyTensor> stand_ins_;  // Their handles stay in place as it grows.
  PerOperand<Input> inputs_;
  PerOperand<const DistTensor*> given_;  // Null for a new output.
  std::exception_ptr failure_;
  std::string cause_;
};

}  // namespace

OpResults run_on_shards(const OpArgs& args, const DistTensor& leader, const OpRule& rule,
                        const OpKernel& kernel) {
  OpResults results;
  ShardedCall(args, leader, rule, kernel, results).run();
  return results;
}

}  // namespace stridemesh::detail
