#include <algorithm>
#include <bitset>
#include <charconv>
#include <cstdlib>
#include <numeric>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/dist/layout/layout_spec.h>

namespace stridemesh {
namespace detail {
namespace {

/// The length of the dim that a Split shares out.
std::int64_t length_under(const Split& split, const Dims& shape) {
  return split.dim == Split::kHeldByOne ? 1 : shape[split.dim];
}

std::string text_of(const Split& split, const ProcessMesh& mesh) {
  const ShardBounds& bounds = split.shard_bounds;
  std::string text = split.dim == Split::kHeldByOne ? "held" : concat("dim ", split.dim);
  text += " over " + join(split.axes, ",");
  if (bounds.is_even() &&
      bounds == Split::even(mesh, split.axes, 0, bounds.length()).shard_bounds) {
    text += concat(" even ", bounds.length());
  } else {
    for (int part = 0; part < bounds.parts(); ++part) {
      text += concat(part == 0 ? " sizes " : ",", bounds.range_of(part).size());
    }
  }
  if (split.offset != 0) text += concat(" offset ", split.offset);
  if (split.step != 1) text += concat(" step ", split.step);
  if (split.period != 0) text += concat(" period ", split.period);
  if (split.unit != 1) text += concat(" unit ", split.unit);
  return text;
}

/// The text may come from anywhere, so each number is checked before it is used.
class LayoutParser : Scanner {
 public:
  using Scanner::Scanner;

  Distribution parse() {
    expect("shape");
    const Dims shape = accept("scalar") ? Dims() : Dims(numbers("a size", 0, kLargest, kMaxDims));
    check_shape(kName, shape);
    Distribution layout{mesh(), shape};
    while (accept(";")) {
      if (layout.partial.empty() && accept("partial")) {
        layout.reduce = reduce_op();
        layout.partial = axes(layout.mesh);
      } else {
        layout.splits.push_back(split(layout));
      }
    }
    if (!rest_.empty()) refuse("expected ';' or the end");
    return layout;
  }

 private:
  static constexpr std::string_view kName = "LayoutSpec";
  /// Sums of a few such numbers do not overflow.
  static constexpr std::int64_t kLargest = std::int64_t{1} << 60;
  /// A mesh has a table by rank, which a short text must not make huge.
  static constexpr std::int64_t kMostRanks = 1 << 22;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... cause) const {
    constexpr std::size_t kShown = 200;
    fail<ValueError>(kName, cause..., ", at character ", offset(), " of '", text_.substr(0, kShown),
                     text_.size() > kShown ? "...'" : "'");
  }

  void expect(std::string_view word) {
    if (!accept(word)) refuse("expected '", word, "'");
  }

  std::int64_t number(std::string_view what, std::int64_t low, std::int64_t high) {
    std::int64_t value = 0;
    peek();
    const std::string_view start = rest_;
    if (accept_integer(value) != std::errc()) refuse("expected ", what);
    if (value >= low && value <= high) return value;
    rest_ = start;
    refuse(what, " must be from ", low, " to ", high, ", not ", value);
  }

  std::vector<std::int64_t> numbers(std::string_view what, std::int64_t low, std::int64_t high,
                                    std::int64_t most) {
    std::vector<std::int64_t> values{number(what, low, high)};
    while (accept(",")) {
      if (std::ssize(values) == most) refuse("the list has more than ", most, " numbers");
      values.push_back(number(what, low, high));
    }
    return values;
  }

  ProcessMesh mesh() {
    expect(";");
    expect("mesh");
    const Dims shape = numbers("a mesh size", 1, kMostRanks, kMaxMeshAxes);
    check_shape(kName, shape);
    if (shape.product() > kMostRanks) refuse("the mesh has more than ", kMostRanks, " ranks");
    std::vector<int> ranks(shape.product());
    std::iota(ranks.begin(), ranks.end(), 0);
    if (accept("ranks")) {
      const std::vector<std::int64_t> given = numbers("a rank", 0, kMostRanks - 1, shape.product());
      ranks.assign(given.begin(), given.end());
    }
    return unbound_mesh(shape, std::move(ranks));
  }

  ReduceOp reduce_op() {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::prod, ReduceOp::max, ReduceOp::min}) {
      if (accept(to_string(op))) return op;
    }
    refuse("expected 'sum', 'prod', 'max' or 'min'");
  }

  Axes axes(const ProcessMesh& mesh) {
    expect("over");
    Axes result;
    for (const std::int64_t axis : numbers("a mesh axis", 0, mesh.ndim() - 1, kMaxMeshAxes)) {
      if (named_axes_[axis]) refuse("mesh axis ", axis, " is named twice");
      named_axes_[axis] = true;
      result.push_back(static_cast<std::uint8_t>(axis));
    }
    return result;
  }

  ShardBounds bounds(const ProcessMesh& mesh, const Axes& over) {
    if (accept("even"))
      return Split::even(mesh, over, 0, number("a length", 0, kLargest)).shard_bounds;
    if (!accept("sizes")) refuse("expected 'even' or 'sizes'");
    const int parts = over.count(mesh);
    const std::vector<std::int64_t> sizes = numbers("a shard size", 0, kLargest, parts);
    if (std::ssize(sizes) != parts) refuse("expected ", parts, " shard sizes, not ", sizes.size());
    std::int64_t total = 0;
    for (const std::int64_t size : sizes) {
      total += size;
      if (total > kLargest) refuse("the shard sizes are too large");
    }
    return ShardBounds::ragged(sizes);
  }

  Split split(const Distribution& layout) {
    int dim = Split::kHeldByOne;
    if (accept("dim")) {
      if (layout.shape.empty()) refuse("a scalar has no dims");
      dim = static_cast<int>(number("a dim", 0, layout.shape.ndim() - 1));
    } else if (!accept("held")) {
      refuse("expected 'dim', 'held' or one 'partial'");
    }
    const Axes over = axes(layout.mesh);
    Split result{over, dim, bounds(layout.mesh, over)};
    if (accept("offset")) result.offset = number("the offset", -kLargest, kLargest);
    if (accept("step")) result.step = number("the step", -kLargest, kLargest);
    if (accept("period")) result.period = number("the period", 0, kLargest);
    if (accept("unit")) result.unit = number("the unit", 1, kLargest);
    settle(result, layout);
    return result;
  }

  /// Simplifies a Split, and checks what the formula takes for granted.
  void settle(Split& split, const Distribution& layout) const {
    const std::int64_t length = length_under(split, layout.shape);
    const std::int64_t cell = std::abs(split.step);
    if (cell == 0) refuse("the step must not be 0");
    if (split.period % cell != 0) {
      refuse("the step ", split.step, " does not divide the period ", split.period);
    }
    if (length > kLargest / cell || split.shard_bounds.length() > kLargest / split.unit) {
      refuse("the step or the unit is too large");
    }
    split.simplify(length);
    const std::int64_t period = split.period / std::abs(split.step);
    const std::vector<std::int64_t> sizes = split.part_sizes(length);
    const std::int64_t owned = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
    if (const std::int64_t all = period > 0 ? period : length; owned != all) {
      refuse("the shards hold only ", owned, " of ", all, " indices");
    }
    for (const Split& other : layout.splits) {
      if (other.dim != split.dim || other.period == 0 || period == 0) continue;
      const std::int64_t other_period = other.period / std::abs(other.step);
      if (period % other_period != 0 && other_period % period != 0) {
        refuse("dim ", split.dim, " repeats every ", other_period, " and every ", period,
               " indices, but one must divide the other");
      }
    }
  }

  std::bitset<kMaxMeshAxes> named_axes_;
};

}  // namespace
}  // namespace detail

LayoutSpec::LayoutSpec(const DistAttr& attr) : attr_(attr) {
  attr_.formula_.mesh = detail::unbound_mesh(attr.mesh().shape(), attr.mesh().ranks());
}

LayoutSpec LayoutSpec::parse(std::string_view text) {
  return LayoutSpec(DistAttr(detail::LayoutParser(text).parse()));
}

DistAttr LayoutSpec::bind(const ProcessMesh& mesh) const {
  if (mesh.shape() != mesh_shape()) {
    detail::fail<ValueError>("bind", "the layout needs a mesh of shape ", mesh_shape(), ", not ",
                             mesh);
  }
  DistAttr attr = attr_;
  attr.formula_.mesh = mesh;
  return attr;
}

std::string to_string(const LayoutSpec& spec) {
  using detail::concat;
  using detail::join;
  const detail::Distribution& layout = spec.formula();
  std::string text = concat("shape ", layout.shape.empty() ? "scalar" : join(layout.shape, ","),
                            "; mesh ", join(spec.mesh_shape(), ","));
  const std::vector<int>& ranks = spec.ranks();
  if (!std::ranges::is_sorted(ranks) || ranks.back() != layout.mesh.size() - 1) {
    text += " ranks " + join(ranks, ",");
  }
  for (const detail::Split& split : layout.splits)
    text += "; " + detail::text_of(split, layout.mesh);
  if (layout.partial.empty()) return text;
  return concat(text, "; partial ", layout.reduce, " over ", join(layout.partial, ","));
}

}  // namespace stridemesh
