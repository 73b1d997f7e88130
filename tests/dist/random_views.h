#pragma once

#include <functional>
#include <string>

#include <stridemesh/dist/tensor/dist_tensor.h>

#include "oracle.h"

namespace stridemesh::test {

template <class T>
struct ViewFunctions {
  std::function<T(const T&)> forward;
  std::function<T(const T& x, const T& dout)> grad;
};

/// One view, as the oracle, the command line and the library spell it.
struct ViewStep {
  enum Kind : std::uint8_t { kPicks, kReshapes, kExpands, kUnfolds, kClones };

  Kind kind;
  std::string text;
  Picked result;
  ViewFunctions<DenseTensor> dense;
  ViewFunctions<DistTensor> dist;
};

/// A valid view of `x`.
ViewStep random_view(Random& random, const Picked& x);

}  // namespace stridemesh::test
