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

  explicit ViewEditor(DistTensor& x) : ViewEditor(DistAccess::parts(x)) { begin_view(x); }
  explicit ViewEditor(DistParts& parts)
      : model(parts.model),
        layout(DistAccess::layout(parts)),
        strides(parts.strides),
        shard(DenseAccess::geometry(parts.local)),
        dtype(DenseAccess::dtype(parts.local)),
        has_shard(parts.local.has_storage()) {}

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
