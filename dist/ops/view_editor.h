#pragma once

#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/tensor/dist_access.h>

namespace stridemesh::detail {

/// The parts of a DistTensor that a view edits.
struct ViewEditor {
  Geometry& model;
  Distribution& layout;
  ShardStrides& strides;
  Geometry& shard;
  DType& dtype;
  bool has_shard;

  [[gnu::always_inline]] explicit ViewEditor(DistTensor& x)
      : model(DistAccess::parts(x).model),
        layout(DistAccess::layout(DistAccess::parts(x))),
        strides(DistAccess::parts(x).strides),
        shard(DenseAccess::shard_geometry(DistAccess::parts(x).local)),
        dtype(DenseAccess::dtype(DistAccess::parts(x).local)),
        has_shard(x.has_local()) {
    begin_view(x);
  }

  // These follow the layout as it is edited.
  IndexSet held(int dim) const {
    return has_shard ? layout.held(layout.mesh.position(), dim) : IndexSet();
  }
  bool stays_present() const { return layout.is_present(layout.mesh.position()); }
  Dims local_shape() const { return layout.local_shape(layout.mesh.position()); }
};

/// A snapshot that stands in for x itself, in a layout that has a view which x lacks.
inline DistTensor snapshot_in(std::string_view op, const DistTensor& x,
                              const Distribution& layout) {
  return as_snapshot(moved_to(op, x, layout, x.dtype()), x, DistAccess::parts(x).model);
}

template <class Edit>
void edit_in_place(DistTensor& x, Edit edit) {
  ViewEditor view(x);
  edit(view);
  settle_shard(DistAccess::parts(x));
}

template <class Edit>
DistTensor edited(const DistTensor& x, Edit edit) {
  DistTensor result = x;
  edit_in_place(result, edit);
  return result;
}

}  // namespace stridemesh::detail
