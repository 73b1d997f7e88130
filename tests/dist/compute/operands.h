#pragma once

// Random operands, and the plain float64 arrays against which results are checked.

#include <functional>
#include <optional>
#include <vector>

#include "../fixtures.h"

namespace stridemesh::test {

struct Array {
  Ints shape;
  std::vector<double> values;

  /// Broadcasts: `index` may be longer than the shape, and anything along a dim of size 1.
  double at(const Ints& index) const;
  static Array of(const Ints& shape, const std::function<double(const Ints&)>& value_at);
};

/// `fold` of each group of elements that differ only along `dims`, given in row-major order. The
/// dims stay, with size 1.
Array folded(const Array& x, const Ints& dims,
             const std::function<double(const std::vector<double>&)>& fold);

struct Sample {
  DistTensor tensor;
  Array array;  ///< Zeros outside the mesh.
};

/// Draws operands on one random mesh.
class Sampler {
 public:
  Sampler(const Context& context, Random& random)
      : context_(context),
        random_(random),
        layout_(random, context.world_size(), {}, std::nullopt) {}

  /// Whole numbers from `low` to `high`, in a writable random view of a random layout. Its dims may
  /// be stepped, reversed, permuted, merged, diagonal or held by one rank, and it may be Partial.
  Sample draw(const Ints& shape, DType dtype, int low = -4, int high = 4);
  /// Now and then in the very layout of `like`, as operands mostly are.
  Sample draw_beside(const Sample& like, const Ints& shape, DType dtype);
  /// A shape that broadcasts to this one.
  Ints narrower(Ints shape);
  /// Some of the dims, in increasing order.
  Ints some_dims(const Ints& shape);

 private:
  DistTensor draw_view(const Ints& shape, DType dtype, int low, int high, int views);

  Context context_;
  Random& random_;
  RandomLayout layout_;
};

/// Checks shape, dtype and values, the last within the rounding of the dtype, and that replicas
/// have the same bits.
void expect_close(const DistTensor& x, const Array& expected, DType dtype, double slack = 1);

}  // namespace stridemesh::test
