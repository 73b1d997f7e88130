// Each parameter goes through the dispatcher, which aligns its gradient and records the write. Its
// kernel only adds the shards to a batch, so that one launch serves many.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/nn.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kAdamW = "adamw_";

template <class Real>
layers::AdamWFactors<Real> adamw_factors(std::int64_t step, const nn::AdamWOptions& options) {
  const auto correction = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(step));
  };
  return {static_cast<Real>(1 - options.lr * options.weight_decay),
          static_cast<Real>(1 - options.beta1),
          static_cast<Real>(1 - options.beta2),
          static_cast<Real>(options.beta2),
          static_cast<Real>(options.lr / correction(options.beta1)),
          static_cast<Real>(1 / std::sqrt(correction(options.beta2))),
          static_cast<Real>(options.eps)};
}

class AdamWBatch {
 public:
  AdamWBatch(std::int64_t step, const nn::AdamWOptions& options)
      : exact_(adamw_factors<double>(step, options)),
        factors_(adamw_factors<float>(step, options)) {}

  void add(const DenseTensor& x, const DenseTensor& gradient, const DenseTensor& mean,
           const DenseTensor& square) {
    if (x.numel() == 0) return;
    const Device device = x.device();
    if (!can_fuse(device.type, {x.dtype(), gradient.dtype(), mean.dtype(), square.dtype()})) {
      return run_composite({x, mean, square}, gradient);
    }
    if (device != device_ || tensors_.size() == layers::AdamW::kMaxTensors) flush();
    if (tensors_.empty()) call_ = FusedCall(kAdamW, device_ = device);
    bool has_copies = false;
    const auto fitted = [&](const DenseTensor& own, bool is_written) {
      if (own.is_contiguous() && own.device() == device) return call_.keep(own);
      const DenseTensor copy = prepare_data(own, {.contiguous = true, .device = device});
      if (is_written) copies_.emplace_back(own, copy);
      has_copies = true;
      return call_.keep(copy);
    };
    tensors_.push_back({fitted(x, true), fitted(gradient, false), fitted(mean, true),
                        fitted(square, true), x.numel(), x.dtype(), gradient.dtype(), mean.dtype(),
                        square.dtype()});
    if (has_copies) flush();
  }

  void flush() {
    if (tensors_.empty()) return;
    call_.run(layers::AdamW{factors_, tensors_});
    for (const auto& [original, copy] : copies_) write_back(original, copy);
    tensors_.clear();
    copies_.clear();
    call_ = FusedCall(kAdamW, device_);
  }

 private:
  void run_composite(const std::array<DenseTensor, 3>& state, const DenseTensor& gradient) const {
    DType dtype = gradient.dtype();
    for (const DenseTensor& own : state) dtype = promote_types(dtype, own.dtype());
    const auto wide = [&](const DenseTensor& x) { return widened_on(state[0].device(), x, dtype); };
    const DenseTensor g = wide(gradient);
    const DenseTensor mean = wide(state[1]) + (g - wide(state[1])) * exact_.rate1;
    const DenseTensor square = wide(state[2]) * exact_.beta2 + g * exact_.rate2 * g;
    const DenseTensor size = sqrt(square) * exact_.root_scale + exact_.eps;
    copy_(state[0], wide(state[0]) * exact_.decay - mean / size * exact_.step_size);
    copy_(state[1], mean);
    copy_(state[2], square);
  }

  layers::AdamWFactors<double> exact_;
  layers::AdamWFactors<float> factors_;
  Device device_;
  FusedCall call_{kAdamW, device_};
  std::vector<layers::AdamWTensors> tensors_;
  std::vector<std::pair<DenseTensor, DenseTensor>> copies_;
};

/// The three tensors that it writes lie alike, and are not Partial. `hyperparameters` is there for
/// the ranks to compare.
const OpDef& adamw_of_one = define_builtin({
    .name = "_adamw",
    .params = {{"parameter", ArgType::tensor, {}, Access::in_out},
               {"exp_avg", ArgType::tensor, {}, Access::in_out},
               {"exp_avg_sq", ArgType::tensor, {}, Access::in_out},
               {"gradient"},
               {"batch", ArgType::object},
               {"hyperparameters", ArgType::dims}},
    .rule =
        [](const OpArgs& args) {
          OpRule rule;
          for (std::size_t i = 0; i < 3; ++i) {
            rule.outputs.push_back(
                {.shape = args.tensor(i).shape(), .dtype = args.tensor(i).dtype(), .param = i});
          }
          return rule;
        },
    .kernels = {on_any_device([](const KernelArgs& local) {
      local.args.object<AdamWBatch*>(4)->add(local.output(0), *local.inputs[3], local.output(1),
                                             local.output(2));
    })},
});

void check_adamw_options(std::int64_t step, const nn::AdamWOptions& options) {
  if (step < 1) fail<ValueError>(kAdamW, "the step counts from 1, but it is ", step);
  const auto check = [](const char* name, double value, double limit) {
    if (value >= 0 && value < limit) return;
    fail<ValueError>(kAdamW, name, " must be at least 0 and below ", Scalar(limit), ", not ",
                     Scalar(value));
  };
  constexpr double kNoLimit = std::numeric_limits<double>::infinity();
  check("lr", options.lr, kNoLimit);
  check("beta1", options.beta1, 1);
  check("beta2", options.beta2, 1);
  check("eps", options.eps, kNoLimit);
  check("weight_decay", options.weight_decay, kNoLimit);
}

/// Before anything is written. The gradients come last.
void check_adamw_lists(const std::array<std::span<const AnyTensor>, 4>& lists) {
  constexpr std::array kNames{"parameters", "exp_avgs", "exp_avg_sqs", "gradients"};
  std::set<std::pair<const void*, std::int64_t>> written;
  for (std::size_t k = 0; k < lists.size(); ++k) {
    if (lists[k].size() != lists[0].size()) {
      fail<ValueError>(kAdamW, "there are ", lists[0].size(), " parameters, but ", lists[k].size(),
                       " ", kNames[k]);
    }
    for (std::size_t i = 0; i < lists[k].size(); ++i) {
      const AnyTensor& x = lists[k][i];
      const auto refuse = [&](const auto&... cause) {
        fail<ValueError>(kAdamW, "item ", i, " of the ", kNames[k], cause...);
      };
      check_floats(kAdamW, x);
      if (x.shape() != lists[0][i].shape()) {
        refuse(" has shape ", x.shape(), ", but its parameter has shape ", lists[0][i].shape());
      }
      x.type().check_together(kAdamW, x, lists[0][i]);
      if (k + 1 == lists.size() || x.numel() == 0) continue;
      const Geometry& geometry = x.type().geometry(x);
      if (x.is_read_only() || geometry.overlaps_itself()) refuse(" cannot be written");
      if (!written.emplace(x.type().storage_id(x), geometry.offset * element_size(x.dtype()))
               .second) {
        refuse(" has come before; list a tied weight once, with averages of its own");
      }
    }
  }
}

}  // namespace

void run_adamw(std::span<const AnyTensor> parameters, std::span<const AnyTensor> gradients,
               std::span<const AnyTensor> exp_avgs, std::span<const AnyTensor> exp_avg_sqs,
               std::int64_t step, const nn::AdamWOptions& options) {
  check_adamw_options(step, options);
  check_adamw_lists({parameters, exp_avgs, exp_avg_sqs, gradients});
  const GradMode off(false);
  AdamWBatch batch(step, options);
  Dims hyperparameters{step};
  for (const double value :
       {options.lr, options.beta1, options.beta2, options.eps, options.weight_decay}) {
    hyperparameters.push_back(same_bits<std::int64_t>(value));
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    // The step runs where the first average lies, so a replicated parameter can have sharded state.
    const AnyTensor& home = exp_avgs[i];
    const auto is_at_home = [&](const AnyTensor& x) {
      return !x.is_distributed() || (!x.type().is_partial(x) && x.type().have_one_layout(home, x));
    };
    const auto at_home = [&](const AnyTensor& x) {
      return is_at_home(x) ? AnyTensor::borrow(x) : placed_like(kAdamW, home, x);
    };
    const std::array<const AnyTensor*, 3> state{&parameters[i], &home, &exp_avg_sqs[i]};
    const std::array<OpArg, 6> values{at_home(*state[0]), at_home(*state[1]),
                                      at_home(*state[2]), OpArg::borrow(gradients[i]),
                                      std::any(&batch),   hyperparameters};
    dispatch_borrowing({adamw_of_one, kAdamW, values});
    // A batch must not hold on to copies.
    if (!is_at_home(gradients[i])) batch.flush();
    for (std::size_t k = 0; k < state.size(); ++k) {
      if (is_at_home(*state[k])) continue;
      batch.flush();
      copy_(*state[k], *values[k].get_if<AnyTensor>());
    }
  }
  batch.flush();
}

}  // namespace stridemesh::detail
