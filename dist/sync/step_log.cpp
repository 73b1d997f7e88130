#include <mutex>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dist/sync/step_log.h>

namespace stridemesh::detail {

std::string to_string(const Step& step) {
  std::string text = step.op[0] == '\0' ? "an op that keeps no history" : step.op.data();
  for (int k = 0; k < step.number_count; ++k) {
    text += concat(k == 0 ? " with " : " and ", Scalar(step.numbers[k]));
  }
  return step.turn == 0 ? text : concat(text, " (op ", step.turn, ")");
}

void StepLog::add(const Step& step) {
  const std::lock_guard lock(mutex_);
  if (steps_.empty()) steps_.resize(kCapacity);
  steps_[count_++ % kCapacity] = step;
}

std::vector<Step> StepLog::steps() const {
  const std::lock_guard lock(mutex_);
  return steps_;
}

}  // namespace stridemesh::detail
