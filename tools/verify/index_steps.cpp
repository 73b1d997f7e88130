#include <algorithm>
#include <cstdlib>
#include <set>

#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/tools/verify/steps.h>
#include <stridemesh/transform/ops/grads.h>

namespace stridemesh::command::cases {
namespace {

/// An advanced index, for the library and as plain lists.
struct Lookup {
  AdvancedIndices<DistTensor> entries;
  std::vector<std::string> words;
  Shape items;  ///< The shape that the ids broadcast to.
  /// For each dim of x: the index of each item, or nothing if the dim is sliced.
  std::vector<std::optional<Positions>> ids;
  Shape steps;

  std::string text() const { return detail::concat("[", detail::join(words), "]"); }

  void add_slice(std::int64_t step = 1) {
    entries.emplace_back(Slice({}, {}, step));
    words.push_back(step == 1 ? ":" : detail::concat("::", step));
    ids.emplace_back();
    steps.push_back(step);
  }

  void add_ids(Positions list) {
    ids.emplace_back(std::move(list));
    steps.push_back(1);
  }

  void add_entry(Case& c, const Variable& index) {
    const bool is_unsharded = c.random.one_in(3);
    words.push_back(is_unsharded ? call_text("gather", {index}) : index.name);
    if (is_unsharded) {
      entries.emplace_back(c.dense(index.model));
    } else {
      entries.emplace_back(index.tensor);
    }
  }

  /// The elements that it names, as a view. By NumPy's rule, the items' dims stand where the ids
  /// do, or else first if a slice parts those.
  Reference of(const Reference& x) const {
    const auto has_ids = [](const std::optional<Positions>& list) { return list.has_value(); };
    const auto first = std::find_if(ids.begin(), ids.end(), has_ids);
    const bool is_parted =
        std::any_of(std::find_if_not(first, ids.end(), has_ids), ids.end(), has_ids);
    const std::int64_t at = is_parted ? 0 : first - ids.begin();
    Shape shape;
    for (std::size_t dim = 0; dim < ids.size(); ++dim) {
      if (!ids[dim]) shape.push_back((x.shape[dim] - 1) / std::abs(steps[dim]) + 1);
    }
    shape.insert(shape.begin() + at, items.begin(), items.end());
    return x.remap(shape, [&](Shape index) {
      std::int64_t item = 0;
      for (std::size_t k = 0; k < items.size(); ++k) item = item * items[k] + index[at + k];
      index.erase(index.begin() + at, index.begin() + at + std::ssize(items));
      for (std::size_t dim = 0; dim < ids.size(); ++dim) {
        if (ids[dim]) index.insert(index.begin() + dim, (*ids[dim])[item]);
        index[dim] = index[dim] * steps[dim] + (steps[dim] < 0 ? x.shape[dim] - 1 : 0);
      }
      return index;
    });
  }
};

Variable draw_ids(Case& c, const Shape& shape, std::int64_t size) {
  const DType dtype = size > 100
                          ? DType::int64
                          : c.random.among({DType::int64, DType::int64, DType::int32, DType::int8});
  return c.fresh({.shape = shape, .dtype = dtype, .range = std::pair(-size, size - 1)});
}

Positions wrapped_ids(const Reference& ids, std::int64_t size) {
  Positions list;
  for (const Number id : numbers_of(ids)) {
    list.push_back((static_cast<std::int64_t>(id.real()) + size) % size);
  }
  return list;
}

/// For each dim, the index of each element that is not 0.
std::vector<Positions> nonzero_indices(const Reference& x) {
  std::vector<Positions> indices(x.shape.size());
  const std::vector<Number> values = numbers_of(x);
  auto value = values.begin();
  for_each_index(x.shape, [&](const Shape& index) {
    if (*value++ == 0.0) return;
    for (std::size_t dim = 0; dim < index.size(); ++dim) indices[dim].push_back(index[dim]);
  });
  return indices;
}

Lookup draw_mask(Case& c, const Shape& shape) {
  const std::int64_t first = c.random.below(std::ssize(shape));
  const std::int64_t end = c.random.between(first + 1, std::ssize(shape));
  const Variable mask = c.operand(
      {.shape = Shape(shape.begin() + first, shape.begin() + end), .dtype = DType::bool_});
  Lookup lookup;
  for (std::int64_t dim = 0; dim < first; ++dim) lookup.add_slice(c.random.among({1, 1, 1, -1}));
  lookup.add_entry(c, mask);
  for (Positions& list : nonzero_indices(mask.model)) {
    lookup.items = {std::ssize(list)};
    lookup.add_ids(std::move(list));
  }
  for (std::int64_t dim = end; dim < std::ssize(shape); ++dim) lookup.add_slice();
  return lookup;
}

Shape draw_items(Case& c, std::int64_t most_dims) {
  Shape items(c.random.between(1, most_dims));
  for (std::int64_t& size : items) size = c.random.between(0, 12 / std::ssize(items));
  return items;
}

/// A slice with a step may be a snapshot, so only a lookup that `reads` has one.
Lookup draw_lookup(Case& c, const Shape& shape, bool reads) {
  if (c.random.one_in(4)) return draw_mask(c, shape);
  Lookup lookup;
  lookup.items = draw_items(c, 2);
  const std::int64_t leader = c.random.below(std::ssize(shape));
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (dim != leader && !c.random.one_in(3)) {
      lookup.add_slice(c.random.among({1, 1, -1, reads ? 2 : 1}));
    } else if (dim != leader && c.random.one_in(3)) {
      const std::int64_t index = c.random.below(shape[dim]);
      lookup.entries.emplace_back(index);
      lookup.words.push_back(std::to_string(index));
      lookup.add_ids(Positions(count_of(lookup.items), index));
    } else {
      const Variable ids =
          draw_ids(c, dim == leader ? lookup.items : c.draw_narrower(lookup.items), shape[dim]);
      lookup.add_entry(c, ids);
      lookup.add_ids(wrapped_ids(broadcast_to(ids.model, lookup.items), shape[dim]));
    }
  }
  return lookup;
}

Lookup lookup_along(const Shape& shape, std::int64_t along, Shape items, const Positions& ids) {
  Lookup lookup;
  lookup.items = std::move(items);
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    dim == along ? lookup.add_ids(ids) : lookup.add_slice();
  }
  return lookup;
}

/// x after `alpha` times `terms` is added at the places of `lookup`.
Expected accumulated(const Case& c, const Variable& x, const Lookup& lookup, const Reference& terms,
                     double alpha = 1) {
  Estimates sums;
  for (const Number value : numbers_of(x.model)) sums.emplace_back().add(value);
  const Reference places = lookup.of(copy_of(x.model));
  const std::vector<Number> numbers = numbers_of(broadcast_to(terms, places.shape));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    sums[places.places[i] / element_size(x.dtype())].add(alpha * numbers[i]);
  }
  return c.estimated(x.shape(), x.dtype(), sums, Rounding::of_sums);
}

void check_sparse_rows(Case& c, const Variable& x, const Variable& ids, const Lookup& lookup) {
  const Reference read = lookup.of(copy_of(x.model));
  const Variable dout = c.operand_like(x, read.shape);
  const Expected grad = scattered_sum(c, x, read, dout.model);
  c.define("embedding_grad", {x, dout, ids});
  c.check(embedding_grad(x.tensor, dout.tensor, ids.tensor), grad);

  c.define("embedding_sparse_grad", {x, dout, ids});
  const DistSelectedRows sparse = embedding_sparse_grad(x.tensor, dout.tensor, ids.tensor);
  const std::set<double> distinct(lookup.ids[0]->begin(), lookup.ids[0]->end());
  const Reference rows =
      reference_from({std::ssize(distinct)}, DType::int64, {distinct.begin(), distinct.end()});
  c.check(sparse.rows(), {rows});
  c.define("to_dense", {"merge_duplicates(those rows)"});
  c.check(to_dense(merge_duplicates(sparse)), grad);
}

}  // namespace

void index_get_step(Case& c) {
  const Variable x = c.operand({.least_dims = 1, .filled = true});
  const Lookup lookup = draw_lookup(c, x.shape(), true);
  c.define("index_get", {x, lookup.text()});
  c.expect(index_get(x.tensor, lookup.entries), {copy_of(lookup.of(x.model))});
}

void index_put_step(Case& c) {
  const bool adds = !c.moves_bits && c.random.one_in(2);
  const Variable x =
      c.operand({.least_dims = 1, .filled = true, .writable = true, .summable = adds});
  const Lookup lookup = draw_lookup(c, x.shape(), false);
  const Reference places = lookup.of(x.model);
  const Variable values = c.operand({.shape = c.draw_narrower(places.shape), .dtype = x.dtype()});
  c.state("index_put_", {x, lookup.text(), values, adds ? "accumulate" : "overwrite"});
  index_put_(x.tensor, lookup.entries, values.tensor, adds);
  if (adds) return c.expect_written(x, accumulated(c, x, lookup, values.model));
  write_through(places, broadcast_to(values.model, places.shape));
  c.check_all({x});
}

void index_grad_step(Case& c) {
  const Variable x = c.operand({.least_dims = 1, .filled = true, .summable = true});
  const bool reads = c.random.one_in(2);
  const Lookup lookup = draw_lookup(c, x.shape(), reads);
  if (reads) {
    const Reference read = lookup.of(copy_of(x.model));
    const Variable dout = c.operand_like(x, read.shape);
    c.define("index_get_grad", {x, dout, lookup.text()});
    c.expect(index_get_grad(x.tensor, dout.tensor, lookup.entries),
             scattered_sum(c, x, read, dout.model));
    return;
  }

  const bool adds = c.random.one_in(2);
  const Variable dout = c.operand_like(x, x.shape());
  const Reference dx = copy_of(dout.model);
  const Reference places = lookup.of(dx);
  const Variable values = c.operand_like(x, c.draw_narrower(places.shape));
  // Going backwards, the write that won takes its gradient and leaves 0.
  const Reference picked = copy_of(places);
  const std::size_t size = element_size(x.dtype());
  for (std::size_t i = places.places.size(); i-- > 0 && !adds;) {
    picked.bytes->replace(i * size, size, places.element(i));
    dx.bytes->replace(places.places[i], size, size, '\0');
  }
  c.define("index_put_grad", {x, dout, lookup.text(), values, adds ? "accumulate" : "overwrite"});
  const auto grads = index_put_grad(x.tensor, dout.tensor, lookup.entries, values.tensor, adds);
  c.check(grads.first, {dx});
  c.check(grads.second,
          scattered_sum(c, values, broadcast_to(copy_of(values.model), places.shape), picked));
}

/// The ops that take one list of ids.
void rows_step(Case& c) {
  enum Kind : std::uint8_t { kEmbed, kSelect, kEmbedGrad, kSelectGrad, kAdd, kSparseAdd };
  const std::int64_t kind = c.random.between(kEmbed, c.moves_bits ? kSelect : kSparseAdd);
  const bool embeds = kind == kEmbed || kind == kEmbedGrad;
  const Variable x = c.operand(
      {.least_dims = 1, .filled = true, .writable = kind >= kAdd, .summable = kind > kSelect});
  const std::int64_t dim = embeds || kind == kSparseAdd ? 0 : c.random.below(x.ndim());
  const std::int64_t size = x.shape()[dim];
  const Variable ids = c.fresh({.shape = draw_items(c, embeds ? 2 : 1),
                                .dtype = DType::int64,
                                .mesh = x.tensor.mesh(),
                                .range = std::pair(kind == kSparseAdd ? 0 : -size, size - 1)});
  const Lookup lookup = lookup_along(x.shape(), dim, ids.shape(), wrapped_ids(ids.model, size));
  const Reference read = lookup.of(copy_of(x.model));
  if (kind == kEmbedGrad) return check_sparse_rows(c, x, ids, lookup);
  if (kind <= kSelect) {
    embeds ? c.define("embedding", {x, ids}) : c.define("index_select", {x, dim, ids});
    c.expect(embeds ? embedding(x.tensor, ids.tensor) : index_select(x.tensor, dim, ids.tensor),
             {copy_of(read)});
    return;
  }

  const Variable terms = c.operand_like(x, read.shape);
  if (kind == kSelectGrad) {
    c.define("index_select_grad", {x, terms, dim, ids});
    c.expect(index_select_grad(x.tensor, terms.tensor, dim, ids.tensor),
             scattered_sum(c, x, read, terms.model));
    return;
  }
  const std::int64_t alpha = x.dtype() == DType::bool_ ? 1 : c.random.between(1, 2);
  const Expected sums = accumulated(c, x, lookup, terms.model, static_cast<double>(alpha));
  if (kind == kAdd) {
    const Variable dout = c.operand_like(x, x.shape());
    c.define("index_add_grad", {x, dout, dim, ids, terms});
    const auto grads = index_add_grad(x.tensor, dout.tensor, dim, ids.tensor, terms.tensor);
    c.check(grads.first, {dout.model});
    c.check(grads.second, {lookup.of(dout.model)});
    c.state("index_add_", {x, dim, ids, terms, alpha});
    index_add_(x.tensor, dim, ids.tensor, terms.tensor, alpha);
  } else {
    c.state("sparse_add_", {x, call_text("SelectedRows", {ids, terms, size}), alpha});
    sparse_add_(x.tensor, DistSelectedRows(ids.tensor, terms.tensor, size), alpha);
  }
  c.expect_written(x, sums);
}

void nonzero_step(Case& c) {
  const Variable x = c.operand({.least_dims = 1});
  const std::vector<Positions> indices = nonzero_indices(x.model);
  std::vector<Number> rows;
  for (std::size_t i = 0; i < indices[0].size(); ++i) {
    for (const Positions& list : indices) rows.emplace_back(list[i]);
  }
  c.define("nonzero", {x});
  c.expect(nonzero(x.tensor),
           {reference_from({std::ssize(indices[0]), x.ndim()}, DType::int64, rows)});
}

}  // namespace stridemesh::command::cases
