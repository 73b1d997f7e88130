#include "operands.h"

#include <algorithm>

#include <stridemesh/testing/matchers.h>

namespace stridemesh::test {
namespace {

Array array_of(const DistTensor& x) {
  const DenseTensor gathered = gather(x);
  return {Ints(x.shape().begin(), x.shape().end()),
          gathered.has_storage() ? to_vector<double>(gathered) : std::vector<double>(x.numel())};
}

double epsilon_of(DType dtype) {
  if (dtype == DType::float64) return 1e-14;
  if (dtype == DType::float32) return 2e-6;
  if (dtype == DType::float16) return 2e-3;
  return dtype == DType::bfloat16 ? 2e-2 : 0;
}

}  // namespace

double Array::at(const Ints& index) const {
  std::int64_t flat = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    flat = flat * shape[d] + (shape[d] == 1 ? 0 : index[index.size() - shape.size() + d]);
  }
  return values.at(flat);
}

Array Array::of(const Ints& shape, const std::function<double(const Ints&)>& value_at) {
  Array result{shape, {}};
  for_each_index(shape, [&](const Ints& index) { result.values.push_back(value_at(index)); });
  return result;
}

Array folded(const Array& x, const Ints& dims,
             const std::function<double(const std::vector<double>&)>& fold) {
  Ints kept = x.shape;
  Ints group(x.shape.size(), 1);
  for (const std::int64_t d : dims) std::swap(kept[d], group[d]);
  return Array::of(kept, [&](const Ints& outer) {
    return fold(Array::of(group, [&](Ints index) {
                  for (std::size_t d = 0; d < index.size(); ++d) index[d] += outer[d];
                  return x.at(index);
                }).values);
  });
}

DistTensor Sampler::draw_view(const Ints& shape, DType dtype, int low, int high, int views) {
  if (views == 0 || shape.empty()) {
    std::optional<ReduceOp> partial;
    if (dtype != DType::bool_ && random_.one_in(3)) {
      partial = random_.one_in(3) ? static_cast<ReduceOp>(random_.between(1, 3)) : ReduceOp::sum;
    }
    layout_.draw_placements(random_, shape, partial);
    return tensor_with(context_, layout_, shape, random_.values(product(shape), low, high), dtype);
  }
  const int d = random_.between(0, std::ssize(shape) - 1);
  Ints larger = shape;
  const auto base = [&](int more) { return draw_view(larger, dtype, low, high, more); };
  switch (random_.between(0, 5)) {
    case 0:
      std::swap(larger[d], larger.back());
      return transpose(base(views - 1), d, -1);
    case 1:
      return flip(base(views - 1), {d});
    case 2:
      larger[d] = 2 * shape[d] + 1;
      return slice(base(0), d, Slice(1, {}, 2));
    case 3:
      larger.insert(larger.begin() + d, 3);
      return select(base(views - 1), d, random_.between(0, 2));
    case 4:
      larger.push_back(shape.back());
      return diagonal(base(0), 0, -2, -1);
    default:
      if (shape[d] % 2 != 0 || shape[d] == 0) return base(views - 1);
      larger[d] /= 2;
      larger.insert(larger.begin() + d, 2);
      return flatten(base(0), d, d + 1);
  }
}

Sample Sampler::draw(const Ints& shape, DType dtype, int low, int high) {
  if (dtype == DType::uint8 || dtype == DType::bool_) low = std::max(low, 0);
  const DistTensor x = draw_view(shape, dtype, low, high, random_.between(0, 2));
  return {x.is_read_only() ? clone(x) : x, array_of(x)};
}

Sample Sampler::draw_beside(const Sample& like, const Ints& shape, DType dtype) {
  Sample sample = draw(shape, dtype);
  if (shape == like.array.shape && dtype == like.tensor.dtype() && random_.one_in(2)) {
    sample.tensor = copy_(empty_like(like.tensor), sample.tensor);
  }
  return sample;
}

Ints Sampler::narrower(Ints shape) {
  if (random_.one_in(2)) return shape;
  shape.erase(shape.begin(), shape.begin() + random_.between(0, std::ssize(shape)));
  for (std::int64_t& size : shape) size = random_.one_in(3) ? 1 : size;
  return shape;
}

Ints Sampler::some_dims(const Ints& shape) {
  Ints dims = random_.permutation(static_cast<int>(shape.size()));
  if (!dims.empty()) dims.resize(random_.between(1, std::ssize(dims)));
  std::sort(dims.begin(), dims.end());
  return dims;
}

void expect_close(const DistTensor& x, const Array& expected, DType dtype, double slack) {
  EXPECT_EQ(to_string(x.dtype()), to_string(dtype));
  DenseTensor values = from_vector(expected.values, expected.shape);
  if (dtype == DType::float16 || !is_floating_point(dtype)) values = to(values, dtype);  // Wraps.
  const double epsilon = slack * epsilon_of(dtype);
  EXPECT_THAT(x, near_tensor(values, {.relative = epsilon, .absolute = 4 * epsilon}));
  EXPECT_THAT(x, replicas_agree());
}

}  // namespace stridemesh::test
