#pragma once

// Forwards TensorType::Functions to a tensor type, whose own functions must be declared first.

#include <stridemesh/transform/indexing/selection.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh::detail {

template <TensorLike T>
class SelectionOf : public AnySelection {
 public:
  explicit SelectionOf(Selection<T> selection) : selection_(std::move(selection)) {}

  const Dims& shape() const override { return selection_.shape; }
  bool is_writable() const override { return !selection_.table.is_read_only(); }
  AnyTensor read(bool only_last) const override {
    return AnyTensor(Ops::read(selection_, only_last ? Items::last_of_each_key : Items::all));
  }
  void write(const OpArg& values, bool accumulate) const override {
    const auto* number = values.get_if<Scalar>();
    Ops::write(selection_,
               number != nullptr ? Ops::operand(selection_.op, selection_.table, *number)
                                 : operand(*values.get_if<AnyTensor>()),
               accumulate);
  }
  AnyTensor scaled(const AnyTensor& values, const Scalar& alpha) const override {
    return AnyTensor(Ops::scaled(selection_.op, operand(values), alpha, selection_.table.dtype()));
  }
  SelectedRowsOf<AnyTensor> collect(const AnyTensor& values) const override {
    const SelectedRowsOf<T> sparse = Ops::collect(selection_, operand(values));
    return {AnyTensor(sparse.rows()), AnyTensor(sparse.values()), sparse.height()};
  }

 private:
  using Ops = IndexOps<T>;

  T operand(const AnyTensor& x) const {
    if (x.is_distributed()) return Ops::operand(selection_.op, selection_.table, x.as<T>());
    return Ops::operand(selection_.op, selection_.table, x.as<DenseTensor>());
  }

  Selection<T> selection_;
};

template <TensorLike T>
std::unique_ptr<AnySelection> resolve_as(std::string_view op, const AnyTensor& x,
                                         const AdvancedIndices<AnyTensor>& indices,
                                         const Dims* assigned) {
  const auto typed = []<class Entry>(const Entry& entry) -> AdvancedIndex<T> {
    if constexpr (std::same_as<Entry, AnyTensor>) {
      if (entry.is_distributed()) return entry.template as<T>();
      return entry.template as<DenseTensor>();
    } else {
      return entry;
    }
  };
  AdvancedIndices<T> entries;
  for (const auto& entry : indices) entries.push_back(std::visit(typed, entry));
  return std::make_unique<SelectionOf<T>>(IndexOps<T>::resolve(op, x.as<T>(), entries, assigned));
}

template <TensorLike T>
TensorType::Functions functions_of() {
  using X = const AnyTensor&;
#define STRIDEMESH_FORWARD(name) \
  [](X x, auto... rest) { return AnyTensor::made_by([&] { return name(x.as<T>(), rest...); }); }
  return {[](X x) { return AnyTensor::made_by([&] { return x.as<T>(); }); },
          [](void* handle) { std::destroy_at(static_cast<T*>(handle)); },
          [](X x) { return x.as<T>().device(); }, [](X x) { return x.as<T>().memory_layout(); },
          [](X x, MemoryLayout order) { return x.as<T>().is_contiguous(order); },
          [](X x) { return x.as<T>().is_read_only(); },
          [](X x) { return AnyTensor(x.as<T>().as_read_only()); },
          [](X x) { return x.as<T>().requires_grad(); },
          [](X x) -> auto& {return GradAccess::own_state(*static_cast<T*>(x.handle()));
}
, [](X x) { return GradAccess::of_storage(x.as<T>()); },
    [](X x, IndexList entries) { return AnyTensor(x.as<T>()[entries]); }, STRIDEMESH_FORWARD(slice),
    STRIDEMESH_FORWARD(select), STRIDEMESH_FORWARD(permute), STRIDEMESH_FORWARD(unsqueeze),
    STRIDEMESH_FORWARD(diagonal), STRIDEMESH_FORWARD(unfold), STRIDEMESH_FORWARD(expand),
    STRIDEMESH_FORWARD(view), STRIDEMESH_FORWARD(reshape), STRIDEMESH_FORWARD(as_real),
    STRIDEMESH_FORWARD(as_complex), STRIDEMESH_FORWARD(as_strided), STRIDEMESH_FORWARD(clone),
    STRIDEMESH_FORWARD(contiguous), STRIDEMESH_FORWARD(to), STRIDEMESH_FORWARD(fill_),
    STRIDEMESH_FORWARD(nonzero),
    [](X target, X source) {
      if (source.is_distributed()) return AnyTensor(copy_(target.as<T>(), source.as<T>()));
      return AnyTensor(copy_(target.as<T>(), source.as<DenseTensor>()));
    },
    [](const std::vector<AnyTensor>& tensors, std::int64_t dim, bool stacks) {
      const std::vector<T> list = typed_list<T>(tensors);
      return AnyTensor(stacks ? stack(list, dim) : cat(list, dim));
    },
    resolve_as<T>,
};  // namespace stridemesh::detail
#undef STRIDEMESH_FORWARD
}

}  // namespace stridemesh::detail
