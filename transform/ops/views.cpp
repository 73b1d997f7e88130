// The views as ops, for Python and the tests. A view runs no kernel and records nothing, so in C++
// each tensor type's own function is called directly.

#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>

namespace stridemesh::detail {
namespace {

enum class ViewKind : std::uint8_t { instant, may_wait, pieces };

struct ViewDef {
  const char* name;
  const char* doc;
  std::vector<OpParam> params;
  OpResults (*run)(const AnyTensor& x, const OpArgs& args);
  std::vector<OpArg> example;  ///< The arguments after x.
  ViewKind kind = ViewKind::instant;
  DenseTensor (*example_input)() = [] { return sample({4, 1, 6}); };
};

bool define_views(const std::vector<ViewDef>& views) {
  for (ViewDef own : views) {
    own.params.insert(own.params.begin(), {"x"});
    define_builtin({
        .name = own.name,
        .doc = own.doc,
        .params = own.params,
        .composite = [run = own.run](const OpArgs& args) { return run(args.tensor(0), args); },
        .samples =
            [example = own.example, input = own.example_input] {
              OpSamples samples{example};
              samples[0].insert(samples[0].begin(), input());
              return samples;
            },
        .traits = {.is_method = true,
                   .is_instant = own.kind != ViewKind::may_wait,
                   .only_moves_data = true,
                   .returns_list = own.kind == ViewKind::pieces},
    });
  }
  return true;
}

OpResults listed(std::vector<AnyTensor> pieces) {
  return {std::make_move_iterator(pieces.begin()), std::make_move_iterator(pieces.end())};
}

/// Without the copy that a list in braces would make.
OpResults one(AnyTensor x) {
  OpResults results;
  results.push_back(std::move(x));
  return results;
}

using X = const AnyTensor&;
using Args = const OpArgs&;
constexpr ArgType kInt = ArgType::integer;

[[maybe_unused]] const bool has_views = define_views({
    {"narrow",
     R"(
Returns a range of one dim, as a view.
dim: The dim to take the range of.
start: The first index. A negative one counts from the end.
length: The number of indices.
Returns: A tensor whose `dim` has the size `length`. Its elements stay on their ranks, so
  its shards may be uneven.
IndexError: `dim` or the range is out of bounds.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.narrow(x, 1, 1, 2).numpy()
array([[1., 2.],
       [4., 5.]]))",
     {{"dim", kInt}, {"start", kInt}, {"length", kInt}},
     [](X x, Args a) { return one(narrow(x, a.integer(1), a.integer(2), a.integer(3))); },
     {0, 1, 2}},
    {"select",
     R"(
Returns the slice at one index of a dim, as a view.
dim: The dim to remove.
index: The index in that dim. A negative one counts from the end.
Returns: A tensor without `dim`. If that dim is sharded, only the ranks that own `index`
  hold it.
IndexError: `dim` or `index` is out of range.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.select(x, 1, -1).numpy()
array([2., 5.])
>>> sm.arange(4, mesh, 'S0').select(0, 3).local() is None
True)",
     {{"dim", kInt}, {"index", kInt}},
     [](X x, Args a) { return one(select(x, a.integer(1), a.integer(2))); },
     {2, -2}},
    {"flip",
     R"(
Reverses the order of the elements along some dims. Unlike PyTorch's, it is a view.
dims: The dims to reverse, as a sequence or one by one.
Returns: A tensor of the same shape, with negative strides.
IndexError: A dim is out of range.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.flip(x, [1]).numpy()
array([[2., 1., 0.],
       [5., 4., 3.]])
>>> sm.arange(4, mesh, 'S0').flip(0).local().tolist()
[1, 0])",
     {{"dims", ArgType::dims}},
     [](X x, Args a) { return one(flip(x, a.dims(1))); },
     {Dims{0, 2}}},
    {"permute",
     R"(
Returns a view with the dims in another order.
dims: For each dim of the result, the dim of `x` that it is, as a sequence or one by one.
Returns: A tensor whose dims keep their sharding.
ValueError: `dims` does not name each dim once.
>>> x = np.zeros((2, 3, 4))
>>> sm.permute(x, (2, 0, 1)).shape
(4, 2, 3))",
     {{"dims", ArgType::dims}},
     [](X x, Args a) { return one(permute(x, a.dims(1))); },
     {Dims{2, 0, 1}}},
    {"transpose",
     R"(
Returns a view with two dims swapped.
dim0: One of the dims.
dim1: The other.
Returns: A tensor whose dims keep their sharding.
IndexError: A dim is out of range.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.transpose(x, 0, 1).numpy()
array([[0., 3.],
       [1., 4.],
       [2., 5.]]))",
     {{"dim0", kInt}, {"dim1", kInt}},
     [](X x, Args a) { return one(transpose(x, a.integer(1), a.integer(2))); },
     {0, -1}},
    {"diagonal",
     R"(
Returns the diagonal of two dims, as a view.
offset: Which diagonal: 0 is the main one, and positive ones lie above it.
dim1: The dim of the rows.
dim2: The dim of the columns.
Returns: A tensor without `dim1` and `dim2`, whose last dim is their diagonal.
Aliases: The result is a view of `x`. If one of the dims is block-cyclic or striped by a
  merge of dims, it is a read-only copy.
Communicates: Only to make such a copy.
IndexError: A dim is out of range.
ValueError: The two dims are the same.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.diagonal(x, 1).numpy()
array([1., 5.]))",
     {{"offset", kInt, 0}, {"dim1", kInt, 0}, {"dim2", kInt, 1}},
     [](X x, Args a) { return one(diagonal(x, a.integer(1), a.integer(2), a.integer(3))); },
     {1, 0, 2},
     ViewKind::may_wait},
    {"unfold",
     R"(
Returns sliding windows along a dim.
dim: The dim to slide along.
size: The length of a window.
step: The distance between the starts of two windows.
Returns: A tensor whose `dim` counts the windows, with a new last dim of `size`.
Aliases: The result is a view of `x` if `dim` lies on one rank, and otherwise a read-only
  copy.
Communicates: If `dim` is sharded, the elements by which a rank's windows reach into other
  shards.
ValueError: `size` is larger than the dim, or `step` is not positive.
>>> x = np.arange(5.0)
>>> sm.unfold(x, 0, 3, 2).numpy()
array([[0., 1., 2.],
       [2., 3., 4.]]))",
     {{"dim", kInt}, {"size", kInt}, {"step", kInt}},
     [](X x, Args a) { return one(unfold(x, a.integer(1), a.integer(2), a.integer(3))); },
     {2, 3, 1},
     ViewKind::may_wait},
    {"expand",
     R"(
Repeats dims of size 1 and adds leading dims, as a view. If it repeats an element, ops refuse to
write to it.
shape: The new shape, as a sequence or one by one. -1 keeps the size of a dim.
Returns: A tensor of that shape, with the stride 0 in the repeated dims.
ValueError: `x` does not broadcast to `shape`.
>>> x = np.arange(3.0)
>>> sm.expand(x, (2, -1)).numpy()
array([[0., 1., 2.],
       [0., 1., 2.]]))",
     {{"shape", ArgType::dims}},
     [](X x, Args a) { return one(expand(x, a.dims(1))); },
     {Dims{2, -1, 3, 6}}},
    {"squeeze",
     R"(
Returns a view without dims of size 1.
dim: The dim or dims to remove, by default all. Those of another size stay.
Returns: A tensor with the same elements.
>>> x = np.zeros((1, 3, 1))
>>> sm.squeeze(x, 0).shape
(3, 1))",
     {{"dim", ArgType::dims, kOptional}},
     [](X x, Args a) { return one(a.has(1) ? squeeze(x, a.dims(1)) : squeeze(x)); },
     {Dims{0, 1}}},
    {"unsqueeze",
     R"(
Returns a view with a new dim of size 1.
dim: The place of the new dim in the result.
Returns: A tensor with the same elements.
>>> x = np.zeros((2, 3))
>>> sm.unsqueeze(x, -1).shape
(2, 3, 1))",
     {{"dim", kInt}},
     [](X x, Args a) { return one(unsqueeze(x, a.integer(1))); },
     {1}},
    {"unbind",
     R"(
Returns all the slices of a dim, as `select()` gives them.
dim: The dim to remove.
Returns: A tuple with a tensor for each index of `dim`.
>>> x = np.arange(6.0).reshape(2, 3)
>>> [row.tolist() for row in sm.unbind(x)]
[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]])",
     {{"dim", kInt, 0}},
     [](X x, Args a) { return listed(unbind(x, a.integer(1))); },
     {0},
     ViewKind::pieces},
    {"split",
     R"(
Divides a dim into consecutive pieces.
sizes: The size of every piece, of which the last may be shorter, or a list of all their
  sizes.
dim: The dim to divide.
Returns: A tuple of tensors, whose elements stay on their ranks.
ValueError: The listed sizes do not add up to the size of the dim.
>>> [piece.tolist() for piece in sm.split(sm.arange(5), 2)]
[[0, 1], [2, 3], [4]])",
     {{"sizes", ArgType::integer}, {"dim", kInt, 0}},
     [](X x, Args a) { return listed(split(x, a.integer(1), a.integer(2))); },
     {4, 2},
     ViewKind::pieces},
    {"view",
     R"(
Returns the same elements in another shape, or the same bytes as another dtype.
shape: The new shape, as a sequence or one by one. One size may be -1. A dtype in its place
  reinterprets the bytes, and passes no gradient.
Returns: A tensor with the elements of `x` in row-major order.
Aliases: The result is a view of `x`. Where one rank would have a view but the shards allow
  none, it is a read-only copy.
Communicates: Only for such a copy, as when a shard boundary falls inside a row of the new
  shape.
ValueError: The number of elements differs, or the strides of `x` allow no view.
>>> x = np.arange(6.0)
>>> sm.view(x, (2, -1)).numpy()
array([[0., 1., 2.],
       [3., 4., 5.]]))",
     {{"shape", ArgType::dims}},
     [](X x, Args a) { return one(view(x, a.dims(1))); },
     {Dims{2, 2, 3, 2}},
     ViewKind::may_wait},
    {"reshape",
     R"(
Returns the same elements in another shape, and copies them only if it must.
shape: The new shape, as a sequence or one by one. One size may be -1.
Like: view
Aliases: The result is a view of `x` if there is one, and otherwise a copy. The copy is
  read-only if one rank alone would have had a view, so that no write is lost.
Communicates: Only where a shard boundary falls inside a row of the new shape.
ValueError: The number of elements differs.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.reshape(x, (3, -1)).numpy()
array([[0., 1.],
       [2., 3.],
       [4., 5.]]))",
     {{"shape", ArgType::dims}},
     [](X x, Args a) { return one(reshape(x, a.dims(1))); },
     {Dims{3, -1}},
     ViewKind::may_wait},
    {"flatten",
     R"(
Merges consecutive dims into one, as `reshape()` would.
start_dim: The first dim to merge.
end_dim: The last dim to merge.
Like: reshape
IndexError: A dim is out of range.
ValueError: `start_dim` comes after `end_dim`.
>>> x = np.zeros((2, 3, 4))
>>> sm.flatten(x, 1).shape
(2, 12))",
     {{"start_dim", kInt, 0}, {"end_dim", kInt, -1}},
     [](X x, Args a) { return one(flatten(x, a.integer(1), a.integer(2))); },
     {},
     ViewKind::may_wait},
    {"as_real",
     R"(
Returns complex numbers as pairs of their real and imaginary parts.
x: A tensor of complex numbers.
Returns: A tensor of floats with a new last dim of size 2.
Aliases: The result is a view of `x`. If `x` is Partial under another op than a sum, it is a
  read-only copy.
Communicates: Only to reduce such a Partial tensor.
TypeError: `x` is not complex.
>>> x = np.array([1 + 2j, 3 - 4j])
>>> sm.as_real(x).numpy()
array([[ 1.,  2.],
       [ 3., -4.]]))",
     {},
     [](X x, Args) { return one(as_real(x)); },
     {},
     ViewKind::may_wait,
     [] {
       return as_complex(sample({4, 3, 2}));
     }},
    {"as_complex",
     R"(
Returns pairs of floats as complex numbers.
x: A tensor of float32 or float64, whose last dim has the size 2 and the stride 1.
Returns: A tensor of complex numbers without the last dim.
Aliases: The result is a view of `x`. Where the shards allow none, as when a pair lies on
  two ranks, it is a read-only copy.
Communicates: Only for such a copy.
ValueError: The shape or the strides of `x` allow no such view.
>>> x = np.array([[1.0, 2.0], [3.0, -4.0]])
>>> sm.as_complex(x).numpy()
array([1.+2.j, 3.-4.j]))",
     {},
     [](X x, Args) { return one(as_complex(x)); },
     {},
     ViewKind::may_wait,
     [] {
       return sample({5, 2});
     }},
    {"as_strided",
     R"(
Returns any view of the storage of a tensor, given by a shape and strides.
shape: The shape of the result.
strides: For each dim, the distance between neighbours, in elements.
offset: The place of the first element in the storage, by default that of `x`.
size: In Python, PyTorch's keyword for `shape`.
stride: Likewise for `strides`.
storage_offset: Likewise for `offset`.
Returns: A tensor of that shape.
Aliases: The result is a view of `x` if every rank holds the whole storage, and otherwise a
  read-only copy.
Communicates: For such a copy, the elements that it names.
ValueError: The view reaches outside the storage.
>>> x = np.arange(4.0)
>>> sm.as_strided(x, (3, 2), (1, 1)).numpy()
array([[0., 1.],
       [1., 2.],
       [2., 3.]]))",
     {{"shape", ArgType::dims}, {"strides", ArgType::dims}, {"offset", kInt, kOptional}},
     [](X x, Args a) {
       const auto offset = a.has(3) ? std::optional(a.integer(3)) : std::nullopt;
       return one(as_strided(x, a.dims(1), a.dims(2), offset));
     },
     {Dims{3, 4}, Dims{2, 3}, 1},
     ViewKind::may_wait,
     [] {
       return sample({4, 5});
     }},
});

}  // namespace
}  // namespace stridemesh::detail
