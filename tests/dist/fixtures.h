#pragma once

#include <functional>

#include <gtest/gtest.h>

#include <stridemesh/stridemesh.h>

#include "oracle.h"
#include "support/ranks.h"
#include "support/refusals.h"

namespace stridemesh::test {

/// 0, 1, 2, ... in the given shape.
inline DenseTensor counting(const Dims& shape, DType dtype = DType::int64) {
  return reshape(arange(shape.product(), dtype), shape);
}

inline Ints values_of(const DistTensor& x) { return to_vector<std::int64_t>(gather(x)); }

inline ProcessMesh mesh_of(const Context& context, const RandomLayout& layout) {
  return {context, layout.mesh_shape, {}, layout.ranks};
}

/// Runs `body` on all the ranks of a mesh of this shape.
void on_mesh(const Dims& shape, const std::function<void(const ProcessMesh&)>& body,
             const ThreadOptions& options = {});

/// Runs `body` once per seed on all available ranks, until a seed fails. Under mpirun it runs
/// fewer seeds. STRIDEMESH_TEST_SEED picks one seed; STRIDEMESH_TEST_SCALE multiplies their number.
void for_each_seed(int seeds, const std::function<void(const Context&, Random&)>& body,
                   const ThreadOptions& options = {});

/// Options that put shards on the test device, whose fresh memory is poisoned.
ThreadOptions on_test_device();

/// A tensor whose value is `values`. Under Partial(sum) every rank holds a real partial value.
DistTensor tensor_with(const Context& context, const RandomLayout& layout, const Ints& shape,
                       const Ints& values, DType dtype);

/// Checks x's value, and that each shard holds the indices which the dist_attr claims for it.
testing::AssertionResult has_value(const DistTensor& x, const Ints& shape, const Ints& values);

/// The sum over all ranks.
std::int64_t total(const Context& context, std::int64_t own);

}  // namespace stridemesh::test
