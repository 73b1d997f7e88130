// How a case draws meshes, layouts, values and the tensors that hold them.

#include <algorithm>
#include <cmath>
#include <cstring>

#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/tools/verify/case.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::command::cases {
namespace {

/// A context remembers each mesh that it has seen, so a long run draws from a fixed set.
constexpr std::uint64_t kMeshes = 256;
constexpr std::int64_t kMostElements = 4096;
constexpr std::int64_t kMostDims = 5;

bool is_of(detail::Kinds kinds, DType dtype) {
  return kinds == 0 || (kinds & detail::kind_of(dtype)) != 0;
}

bool is_signed(DType dtype) { return dtype >= DType::int8; }

bool overlaps_itself(const Reference& x) {
  Positions places = x.places;
  std::sort(places.begin(), places.end());
  return std::adjacent_find(places.begin(), places.end()) != places.end();
}

/// A tensor of `base` shape, of which `view` has the shape that was asked for.
struct Disguise {
  Shape base;
  std::string view;
};

Disguise draw_disguise(Random& random, const Shape& shape) {
  Disguise result{shape, ""};
  Shape& base = result.base;
  const std::int64_t dim = random.below(std::max<std::int64_t>(std::ssize(shape), 1));
  std::string lead = "[";
  for (std::int64_t d = 0; d < dim; ++d) lead += ":, ";

  const std::int64_t kind = random.below(shape.empty() ? 2 : 12);
  if (kind == 1) {
    base.insert(base.begin() + dim, 3);
    result.view = lead + "1]";
  } else if (kind == 2) {
    result.view = lead + "::-1]";
  } else if (kind == 3) {
    base[dim] = 2 * base[dim] + 1;
    result.view = lead + "1::2]";
  } else if (kind == 4) {
    std::reverse(base.begin(), base.end());
    result.view = ".T";
  } else if (kind == 5 && base[dim] % 2 == 0 && count_of(shape) > 0) {
    base[dim] /= 2;
    base.insert(base.begin() + dim, 2);
    result.view = call_text(".flatten", {dim, dim + 1});
  } else if ((kind == 6 || kind == 7) && base[dim] > 0) {  // The last step lands on the last index.
    const std::int64_t step = random.among({2, 2, 3, -2});
    base[dim] = std::abs(step) * (base[dim] - 1) + 1;
    result.view = detail::concat(lead, "::", step, "]");
  } else if (kind == 8 && base[dim] > 0) {
    result.view = detail::concat(lead, -base[dim], ":]");
    base[dim] += random.between(1, 4);
  }
  return result;
}

}  // namespace

bool Case::fits(const Variable& x, const Wish& wish) const {
  const std::int64_t count = std::ssize(x.model.places);
  const std::optional<ReduceOp> pending = x.tensor.dist_attr().pending();
  return (!wish.shape || x.shape() == *wish.shape) && (!wish.dtype || x.dtype() == *wish.dtype) &&
         is_of(wish.kinds, x.dtype()) && (!wish.mesh || x.tensor.mesh() == *wish.mesh) &&
         x.ndim() >= wish.least_dims && x.ndim() <= kMostDims && count <= kMostElements &&
         (!wish.filled || count > 0) && (!wish.summable || !pending || pending == ReduceOp::sum) &&
         (!wish.writable || (!x.tensor.is_read_only() && !overlaps_itself(x.model))) &&
         (moves_bits || wish.any_values || is_tame(x.model));
}

Variable Case::operand(const Wish& wish) {
  const std::uint64_t salt = random.bits();
  if (wish.range || random.one_in(8)) return fresh(wish);
  // NOLINTNEXTLINE(modernize-loop-convert): clang 14 cannot compile std::views::reverse.
  for (auto x = variables_.rbegin(); x != variables_.rend(); ++x) {
    // Each tensor has its own coin, so the choice stands when others are left out. Views and
    // reductions end in single elements, which must not take over the program.
    const bool is_tiny = x->model.places.size() <= 1;
    if (Random(salt + x->id).one_in(4) == is_tiny && fits(*x, wish)) return *x;
  }
  return fresh(wish);
}

std::optional<Variable> Case::unwritable_operand() const {
  const auto found = std::find_if(variables_.rbegin(), variables_.rend(), [](const Variable& x) {
    return x.tensor.is_read_only() || overlaps_itself(x.model);
  });
  return found == variables_.rend() ? std::nullopt : std::optional(*found);
}

Variable Case::operand_like(const Variable& x, const Shape& shape) {
  return operand({.shape = shape, .dtype = x.dtype(), .mesh = x.tensor.mesh()});
}

Variable Case::fresh(const Wish& wish) {
  const DType dtype = wish.dtype ? *wish.dtype : draw_dtype(wish.kinds);
  const ProcessMesh mesh = wish.mesh ? *wish.mesh : draw_mesh();
  const Disguise disguise = draw_disguise(random, draw_shape(wish));
  Placements placements = draw_placements(mesh, disguise.base, dtype);
  for (Placement& placement : placements) {
    if (wish.summable && std::holds_alternative<Partial>(placement)) placement = Partial();
  }
  Reference values = draw_values(disguise.base, dtype, wish);
  if (wish.range) {  // Its numbers need not be tame.
    std::replace_if(
        placements.begin(), placements.end(),
        [](const Placement& placement) { return std::holds_alternative<Partial>(placement); },
        Replicate());
  }
  Variable base = distributed(std::move(values), mesh, placements);
  if (disguise.view.empty()) return base;
  const Variable view = take_view(*this, base, disguise.view, Depth::shards);
  return wish.writable && view.tensor.is_read_only() ? fresh(wish) : view;
}

Variable Case::distributed(Reference values, const ProcessMesh& mesh,
                           const Placements& placements) {
  std::optional<int> source;
  std::vector<Word> arguments{call_text(to_string(values.dtype), {values.shape}), mesh, placements};
  if (random.one_in(8)) {
    source = static_cast<int>(random.below(context_.world_size()));
    arguments.emplace_back(detail::concat("src=", *source));
  }
  define("distribute", arguments);
  const bool gives_values = !source || source == context_.rank();
  const DistTensor x =
      distribute(gives_values ? dense(values) : DenseTensor(), mesh, placements, source);

  if (const std::optional<ReduceOp> op = x.dist_attr().pending()) {
    std::int64_t own = 0;
    std::int64_t count = 1;
    Placements replicated = placements;
    for (int axis = 0; axis < mesh.ndim(); ++axis) {
      if (!std::holds_alternative<Partial>(placements[axis])) continue;
      replicated[axis] = Replicate();
      own = own * mesh.shape()[axis] + mesh.coordinate(std::max(mesh.position(), 0), axis);
      count *= mesh.shape()[axis];
    }
    const DistTensor partial_value = copy_(empty(values.shape, mesh, replicated, values.dtype),
                                           dense(partial_value_of(values, *op, own, count)));
    if (x.has_local()) copy_(x.local(), partial_value.local());
  }
  return expect(x, {std::move(values)}, Depth::shards);
}

/// Two of the `count` ranks share each value, such that every dtype reduces any of them exactly.
Reference Case::partial_value_of(const Reference& values, ReduceOp op, std::int64_t own,
                                 std::int64_t count) {
  const bool has_sign = is_signed(values.dtype);
  std::vector<Number> numbers = numbers_of(values);
  for (Number& number : numbers) {
    const std::int64_t first = random.below(count);
    const std::int64_t second = random.below(count);
    if (op == ReduceOp::max || op == ReduceOp::min) {
      const double worse = std::trunc(number.real()) + (op == ReduceOp::max ? -1 : 1);
      if (own != first) number = has_sign ? worse : std::max(worse, 0.0);
    } else if (op == ReduceOp::sum) {
      const Number share(std::trunc(number.real() / 2), std::trunc(number.imag() / 2));
      number = (own == first ? number - share : 0) + (own == second ? share : 0);
    } else {
      const double sign = has_sign ? -1 : 1;
      number = (own == first ? number * sign : 1) * (own == second ? sign : 1);
    }
  }
  return reference_from(values.shape, values.dtype, numbers);
}

/// Half of the sizes are 1, or leave the last shard just short, just full or almost empty.
std::int64_t Case::draw_size(std::int64_t largest) {
  const std::int64_t ranks = random.among({2, context_.world_size()});
  const std::int64_t rows = random.between(1, std::max<std::int64_t>(largest / ranks, 1));
  const std::int64_t edge = random.one_in(4) ? 1 : ranks * rows + random.among({-1, -1, 0, 1});
  const std::int64_t size = random.one_in(2) ? edge : random.between(1, largest);
  return std::clamp<std::int64_t>(size, 1, std::min(largest + 1, longest_dim_));
}

Shape Case::draw_shape(const Wish& wish) {
  if (wish.shape) return *wish.shape;
  const std::int64_t dims =
      is_wide_ ? random.between(1, 2) : random.among({0, 1, 1, 2, 2, 2, 3, 3, 4});
  Shape shape(std::max<std::int64_t>(dims, wish.least_dims));
  const Shape largest = is_wide_ ? Shape{0, 600, 60, 14, 7} : Shape{0, 20, 9, 6, 4};
  for (std::int64_t& size : shape) {
    size = !wish.filled && random.one_in(40) ? 0 : draw_size(largest.at(shape.size()));
  }
  return shape;
}

Shape Case::draw_narrower(Shape shape) {
  if (random.one_in(2)) return shape;
  if (random.one_in(2))
    shape.erase(shape.begin(), shape.begin() + random.between(0, std::ssize(shape)));
  for (std::int64_t& size : shape) size = random.one_in(3) ? 1 : size;
  return shape;
}

DType Case::draw_dtype(detail::Kinds kinds) {
  // Mostly the same, so that one step's result fits the next.
  Random choices(random.one_in(3) ? random.bits() : usual_dtype_);
  for (;;) {
    const DType dtype = kAllDTypes[choices.below(kAllDTypes.size())];
    if (is_of(kinds, dtype)) return dtype;
  }
}

ProcessMesh Case::draw_mesh() {
  Random choices((random.one_in(4) ? random.bits() : usual_mesh_) % kMeshes);
  const int world = context_.world_size();
  const std::int64_t size = choices.one_in(4) ? choices.between(1, world) : world;
  Shape grid{size};
  for (std::int64_t more = choices.below(3); more > 0; --more) {
    // A divisor of the last axis, and seldom a trivial one.
    std::int64_t factor = choices.between(1, std::lround(std::sqrt(grid.back())));
    if (factor == 1 && !choices.one_in(4)) factor = 2;
    while (grid.back() % factor != 0) --factor;
    grid.back() /= factor;
    grid.insert(grid.end() - 1, factor);
  }
  if (choices.one_in(2)) std::reverse(grid.begin(), grid.end());
  Shape order = choices.permutation(world);
  if (choices.one_in(2)) std::sort(order.begin(), order.begin() + size);
  return {context_, grid, {}, std::vector<int>(order.begin(), order.begin() + size)};
}

Placements Case::draw_placements(const ProcessMesh& mesh, const Shape& shape, DType dtype) {
  const bool may_be_partial = !moves_bits && random.one_in(3);
  const auto op =
      static_cast<ReduceOp>(random.one_in(2) ? 0 : random.below(is_complex(dtype) ? 2 : 4));
  std::vector<bool> is_sharded(shape.size());
  std::vector<std::optional<std::int64_t>> blocks(shape.size());
  Placements placements;
  for (const std::int64_t ranks : mesh.shape()) {
    if (may_be_partial && random.one_in(2)) {
      placements.emplace_back(Partial(op));
    } else if (shape.empty() || random.one_in(4)) {
      placements.emplace_back(Replicate());
    } else {
      Shard shard(random.below(std::ssize(shape)));
      if (!is_sharded[shard.dim] && random.one_in(4)) {
        shard.sizes = random.partition(shape[shard.dim], ranks);
      } else if (!is_sharded[shard.dim] && random.one_in(3)) {
        // Mostly small enough that a rank gets several blocks.
        const std::int64_t most =
            random.one_in(4) ? shape[shard.dim] : shape[shard.dim] / ranks / 2;
        blocks[shard.dim] = random.between(1, most + 1);
      }
      shard.block = blocks[shard.dim];
      is_sharded[shard.dim] = true;
      placements.emplace_back(std::move(shard));
    }
  }
  return placements;
}

Reference Case::draw_values(const Shape& shape, DType dtype, const Wish& wish) {
  const std::int64_t count = count_of(shape);
  if (moves_bits && !wish.range && dtype != DType::bool_) {
    std::string bytes(count * element_size(dtype), '\0');
    for (std::size_t at = 0; at < bytes.size(); at += 8) {
      const std::uint64_t bits = random.bits();
      std::memcpy(&bytes[at], &bits, std::min<std::size_t>(8, bytes.size() - at));
    }
    return Reference::from_row_major(shape, dtype, std::move(bytes));
  }
  const bool has_fractions = !wish.range && is_of(detail::kInexact, dtype) && random.one_in(2);
  const std::int64_t steps = has_fractions ? 8 : 1;
  const std::int64_t most = dtype == DType::bool_ ? 1 : random.among({2, 7, 7}) * steps;
  const auto [low, high] = wish.range.value_or(std::pair(is_signed(dtype) ? -most : 0, most));
  std::vector<Number> numbers(count);
  for (Number& number : numbers) {
    number.real(static_cast<double>(random.between(low, high)) / steps);
    if (is_complex(dtype)) number.imag(static_cast<double>(random.between(low, high)) / steps);
  }
  return reference_from(shape, dtype, numbers);
}

Scalar Case::draw_number(DType dtype) {
  const Reference value = draw_values({}, dtype);
  return {dtype, value.bytes->data()};
}

DenseTensor Case::dense(const Reference& values) const {
  const DenseTensor host = empty(values.shape, values.dtype);
  const std::string bytes = row_major_bytes(values);
  if (!bytes.empty()) std::memcpy(host.raw_data(), bytes.data(), bytes.size());
  return to(host, context_.device());
}

}  // namespace stridemesh::command::cases
