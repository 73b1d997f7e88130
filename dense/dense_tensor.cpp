#include <algorithm>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh {
namespace {

using detail::fail;
using detail::Geometry;

void check_geometry(std::string_view op, const Geometry& geometry, DType dtype) {
  detail::check_shape(op, geometry.shape, element_size(dtype));
  if (geometry.strides.size() != geometry.shape.size()) {
    fail<ValueError>(op, "shape ", geometry.shape, " and strides ", geometry.strides,
                     " differ in length");
  }
  // Strides that reach nothing are never checked against the storage, yet views multiply them.
  constexpr std::int64_t kLargest = std::int64_t{1} << 58;
  for (int d = 0; d < geometry.ndim(); ++d) {
    std::int64_t span = 0;
    if (__builtin_mul_overflow(geometry.strides[d], std::max<std::int64_t>(geometry.shape[d], 1),
                               &span) ||
        span > kLargest || span < -kLargest) {
      fail<ValueError>(op, "shape ", geometry.shape, " with strides ", geometry.strides,
                       " overflows");
    }
  }
}

}  // namespace

DenseTensor::DenseTensor(Storage storage, DType dtype, const Dims& shape, const Dims& strides,
                         std::int64_t offset, MemoryLayout layout)
    : storage_(std::move(storage)),
      geometry_{shape, strides, offset, shape.ndim() < 3 ? MemoryLayout::nchw : layout},
      dtype_(dtype) {
  constexpr std::string_view kOp = "DenseTensor";
  if (!has_storage()) {
    check_geometry(kOp, geometry_, dtype);
    return;
  }
  detail::check_within(kOp, geometry_, dtype, storage_.nbytes() / element_size(dtype));
  const std::int64_t alignment = element_size(dtype) / (is_complex(dtype) ? 2 : 1);
  if (reinterpret_cast<std::uintptr_t>(raw_data()) % alignment != 0) {
    fail<ValueError>(kOp, "memory for ", dtype, " must be aligned to ", alignment, " bytes");
  }
}

DenseTensor DenseTensor::as_read_only() const {
  DenseTensor result = *this;
  result.read_only_ = true;
  return result;
}

DenseTensor empty(const Dims& shape, DType dtype, Device device, MemoryLayout layout) {
  detail::check_shape("empty", shape, element_size(dtype));
  return {dtype, shape, device, layout};
}

DenseTensor::DenseTensor(DType dtype, const Dims& shape, Device device, MemoryLayout layout)
    : storage_(Storage::allocate(shape.product() * element_size(dtype), device)),
      geometry_(Geometry::dense(shape, layout)),
      dtype_(dtype) {
  if (shape.ndim() < 3) geometry_.layout = MemoryLayout::nchw;
  // Only strides that reach nothing can overflow.
  if (storage_.nbytes() == 0) check_geometry("empty", geometry_, dtype);
}

DenseTensor from_blob(void* data, DType dtype, const Dims& shape,
                      const std::optional<Dims>& strides, Device device,
                      std::shared_ptr<void> owner) {
  detail::check_shape("from_blob", shape, element_size(dtype));
  const Geometry geometry = strides ? Geometry{shape, *strides} : Geometry::dense(shape);
  check_geometry("from_blob", geometry, dtype);
  const auto [begin, end] = geometry.reach("from_blob");
  const std::int64_t size = element_size(dtype);
  detail::check_shape("from_blob", {end - begin}, size);
  std::byte* first = data == nullptr ? nullptr : static_cast<std::byte*>(data) + begin * size;
  return {Storage::borrow(first, (end - begin) * size, device, std::move(owner)), dtype, shape,
          geometry.strides, -begin};
}

std::string to_string(const DenseTensor& x) {
  return detail::concat("DenseTensor(", x.dtype(), ", shape ", x.shape(), ", strides ", x.strides(),
                        ", ", x.has_storage() ? to_string(x.device()) : "no storage", ")");
}

namespace detail {

Geometry::Reach address_range(const DenseTensor& x) {
  const auto [begin, end] = DenseAccess::geometry(x).reach("overlap");
  const auto base = reinterpret_cast<std::intptr_t>(x.storage().data());
  return {base + begin * element_size(x.dtype()), base + end * element_size(x.dtype())};
}

bool may_share_memory(const DenseTensor& a, const DenseTensor& b) {
  const auto lies_below = [](const Storage& lower, const Storage& upper) {
    return reinterpret_cast<std::intptr_t>(lower.data()) + lower.nbytes() <=
           reinterpret_cast<std::intptr_t>(upper.data());
  };
  if (lies_below(a.storage(), b.storage()) || lies_below(b.storage(), a.storage())) return false;
  if (a.raw_data() == nullptr || b.raw_data() == nullptr || a.device() != b.device()) return false;
  const Geometry::Reach first = address_range(a);
  const Geometry::Reach second = address_range(b);
  return first.begin < second.end && second.begin < first.end;
}

void check_within(std::string_view op, const Geometry& geometry, DType dtype,
                  std::int64_t capacity) {
  check_geometry(op, geometry, dtype);
  const auto [begin, end] = geometry.reach(op);
  if (begin < 0 || end > capacity) {
    fail<ValueError>(op, "shape ", geometry.shape, " with strides ", geometry.strides,
                     " and offset ", geometry.offset, " reaches elements ", begin, " to ", end - 1,
                     " of a storage that has ", capacity);
  }
}

void check_has_storage(std::string_view op, const DenseTensor& x) {
  if (!x.has_storage()) fail<ValueError>(op, "the tensor of shape ", x.shape(), " has no storage");
}

void check_no_self_overlap(std::string_view op, const Geometry& target) {
  if (target.overlaps_itself()) {
    fail<ValueError>(op, "the target overlaps itself: shape ", target.shape, " has strides ",
                     target.strides, "; write to its base, or call clone() first");
  }
}

void begin_write(const DenseTensor& target) {
  if (!target.has_storage()) return;
  if (target.storage().block()->is_in_flight) wait_for_background(target, true);
  target.storage().declare_write();
}

void check_writable(std::string_view op, const DenseTensor& target) {
  check_has_storage(op, target);
  if (target.is_read_only()) {
    fail<ValueError>(op, "the target of shape ", target.shape(),
                     " is read-only; call clone() for a copy that can be written");
  }
  GradAccess::check_write(op, target);
  check_no_self_overlap(op, DenseAccess::geometry(target));
  begin_write(target);
}

}  // namespace detail
}  // namespace stridemesh
