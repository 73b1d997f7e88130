#pragma once

#include <string>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::bench {

enum class Group : std::uint8_t {
  read,    ///< From a named view to a contiguous tensor.
  write,   ///< From a contiguous tensor into a named view.
  random,  ///< A random view, in either direction.
};

struct Case {
  std::string name;
  Group group;
  DenseTensor view;  ///< Without storage; its positions start at 0.
  bool writes_view = false;
  /// The score of the best other library, as docs/performance.md records it. 0 if there is none.
  double peer = 0;
};

std::vector<Case> make_cases(DeviceType device, int random_count, std::uint64_t seed);

}  // namespace stridemesh::bench
