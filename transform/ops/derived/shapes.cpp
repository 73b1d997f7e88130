// Views and copies that rearrange elements. A copy is sharded along the same dims as its input.

#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

void check_not_negative(A a, const char* what, Int value) {
  if (value < 0) fail<ValueError>(a.name, what, " must not be negative, but it is ", value);
}

/// size + more, which must be a size.
Int grown(A a, Int size, Int more) {
  Int total = 0;
  if (__builtin_add_overflow(size, more, &total) || total < 0) {
    fail<ValueError>(a.name, "a dim of size ", size, " cannot change by ", more);
  }
  return total;
}

OpResults chunks_of(X x, A a) {
  const Int count = a.integer("chunks");
  if (count <= 0) fail<ValueError>(a.name, "chunks must be positive, but it is ", count);
  const Int size = x.size(a.integer("dim"));
  if (size == 0) return OpResults(count, x);
  const std::vector<AnyTensor> pieces = split(x, (size - 1) / count + 1, a.integer("dim"));
  return {pieces.begin(), pieces.end()};
}

AnyTensor with_moved_dims(X x, A a) {
  const Dims from = wrap_dims(a.name, a.dims(1), std::max(x.ndim(), 1));
  const Dims onto = wrap_dims(a.name, a.dims(2), std::max(x.ndim(), 1));
  if (from.size() != onto.size()) fail<ValueError>(a.name, "cannot move dims ", from, " to ", onto);
  Dims order;
  for (Int d = 0, next = 0; d < x.ndim(); ++d) {
    while (std::ranges::count(from, next) > 0) ++next;
    const auto* moved = std::ranges::find(onto, d);
    order.push_back(moved != onto.end() ? from[moved - onto.begin()] : next++);
  }
  return permute(x, order);
}

AnyTensor unflattened(X x, A a) {
  const int dim = wrap_dim(a.name, a.integer("dim"), x.ndim());
  const Dims sizes = infer_shape(a.name, {x.size(dim)}, a.dims("sizes"));
  check_ndim(a.name, x.ndim() + sizes.size() - 1);
  Dims shape = x.shape();
  shape.erase_at(dim);
  shape.insert(shape.begin() + dim, sizes.begin(), sizes.end());
  return view(x, shape);
}

OpResults grids_of(X /*first*/, A a) {
  const std::vector<AnyTensor>& axes = a.tensors(0);
  check_ndim(a.name, axes.size());
  Dims shape;
  for (X axis : axes) {
    if (axis.ndim() > 1)
      fail<ValueError>(a.name, "a tensor of shape ", axis.shape(), " is no vector");
    shape.push_back(axis.numel());
  }
  OpResults grids;
  for (X axis : axes) {
    AnyTensor grid = with_dim(beside(a.name, leader_of(a), axis));
    while (grid.ndim() + grids.size() < axes.size()) grid = unsqueeze(grid, -1);
    grid = expand(grid, shape);
    const bool swaps = static_cast<GridOrder>(a.integer(1)) == GridOrder::xy && shape.size() > 1;
    grids.push_back(swaps ? transpose(grid, 0, 1) : grid);
  }
  return grids;
}

AnyTensor triangle(X x, A a, bool is_upper) {
  if (x.ndim() < 2) fail<ValueError>(a.name, "a tensor of shape ", x.shape(), " holds no matrix");
  const Int offset = std::clamp(a.integer("diagonal"), -x.size(-2) - 1, x.size(-1) + 1);
  const AnyTensor edge = x.type().positions(x, x.ndim() - 2) + offset;
  const AnyTensor columns = x.type().positions(x, x.ndim() - 1);
  return where(is_upper ? columns >= edge : columns <= edge, x, false);
}

AnyTensor on_diagonals(X x, A a) {
  const Int offset = a.integer("offset");
  const AnyTensor columns = unsqueeze(x, -1);
  Dims shape = columns.shape();
  shape.back() = shape[shape.ndim() - 2] =
      grown(a, x.size(-1), std::abs(std::max(offset, -INT64_MAX)));
  const AnyTensor result = full_as(a, columns, shape, 0, x.dtype());
  copy_(diagonal(result, offset, -2, -1), x);
  return movedim(result, {-2, -1}, {a.integer("dim1"), a.integer("dim2")});
}

AnyTensor rolled_along(A a, X x, int dim, Int shift) {
  const Int size = x.size(dim);
  if (size == 0 || shift % size == 0) return x;
  shift = (shift % size + size) % size;
  AnyTensor result = x.type().empty_as(a.name, x, x.shape(), x.dtype());
  copy_(narrow(result, dim, shift, size - shift), narrow(x, dim, 0, size - shift));
  copy_(narrow(result, dim, 0, shift), narrow(x, dim, size - shift, shift));
  return result;
}

AnyTensor rolled(X x, A a) {
  const Dims shifts = a.dims("shifts");
  const Dims dims = a.dims("dims");
  if (shifts.size() != std::max<std::size_t>(dims.size(), 1)) {
    fail<ValueError>(a.name, "the shifts ", shifts, " do not match the dims ", dims);
  }
  if (dims.empty()) {
    return placed_like(a.name, x,
                       reshape(rolled_along(a, flatten(with_dim(x)), 0, shifts[0]), x.shape()));
  }
  AnyTensor result = x;
  for (int k = 0; k < dims.ndim(); ++k) {
    result = rolled_along(a, result, wrap_dim(a.name, dims[k], x.ndim()), shifts[k]);
  }
  return result;
}

/// x without the elements that negative widths remove.
AnyTensor cropped(X x, int dim, Int before, Int after) {
  before = std::min<Int>(before, 0);
  return narrow(x, dim, -before, x.size(dim) + before + std::min<Int>(after, 0));
}

/// Fills the margins of `dim` from the elements that lie between them.
AnyTensor padded_along(A a, X x, int dim, Int before, Int after) {
  const auto mode = static_cast<PadMode>(a.integer("mode"));
  const Int size = x.size(dim);
  const Int most = mode == PadMode::reflect    ? size - 1
                   : mode == PadMode::circular ? size
                                               : INT64_MAX;
  if (size == 0 || std::max(before, after) > most) {
    fail<ValueError>(a.name, "widths of ", before, " and ", after, " are too much for dim ", dim,
                     " of size ", size);
  }
  Dims shape = x.shape();
  shape[dim] = grown(a, grown(a, size, before), after);
  AnyTensor result = x.type().empty_as(a.name, x, shape, x.dtype());
  copy_(narrow(result, dim, before, size), x);
  for (const bool is_before : {true, false}) {
    const Int width = is_before ? before : after;
    if (width == 0) continue;
    const Int count = mode == PadMode::replicate ? 1 : width;
    const Int skipped = mode == PadMode::reflect ? 1 : 0;
    const bool reads_start = is_before != (mode == PadMode::circular);
    const AnyTensor edge = narrow(x, dim, reads_start ? skipped : size - skipped - count, count);
    copy_(narrow(result, dim, is_before ? 0 : before + size, width),
          mode == PadMode::reflect ? flip(edge, {dim}) : edge);
  }
  return result;
}

AnyTensor padded(X x, A a) {
  const Dims widths = a.dims("pad");
  const auto mode = static_cast<PadMode>(a.integer("mode"));
  if (widths.ndim() % 2 != 0 || widths.ndim() > 2 * x.ndim()) {
    fail<ValueError>(a.name, "the widths ", widths, " are not pairs for the last dims of ",
                     x.shape());
  }
  const Scalar value = a.has("value") ? a.number("value") : Scalar(0);
  if (mode != PadMode::constant && value.to<double>() != 0) {
    fail<ValueError>(a.name, "only the mode 'constant' takes a value, such as ", value);
  }
  AnyTensor kept = x;
  Dims shape = x.shape();
  for (int k = 0, dim = x.ndim() - 1; k < widths.ndim(); k += 2, --dim) {
    const Int before = widths[k];
    const Int after = widths[k + 1];
    const bool crops_first = mode == PadMode::constant || mode == PadMode::circular;
    shape[dim] = grown(a, grown(a, shape[dim], std::max(before, after)), std::min(before, after));
    if (crops_first) kept = cropped(kept, dim, before, after);
    if (mode == PadMode::constant) continue;
    kept = padded_along(a, kept, dim, std::max<Int>(before, 0), std::max<Int>(after, 0));
    if (!crops_first) kept = cropped(kept, dim, before, after);
  }
  if (mode != PadMode::constant) return kept;
  AnyTensor result = full_as(a, x, shape, value, x.dtype());
  AnyTensor inside = result;
  for (int k = 0, dim = x.ndim() - 1; k < widths.ndim(); k += 2, --dim) {
    inside = narrow(inside, dim, std::max<Int>(widths[k], 0), kept.size(dim));
  }
  copy_(inside, kept);
  return result;
}

/// Repeats all of `dim`, or with `each` every element of it. Each rank repeats its own.
AnyTensor repeated_along(A a, X x, int dim, Int count, bool each) {
  check_not_negative(a, "a number of repeats", count);
  if (count == 1) return x;
  const int added = each ? dim + 1 : dim;
  const AnyTensor one = unsqueeze(x, added);
  Dims shape = one.shape();
  shape[added] = count;
  return flatten(clone(expand(one, shape)), dim, dim + 1);
}

AnyTensor tiled(X x, A a) {
  const Dims counts = a.dims(1);
  AnyTensor result = x;
  while (result.ndim() < counts.ndim()) result = unsqueeze(result, 0);
  for (int k = 0; k < counts.ndim(); ++k) {
    result = repeated_along(a, result, result.ndim() - counts.ndim() + k, counts[k], false);
  }
  return result;
}

AnyTensor interleaved(X given, A a) {
  const AnyTensor x = a.has("dim") ? given : flatten(with_dim(given));
  const int dim = a.has("dim") ? wrap_dim(a.name, a.integer("dim"), x.ndim()) : 0;
  const auto* list = a[1].get_if<AnyTensor>();
  const DType dtype = list != nullptr ? list->dtype() : a.number(1).dtype();
  if (!is_integer(dtype)) fail<TypeError>(a.name, "the repeats must be integers, not ", dtype);
  if (list == nullptr) {
    AnyTensor result = repeated_along(a, x, dim, a.integer(1), true);
    if (!a.has("output_size") || a.integer("output_size") == result.size(dim)) return result;
    fail<ValueError>(a.name, "the repeats do not add up to output_size ", a.integer("output_size"));
  }
  if (!broadcasts_to(list->shape(), {x.size(dim)})) {
    fail<ValueError>(a.name, "repeats of shape ", list->shape(), " do not fit a dim of size ",
                     x.size(dim));
  }
  refuse_any(a, *list < 0, "a number of repeats is negative");
  const AnyTensor counts = expand(*list, {x.size(dim)});
  const AnyTensor total = settled(a.name, sum(counts));
  const Int size = a.has("output_size") ? a.integer("output_size") : integer_in(a, total);
  refuse_any(a, total != size, concat("the repeats do not add up to output_size ", size));
  const AnyTensor places = full_as(a, flatten(x.type().positions(x, dim)), {size}, 0, DType::int64);
  const AnyTensor ids =
      searchsorted(cumsum(counts, 0), places.type().positions(places, 0), false, true);
  return index_select(x, dim, ids);
}

AnyTensor stacked(A a, int ndim) {
  std::vector<AnyTensor> parts = a.tensors(0);
  for (AnyTensor& part : parts) {
    while (part.ndim() < ndim) part = unsqueeze(part, 0);
  }
  return cat(parts, ndim == 1 && parts[0].ndim() > 1 ? 1 : 0);
}

// clang-format off
constexpr auto kShapeRows = std::to_array<Row>({
    {"x.chunk(chunks:integer, dim:integer=0) -> list", R"(
Divides a dim into pieces of one size, of which the last may be shorter.
chunks: The largest number of pieces.
dim: The dim to divide.
Returns: A tuple of tensors, which may have fewer than `chunks`.
Aliases: Each result is a view of `x`.
Communicates: Nothing.
ValueError: `chunks` is not positive.
>>> [piece.tolist() for piece in sm.chunk(sm.arange(5), 3)]
[[0, 1], [2, 3], [4]])",
     viewed, chunks_of,
     "(2,5) 3 1"},
    {"x.movedim(source:dims, destination:dims)", R"(
Returns a view in which some dims have new places, and the others keep their order.
source: The dim or dims to move.
destination: Their places in the result.
Returns: A tensor whose dims keep their sharding.
Aliases: The result is a view of `x`.
Communicates: Nothing.
IndexError: A dim is out of range.
ValueError: The two lists differ in length, or one repeats a dim.
>>> sm.movedim(sm.zeros((2, 3, 4)), 0, -1).shape
(3, 4, 2))",
     viewed,
     with_moved_dims, "(2,1,3) [0,2] [1,0]"},
    {"x.unflatten(dim:integer, sizes:dims)", R"(
Divides one dim into several, as `view()` would.
dim: The dim to divide.
sizes: The sizes of the new dims. One may be -1.
Like: view
ValueError: The product of the sizes is not the size of `dim`.
>>> sm.unflatten(sm.zeros((2, 12)), 1, (3, -1)).shape
(2, 3, 4))",
     viewed,
     unflattened, "(1,6) 1 [2,-1]"},
    {"x.t()", R"(
Returns the transpose of a matrix, as a view.
x: A tensor of at most two dims.
Returns: A tensor whose dims keep their sharding.
Aliases: The result is a view of `x`.
Communicates: Nothing.
ValueError: `x` has more than two dims.
>>> sm.t([[1, 2, 3]]).tolist()
[[1], [2], [3]])",
     viewed,
     [](X x, A a) {
       if (x.ndim() > 2) fail<ValueError>(a.name, "a tensor of shape ", x.shape(), " is no matrix");
       return transpose(x);
     }, "(2,3)"},
    {"x.broadcast_to(shape:dims)", R"(
Returns `x` broadcast to a shape, as `expand()` does.
Like: expand
Aliases: The result is a view of `x`.
Communicates: Nothing.
>>> sm.broadcast_to([1, 2], (2, 2)).tolist()
[[1, 2], [1, 2]])",
     viewed,
     [](X x, A a) { return expand(x, a.dims(1)); }, "(3) [2,3]"},
    {"x.expand_as(other)", R"(
Returns `x` expanded to the shape of another tensor, as `expand()` does.
other: A tensor, of which only the shape counts.
Like: broadcast_to
ValueError: `x` does not broadcast to that shape.
>>> sm.expand_as([1, 2], sm.zeros((2, 2))).tolist()
[[1, 2], [1, 2]])",
     viewed,
     [](X x, A a) { return expand(x, a.tensor(1).shape()); }, "(3) 2(2,3)"},
    {"x.view_as(other)", R"(
Returns the same elements in the shape of another tensor, as `view()` does.
other: A tensor, of which only the shape counts.
Like: view
>>> sm.view_as(sm.arange(4), sm.zeros((2, 2))).tolist()
[[0, 1], [2, 3]])",
     viewed,
     [](X x, A a) { return view(x, a.tensor(1).shape()); }, "(6) 2(2,3)"},
    {"x.reshape_as(other)", R"(
Returns the same elements in the shape of another tensor, as `reshape()` does.
other: A tensor, of which only the shape counts.
Like: reshape
>>> sm.reshape_as(sm.arange(4), sm.zeros((2, 2))).tolist()
[[0, 1], [2, 3]])",
     viewed,
     [](X x, A a) { return reshape(x, a.tensor(1).shape()); }, "(3,2) 2(2,3)"},
    {"meshgrid(tensors:tensors, indexing:ij|xy=ij) -> list", R"(
Returns coordinate grids, which repeat each vector along the dims of the others.
tensors: The vectors, one by one or as a list.
indexing: With 'ij', vector i varies along dim i. 'xy' swaps the first two dims.
Returns: A tuple with a grid for each vector, all of one shape.
Aliases: Each grid is an expanded view of its vector.
Communicates: Nothing.
ValueError: A tensor has more than one dim.
>>> [grid.tolist() for grid in sm.meshgrid(sm.arange(2), sm.arange(3))]
[[[0, 0, 0], [1, 1, 1]], [[0, 1, 2], [0, 1, 2]]])",
     viewed, grids_of, "(2)&(3) xy"},
    {"x.tril(diagonal:integer=0)", R"(
Returns the lower triangle of matrices, with zeros above it.
x: Matrices in the last two dims.
diagonal: The last diagonal to keep: 0 is the main one, and positive ones lie above it.
Returns: A tensor of the shape of `x`, sharded like it.
Communicates: Nothing, unless `x` is Partial.
ValueError: `x` has fewer than two dims.
>>> sm.tril([[1, 2], [3, 4]]).numpy()
array([[1, 0],
       [3, 4]]))",
     copied,
     [](X x, A a) { return triangle(x, a, false); }, "(3,3) -1"},
    {"x.triu(diagonal:integer=0)", R"(
Returns the upper triangle of matrices, with zeros below it.
diagonal: The first diagonal to keep: 0 is the main one, and positive ones lie above it.
Like: tril
>>> sm.triu([[1, 2], [3, 4]]).numpy()
array([[1, 2],
       [0, 4]]))",
     copied,
     [](X x, A a) { return triangle(x, a, true); }, "(2,4) 1"},
    {"x.diag_embed(offset:integer=0, dim1:integer=-2, dim2:integer=-1)", R"(
Returns square matrices of zeros that have the rows of `x` as their diagonals.
offset: Which diagonal: 0 is the main one, and positive ones lie above it.
dim1: The dim of the result that counts the rows.
dim2: The dim of the result that counts the columns.
Returns: A tensor with one more dim than `x`.
Communicates: The elements that lie on another rank in the result.
>>> sm.diag_embed([1, 2], 1).numpy()
array([[0, 1, 0],
       [0, 0, 2],
       [0, 0, 0]]))",
     copied, on_diagonals,
     "(2,2) 1 0 2"},
    {"x.diag(diagonal:integer=0)", R"(
Returns the matrix that has a vector as its diagonal, or a copy of the diagonal of a matrix.
x: A vector or a matrix.
diagonal: Which diagonal: 0 is the main one, and positive ones lie above it.
Returns: A square matrix for a vector, and a vector for a matrix.
Communicates: As `diag_embed()` or `diagonal()`.
ValueError: `x` is neither a vector nor a matrix.
>>> sm.diag([1, 2]).tolist(), sm.diag([[1, 2], [3, 4]]).tolist()
([[1, 0], [0, 2]], [1, 4]))",
     copied,
     [](X x, A a) {
       if (x.ndim() == 1) return diag_embed(x, a.integer(1));
       if (x.ndim() != 2) fail<ValueError>(a.name, "x of shape ", x.shape(), " is no matrix");
       return diagonal(x, a.integer(1));
     }, "(3) -1; (3,3)"},
    {"x.roll(shifts:dims, dims:dims=None)", R"(
Shifts elements along some dims. Those that leave one end come back at the other.
shifts: How far to shift toward higher indices, for each of the dims.
dims: The dim or dims to shift along. With None, the flattened `x` is shifted.
Returns: A tensor of the shape of `x`, sharded along the same dims.
Communicates: Along a sharded dim, the elements that change ranks.
ValueError: There is not one shift for each dim.
>>> sm.roll([0, 1, 2, 3], 1).tolist()
[3, 0, 1, 2])",
     copied, rolled,
     "(2,4) [1,-1] [0,1]; (3,2) 1"},
    {"pad(x, pad:dims, mode:constant|reflect|replicate|circular=constant, value:number=None)", R"(
Adds margins to the last dims, or crops them.
pad: The widths before and after the last dim, then those of the dim before it, and so on. A
  negative width crops.
mode: What fills the margins: a 'constant', the mirror image ('reflect'), the edge
  ('replicate'), or the other end ('circular').
value: The constant, by default 0.
Returns: A tensor that is sharded along the same dims as `x`.
Communicates: Along a sharded dim, the elements that change ranks.
ValueError: The widths are not pairs for dims of `x`, or are too large for the mode.
>>> sm.pad([1, 2, 3], (2, 1), 'reflect').tolist()
[3, 2, 1, 2, 3, 2])",
     copied, padded,
     "(2,3) [1,-1,0,2] constant 7; (1,4) [2,1] reflect; (1,3) [2,1] replicate;"
     " (1,4) [1,2] circular"},
    {"x.tile(dims:dims)", R"(
Repeats the whole of a tensor along its last dims.
dims: The number of copies along each of the last dims. More numbers than dims add leading
  dims.
Returns: A tensor that is sharded along the same dims as `x`.
Communicates: Nothing, unless `x` is Partial.
ValueError: A number is negative.
>>> sm.tile([[1, 2], [3, 4]], (2,)).numpy()
array([[1, 2, 1, 2],
       [3, 4, 3, 4]]))",
     copied, tiled,
     "(2,3) [2]"},
    {"x.repeat(repeats:dims)", R"(
Repeats the whole of a tensor, as `tile()` does, but needs a number for every dim.
repeats: The number of copies along each dim, as a sequence or one by one.
Like: tile
ValueError: There are fewer numbers than dims, or one is negative.
>>> sm.repeat([1, 2], (2, 2)).numpy()
array([[1, 2, 1, 2],
       [1, 2, 1, 2]]))",
     copied,
     [](X x, A a) {
       if (a.dims(1).ndim() >= x.ndim()) return tiled(x, a);
       fail<ValueError>(a.name, "the repeats ", a.dims(1), " are too few for shape ", x.shape());
     }, "(3) [2,2]"},
    {"x.repeat_interleave(repeats:operand, dim:integer=None, output_size:integer=None)", R"(
Repeats each slice of a dim, so that its copies follow each other.
repeats: One number of copies for all slices, or a vector with a number for each.
dim: The dim whose slices are repeated. With None, they are the elements of the flattened
  `x`.
output_size: The sum of the repeats, if it is known. It spares reading that from a tensor.
Returns: A tensor whose `dim` is as long as the sum of the repeats.
Communicates: Nothing for a number. For a vector, its sums, and the slices as in
  `index_select()`.
ValueError: A number is negative, or the repeats do not fit the dim or `output_size`.
>>> sm.repeat_interleave([7, 8, 9], [2, 0, 1]).tolist()
[7, 7, 9])",
     copied, interleaved, "(2,3) 2 1; (4) 3(4)"},
    {"hstack(tensors:tensors)", R"(
Joins tensors along dim 1, or vectors along dim 0.
Like: cat
Returns: A tensor that is sharded like the largest input.
>>> sm.hstack([[[1], [2]], [[3], [4]]]).tolist()
[[1, 3], [2, 4]])",
     copied,
     [](X, A a) { return stacked(a, 1); }, "(2,1)&(2,2)"},
    {"vstack(tensors:tensors)", R"(
Joins tensors along dim 0, where a vector counts as one row.
Like: hstack
>>> sm.vstack([[1, 2], [3, 4]]).tolist()
[[1, 2], [3, 4]])",
     copied,
     [](X, A a) { return stacked(a, 2); }, "(2)&(2,2)"},
});
// clang-format on

[[maybe_unused]] const bool has_shapes = define_rows(kShapeRows);

}  // namespace
}  // namespace stridemesh::detail::derived
