#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/overlap_grads.h>

namespace stridemesh::detail {
namespace {

using Entries = AdvancedIndices<AnyTensor>;

std::unique_ptr<AnySelection> picked(std::string_view op, const AnyTensor& x,
                                     const Entries& entries, const Dims* assigned = nullptr) {
  return x.type().functions.resolve(op, x, entries, assigned);
}

/// `[:, ..., :, ids]`, with the ids at `dim`.
Entries along(std::string_view op, const AnyTensor& x, std::int64_t dim, const AnyTensor& ids) {
  Entries entries(wrap_dim(op, dim, x.ndim()), Slice());
  if (!is_integer(ids.dtype())) fail<TypeError>(op, "indices must be integers, not ", ids.dtype());
  entries.emplace_back(ids);
  return entries;
}

/// For the ops whose first arguments are x, a dim and a list of indices.
Entries listed_along(const OpArgs& args) {
  const AnyTensor& ids = args.tensor(2);
  if (ids.ndim() > 1 && is_integer(ids.dtype())) {
    fail<ValueError>(args.name, "the index must have one dim, but its shape is ", ids.shape());
  }
  return along(args.name, args.tensor(0), args.integer(1),
               ids.ndim() == 0 ? unsqueeze(ids, 0) : ids);
}

AnyTensor uninitialised(const OpArgs& args, const AnyTensor& dout, GradLayout layout) {
  return args.tensor(0).type().empty_grad(args.name, args.tensor(0), dout.device(), layout);
}

/// The gradient of a read. Those of repeated reads add up.
AnyTensor scattered(const OpArgs& args, const AnyTensor& dout, const Entries& entries,
                    GradLayout layout = GradLayout::same) {
  const AnyTensor& x = args.tensor(0);
  if (layout == GradLayout::same && x.type().is_partial(x)) layout = GradLayout::reduced;
  AnyTensor grad = fill_(uninitialised(args, dout, layout), 0);
  const auto selection = picked(args.name, grad, entries);
  if (!selection->is_writable()) return scattered(args, dout, entries, GradLayout::balanced);
  check_grad_shape(args.name, selection->shape(), dout.shape());
  selection->write(dout, true);
  return grad;
}

GradientValue gradient_of_overwritten(const AnyTensor& dout, const GradientArgs& args) {
  if (args.flag("accumulate")) return dout;
  for (const GradLayout layout : {GradLayout::reduced, GradLayout::balanced}) {
    AnyTensor grad = copy_(uninitialised(args, dout, layout), dout);
    const Dims one_number;
    const auto selection = picked(args.name, grad, args.indices(1), &one_number);
    if (!selection->is_writable()) continue;
    selection->write(0, false);
    return grad;
  }
  fail<ValueError>(args.name, "the layout of x has no view for the index");
}

/// Without `accumulate`, only the write that won gets one.
GradientValue gradient_of_values(const AnyTensor& dout, const GradientArgs& args) {
  const auto selection = picked(args.name, dout, args.indices(1));
  check_assignable(args.name, selection->shape(), args.tensor(2).shape());
  return selection->read(!args.flag("accumulate"));
}

OpRule like_target(const OpArgs& args) {
  return {.outputs = {{args.tensor(0).shape(), args.tensor(0).dtype()}}};
}

[[maybe_unused]] const OpDef& nonzero_op = define_builtin({
    .name = "nonzero",
    .doc = R"(
Returns the indices of the elements that are not 0, in row-major order.
as_tuple: In Python, whether to return one vector of indices for each dim instead.
Returns: A tensor of int64 with the shape (count, x.ndim). Its shards may be uneven.
Communicates: All ranks of the context call it, since its shape depends on the data. They
  exchange counts, and a byte for each element unless only dim 0 is sharded.
>>> sm.nonzero([[0, 5], [7, 0]]).numpy()
array([[0, 1],
       [1, 0]]))",
    .params = {{"x"}},
    .composite = [](const OpArgs& args) -> OpResults { return {nonzero(args.tensor(0))}; },
    .samples =
        [] {
          return OpSamples{{id_sample({3, 5}, 2)}};
        },
    .traits = {.is_method = true},
});

}  // namespace

SelectedRowsOf<AnyTensor> rows_read(std::string_view op, const AnyTensor& weight,
                                    const AnyTensor& dout, const AnyTensor& ids) {
  const auto selection = picked(op, weight.type().stand_in(weight), along(op, weight, 0, ids));
  check_grad_shape(op, selection->shape(), dout.shape());
  return selection->collect(dout);
}

const OpDef& kIndexGetOp = define_builtin({
    .name = "index_get",
    .doc = R"(
Returns `x[indices]` as a new tensor, by NumPy's rules for advanced indexing.
indices: An index as in `x[...]`, which may hold integer tensors, masks, slices and
  integers.
Returns: The selected elements, sharded like the indices.
Communicates: Each rank sends its distinct indices to their owners, and gets those elements
  back. With a sharded mask, all ranks of the context call it.
IndexError: An index is out of range. All ranks of the meshes raise it.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.index_get(x, ([0, 1], [2, 0])).numpy()
array([2., 3.]))",
    .params = {{"x"}, {"indices", ArgType::indices}},
    .composite = [](const OpArgs& args) -> OpResults {
      return {picked(args.name, args.tensor(0), args.indices(1))->read()};
    },
    .gradients = {{"x",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return scattered(args, dout, args.indices(1));
                   },
                   Names{"indices"}}},
    .samples =
        [] {
          using Index = AdvancedIndices<DenseTensor>;
          return OpSamples{{sample({4, 5}), Index{Slice(1, {}, 2), id_sample({2, 4}, 5)}},
                           {sample({4, 5}), Index{mask_sample({4, 5})}}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

const OpDef& kIndexPutOp = define_builtin({
    .name = "index_put_",
    .doc = R"(
Performs `x[indices] = values`, by NumPy's rules for advanced indexing.
x: The tensor or view to write.
indices: A tuple with one entry for each dim, a list of such arrays, or one entry.
values: A tensor that broadcasts to the selection, or a number.
accumulate: Whether to add every value. Otherwise the last of repeated indices wins.
Communicates: The values go to the ranks that hold their places. Nothing moves if the
  indices and the values are replicated.
IndexError: An index is out of range. All ranks of the meshes raise it, and nothing is
  written.
ValueError: The values do not fit the selection, or `x` is read-only or overlaps itself.
>>> x = np.zeros(3)
>>> sm.index_put_(x, ([0, 0, 2],), np.ones(3), accumulate=True).numpy()
array([2., 0., 1.]))",
    .params = {{"x", ArgType::tensor, {}, Access::in_out},
               {"indices", ArgType::indices},
               {"values", ArgType::operand},
               {"accumulate", ArgType::flag, false}},
    .rule = like_target,
    .composite = [](const OpArgs& args) -> OpResults {
      const auto* values = args[2].get_if<AnyTensor>();
      if (args.flag(3)) check_not_opaque(args.name, args.tensor(0).dtype());
      if (values != nullptr) check_cast(args.name, values->dtype(), args.tensor(0).dtype());
      const Dims shape = values != nullptr ? values->shape() : Dims();
      picked(args.name, args.tensor(0), args.indices(1), &shape)->write(args[2], args.flag(3));
      return {args.tensor(0)};
    },
    .gradients = {{"x", gradient_of_overwritten, Names{"indices"}},
                  {"values", gradient_of_values, Names{"indices"}}},
    .samples =
        [] {
          using Index = AdvancedIndices<DenseTensor>;
          return OpSamples{{sample({4, 3}), Index{id_sample({6}, 4)}, sample({6, 3}), true},
                           {sample({4, 3}), Index{mask_sample({4})}, sample({3})}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

const OpDef& kIndexSelectOp = define_builtin({
    .name = "index_select",
    .doc = R"(
Returns the slices of a dim that a vector of indices names.
dim: The dim to select from.
index: A vector of integers. Negative ones count from the end.
Like: index_get
Returns: A tensor whose `dim` has the length of `index`.
Communicates: Each rank sends its distinct indices to their owners, and gets those slices
  back.
IndexError: `dim` or an index is out of range.
>>> x = np.arange(6.0).reshape(2, 3)
>>> sm.index_select(x, 1, [2, 0]).numpy()
array([[2., 0.],
       [5., 3.]]))",
    .params = {{"x"}, {"dim", ArgType::integer}, {"index", ArgType::ids}},
    .composite = [](const OpArgs& args) -> OpResults {
      return {picked(args.name, args.tensor(0), listed_along(args))->read()};
    },
    .gradients = {{"x",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return scattered(args, dout, listed_along(args));
                   },
                   Names{"index"}}},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), 1, id_sample({7}, 5)}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

const OpDef& kIndexAddOp = define_builtin({
    .name = "index_add_",
    .doc = R"(
Adds slices of `source` to the slices of `x` that a vector of indices names. Repeated indices
add up, in an order that is the same in every run.
x: The tensor or view to write.
dim: The dim that `index` refers to.
index: A vector of integers, one for each slice of `source`.
source: A tensor of the shape of `x`, except that its `dim` has the length of `index`.
alpha: A factor for `source`.
Like: index_put_
ValueError: `source` has another shape, or `x` is read-only or overlaps itself.
>>> x = np.zeros(3)
>>> sm.index_add_(x, 0, [2, 2], [1.0, 4.0]).numpy()
array([0., 0., 5.]))",
    .params = {{"x", ArgType::tensor, {}, Access::in_out},
               {"dim", ArgType::integer},
               {"index", ArgType::ids},
               {"source"},
               {"alpha", ArgType::number, 1}},
    .rule = like_target,
    .composite = [](const OpArgs& args) -> OpResults {
      for (const int place : {0, 3}) check_not_opaque(args.name, args.tensor(place).dtype());
      const auto selection = picked(args.name, args.tensor(0), listed_along(args));
      const AnyTensor& source = args.tensor("source");
      if (source.shape() != selection->shape()) {
        fail<ValueError>(args.name, "the source has shape ", source.shape(),
                         ", but the index selects shape ", selection->shape());
      }
      selection->write(selection->scaled(source, args.number("alpha")), true);
      return {args.tensor(0)};
    },
    .gradients = {{"x", [](const AnyTensor& dout, const GradientArgs&) { return dout; },
                   kReadsNothing},
                  holomorphic({"source",
                               [](const AnyTensor& dout, const GradientArgs& args) {
                                 const auto selection = picked(args.name, dout, listed_along(args));
                                 check_grad_shape(args.name, args.tensor("source").shape(),
                                                  selection->shape());
                                 return selection->scaled(selection->read(), args.number("alpha"));
                               },
                               Names{"index"}})},
    .samples =
        [] {
          return OpSamples{{sample({4, 3}), 0, id_sample({6}, 4), sample({6, 3}), -2}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

const OpDef& kEmbeddingOp = define_builtin({
    .name = "embedding",
    .doc = R"(
Looks up rows of a table: `weight[ids]`. The table comes first, as in `torch.embedding`.
weight: The table, with one row for each id.
ids: Integers in any shape.
sparse: Whether the gradient of `weight` is a `SelectedRows` of the rows that were read.
Returns: A tensor of the shape of `ids`, followed by the shape of a row.
Aliases: Nothing. With `max_norm`, it writes the rows of `weight` that are too long.
Communicates: Each rank sends its distinct ids to their owners, and gets those rows back.
IndexError: An id is out of range.
>>> weight = np.arange(6.0).reshape(3, 2)
>>> sm.embedding(weight, [2, 2, 0]).numpy()
array([[4., 5.],
       [4., 5.],
       [0., 1.]]))",
    .params = {{"weight"}, {"ids", ArgType::ids}, {"sparse", ArgType::flag, false}},
    .composite = [](const OpArgs& args) -> OpResults {
      const AnyTensor& weight = args.tensor(0);
      return {picked(args.name, weight, along(args.name, weight, 0, args.tensor(1)))->read()};
    },
    .gradients = {{"weight",
                   [](const AnyTensor& dout, const GradientArgs& args) -> GradientValue {
                     const AnyTensor& ids = args.tensor("ids");
                     if (args.flag("sparse"))
                       return rows_read(args.name, args.tensor(0), dout, ids);
                     return scattered(args, dout, along(args.name, args.tensor(0), 0, ids));
                   },
                   Names{"ids"}}},
    .samples =
        [] {
          return OpSamples{{sample({5, 3}), id_sample({2, 4}, 5)},
                           {sample({5, 3}), id_sample({3}, 5), true}};
        },
    .traits = {.only_moves_data = true},
});

}  // namespace stridemesh::detail
