#include <algorithm>

#include <stridemesh/dist/ops/indexing/indexing.h>

#include "families.h"

namespace stridemesh::python {
namespace {

template <class T>
T get_item(const T& x, const Key& key) {
  // A step may need a snapshot, which waits for other ranks.
  const bool has_step = std::any_of(key.entries.begin(), key.entries.end(), [](const Index& entry) {
    const auto* range = std::get_if<Slice>(&entry);
    return range != nullptr && range->step != 1 && range->step != -1;
  });
  if (key.is_basic() && !has_step) return x[IndexList(key.entries)];
  const WithoutGil released;
  return key.is_basic() ? x[IndexList(key.entries)] : index_get(x, key.advanced<T>());
}

template <class T>
T put(const T& x, const Key& key, const Operand& values, bool accumulate) {
  return values.visit<T>(
      [&](const auto& value) { return index_put_(x, key.advanced<T>(), value, accumulate); });
}

template <class T>
void set_item(const T& x, const Key& key, const Operand& value) {
  if (key.is_basic()) {
    assign(x[IndexList(key.entries)], value);
  } else {
    put(x, key, value, false);
  }
}

void bind_index_grads(const Scope& functions) {
  functions.def<Tensor, Tensor, Indices>(
      "index_get_grad(x, dout, index)", "The gradient of x[index]. Those of repeated reads add up.",
      [](const auto& x, const auto& dout, const Key& key) {
        return index_get_grad(x, dout, key.advanced<TypeOf<decltype(x)>>());
      });
  functions.def<Tensor, Tensor, Indices, Tensor, bool>(
      "index_put_grad(x, dout, indices, values, accumulate=False)",
      "The gradients of x and `values`. Without `accumulate`, only the write that won gets one.",
      [](const auto& x, const auto& dout, const Key& key, const auto& values, bool accumulate) {
        return index_put_grad(x, dout, key.advanced<TypeOf<decltype(x)>>(), values, accumulate);
      });
  functions.def<Tensor, Tensor, Int, Ids>(
      "index_select_grad(x, dout, dim, index)", "The gradient of index_select().",
      [](const auto& x, const auto& dout, Int dim, const Ids& ids) {
        return ids.visit<TypeOf<decltype(x)>>(
            [&](const auto& index) { return index_select_grad(x, dout, dim, index); });
      });
  functions.def<Tensor, Tensor, Int, Ids, Tensor, Scalar>(
      "index_add_grad(x, dout, dim, index, source, alpha=1)", "The gradients of x and `source`.",
      [](const auto& x, const auto& dout, Int dim, const Ids& ids, const auto& source,
         const Scalar& alpha) {
        return ids.visit<TypeOf<decltype(x)>>(
            [&](const auto& index) { return index_add_grad(x, dout, dim, index, source, alpha); });
      });
  functions.def<Tensor, Tensor, Ids>(
      "embedding_grad(weight, dout, ids)", "The gradient of embedding(), as large as the table.",
      [](const auto& weight, const auto& dout, const Ids& ids) {
        return ids.visit<TypeOf<decltype(weight)>>(
            [&](const auto& index) { return embedding_grad(weight, dout, index); });
      });
}

}  // namespace

void bind_indexing(const Scopes& in) {
  const auto item_at = [](const auto& x, const Key& key) { return get_item(x, key); };
  in.methods.def_with_gil<Tensor, Key>(
      "__getitem__(self, index)", "NumPy's indexing: a view, or a copy if the index holds arrays.",
      item_at);
  in.methods.def<Target, Key, Operand>(
      "__setitem__(self, index, value)", "Of repeated indices the last wins.",
      [](const auto& x, const Key& key, const Operand& value) { set_item(x, key, value); });

  const Scope& ops = in.ops;
  ops.def<Tensor, Indices>("index_get(x, indices)", "x[indices] as a new tensor.",
                           [](const auto& x, const Key& key) {
                             return index_get(x, key.advanced<TypeOf<decltype(x)>>());
                           });
  ops.def<Target, Indices, Operand, bool>(
      "index_put_(x, indices, values, accumulate=False)",
      "x[indices] = values; with `accumulate`, every value is added. Returns x.\n"
      "`indices` is a tuple with one entry per dim, a list of such arrays, or one entry.",
      [](const auto& x, const Key& key, const Operand& values, bool accumulate) {
        return put(x, key, values, accumulate);
      });
  ops.def<Tensor, Int, Ids>("index_select(x, dim, index)",
                            "The slices of `dim` that `index` lists.",
                            [](const auto& x, Int dim, const Ids& ids) {
                              return ids.visit<TypeOf<decltype(x)>>(
                                  [&](const auto& index) { return index_select(x, dim, index); });
                            });
  ops.def<Target, Int, Ids, Tensor, Scalar>(
      "index_add_(x, dim, index, source, alpha=1)",
      "Adds `alpha` times each slice of `source` to the slice that `index` names. Returns x.",
      [](const auto& x, Int dim, const Ids& ids, const auto& source, const Scalar& alpha) {
        return ids.visit<TypeOf<decltype(x)>>(
            [&](const auto& index) { return index_add_(x, dim, index, source, alpha); });
      });
  in.functions.def<Tensor, Ids>("embedding(weight, ids)", "weight[ids], for ids of any shape.",
                                [](const auto& weight, const Ids& ids) {
                                  return ids.visit<TypeOf<decltype(weight)>>(
                                      [&](const auto& index) { return embedding(weight, index); });
                                });
  ops.def<Tensor>("nonzero(x)",
                  "The indices of the elements that are not 0, of shape (count, x.ndim).\n"
                  "All ranks of the context call it.",
                  [](const auto& x) { return nonzero(x); });
  bind_index_grads(in.functions);
}

}  // namespace stridemesh::python
