#pragma once

/// @file
/// Both types of tensor have the members of Differentiable.

#include <atomic>
#include <memory>
#include <string_view>
#include <vector>

#include <stridemesh/dense/dtype.h>

namespace stridemesh {

template <class T>
class SelectedRowsOf;

/// Whether this thread's ops record what their gradients need.
bool is_grad_enabled();

/// Turns the recording of gradients on or off for this thread, while it lives.
class [[nodiscard]] GradMode {
 public:
  /// Sets is_grad_enabled(). The destructor brings the previous value back.
  explicit GradMode(bool enabled);
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool before_;
};

/// A guard under which no op is recorded, and leaves may be written.
/// @code
/// const sm::DistTensor w = sm::clone(x).requires_grad_();
/// const auto updating = sm::no_grad();
/// w -= 0.1 * x;
/// @endcode
inline GradMode no_grad() { return GradMode(false); }

namespace detail {

struct GradNode;

/// Shared by a tensor and its views: which op last gave their storage its value.
struct GradState {
  std::shared_ptr<GradNode> node;  ///< Null if no gradient flows.
  std::size_t output = 0;
  DType dtype = DType::float32;  ///< Of one real number. A view as another dtype has no gradient.
  std::shared_ptr<GradNode> frozen_leaf{};  ///< It keeps its gradient for requires_grad_(true).
  bool hides_gradient = false;  ///< A view, under no_grad(), of a tensor that requires a gradient.
};

/// The state of the handles that have none of their own. A recorded write gives it a node.
struct StorageGrad {
  GradState state;
  std::vector<std::weak_ptr<GradNode>> readers;  ///< The nodes that have saved this storage.
};

/// Most storages never need a StorageGrad.
class StorageGradSlot {
 public:
  StorageGradSlot() = default;
  StorageGradSlot(const StorageGradSlot&) = delete;
  StorageGradSlot& operator=(const StorageGradSlot&) = delete;
  ~StorageGradSlot() { delete get(); }

  StorageGrad* get() const { return made_.load(std::memory_order_acquire); }
  StorageGrad& made();

 private:
  std::atomic<StorageGrad*> made_ = nullptr;
};

template <class T>
struct Autograd;
struct GradAccess;

void set_grad_enabled(bool enabled);
/// Refuses, unless no_grad() is on.
void check_unrecorded_write(std::string_view op, const GradState& state);

}  // namespace detail

/// The base of DenseTensor and DistTensor, which `Self` stands for.
template <class Self>
class Differentiable {
 public:
  /// Whether a gradient flows through this tensor.
  bool requires_grad() const {
    const detail::GradState* state = grad_state();
    return state != nullptr && state->node != nullptr && has_parts_of(state->dtype);
  }

  /// Makes this handle, and the copies and views taken from it later, a leaf whose gradient
  /// backward() adds to grad().
  /// @throws TypeError unless it holds complex numbers, or floats of 16 bits or more.
  /// @throws ValueError if it overlaps itself.
  Self& requires_grad_(bool needed = true) & {  // NOLINT(readability-identifier-naming)
    detail::Autograd<Self>::set_leaf(static_cast<Self&>(*this), needed);
    return static_cast<Self&>(*this);
  }
  Self requires_grad_(bool needed = true) && {  // NOLINT(readability-identifier-naming)
    return std::move(requires_grad_(needed));
  }

  /// A view through which no gradient flows.
  Self detach() const {
    Self result = self();
    result.grad_state_ = std::make_shared<detail::GradState>();
    return result;
  }

  /// Whether this is a leaf that backward() has reached.
  bool has_grad() const { return detail::Autograd<Self>::has_grad(self()); }

  /// A leaf's gradient, in the leaf's layout with Partial axes replicated. sparse_grad() gives only
  /// the rows that were read, for a table that only sparse embeddings have used.
  /// @throws ValueError if there is no such gradient.
  Self grad() const { return detail::Autograd<Self>::grad(self()); }
  SelectedRowsOf<Self> sparse_grad() const { return detail::Autograd<Self>::sparse_grad(self()); }
  /// Drops the gradient, so that the next backward() starts from zero.
  void zero_grad() const { detail::Autograd<Self>::zero_grad(self()); }

 private:
  friend struct detail::GradAccess;

  const Self& self() const { return static_cast<const Self&>(*this); }

  detail::GradState* grad_state() const {
    if (grad_state_) return grad_state_.get();
    const detail::StorageGradSlot* slot = self().storage_grad();
    detail::StorageGrad* shared = slot != nullptr ? slot->get() : nullptr;
    return shared != nullptr ? &shared->state : nullptr;
  }

  bool has_parts_of(DType part) const {
    const DType own = self().dtype();
    if (!is_complex(own)) return own == part;
    return part == (own == DType::complex64 ? DType::float32 : DType::float64);
  }

  std::shared_ptr<detail::GradState> grad_state_;
};

namespace detail {

struct GradAccess {
  template <class T>
  static std::shared_ptr<GradState>& own_state(Differentiable<T>& x) {
    return x.grad_state_;
  }
  /// Refuses a write that autograd should have recorded.
  template <class T>
  static void check_write(std::string_view op, const Differentiable<T>& target) {
    if (target.requires_grad() || (target.grad_state_ && target.grad_state_->hides_gradient)) {
      check_unrecorded_write(op, *target.grad_state());
    }
  }
  template <class T>
  static StorageGradSlot* of_storage(const T& x) {
    return x.storage_grad();
  }
};

/// Whether an op on x must be recorded.
template <class T>
bool is_recorded(const T& x) {
  return x.requires_grad() && is_grad_enabled();
}

/// For a handle that is about to become a view. Under no_grad() that passes no gradient on.
template <class T>
void begin_view(T& x) {
  if (x.requires_grad() && !is_grad_enabled()) [[unlikely]] {
    (GradAccess::own_state(x) = std::make_shared<GradState>())->hides_gradient = true;
  }
}

}  // namespace detail
}  // namespace stridemesh
