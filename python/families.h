#pragma once

// The parts of the module, each in the file of its name.

#include <algorithm>
#include <variant>

#include <stridemesh/dense/selected_rows.h>

#include "define.h"

namespace stridemesh::python {

struct Scopes {
  nb::module_& module;
  Scope functions;  ///< Of the module.
  Scope methods;    ///< Of both tensor classes.
  Scope ops;        ///< Both of those.
  Scope dense;
  Scope dist;
};

void bind_errors(nb::module_& module);
void bind_context(const Scopes& in);
void bind_launch(const Scopes& in);
void bind_layouts(const Scopes& in);
void bind_tensors(const Scopes& in);
void bind_views(const Scopes& in);
void bind_copies(const Scopes& in);
void bind_moves(const Scopes& in);
void bind_transfers(const Scopes& in);
void bind_creation(const Scopes& in);
void bind_indexing(const Scopes& in);
void bind_sparse(const Scopes& in);
void bind_layers(const Scopes& in);
void bind_ops(const Scopes& in);
void bind_user_ops(const Scopes& in);
void bind_autograd(const Scopes& in);
void bind_grads(const Scopes& in);
void bind_transform(const Scopes& in);
void bind_quantize(const Scopes& in);
void bind_weight_sync(const Scopes& in);
void bind_checkpoints(const Scopes& in);
void bind_files(const Scopes& in);
void bind_pickling(const Scopes& in);
void bind_pictures(const Scopes& in);

/// Python has one class for dense and sharded rows.
struct SparseRows {
  std::variant<SelectedRowsOf<DenseTensor>, SelectedRowsOf<DistTensor>> rows;
};
SparseRows& read(As<SparseRows>, const Site& site, nb::handle object);

using MaybeMesh = std::optional<ProcessMesh>;

/// A new tensor goes on a mesh or on a device. Refuses arguments that ask for both.
void check_destination(std::string_view op, const MaybeMesh& mesh, bool has_placements,
                       std::optional<Device> device);
Placements or_replicated(const std::optional<Placements>& placements, const ProcessMesh& mesh);

/// The tensor type that a generic function was called with.
template <class X>
using TypeOf = std::decay_t<X>;

/// Gives a class `==` and a hash.
template <class T, class Hash>
void bind_equality(Hash hash) {
  const Scope own{nb::type<T>()};
  own.def_with_gil<T, nb::handle>("__eq__(self, other)", "", [](const T& a, nb::handle b) {
    const T* other = instance_of<T>(b);
    return other != nullptr && a == *other;
  });
  own.def_with_gil<T>("__hash__", "", [hash](const T& a) { return nb::hash(to_python(hash(a))); });
}

}  // namespace stridemesh::python
