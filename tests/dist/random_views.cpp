#include "random_views.h"

#include <stridemesh/dist/ops/grads.h>

namespace stridemesh::test {
namespace {

using detail::concat;
using detail::join;

template <class Forward, class Grad>
ViewStep step(ViewStep::Kind kind, const std::string& text, const Picked& x, Forward forward,
              Grad grad) {
  const Picked result = command::apply_view_chain(x, command::parse_view_chain(text));
  return {kind, text, result, {forward, grad}, {forward, grad}};
}

ViewStep random_slice(Random& random, const Picked& x, int dim) {
  const std::int64_t size = x.shape[dim];
  const std::int64_t by = random.between(1, random.one_in(2) ? 1 : 3) * (random.one_in(3) ? -1 : 1);
  const std::int64_t low = random.one_in(2) ? 0 : random.between(0, size / 2);
  const std::int64_t high = random.one_in(2) ? size : random.between((size + 1) / 2, size);
  const Slice range = by > 0 ? Slice(low, high, by) : Slice(high - 1 - size, low - 1 - size, by);
  std::vector<Index> index(dim, Slice());
  index.emplace_back(range);
  return step(
      ViewStep::kPicks,
      concat("[", join(std::vector<std::string>(dim, ":,"), ""), *range.start, ":", *range.stop,
             ":", by, "]"),
      x, [=](const auto& t) { return t[index]; },
      [=](const auto& t, const auto& dout) { return slice_grad(t, dout, index); });
}

ViewStep random_select(Random& random, const Picked& x, int dim) {
  const int index = random.between(0, x.shape[dim] - 1);
  return step(
      ViewStep::kPicks, concat(".select(", dim, ",", index, ")"), x,
      [=](const auto& t) { return select(t, dim, index); },
      [=](const auto& t, const auto& dout) { return select_grad(t, dout, dim, index); });
}

ViewStep random_permute(Random& random, const Picked& x) {
  const Ints order = random.permutation(static_cast<int>(x.shape.size()));
  return step(
      ViewStep::kPicks, concat(".permute(", join(order, ","), ")"), x,
      [=](const auto& t) { return permute(t, order); },
      [=](const auto& t, const auto& dout) { return permute_grad(t, dout, order); });
}

ViewStep random_unsqueeze(Random& random, const Picked& x) {
  const int dim = random.between(0, std::ssize(x.shape));
  return step(
      ViewStep::kPicks, concat(".unsqueeze(", dim, ")"), x,
      [=](const auto& t) { return unsqueeze(t, dim); },
      [=](const auto& t, const auto& dout) { return unsqueeze_grad(t, dout, dim); });
}

ViewStep random_squeeze(const Picked& x, int dim) {
  return step(
      ViewStep::kPicks, concat(".squeeze(", dim, ")"), x,
      [=](const auto& t) { return squeeze(t, dim); },
      [=](const auto& t, const auto& dout) { return squeeze_grad(t, dout, dim); });
}

ViewStep random_diagonal(Random& random, const Picked& x) {
  const Ints dims = random.permutation(static_cast<int>(x.shape.size()));
  const auto one = static_cast<int>(dims[0]);
  const auto two = static_cast<int>(dims[1]);
  const int offset = random.one_in(2) ? 0 : random.between(-2, 2);
  return step(
      ViewStep::kPicks, concat(".diagonal(", offset, ",", one, ",", two, ")"), x,
      [=](const auto& t) { return diagonal(t, offset, one, two); },
      [=](const auto& t, const auto& dout) { return diagonal_grad(t, dout, offset, one, two); });
}

ViewStep random_expand(Random& random, const Picked& x) {
  Ints shape = x.shape;
  if (random.one_in(2)) shape.insert(shape.begin(), 1);
  for (std::int64_t& size : shape) size = size == 1 ? random.between(1, 3) : size;
  return step(
      ViewStep::kExpands, concat(".expand(", join(shape, ","), ")"), x,
      [=](const auto& t) { return expand(t, shape); },
      [=](const auto& t, const auto& dout) { return expand_grad(t, dout, shape); });
}

ViewStep random_unfold(Random& random, const Picked& x, int dim) {
  const int size = random.between(random.one_in(20) ? 0 : 1, x.shape[dim]);
  const int by = random.between(1, 3);
  return step(
      ViewStep::kUnfolds, concat(".unfold(", dim, ",", size, ",", by, ")"), x,
      [=](const auto& t) { return unfold(t, dim, size, by); },
      [=](const auto& t, const auto& dout) { return unfold_grad(t, dout, dim, size, by); });
}

/// Merges a run of dims, and splits the result again in any way.
ViewStep random_reshape(Random& random, const Picked& x, int first) {
  const int end = random.between(first + 1, std::ssize(x.shape));
  std::int64_t left = product({x.shape.begin() + first, x.shape.begin() + end});
  Ints shape(x.shape.begin(), x.shape.begin() + first);
  for (int factors = random.between(0, 2); factors > 0; --factors) {
    std::int64_t factor = random.between(1, 8);
    while (left % factor != 0) --factor;
    shape.push_back(factor);
    left /= factor;
  }
  shape.push_back(left);
  shape.insert(shape.end(), x.shape.begin() + end, x.shape.end());
  return step(
      ViewStep::kReshapes, concat(".reshape(", join(shape, ","), ")"), x,
      [=](const auto& t) { return reshape(t, shape); },
      [=](const auto& t, const auto& dout) { return reshape_grad(t, dout, shape); });
}

ViewStep contiguous_step(const Picked& x) {
  return step(
      ViewStep::kClones, ".contiguous()", x, [](const auto& t) { return contiguous(t); },
      [](const auto& t, const auto& dout) { return copy_grad(t, dout); });
}

}  // namespace

ViewStep random_view(Random& random, const Picked& x) {
  const auto ndim = static_cast<int>(x.shape.size());
  const bool may_grow = ndim < 6 && x.places.size() < 300;
  while (true) {
    const int choice = random.between(0, 15);
    if (choice == 0 && ndim < 6) return random_unsqueeze(random, x);
    if (choice == 1 && may_grow && ndim > 0) return random_expand(random, x);
    if (ndim == 0) continue;
    const int dim = random.between(0, ndim - 1);
    if (choice == 2 && x.shape[dim] > 0) return random_select(random, x, dim);
    if (choice == 3 && x.shape[dim] > 0 && may_grow) return random_unfold(random, x, dim);
    if (choice == 4 && ndim > 1) return random_diagonal(random, x);
    if (choice == 5) return random_squeeze(x, dim);
    if (choice == 6) return random_permute(random, x);
    if (choice == 7) return contiguous_step(x);
    if (choice >= 8 && choice <= 11) return random_slice(random, x, dim);
    if (choice >= 12 && ndim < 6) return random_reshape(random, x, dim);
  }
}

}  // namespace stridemesh::test
