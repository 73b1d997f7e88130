#pragma once

/// @file
/// Ops and their gradients are written once, on AnyTensor, and compiled once.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <stridemesh/dense/selected_rows.h>
#include <stridemesh/dense/views.h>

namespace stridemesh {

class AnyTensor;

/// The entries of an advanced index, such as `{rows, Slice(), mask}`.
template <class T>
using AdvancedIndices = std::vector<AdvancedIndex<T>>;

namespace detail {
class TensorType;

/// Memory for one handle. A DistTensor is too large for malloc's quickest lists.
inline constexpr std::size_t kHandleBytes = 2048;
void* take_handle_room();
void give_handle_room(void* room) noexcept;
}  // namespace detail

/// @private
const detail::TensorType& tensor_type_of(const DenseTensor& x);

/// Holds a DenseTensor or a DistTensor. Every op takes it, and then returns one.
/// @code
/// const sm::AnyTensor any(x);
/// assert(sm::transpose(any).as<sm::DistTensor>().shape() == sm::Dims({6, 4}));
/// @endcode
class AnyTensor {
 public:
  /// Holds the handle `x`, and so shares its elements.
  template <TensorLike T>
  requires(!std::same_as<T, AnyTensor>) explicit AnyTensor(T x)
      : AnyTensor(made_by([&] { return std::move(x); })) {}

  /// Refers to `x`, which must outlive it. Its copies have handles of their own.
  template <TensorLike T>
  static AnyTensor borrow(const T& x) {
    if constexpr (std::same_as<T, AnyTensor>) {
      return {x, x.handle_, false};
    } else {
      return {const_cast<T*>(&x), false};
    }
  }
  /// @private
  template <class Make>
  static AnyTensor made_by(const Make& make) {
    using T = decltype(make());
    static_assert(sizeof(T) <= detail::kHandleBytes);
    std::unique_ptr<void, void (*)(void*)> room(detail::take_handle_room(),
                                                detail::give_handle_room);
    T* const x = new (room.get()) T(make());
    static_cast<void>(room.release());
    return {x, true};
  }

  /// Copies and assignments share the elements.
  AnyTensor(const AnyTensor& other);
  AnyTensor(AnyTensor&& other) noexcept
      : AnyTensor(other, other.handle_, std::exchange(other.owns_, false)) {}
  /// Rebinds the handle.
  AnyTensor& operator=(AnyTensor other) & noexcept {
    std::swap(type_, other.type_);
    std::swap(handle_, other.handle_);
    std::swap(shape_, other.shape_);
    std::swap(dtype_, other.dtype_);
    std::swap(is_distributed_, other.is_distributed_);
    std::swap(owns_, other.owns_);
    return *this;
  }
  ~AnyTensor() {
    if (owns_) destroy();
  }

  /// dtype(), shape(), ndim(), size(), numel(), nbytes(), device(), memory_layout(),
  /// is_contiguous(), is_read_only() and requires_grad() are those of the tensor that it holds.
  DType dtype() const { return dtype_; }
  const Dims& shape() const { return *shape_; }
  int ndim() const { return shape().ndim(); }
  std::int64_t size(std::int64_t dim) const {
    return shape()[detail::wrap_dim("size", dim, ndim())];
  }
  std::int64_t numel() const { return shape().product(); }
  std::int64_t nbytes() const { return numel() * element_size(dtype_); }
  Device device() const;
  MemoryLayout memory_layout() const;
  bool is_contiguous(MemoryLayout order = MemoryLayout::nchw) const;
  bool is_read_only() const;
  bool requires_grad() const;
  /// Whether it is a DistTensor.
  bool is_distributed() const { return is_distributed_; }

  /// A view, by NumPy's basic indexing.
  AnyTensor operator[](IndexList entries) const;

  /// The tensor itself. Throws TypeError if it is of the other type.
  template <TensorLike T>
  const T& as() const& {
    if constexpr (std::same_as<T, AnyTensor>) {
      return *this;
    } else {
      if (is_distributed() == std::same_as<T, DenseTensor>) refuse_type();
      return *static_cast<const T*>(handle_);
    }
  }
  template <TensorLike T>
  T as() && {
    if (!owns_) return as<T>();
    return std::move(const_cast<T&>(as<T>()));
  }

  /// @private
  const detail::TensorType& type() const { return *type_; }
  /// Gives a borrower a handle of its own.
  void own() {
    if (!owns_) *this = AnyTensor(*this);
  }
  /// @private
  void* handle() const { return handle_; }

 private:
  template <class T>
  AnyTensor(T* x, bool owns)
      : type_(&tensor_type_of(*x)),
        handle_(x),
        shape_(&x->shape()),
        dtype_(x->dtype()),
        is_distributed_(!std::same_as<T, DenseTensor>),
        owns_(owns) {}
  AnyTensor(const AnyTensor& like, void* handle, bool owns)
      : type_(like.type_),
        handle_(handle),
        shape_(like.shape_),
        dtype_(like.dtype_),
        is_distributed_(like.is_distributed_),
        owns_(owns) {}

  void destroy() noexcept;
  [[noreturn]] void refuse_type() const;

  const detail::TensorType* type_;
  void* handle_;
  const Dims* shape_;
  DType dtype_;
  bool is_distributed_;
  bool owns_;
};

/// slice(), select(), permute(), unsqueeze(), diagonal(), unfold(), expand(), view(), reshape(),
/// as_real(), as_complex() and as_strided() give the view of the tensor that `x` holds.
AnyTensor slice(const AnyTensor& x, std::int64_t dim, const Slice& range);
AnyTensor select(const AnyTensor& x, std::int64_t dim, std::int64_t index);
AnyTensor permute(const AnyTensor& x, const Dims& dims);
AnyTensor unsqueeze(const AnyTensor& x, std::int64_t dim);
AnyTensor diagonal(const AnyTensor& x, std::int64_t offset = 0, std::int64_t dim1 = 0,
                   std::int64_t dim2 = 1);
AnyTensor unfold(const AnyTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step);
AnyTensor expand(const AnyTensor& x, const Dims& shape);
AnyTensor view(const AnyTensor& x, const Dims& shape);
AnyTensor reshape(const AnyTensor& x, const Dims& shape);
AnyTensor as_real(const AnyTensor& x);
AnyTensor as_complex(const AnyTensor& x);
AnyTensor as_strided(const AnyTensor& x, const Dims& shape, const Dims& strides,
                     std::optional<std::int64_t> offset = std::nullopt);
/// clone(), contiguous(), to(), copy_(), fill_(), cat(), stack() and nonzero() act on the tensors
/// that their arguments hold.
AnyTensor clone(const AnyTensor& x);
AnyTensor contiguous(const AnyTensor& x, MemoryLayout layout = MemoryLayout::nchw);
AnyTensor to(const AnyTensor& x, DType dtype);
AnyTensor copy_(const AnyTensor& target, const AnyTensor& source);
AnyTensor fill_(const AnyTensor& target, const Scalar& value);
AnyTensor cat(const std::vector<AnyTensor>& tensors, std::int64_t dim = 0);
AnyTensor stack(const std::vector<AnyTensor>& tensors, std::int64_t dim = 0);
AnyTensor nonzero(const AnyTensor& x);
/// Zeros in the layout of `x`, with Partial axes replicated.
AnyTensor zeros_like(const AnyTensor& x);

}  // namespace stridemesh
