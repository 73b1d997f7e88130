// Gathers and scatters, as advanced indices. So only the elements that are named move.

#include <algorithm>

#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;
using Entries = AdvancedIndices<AnyTensor>;

void check_integers(A a, X index) {
  if (!is_integer(index.dtype()))
    fail<TypeError>(a.name, "indices must be integers, not ", index.dtype());
}

/// The index that names x[i, index[i, j, k], k] for dim 1.
Entries elements_along(A a, X x, int dim, X index) {
  check_integers(a, index);
  Entries entries;
  for (int d = 0; d < x.ndim(); ++d) {
    if (index.ndim() != x.ndim() || (d != dim && index.size(d) > x.size(d))) {
      fail<ValueError>(a.name, "an index of shape ", index.shape(), " does not fit in shape ",
                       x.shape(), " outside dim ", dim);
    }
    entries.emplace_back(d == dim ? index : index.type().positions(index, d));
  }
  return entries;
}

AnyTensor gathered_along(X given, A a) {
  const AnyTensor x = with_dim(given);
  const int dim = dim_of(x, a);
  AnyTensor index = with_dim(a.tensor("index"));
  check_integers(a, index);
  if (index.numel() == 0) return reshape(narrow(x, 0, 0, 0), index.shape());
  // The result is sharded like the index, so that takes x's shards of the other dims.
  for (int d = 0; d < x.ndim() && index.ndim() == x.ndim(); ++d) {
    if (d == dim || !x.type().is_sharded(x, d) || index.type().is_sharded(index, d)) continue;
    if (index.size(d) == x.size(d))
      index = to(index, DType::int64) + zeros_like(x.type().positions(x, d));
  }
  const AnyTensor result = index_get(x, elements_along(a, x, dim, index));
  return a.tensor("index").ndim() == 0 ? select(result, 0, 0) : result;
}

AnyTensor taken_along(X x, A a) {
  X index = a.tensor("indices");
  if (!a.has("dim")) return take(x, flatten(with_dim(index)));
  const int dim = wrap_dim(a.name, a.integer("dim"), x.ndim());
  if (index.ndim() != x.ndim()) {
    fail<ValueError>(a.name, "the indices have ", index.ndim(), " dims, but x has ", x.ndim());
  }
  const auto beside_other = [&](X own, X other) {
    Dims shape = own.shape();
    for (int d = 0; d < own.ndim(); ++d) {
      if (d != dim && shape[d] == 1) shape[d] = other.size(d);
    }
    return expand(own, shape);
  };
  const AnyTensor ids = beside_other(index, x);
  const AnyTensor table = beside_other(x, index);
  for (int d = 0; d < x.ndim(); ++d) {
    if (d == dim || ids.size(d) == table.size(d)) continue;
    fail<ValueError>(a.name, "the shapes ", x.shape(), " and ", index.shape(), " do not broadcast");
  }
  return gather(table, dim, ids);
}

AnyTensor scatter_into(X x, A a, bool adds) {
  const AnyTensor index = with_dim(a.tensor("index"));
  const int dim = dim_of(x, a);
  if (index.numel() == 0) return x;
  const Entries entries = elements_along(a, with_dim(x), dim, index);
  OpArg values = a["src"];
  values.for_each_tensor([&](AnyTensor& source) {
    source = with_dim(source);
    for (int d = 0; d < index.ndim(); ++d) {
      if (source.ndim() != index.ndim() || source.size(d) < index.size(d)) {
        fail<ValueError>(a.name, "an index of shape ", index.shape(),
                         " does not fit in src of shape ", a.tensor("src").shape());
      }
      source = narrow(source, d, 0, index.size(d));
    }
  });
  index_put_(with_dim(x), entries, values, adds);
  return x;
}

AnyTensor put_elements(X x, A a) { return scatter_into(x, a, a.has("reduce")); }
AnyTensor add_elements(X x, A a) { return scatter_into(x, a, true); }

/// index_copy_ and index_fill_.
AnyTensor put_slices(X x, A a) {
  const AnyTensor index = with_dim(a.tensor("index"));
  check_integers(a, index);
  if (index.ndim() > 1) {
    fail<ValueError>(a.name, "the index must have one dim, but its shape is ", index.shape());
  }
  const int dim = dim_of(x, a);
  Dims shape = with_dim(x).shape();
  shape[dim] = index.numel();
  if (a.op.params[3].type == ArgType::operand) shape = {1};
  if (const auto* source = a[3].get_if<AnyTensor>(); source && with_dim(*source).shape() != shape) {
    fail<ValueError>(a.name, "`", a.op.params[3].name, "` has shape ", source->shape(), ", not ",
                     shape);
  }
  Entries entries(dim, Slice());
  entries.emplace_back(index);
  index_put_(with_dim(x), entries, a[3]);
  return x;
}

AnyTensor add_slices(X x, A a) {
  AnyTensor result = clone(x);
  index_add_(with_dim(result), a.integer("dim"), a.tensor("index"), with_dim(a.tensor("source")),
             a.number("alpha"));
  return result;
}

AnyTensor selected_by_mask(X x, A a) {
  X mask = a.tensor("mask");
  if (mask.dtype() != DType::bool_)
    fail<TypeError>(a.name, "the mask must be bool, not ", mask.dtype());
  Dims shape = with_dim(x).shape();
  if (!broadcast_with(shape, mask.shape())) {
    fail<ValueError>(a.name, "the shapes ", x.shape(), " and ", mask.shape(), " do not broadcast");
  }
  const AnyTensor all = expand(x, shape);
  return index_get(all, {placed_like(a.name, all, expand(mask, shape))});
}

AnyTensor one_hot_rows(X x, A a) {
  Int count = a.integer("num_classes");
  if (count < -1) fail<ValueError>(a.name, "num_classes must be -1 or more, not ", count);
  check_ids(a, x, count == -1 ? INT64_MAX : count);
  if (count == -1) count = integer_in(a, amax(x)) + 1;
  const Device device = x.is_distributed() ? Device::cpu() : x.device();
  return to(unsqueeze(x, -1) == arange(count, DType::int64, device), DType::int64);
}

/// x itself, whose gradient is multiplied by `factor`, and is 0 where that is.
const OpDef& scale_gradient = define_builtin({
    .name = "_scale_gradient",
    .params = {{"x"}, {"factor"}},
    .composite = [](A args) -> OpResults { return {args.tensor(0)}; },
    .gradients = {{"x", [](X g, const GradientArgs& a) { return where(a[1] == 0, 0, g * a[1]); },
                   Names{"factor"}}},
});

AnyTensor embedded(X weight, A a) {
  X ids = a.tensor("ids");
  const auto for_rows = [&](AnyTensor values) {
    for (int d = 1; d < weight.ndim(); ++d) values = unsqueeze(values, -1);
    return values;
  };
  const Int height = weight.size(0);
  const Int padding =
      a.has("padding_idx") ? wrap_index(a.name, a.integer("padding_idx"), 0, height) : -1;
  if (a.has("max_norm")) {
    const GradMode off(false);
    const AnyTensor rows = embedding(weight, ids);
    const AnyTensor sizes = for_rows(norm(flatten(rows, ids.ndim()), a.real("norm_type"), -1));
    const double most = a.real("max_norm");
    index_put_(weight, {ids}, where(sizes > most, rows * (most / (sizes + 1e-7)), rows));
  }
  AnyTensor rows = embedding(weight, ids, a.flag("sparse"));
  if (!rows.requires_grad() || (padding < 0 && !a.flag("scale_grad_by_freq"))) return rows;
  const DType dtype = real_dtype_of(accumulator_of(weight.dtype()));
  AnyTensor factor =
      to(remainder(to(ids, DType::int64), std::max<Int>(height, 1)) != padding, dtype);
  if (!weight.is_distributed()) factor = AnyTensor(to(factor.as<DenseTensor>(), weight.device()));
  if (a.flag("scale_grad_by_freq")) {
    const AnyTensor counts = zeros_like(flatten(weight.type().positions(weight, 0)));
    factor = factor / embedding(index_put_(counts, {ids}, 1, true), ids);
  }
  return run_as(a.name, scale_gradient, rows, for_rows(factor));
}

// clang-format off
constexpr auto kGatherRows = std::to_array<Row>({
    {"x.gather.index(dim:integer, index:ids)", R"(
With `dim` and `index`, picks elements along a dim as `torch.gather` does: for dim 1, the result
at `[i, j, k]` is `x[i, index[i, j, k], k]`. Without them, joins the shards of a `DistTensor`.
dim: The dim that the indices refer to.
index: Integers with as many dims as `x`, and no larger than it outside `dim`.
Returns: A tensor of the shape of `index`. Without an index, a `DenseTensor` with the whole
  value on every rank of the mesh, and None on other ranks.
Communicates: Each rank receives the named elements that it lacks, or without an index all
  that it lacks. All ranks of the mesh call it.
IndexError: `dim` or an index is out of range.
ValueError: The shape of `index` does not fit.
>>> sm.gather([[1, 2], [3, 4]], 1, [[1], [0]]).tolist()
[[2], [3]]
>>> sm.arange(4, mesh, 'S0').gather().tolist()
[0, 1, 2, 3])",
     copied, gathered_along,
     "(3,4) 1 4(3,2); (4,3) 0 4(5,2)"},
    {"x.take_along_dim(indices:ids, dim:integer=None)", R"(
Picks elements along a dim, as `gather()` does, but broadcasts the other dims.
indices: Integers with as many dims as `x`, such as the result of `argsort()`.
dim: The dim that the indices refer to. With None they index the flattened `x`.
Like: index_select
Returns: The picked elements, in the broadcast shape with the length of `indices` in `dim`.
ValueError: The shapes do not broadcast.
>>> sm.take_along_dim([[1, 2], [3, 4]], [[1, 0]], 1).tolist()
[[2, 1], [4, 3]])",
     copied, taken_along,
     "(2,4) 4(1,3) 1"},
    {"x.take(index:ids)", R"(
Returns the elements at some places of the flattened tensor.
index: Integers in any shape, which count the elements of `x` in row-major order.
Returns: A tensor of the shape of `index`.
Communicates: Each rank receives the named elements that it lacks.
IndexError: An index is out of range.
>>> sm.take([[1, 2], [3, 4]], [3, 0]).tolist()
[4, 1])",
     copied,
     [](X x, A a) { return embedding(flatten(with_dim(x)), a.tensor(1)); }, "(2,3) 6(2,2)"},
    {"x.masked_select(mask:ids)", R"(
Returns the elements at which a mask is true, in row-major order.
mask: A tensor of bool. It and `x` broadcast against each other.
Returns: A vector, whose shards may be uneven.
Communicates: As `x[mask]`. All ranks of the context call it, since its shape depends on the
  data.
TypeError: The mask is not of bool.
ValueError: The shapes do not broadcast.
>>> sm.masked_select([[1, 2], [3, 4]], [False, True]).tolist()
[2, 4])",
     copied, selected_by_mask,
     "(2,4) ?(4)"},
    {"x.scatter_(dim:integer, index:ids, src:operand, reduce:add=None)", R"(
Writes elements to the places that an index names along a dim: for dim 1,
`x[i, index[i, j, k], k] = src[i, j, k]`. The last of equal indices wins.
x: The tensor to scatter into.
dim: The dim that the indices refer to.
index: Integers with as many dims as `x`, and no larger than it outside `dim`.
src: A tensor at least as large as `index` in every dim, or a number.
reduce: With 'add', the values are added and none is lost.
Communicates: The values go to the ranks that hold their places.
IndexError: `dim` or an index is out of range.
ValueError: The shape of `index` does not fit `x` or `src`.
>>> sm.scatter_(sm.zeros((2, 2)), 1, [[1], [0]], 7).tolist()
[[0.0, 7.0], [7.0, 0.0]])",
     copied, put_elements, "(2,4) 1 r(2,2) (2,2)"},
    {"x.scatter(dim:integer, index:ids, src:operand, reduce:add=None)", R"(
Returns a copy of `x` into which `scatter_()` has written.
Like: scatter_
Returns: A tensor of the shape of `x`, sharded like it.
>>> sm.scatter(sm.zeros((2, 2)), 1, [[1], [0]], 7).tolist()
[[0.0, 7.0], [7.0, 0.0]])",
     copied, [](X x, A a) { return put_elements(clone(x), a); }, "(4,2) 0 4(2,2) 7"},
    {"x.scatter_add_(dim:integer, index:ids, src)", R"(
Adds elements to the places that an index names along a dim: for dim 1,
`x[i, index[i, j, k], k] += src[i, j, k]`.
src: A tensor at least as large as `index` in every dim.
Like: scatter_
>>> sm.scatter_add_(sm.zeros(3), 0, [2, 2], sm.ones(2)).tolist()
[0.0, 0.0, 2.0])",
     copied,
     add_elements, "(2,3) 1 3(2,4) (2,4)"},
    {"x.scatter_add(dim:integer, index:ids, src)", R"(
Returns a copy of `x` to which `scatter_add_()` has added.
Like: scatter_add_
Returns: A tensor of the shape of `x`, sharded like it.
>>> sm.scatter_add(sm.zeros(3), 0, [2, 2], sm.ones(2)).tolist()
[0.0, 0.0, 2.0])",
     copied,
     [](X x, A a) { return add_elements(clone(x), a); }, "(3) 0 3(5) (5)"},
    {"x.index_copy_(dim:integer, index:ids, source)", R"(
Writes each slice of `source` to the slice of `x` that a vector of indices names.
x: The tensor whose slices are replaced.
Like: index_add_
>>> sm.index_copy_(sm.zeros(3), 0, [2, 0], [5, 6]).tolist()
[6.0, 0.0, 5.0])",
     copied,
     put_slices, "(2,4) 1 r(2) (2,2)"},
    {"x.index_copy(dim:integer, index:ids, source)", R"(
Returns a copy of `x` into which `index_copy_()` has written.
Like: index_copy_
Returns: A tensor of the shape of `x`, sharded like it.
ValueError: `source` has another shape.
>>> sm.index_copy(sm.zeros(3), 0, [2, 0], [5, 6]).tolist()
[6.0, 0.0, 5.0])",
     copied,
     [](X x, A a) { return put_slices(clone(x), a); }, "(4) 0 r(2) (2)"},
    {"x.index_fill_(dim:integer, index:ids, value:operand)", R"(
Fills the slices of a dim that a vector of indices names.
x: The tensor whose slices are filled.
index: A vector of integers.
value: A number, or a tensor with no dims.
Like: index_add_
ValueError: `index` has more than one dim, or `value` more than one element.
>>> sm.index_fill_(sm.zeros((2, 3)), 1, [0, 2], 7).tolist()
[[7.0, 0.0, 7.0], [7.0, 0.0, 7.0]])",
     copied, put_slices, "(2,4) 1 4(2) 7"},
    {"x.index_fill(dim:integer, index:ids, value:operand)", R"(
Returns a copy of `x` in which `index_fill_()` has filled some slices.
Like: index_fill_
Returns: A tensor of the shape of `x`, sharded like it.
>>> sm.index_fill(sm.zeros((2, 3)), 1, [0, 2], 7).tolist()
[[7.0, 0.0, 7.0], [7.0, 0.0, 7.0]])",
     copied,
     [](X x, A a) { return put_slices(clone(x), a); }, "(4) 0 r(2) ()"},
    {"x.index_add(dim:integer, index:ids, source, alpha:number=1)", R"(
Returns a copy of `x` to which `index_add_()` has added.
x: The tensor to add to.
Like: index_add_
Returns: A tensor of the shape of `x`, sharded like it.
ValueError: `source` has another shape.
>>> sm.index_add(sm.zeros(3), 0, [2, 2], sm.ones(2)).tolist()
[0.0, 0.0, 2.0])",
     copied, add_slices, "(3) 0 3(4) (4) 2"},
    {"x.index_put(indices:indices, values:operand, accumulate:flag=False)", R"(
Returns a copy of `x` into which `index_put_()` has written.
x: The input tensor.
Like: index_put_
Returns: A tensor of the shape of `x`, sharded like it.
ValueError: The values do not fit the selection.
>>> sm.index_put(sm.zeros(3), ([0, 2],), 7).tolist()
[7.0, 0.0, 7.0])",
     copied,
     [](X x, A a) { return index_put_(clone(x), a.indices(1), a[2], a.flag(3)); },
     "(3) 3(4) (4) True"},
    {"one_hot(x, num_classes:integer=-1)", R"(
Encodes classes as rows that are 1 at the class and 0 elsewhere.
x: Integer classes in any shape.
num_classes: The length of a row. -1 means one more than the largest class, which waits for
  a GPU.
Returns: A tensor of int64 with a new last dim.
Communicates: The ranks agree that the classes are in range, and with -1 on the largest.
IndexError: A class is negative or too large.
TypeError: The classes are not integers.
>>> sm.one_hot([2, 0], 3).numpy()
array([[0, 0, 1],
       [1, 0, 0]]))",
     copied, one_hot_rows, "4(2,3) 5; 3(4)"},
    {"embedding.padding_idx(weight, ids:ids, sparse:flag=False, padding_idx:integer=None,"
     " max_norm:real=None, norm_type:real=2, scale_grad_by_freq:flag=False)", R"(
padding_idx: A row that gets no gradient.
max_norm: Rows that are read are first shrunk in place, so that their norm is at most this.
norm_type: The order of that norm.
scale_grad_by_freq: Whether a row's gradient is divided by how often the row is read.)",
     viewed,
     embedded, "(5,2) 4(6) False 4"},
});
// clang-format on

[[maybe_unused]] const bool has_gather = define_rows(kGatherRows);

}  // namespace
}  // namespace stridemesh::detail::derived
