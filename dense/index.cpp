#include <algorithm>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/index.h>

namespace stridemesh::detail {

Progression resolve(std::string_view op, const Slice& slice, std::int64_t size) {
  if (slice.step == 0) fail<ValueError>(op, "the step must not be 0");
  const bool forward = slice.step > 0;
  const std::int64_t low = forward ? 0 : -1;
  const std::int64_t high = forward ? size : size - 1;
  const auto bound = [&](std::optional<std::int64_t> given, std::int64_t absent) {
    return given ? std::clamp(*given < 0 ? *given + size : *given, low, high) : absent;
  };
  const std::int64_t start = bound(slice.start, forward ? low : high);
  const std::int64_t stop = bound(slice.stop, forward ? high : low);
  if (forward ? start >= stop : start <= stop) return {};
  const std::int64_t length = (stop - start - (forward ? 1 : -1)) / slice.step + 1;
  return {start, length, length > 1 ? slice.step : 1};
}

int ellipsis_dims(IndexList entries, int ndim) {
  int used = 0;
  int ellipses = 0;
  for (const Index& entry : entries) {
    if (std::holds_alternative<Ellipsis>(entry)) {
      ++ellipses;
    } else if (!std::holds_alternative<NewAxis>(entry)) {
      ++used;
    }
  }
  if (ellipses > 1) fail<IndexError>("index", "there are ", ellipses, " ellipses; one is allowed");
  if (used > ndim) {
    fail<IndexError>("index", used, " indices are too many for a tensor with ", ndim, " dims");
  }
  return ndim - used;
}

}  // namespace stridemesh::detail
