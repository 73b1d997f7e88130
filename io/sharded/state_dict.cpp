#include <stridemesh/dense/text.h>
#include <stridemesh/io/state_dict.h>
#include <stridemesh/transform/autograd/autograd.h>

namespace stridemesh {

// An entry notes whether it may be written, and a load may write a leaf that requires a gradient.
void StateDict::add(std::string name, const DistTensor& tensor) {
  const GradMode mode = detail::loading_into(tensor);
  tensors_.add(std::move(name), tensor);
}

void StateDict::add(Block block) {
  const GradMode mode = detail::loading_into(block.local);
  tensors_.add(std::move(block));
}

void StateDict::add(std::string name, const DenseTensor& tensor) {
  add(Block{tensor, std::move(name), tensor.shape(), Dims::filled(tensor.ndim(), 0)});
}

void StateDict::add(std::string name, StateValue value) {
  values_[std::move(name)] = std::move(value);
}

void StateDict::add(const std::string& name, const PerRank<DenseTensor>& tensor) {
  add(name, tensor.value);
  per_rank_.insert(name);
}

const StateValue& StateDict::value(const std::string& name) const {
  const auto found = values_.find(name);
  if (found != values_.end()) return found->second;
  detail::fail<ValueError>("StateDict", "it has no value ", detail::in_quotes(name));
}

}  // namespace stridemesh
