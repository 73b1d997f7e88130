#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/dtype.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/geometry.h>
#include <stridemesh/dense/index.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dense/storage.h>

namespace stridemesh {

class DenseTensor;
class LoD;

namespace detail {
struct DenseAccess;

/// Waits for the asynchronous ops that write x's elements, or that read them if `to_write`.
void wait_for_background(const DenseTensor& x, bool to_write);

/// fill_ and copy_ are found where this is used, so the layer that computes need not be known here.
template <class Target, class Value>
void assign(const Target& target, const Value& value) {
  if constexpr (std::convertible_to<Value, Scalar>) {
    fill_(target, value);
  } else {
    copy_(target, value);
  }
}
}  // namespace detail

/// A strided tensor on one device. It is a cheap handle: copies and views share the elements, and
/// `const` protects the handle, not the elements. Strides and the offset count elements.
/// @code
/// sm::DenseTensor a = sm::zeros({3, 4});
/// a[{sm::Slice(1, {}), 0}] = 5;  // a[1:, 0] = 5
/// assert(a.data<float>()[a.strides()[0]] == 5);
/// @endcode
class DenseTensor : public Differentiable<DenseTensor> {
 public:
  /// A tensor with no storage, of shape (0,).
  DenseTensor() : geometry_{{0}, {1}} {}

  /// A tensor on `storage`. With an empty Storage it has only metadata.
  /// @throws ValueError if an element would lie outside the storage.
  DenseTensor(Storage storage, DType dtype, const Dims& shape, const Dims& strides,
              std::int64_t offset = 0, MemoryLayout layout = MemoryLayout::nchw);

  DenseTensor(const DenseTensor&) = default;
  DenseTensor(DenseTensor&&) = default;
  DenseTensor& operator=(const DenseTensor&) & = default;
  DenseTensor& operator=(DenseTensor&&) & = default;
  ~DenseTensor() = default;

  /// `x[...] = value` writes a tensor or a number through the view. Assigning to a named handle
  /// only rebinds it.
  template <class Value>
  void operator=(const Value& value) && {  // NOLINT(misc-unconventional-assign-operator)
    detail::assign(*this, value);
  }

  /// The type of the elements.
  DType dtype() const { return dtype_; }
  /// shape() has the size of each dim. strides() has the distance between neighbours along each,
  /// which may be 0 or negative, and offset() is the place of the first element in the storage.
  const Dims& shape() const { return geometry_.shape; }
  const Dims& strides() const { return geometry_.strides; }
  std::int64_t offset() const { return geometry_.offset; }
  /// The order that copies of this tensor get in memory.
  MemoryLayout memory_layout() const { return geometry_.layout; }
  /// ndim() counts the dims, size() the indices of one dim, numel() the elements, and nbytes()
  /// their bytes.
  int ndim() const { return geometry_.ndim(); }
  std::int64_t size(std::int64_t dim) const {
    return shape()[detail::wrap_dim("size", dim, ndim())];
  }
  std::int64_t numel() const { return geometry_.numel(); }
  std::int64_t nbytes() const { return numel() * element_size(dtype_); }

  /// storage() is the memory that the views of this tensor share. has_storage() is false for a
  /// tensor that has only metadata.
  const Storage& storage() const { return storage_; }
  bool has_storage() const { return static_cast<bool>(storage_); }
  /// Where the elements are.
  Device device() const { return storage_.device(); }

  /// Whether the elements fill one block of memory, in this order.
  bool is_contiguous(MemoryLayout order = MemoryLayout::nchw) const {
    return geometry_.is_contiguous(order);
  }

  /// Ops refuse to write to a read-only tensor or to its views. as_read_only() gives such a view.
  bool is_read_only() const { return read_only_; }
  DenseTensor as_read_only() const;

  /// The sequences along dim 0, or null. Ops that leave dim 0 alone pass them on. with_lod() and
  /// without_lod() give a view with other sequences, or with none.
  const LoD* lod() const { return lod_.get(); }
  DenseTensor with_lod(const LoD& lod) const;
  DenseTensor without_lod() const;

  /// The element at index (0, ..., 0), in the device's memory. Null if there is none. It first
  /// waits for an asynchronous op that is writing the tensor.
  std::byte* raw_data() const {
    if (!has_storage() || numel() == 0) return nullptr;
    if (storage_.block()->is_in_flight) detail::wait_for_background(*this, false);
    return storage_.data() + offset() * element_size(dtype_);
  }

  /// raw_data() as a pointer to `T`.
  /// @throws TypeError if `T` is not the tensor's dtype.
  template <Element T>
  T* data() const {
    if (dtype_of<T>() != dtype_) {
      detail::fail<TypeError>("data", "the tensor holds ", dtype_, ", not ", dtype_of<T>());
    }
    return reinterpret_cast<T*>(raw_data());
  }

  /// A view, by NumPy's basic indexing: `x[{2, Slice(1, {}, 2), NewAxis()}]`.
  DenseTensor operator[](IndexList entries) const;
  DenseTensor operator[](const Index& entry) const { return (*this)[IndexList{entry}]; }
  DenseTensor operator[](std::initializer_list<Index> entries) const {
    return (*this)[IndexList(entries)];
  }

  /// A copy, by NumPy's advanced indexing: `x[ids]` or `x[{Slice(), mask}]`. It is const and
  /// read-only, so that no write is lost in it: index_put_ writes, and index_get copies writably.
  template <class Self = DenseTensor>
  const Self operator[](std::initializer_list<AdvancedIndex<Self>> entries) const {
    return index_get(static_cast<const Self&>(*this), entries).as_read_only();
  }
  template <class Ids, class = decltype(&Ids::memory_layout)>
  const DenseTensor operator[](const Ids& ids) const {
    return (*this)[{ids}];
  }

 private:
  friend class Differentiable<DenseTensor>;
  friend struct detail::DenseAccess;
  friend struct detail::GradAccess;
  friend DenseTensor empty(const Dims& shape, DType dtype, Device device, MemoryLayout layout);

  /// On a new storage, whose bounds need no check.
  DenseTensor(DType dtype, const Dims& shape, Device device, MemoryLayout layout);

  detail::StorageGradSlot* storage_grad() const {
    return storage_ ? &storage_.block()->grad : nullptr;
  }

  Storage storage_;
  detail::Geometry geometry_;
  std::shared_ptr<const LoD> lod_;
  DType dtype_ = DType::float32;
  bool read_only_ = false;
};

/// A new tensor whose elements are uninitialised.
/// @throws ValueError if a size is negative.
/// @throws DeviceError if the device is missing or out of memory.
DenseTensor empty(const Dims& shape, DType dtype = DType::float32, Device device = {},
                  MemoryLayout layout = MemoryLayout::nchw);

/// A tensor on the caller's memory.
/// @param data The element at index (0, ..., 0), aligned for `dtype`.
/// @param strides Counted in elements. By default they are row-major.
/// @param owner It is kept until the last view is destroyed. Without one, keep the memory alive
///     yourself.
/// @aliases The result shares the memory at `data`.
/// @throws ValueError if `data` is misaligned, or the strides do not fit the shape.
///
/// @code
/// std::vector<double> cells(6);
/// sm::fill_(sm::from_blob(cells.data(), sm::DType::float64, {2, 3})[1], 7);
/// assert(cells[2] == 0 && cells[3] == 7);
/// @endcode
DenseTensor from_blob(void* data, DType dtype, const Dims& shape,
                      const std::optional<Dims>& strides = std::nullopt, Device device = {},
                      std::shared_ptr<void> owner = {});

/// The tensor's metadata on one line.
std::string to_string(const DenseTensor& x);

namespace detail {

/// Unchecked access, for views whose result is in bounds by construction.
struct DenseAccess {
  static const Geometry& geometry(const DenseTensor& x) { return x.geometry_; }
  /// An edit may change what dim 0 means, so this drops the LoD.
  static Geometry& geometry(DenseTensor& x) {
    begin_view(x);
    return shard_geometry(x);
  }
  /// The same for a DistTensor's shard, which has no gradient of its own.
  static Geometry& shard_geometry(DenseTensor& x) {
    x.lod_ = nullptr;
    return x.geometry_;
  }
  /// For a `result` whose dim 0 is that of `x`.
  static void share_lod(DenseTensor& result, const DenseTensor& x) { result.lod_ = x.lod_; }
  /// It keeps no memory alive, and passes no gradient on.
  static DenseTensor metadata_of(const DenseTensor& x) {
    DenseTensor result;
    result.storage_ = x.storage_.without_memory();
    result.geometry_ = x.geometry_;
    result.lod_ = x.lod_;
    result.dtype_ = x.dtype_;
    return result;
  }
  static DType& dtype(DenseTensor& x) { return x.dtype_; }
};

/// The addresses that x's elements lie between.
Geometry::Reach address_range(const DenseTensor& x);

/// Whether the address ranges of the two tensors meet.
bool may_share_memory(const DenseTensor& a, const DenseTensor& b);

/// Refuses a geometry that is malformed or leaves a storage of `capacity` elements.
void check_within(std::string_view op, const Geometry& geometry, DType dtype,
                  std::int64_t capacity);

void check_has_storage(std::string_view op, const DenseTensor& x);

/// Refuses a target that overlaps itself.
void check_no_self_overlap(std::string_view op, const Geometry& target);

/// Before a write: waits for the asynchronous ops that use the target, and raises its version.
void begin_write(const DenseTensor& target);

/// Refuses a target that has no storage, is read-only, overlaps itself or needs the write to be
/// recorded for autograd, and begins the write.
void check_writable(std::string_view op, const DenseTensor& target);

}  // namespace detail
}  // namespace stridemesh
