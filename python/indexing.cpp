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
void set_item(const T& x, const Key& key, const Operand& value) {
  if (key.is_basic()) {
    assign(x[IndexList(key.entries)], value);
  } else {
    value.visit<T>([&](const auto& own) { return index_put_(x, key.advanced<T>(), own); });
  }
}

}  // namespace

void bind_indexing(const Scopes& in) {
  const auto item_at = [](const auto& x, const Key& key) { return get_item(x, key); };
  in.methods.def_with_gil<Tensor, Key>("__getitem__(self, index)", R"(
Returns `x[index]`, by the rules of NumPy.
index: Integers, slices with any step, None, an ellipsis, integer arrays and masks.
Aliases: The result is a view, or a copy if the index holds arrays. A step over a
  block-cyclic dim gives a read-only copy.
Communicates: Nothing for a view. Otherwise the selected elements that a rank lacks.
IndexError: An index is out of range.
>>> sm.arange(6)[::-2].tolist()
[5, 3, 1])",
                                       item_at);
  in.methods.def<Target, Key, Operand>(
      "__setitem__(self, index, value)", R"(
Performs `x[index] = value`, by the rules of NumPy. Of repeated indices the last wins.
index: Integers, slices with any step, None, an ellipsis, integer arrays and masks.
value: A number, or a tensor in any layout that broadcasts to the selection.
Communicates: The values that the ranks of the selection lack.
IndexError: An index is out of range.
>>> x = sm.zeros(3)
>>> x[[0, 2]] = 7
>>> x.tolist()
[7.0, 0.0, 7.0])",
      [](const auto& x, const Key& key, const Operand& value) { set_item(x, key, value); });
}

}  // namespace stridemesh::python
