#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/layout/dist_attr.h>
#include <stridemesh/dist/layout/shard_strides.h>

namespace stridemesh {
namespace detail {

struct History;
class TensorType;
std::shared_ptr<History> new_history();

/// The tensor that a snapshot was copied from, and how often it had been written by then.
struct SnapshotBase {
  std::shared_ptr<const History> history;
  std::uint64_t writes = 0;
};

/// A DistTensor's state. All but `local` and the device's index is equal on every rank, and only
/// that part may decide whether an op aliases, communicates or throws.
struct DistParts {
  DistParts(const DistAttr& own_attr, const Geometry& own_model, const ShardStrides& own_strides,
            DenseTensor shard, Device own_device)
      : attr(own_attr),
        model(own_model),
        strides(own_strides),
        local(std::move(shard)),
        device(own_device) {}
  /// For shards that are each one block. Each part is made in place, which a small op feels.
  template <class MakeShard>
  DistParts(const Distribution& layout, MemoryLayout order, const MakeShard& make_shard,
            Device own_device)
      : attr(layout),
        model(Geometry::dense(layout.shape, order)),
        strides(ShardStrides::dense(layout, order)),
        local(make_shard()),
        device(own_device) {}

  DistAttr attr;
  /// The geometry that the same program would give on one rank. It decides where PyTorch's rules
  /// alias and where they copy.
  Geometry model;
  ShardStrides strides;
  /// Where the shard is absent it has no storage, but still the dtype and the read-only flag.
  DenseTensor local;
  Device device;
  /// If every shard lies in its storage just as `model` says, that storage's bytes; else -1.
  std::int64_t mirrored_bytes = -1;
  /// Shared by the views of one tensor. Its value differs by rank; whether two are equal does not.
  std::uint64_t base = 0;
  /// Shared by the views of one tensor. Ranks compare it; see Note [Histories] in history.h.
  std::shared_ptr<History> history = new_history();
  /// In a copy that keeps its original's history, which view of the original it is.
  std::uint64_t copied_view = 0;
  /// Set in a snapshot and its views.
  SnapshotBase snapshot_of{};
  /// Ranks outside the mesh were not told the strides, and take the shards to be contiguous.
  bool has_private_strides = false;
};

/// Refuses to read a snapshot whose base has been written since.
void check_base_unchanged(std::string_view op, const DistParts& snapshot);

}  // namespace detail

/// A tensor spread over the ranks of a mesh: a global shape, a DistAttr, and this rank's shard.
/// Like DenseTensor it is a cheap handle. Every rank of the mesh runs the same ops on it, in the
/// same order. A rank outside the mesh may do so too, and holds only the metadata.
/// @code
/// assert(x.shape() == sm::Dims({4, 6}) && x.local().shape() == sm::Dims({2, 6}));
/// x[{sm::Slice(1, 3), -1}] = 0;  // Each rank writes its own part.
/// @endcode
class DistTensor : public Differentiable<DistTensor> {
 public:
  /// @private
  explicit DistTensor(detail::DistParts parts) : parts_(std::move(parts)) {}

  /// @private
  template <class... Args>
  explicit DistTensor(std::in_place_t /*tag*/, const Args&... args) : parts_(args...) {}

  DistTensor(const DistTensor&) = default;
  DistTensor(DistTensor&&) = default;
  DistTensor& operator=(const DistTensor&) & = default;
  DistTensor& operator=(DistTensor&&) & = default;
  ~DistTensor() = default;

  /// `x[...] = value` writes a tensor or a number through the view. Assigning to a named handle
  /// only rebinds it.
  template <class Value>
  void operator=(const Value& value) && {  // NOLINT(misc-unconventional-assign-operator)
    detail::assign(*this, value);
  }

  /// The type of the elements.
  DType dtype() const { return parts_.local.dtype(); }
  /// shape(), ndim(), size(), numel() and nbytes() describe the global tensor, not this rank's
  /// shard.
  const Dims& shape() const { return parts_.model.shape; }
  int ndim() const { return shape().ndim(); }
  std::int64_t size(std::int64_t dim) const {
    return shape()[detail::wrap_dim("size", dim, ndim())];
  }
  std::int64_t numel() const { return shape().product(); }
  std::int64_t nbytes() const { return numel() * element_size(dtype()); }
  /// The order that copies of the shards get in memory.
  MemoryLayout memory_layout() const { return parts_.model.layout; }
  /// Where this rank's shard is.
  Device device() const { return parts_.device; }

  /// dist_attr() says which rank holds which elements. mesh() and context() are those that it
  /// names.
  const DistAttr& dist_attr() const { return parts_.attr; }
  const ProcessMesh& mesh() const { return dist_attr().mesh(); }
  const Context& context() const { return mesh().context(); }

  /// This rank's shard, which has no storage where the tensor is absent. No gradient flows through
  /// it.
  /// @aliases A write to the shard changes the tensor on this rank alone.
  /// @throws OverwrittenError if the tensor is a snapshot whose base has been written since.
  const DenseTensor& local() const {
    if (parts_.snapshot_of.history) check_base_unchanged("local", parts_);
    return parts_.local;
  }
  /// Whether the tensor is present on this rank. An empty shard counts as present.
  bool has_local() const { return parts_.local.has_storage(); }

  /// Whether contiguous() returns the tensor itself. Equal on all ranks.
  bool is_contiguous(MemoryLayout order = MemoryLayout::nchw) const {
    return parts_.model.is_contiguous(order) && parts_.strides.is_contiguous(shape(), order);
  }
  /// True of snapshots, which stand in for views that the mesh cannot give, and of their views.
  /// as_read_only() gives a view that ops refuse to write to.
  bool is_read_only() const { return parts_.local.is_read_only(); }
  DistTensor as_read_only() const {
    DistTensor result = *this;
    result.parts_.local = parts_.local.as_read_only();
    return result;
  }

  /// A view, by NumPy's basic indexing. It moves no bytes, unless slice() would.
  DistTensor operator[](IndexList entries) const;
  DistTensor operator[](const Index& entry) const { return (*this)[IndexList{entry}]; }
  DistTensor operator[](std::initializer_list<Index> entries) const {
    return (*this)[IndexList(entries)];
  }

  /// A copy, by NumPy's advanced indexing: `x[ids]` or `x[{Slice(), mask}]`. It is const and
  /// read-only, so that no write is lost in it: index_put_ writes, and index_get copies writably.
  template <class Self = DistTensor>
  const Self operator[](std::initializer_list<AdvancedIndex<Self>> entries) const {
    return index_get(static_cast<const Self&>(*this), entries).as_read_only();
  }
  template <class Ids, class = decltype(&Ids::memory_layout)>
  const DistTensor operator[](const Ids& ids) const {
    return (*this)[{ids}];
  }

 private:
  friend class Differentiable<DistTensor>;
  friend struct detail::DistAccess;
  friend struct detail::GradAccess;

  detail::StorageGradSlot* storage_grad() const;

  detail::DistParts parts_;
};

/// The tensor's metadata on one line.
std::string to_string(const DistTensor& x);

/// @private
const detail::TensorType& tensor_type_of(const DistTensor& x);

}  // namespace stridemesh
