#pragma once

// The definitions of the writes and joins. Each tensor type has its own function for these, which
// turns to the dispatcher when there is a gradient to record.

#include <algorithm>
#include <vector>

#include <stridemesh/transform/dispatch.h>

namespace stridemesh {
namespace detail {
extern const OpDef &kCopyOp, &kFillOp, &kCatOp, &kStackOp;
}  // namespace detail

namespace detail {

template <TensorLike T>
bool any_recorded(const std::vector<T>& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), is_recorded<T>);
}

/// copy_many_ as single copies, if there is a gradient to record. Returns whether there is.
template <TensorLike T>
bool record_copies(const std::vector<T>& targets, const std::vector<T>& sources) {
  if (targets.size() != sources.size() || (!any_recorded(targets) && !any_recorded(sources))) {
    return false;
  }
  std::vector<T> values;
  values.reserve(sources.size());
  for (const T& source : sources) values.push_back(clone(source));
  for (std::size_t i = 0; i < targets.size(); ++i) copy_(targets[i], values[i]);
  return true;
}

}  // namespace detail
}  // namespace stridemesh
