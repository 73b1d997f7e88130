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
    {"x.chunk(chunks:integer, dim:integer=0) -> list",
     "At most this many views along `dim`, of one size but for the last.", viewed, chunks_of,
     "(2,5) 3 1"},
    {"x.movedim(source:dims, destination:dims)", "A view with these dims in new places.", viewed,
     with_moved_dims, "(2,1,3) [0,2] [1,0]"},
    {"x.unflatten(dim:integer, sizes:dims)", "view() that divides one dim into several.", viewed,
     unflattened, "(1,6) 1 [2,-1]"},
    {"x.t()", "The transpose of a matrix, as a view.", viewed,
     [](X x, A a) {
       if (x.ndim() > 2) fail<ValueError>(a.name, "a tensor of shape ", x.shape(), " is no matrix");
       return transpose(x);
     }, "(2,3)"},
    {"x.broadcast_to(shape:dims)", "expand(x, shape)", viewed,
     [](X x, A a) { return expand(x, a.dims(1)); }, "(3) [2,3]"},
    {"x.expand_as(other)", "expand(x, other.shape)", viewed,
     [](X x, A a) { return expand(x, a.tensor(1).shape()); }, "(3) 2(2,3)"},
    {"x.view_as(other)", "view(x, other.shape)", viewed,
     [](X x, A a) { return view(x, a.tensor(1).shape()); }, "(6) 2(2,3)"},
    {"x.reshape_as(other)", "reshape(x, other.shape)", viewed,
     [](X x, A a) { return reshape(x, a.tensor(1).shape()); }, "(3,2) 2(2,3)"},
    {"meshgrid(tensors:tensors, indexing:ij|xy=ij) -> list",
     "Views that repeat each vector along the dims of the others. 'xy' swaps the first two dims.",
     viewed, grids_of, "(2)&(3) xy"},
    {"x.tril(diagonal:integer=0)", "x with zeros above this diagonal of its last two dims.", copied,
     [](X x, A a) { return triangle(x, a, false); }, "(3,3) -1"},
    {"x.triu(diagonal:integer=0)", "x with zeros below this diagonal of its last two dims.", copied,
     [](X x, A a) { return triangle(x, a, true); }, "(2,4) 1"},
    {"x.diag_embed(offset:integer=0, dim1:integer=-2, dim2:integer=-1)",
     "Matrices of zeros that have the rows of x as diagonals.", copied, on_diagonals,
     "(2,2) 1 0 2"},
    {"x.diag(diagonal:integer=0)", "The matrix with this diagonal, or the diagonal of a matrix.",
     copied,
     [](X x, A a) {
       if (x.ndim() == 1) return diag_embed(x, a.integer(1));
       if (x.ndim() != 2) fail<ValueError>(a.name, "x of shape ", x.shape(), " is no matrix");
       return diagonal(x, a.integer(1));
     }, "(3) -1; (3,3)"},
    {"x.roll(shifts:dims, dims:dims=None)",
     "Shifts elements around the ends of these dims, or of the flattened x.", copied, rolled,
     "(2,4) [1,-1] [0,1]; (3,2) 1"},
    {"pad(x, pad:dims, mode:constant|reflect|replicate|circular=constant, value:number=None)",
     "Adds margins. `pad` has the widths before and after the last dim, and then those of the\n"
     "dims before it. A negative width crops.", copied, padded,
     "(2,3) [1,-1,0,2] constant 7; (1,4) [2,1] reflect; (1,3) [2,1] replicate;"
     " (1,4) [1,2] circular"},
    {"x.tile(dims:dims)", "Repeats x this often along each of its last dims.", copied, tiled,
     "(2,3) [2]"},
    {"x.repeat(repeats:dims)", "tile() with a count for every dim.", copied,
     [](X x, A a) {
       if (a.dims(1).ndim() >= x.ndim()) return tiled(x, a);
       fail<ValueError>(a.name, "the repeats ", a.dims(1), " are too few for shape ", x.shape());
     }, "(3) [2,2]"},
    {"x.repeat_interleave(repeats:operand, dim:integer=None, output_size:integer=None)",
     "Repeats each slice of `dim`, or each element: all equally often, or by a vector of counts.",
     copied, interleaved, "(2,3) 2 1; (4) 3(4)"},
    {"hstack(tensors:tensors)", "cat() along dim 1, or of vectors along dim 0.", copied,
     [](X, A a) { return stacked(a, 1); }, "(2,1)&(2,2)"},
    {"vstack(tensors:tensors)", "cat() along dim 0, where a vector is a row.", copied,
     [](X, A a) { return stacked(a, 2); }, "(2)&(2,2)"},
});
// clang-format on

[[maybe_unused]] const bool has_shapes = define_rows(kShapeRows);

}  // namespace
}  // namespace stridemesh::detail::derived
