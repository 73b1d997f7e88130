// The layers whose arguments in Python are not those of a definition.

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/ops/nn.h>

#include "docstrings.h"
#include "families.h"

namespace stridemesh::python {

void bind_layers(const Scopes& in) {
  in.functions.def<Tensor, double, bool, std::optional<std::uint64_t>>(
      "dropout(x, p=0.5, training=True, seed=None)",
      concat("Aliases: Nothing, unless `training` is False.\n\n", op_doc(detail::kDropoutOp), R"(
Without a seed it takes the next of a fixed sequence, as `rand()` does.
training: With False, the result is `x` itself.)")
          .c_str(),
      []<class T>(const T& x, double p, bool training, std::optional<std::uint64_t> seed) {
        if (!training) return x;
        if constexpr (std::same_as<T, DistTensor>) {
          return nn::dropout(x, p, seed ? *seed : detail::next_seed(x.mesh()));
        } else {
          return nn::dropout(x, p, seed ? *seed : detail::next_seed());
        }
      });

  using Targets = std::vector<Target>;
  in.functions.def<Targets, std::vector<Tensor>, Targets, Targets, Int, double, std::vector<double>,
                   double, double>(
      "adamw_(parameters, gradients, exp_avgs, exp_avg_sqs, step, lr=0.001, betas=(0.9, 0.999), "
      "eps=1e-08, weight_decay=0.01)",
      R"(
Performs one step of `torch.optim.AdamW` on lists of tensors. Autograd does not record it. The
four tensors of a parameter share a shape and a mesh, and may differ in dtype and layout.
parameters: The tensors to update.
gradients: The gradient of each.
exp_avgs: The running mean of each gradient, which starts as zeros.
exp_avg_sqs: The running mean of each gradient's square, which starts as zeros.
step: The number of this step, counted from 1.
lr: The learning rate.
betas: The decay rates of the two running means.
eps: It is added to the denominator.
weight_decay: Each step first multiplies a parameter by `1 - lr * weight_decay`.
Aliases: It writes the parameters and both lists of means in place.
Communicates: Nothing if the four tensors lie alike. Otherwise the step runs in the layout
  of `exp_avgs`.
ValueError: The lists do not fit, or a tensor to write is listed twice. Nothing has been
  written then.
>>> weight, mean, mean_square = np.ones(2), np.zeros(2), np.zeros(2)
>>> sm.adamw_([weight], [np.array([3.0, -3.0])], [mean], [mean_square], 1, lr=0.1)
>>> weight
array([0.899, 1.099]))",
      [](const auto& parameters, const auto& gradients, const auto& exp_avgs,
         const auto& exp_avg_sqs, Int step, double lr, const std::vector<double>& betas, double eps,
         double weight_decay) {
        if (betas.size() != 2) {
          fail<ValueError>("adamw_", "betas must be two numbers, not ", betas.size());
        }
        nn::adamw_(parameters, gradients, exp_avgs, exp_avg_sqs, step,
                   {lr, betas[0], betas[1], eps, weight_decay});
      });
}

}  // namespace stridemesh::python
