// The layers whose arguments in Python are not those of a definition.

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/ops/nn.h>

#include "families.h"

namespace stridemesh::python {

void bind_layers(const Scopes& in) {
  in.functions.def<Tensor, double, bool, std::optional<std::uint64_t>>(
      "dropout(x, p=0.5, training=True, seed=None)",
      concat(detail::kDropoutOp.doc,
             "\nWithout a seed it takes the next one, as rand() does. Unless `training`, it "
             "changes nothing.")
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
      "One step of PyTorch's AdamW, in place. `step` counts from 1, and the two averages start as\n"
      "zeros. Autograd does not record it.",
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
