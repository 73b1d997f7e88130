// LoD and SelectedRows.

#include <stridemesh/dense/lod.h>
#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/transform/ops/elementwise.h>

#include "docstrings.h"
#include "families.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

void bind_lod(const Scopes& in) {
  nb::class_<LoD> type(in.module, "LoD",
                       docstring(R"(
Describes nested sequences of different lengths that lie one after another along dim 0 of a
tensor. The name stands for level of detail.
offsets: A list for each level, outermost first, of where each sequence starts and the last
  one ends. They count sequences of the next level, and in the last level rows.
ValueError: The offsets do not start at 0, decrease, or do not fit the next level.
>>> sm.LoD([[0, 2, 3], [0, 2, 2, 5]]).lengths
[[2, 1], [2, 0, 3]])")
                           .c_str());
  type.def(
          "__init__",
          [](LoD* self, nb::handle offsets) {
            new (self) LoD(LoD::from_offsets(convert<LoD::Levels>("LoD", "offsets", offsets)));
          },
          nb::sig("def __init__(self, offsets: Iterable[Iterable[SupportsIndex]]) -> None"),
          nb::arg("offsets"))
      .def_static(
          "from_lengths",
          [](nb::handle lengths) {
            return LoD::from_lengths(convert<LoD::Levels>("LoD", "lengths", lengths));
          },
          nb::sig("def from_lengths(lengths: Iterable[Iterable[SupportsIndex]]) -> LoD"),
          nb::arg("lengths"),
          docstring(R"(
Makes a `LoD` from the lengths of its sequences.
lengths: A list for each level, outermost first, of the length of each sequence.
ValueError: A length is negative, or a level's lengths do not add up to the size of the
  next.
>>> sm.LoD.from_lengths([[2, 0, 3]]).offsets
[[0, 2, 2, 5]])")
              .c_str());
  const Scope own{type};
  own.property<LoD>("offsets",
                    "For each level, where each sequence starts and where the last one ends.",
                    std::mem_fn(&LoD::offsets));
  own.property<LoD>("lengths", "For each level, the length of each sequence.",
                    std::mem_fn(&LoD::lengths));
  own.property<LoD>("sequences", "The number of sequences in the outermost level.",
                    std::mem_fn(&LoD::sequences));
  own.property<LoD>("rows", "The number of rows that all sequences have together.",
                    std::mem_fn(&LoD::rows));
  own.def<LoD, Int, Int>("sliced(self, begin, end)", R"(
Returns the description of a range of the outermost sequences, whose offsets start at 0.
begin: The first sequence.
end: The sequence after the last.
>>> sm.LoD.from_lengths([[2, 1, 3]]).sliced(1, 3).offsets
[[0, 1, 4]])",
                         std::mem_fn(&LoD::slice));
  own.def<LoD, int>("split(self, parts)", R"(
Divides the outermost sequences into consecutive groups with about equal numbers of rows.
parts: The number of groups.
Returns: A list with a `LoD` for each group.
>>> [part.lengths for part in sm.LoD.from_lengths([[2, 1, 3]]).split(2)]
[[[2, 1]], [[3]]])",
                    std::mem_fn(&LoD::split));
  own.def_with_gil<LoD>("__repr__", "", [](const LoD& lod) { return to_string(lod); });
  bind_equality<LoD>(std::mem_fn(&LoD::rows));

  in.dense.property<DenseTensor>(
      "lod", "The `LoD` that describes the sequences along dim 0, or None.",
      [](const DenseTensor& x) { return x.lod() ? std::optional(*x.lod()) : std::nullopt; });
  in.dense.def_with_gil<DenseTensor, std::optional<LoD>>(
      "with_lod(self, lod)", R"(
Returns a view whose dim 0 is divided into sequences. Views and copies that leave dim 0 alone
keep them.
lod: The sequences, or None to remove them.
ValueError: The sequences have another number of rows than the tensor.
>>> sm.arange(5).with_lod(sm.LoD.from_lengths([[2, 3]])).lod.sequences
2)",
      [](const DenseTensor& x, const std::optional<LoD>& lod) {
        return lod ? x.with_lod(*lod) : x.without_lod();
      });
  in.functions.def<DenseTensor, ProcessMesh, int>("distribute_sequences(batch, mesh, axis=0)",
                                                  R"(
Shards a batch along dim 0 so that no sequence lies on two ranks, and the ranks get about equal
numbers of rows.
batch: A tensor with a `LoD`, which every rank has.
mesh: The ranks that will hold the tensor.
axis: The mesh axis to shard along. The others are replicated.
Returns: A `DistTensor`, whose `local()` has the `LoD` of this rank's sequences.
Aliases: Nothing. The shards are copies.
Communicates: No tensor data.
ValueError: The batch has no `LoD`.
>>> batch = sm.arange(6).with_lod(sm.LoD.from_lengths([[1, 1, 4]]))
>>> sm.distribute_sequences(batch, mesh).local().lod.lengths
[[1, 1]])",
                                                  distribute_sequences);
}

void construct_rows(SparseRows* self, nb::handle rows, nb::handle values, nb::handle height) {
  constexpr std::string_view kOp = "SelectedRows";
  auto ids = convert<Ids>(kOp, "rows", rows);
  auto data = convert<Tensor>(kOp, "values", values);
  const Int count = convert<Int>(kOp, "height", height);
  OperandFitter fitter(kOp);
  fitter.consider(data);
  fitter.consider(ids);
  const auto make = [&]<class T>(As<T> type) {
    new (self) SparseRows{SelectedRowsOf<T>(fitter.fit(type, static_cast<Tensor&>(ids)),
                                            fitter.fit(type, data), count)};
  };
  fitter.is_sharded() ? make(As<DistTensor>()) : make(As<DenseTensor>());
}

/// A function of the dense or sharded rows, as one of SparseRows.
template <class Function>
auto on_rows(Function function) {
  return [function](const SparseRows& sparse) { return std::visit(function, sparse.rows); };
}

template <class T>
T add_rows(const T& table, const SparseRows& sparse, const Scalar& alpha) {
  if (const auto* dense = std::get_if<SelectedRows>(&sparse.rows)) {
    return sparse_add_(table, *dense, alpha);
  }
  if constexpr (std::same_as<T, DistTensor>) {
    return sparse_add_(table, std::get<DistSelectedRows>(sparse.rows), alpha);
  }
  fail<TypeError>("sparse_add_", "the table is dense, but the rows are sharded");
}

/// What an optimizer does with a gradient. ops.cpp has `+=` and `-=`.
void bind_arithmetic_of_rows(const Scope& own) {
  const auto bind = [&](const char* text, const OpDef& op) {
    own.def<SparseRows, Scalar>(text, "", [&op](const SparseRows& sparse, const Scalar& number) {
      return on_rows([&](const auto& s) {
        return SparseRows{
            SelectedRowsOf(s.rows(), detail::run_op(op, s.values(), number), s.height())};
      })(sparse);
    });
  };
  bind("__mul__(self, factor)", detail::kMulOp);
  bind("__rmul__(self, factor)", detail::kMulOp);
  bind("__truediv__(self, divisor)", detail::kDivOp);
  own.def<SparseRows>("__neg__", "", on_rows([](const auto& s) {
                        return SparseRows{SelectedRowsOf(s.rows(), neg(s.values()), s.height())};
                      }));
  const auto table = on_rows([](const auto& s) { return AnyTensor(to_dense(s)); });
  own.def<SparseRows, Tensor>("__radd__(self, x) -> Any", "",
                              [table](const SparseRows& sparse, const auto& x) {
                                return add(AnyTensor::borrow(x), table(sparse));
                              });
  own.def<SparseRows, Tensor>("__rsub__(self, x) -> Any", "",
                              [table](const SparseRows& sparse, const auto& x) {
                                return sub(AnyTensor::borrow(x), table(sparse));
                              });
}

void bind_selected_rows(const Scopes& in) {
  nb::class_<SparseRows> type(in.module, "SelectedRows",
                              docstring(R"(
A table that is zero but for a few rows, such as the gradient of an embedding. It can be
multiplied or divided by a number, and `table += sparse` touches only its rows.
rows: A vector of row ids. The values of a repeated id add up.
values: One row for each id. If either part is a `DistTensor`, both become one.
height: The number of rows of the table.
ValueError: There is not one row of values for each id.
>>> sm.SelectedRows([2, 2], [[1.0], [4.0]], height=3).to_dense().tolist()
[[0.0], [0.0], [5.0]])")
                                  .c_str());
  type.def("__init__", construct_rows,
           nb::sig("def __init__(self, rows: DistTensor | _Array, values: DistTensor | _Array, "
                   "height: SupportsIndex) -> None"),
           nb::arg("rows"), nb::arg("values"), nb::arg("height"));
  const Scope own{type};
  own.property<SparseRows>("rows", "The vector of the ids of the rows that have values.",
                           on_rows([](const auto& s) { return to_python(s.rows()); }));
  own.property<SparseRows>("values", "The tensor with one row of values for each id.",
                           on_rows([](const auto& s) { return to_python(s.values()); }));
  own.property<SparseRows>("height", "The number of rows of the whole table.",
                           on_rows([](const auto& s) { return s.height(); }));
  own.property<SparseRows>("shape", "The shape of the whole table.",
                           on_rows([](const auto& s) { return s.shape(); }));
  own.def_metadata<SparseRows>("__repr__", "", on_rows([](const auto& s) {
                                 return concat("SelectedRows(height ", s.height(), ", ", s.values(),
                                               ")");
                               }));
  bind_arithmetic_of_rows(own);
  type.attr("__array_ufunc__") = nb::none();  // Or NumPy would take the rows for one element.

  const Scope ops{in.module, type};
  ops.def<SparseRows>("validate(sparse)", R"(
Checks that all ids of a `SelectedRows` lie inside its table.
sparse: The rows to check.
Communicates: No tensor data. The ranks of the mesh agree on the outcome.
IndexError: An id is negative or not below the height.
>>> sm.validate(sm.SelectedRows([3], [[1.0]], height=3))
Traceback (most recent call last):
IndexError: [validate] index 3 is out of range for axis 0 of size 3)",
                      on_rows([](const auto& s) { validate(s); }));
  ops.def<SparseRows>("merge_duplicates(sparse)", R"(
Adds up the values of repeated ids.
sparse: The rows to merge.
Returns: A new `SelectedRows` for the same table, with each id once and in increasing order.
Communicates: Sharded rows go to the owners of their ids. All ranks of the context then call
  it.
IndexError: An id is out of range.
>>> merged = sm.merge_duplicates(sm.SelectedRows([2, 0, 2], [1.0, 2.0, 4.0], height=3))
>>> merged.rows.tolist(), merged.values.tolist()
([0, 2], [2.0, 5.0]))",
                      on_rows([](const auto& s) { return SparseRows{merge_duplicates(s)}; }));
  ops.def<SparseRows>("to_dense(sparse)", R"(
Returns the whole table that a `SelectedRows` stands for.
sparse: The rows.
Returns: A new tensor of the shape `sparse.shape`, which is a `DistTensor` if the rows are
  sharded.
Communicates: Sharded rows go to the ranks that hold their places in the table.
IndexError: An id is out of range.
>>> sm.to_dense(sm.SelectedRows([2, 0], [1.0, 2.0], height=3)).tolist()
[2.0, 0.0, 1.0])",
                      on_rows([](const auto& s) { return AnyTensor(to_dense(s)); }));
  in.ops.def<Target, SparseRows, Scalar>("sparse_add_(table, sparse, alpha=1)",
                                         R"(
Performs `table += alpha * sparse`, and touches only the rows that have values.
table: The tensor to add to, of the shape `sparse.shape`.
sparse: A `SelectedRows`.
alpha: A factor for its values.
Returns: The table.
Aliases: It writes the table in place.
Communicates: Each row goes to the ranks that hold its place in the table, if they lack it.
IndexError: An id is out of range.
TypeError: The rows are sharded, but the table is not.
>>> sm.sparse_add_(sm.ones(3), sm.SelectedRows([2], [4.0], height=3), alpha=-0.5).tolist()
[1.0, 1.0, -1.0])",
                                         [](const auto&... args) { return add_rows(args...); });
  in.functions.def<Tensor, Tensor, Ids>(
      "embedding_sparse_grad(weight, dout, ids)", R"(
Returns the gradient of `embedding()` as the rows that were read, without a graph.
weight: The table, of which only the shape and the layout count.
dout: The gradient of the result of `embedding()`.
ids: The ids that were looked up.
Returns: A new `SelectedRows` with each id once, in increasing order.
Communicates: Rows go to the owners of their ids. For a sharded table, all ranks of the
  context call it.
IndexError: An id is out of range.
>>> gradient = sm.embedding_sparse_grad(sm.zeros((9, 1)), sm.ones((3, 1)), [7, 2, 7])
>>> gradient.rows.tolist(), gradient.values.tolist()
([2, 7], [[1.0], [2.0]]))",
      [](const auto& weight, const auto& dout, const Ids& ids) {
        return SparseRows{ids.visit<TypeOf<decltype(weight)>>(
            [&](const auto& index) { return embedding_sparse_grad(weight, dout, index); })};
      });
}

}  // namespace

SparseRows& read(As<SparseRows>, const Site& site, nb::handle object) {
  auto* sparse = instance_of<SparseRows>(object);
  if (sparse == nullptr) refuse(site, "a SelectedRows", object);
  on_rows([&](const auto& s) {
    declare_use(site.op, s.rows());
    declare_use(site.op, s.values());
  })(*sparse);
  return *sparse;
}

void bind_sparse(const Scopes& in) {
  bind_lod(in);
  bind_selected_rows(in);
}

}  // namespace stridemesh::python
