#include <algorithm>

#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh {
namespace {

const detail::TensorType::Functions& of(const AnyTensor& x) { return x.type().functions; }

AnyTensor joined(std::string_view op, const std::vector<AnyTensor>& tensors, std::int64_t dim) {
  if (tensors.empty()) detail::fail<ValueError>(op, "the list of tensors is empty");
  const AnyTensor& leader = *std::ranges::max_element(tensors, {}, &AnyTensor::is_distributed);
  std::vector<AnyTensor> alike;
  alike.reserve(tensors.size());
  for (const AnyTensor& x : tensors) alike.push_back(detail::beside(op, leader, x));
  return of(leader).join(alike, dim, op == "stack");
}

/// Tensors that outlive it, in other thread-local objects, find it closed.
struct SpareRoom {
  void* room = nullptr;
  bool is_open = true;
};
thread_local SpareRoom spare;

struct SpareRoomOwner {
  ~SpareRoomOwner() { operator delete(std::exchange(spare, {nullptr, false}).room); }
};

}  // namespace

void* detail::take_handle_room() {
  if (spare.room != nullptr) return std::exchange(spare.room, nullptr);
  return operator new(kHandleBytes);
}

void detail::give_handle_room(void* room) noexcept {
  if (spare.room != nullptr || !spare.is_open) return operator delete(room);
  static thread_local const SpareRoomOwner kOwner;
  spare.room = room;
}

AnyTensor::AnyTensor(const AnyTensor& other) : AnyTensor(of(other).copy_handle(other)) {}
void AnyTensor::destroy() noexcept {
  of(*this).destroy(handle_);
  detail::give_handle_room(handle_);
}

void AnyTensor::refuse_type() const {
  detail::fail<TypeError>("as", "the tensor of shape ", shape(), " is a ",
                          is_distributed() ? "DistTensor" : "DenseTensor");
}

Device AnyTensor::device() const { return of(*this).device(*this); }
MemoryLayout AnyTensor::memory_layout() const { return of(*this).memory_layout(*this); }
bool AnyTensor::is_contiguous(MemoryLayout order) const {
  return of(*this).is_contiguous(*this, order);
}
bool AnyTensor::is_read_only() const { return of(*this).is_read_only(*this); }
bool AnyTensor::requires_grad() const { return of(*this).requires_grad(*this); }
AnyTensor AnyTensor::operator[](IndexList entries) const { return of(*this).index(*this, entries); }

AnyTensor slice(const AnyTensor& x, std::int64_t dim, const Slice& range) {
  return of(x).slice(x, dim, range);
}
AnyTensor select(const AnyTensor& x, std::int64_t dim, std::int64_t index) {
  return of(x).select(x, dim, index);
}
AnyTensor permute(const AnyTensor& x, const Dims& dims) { return of(x).permute(x, dims); }
AnyTensor unsqueeze(const AnyTensor& x, std::int64_t dim) { return of(x).unsqueeze(x, dim); }
AnyTensor diagonal(const AnyTensor& x, std::int64_t offset, std::int64_t dim1, std::int64_t dim2) {
  return of(x).diagonal(x, offset, dim1, dim2);
}
AnyTensor unfold(const AnyTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step) {
  return of(x).unfold(x, dim, size, step);
}
AnyTensor expand(const AnyTensor& x, const Dims& shape) { return of(x).expand(x, shape); }
AnyTensor view(const AnyTensor& x, const Dims& shape) { return of(x).view(x, shape); }
AnyTensor reshape(const AnyTensor& x, const Dims& shape) { return of(x).reshape(x, shape); }
AnyTensor as_real(const AnyTensor& x) { return of(x).as_real(x); }
AnyTensor as_complex(const AnyTensor& x) { return of(x).as_complex(x); }
AnyTensor as_strided(const AnyTensor& x, const Dims& shape, const Dims& strides,
                     std::optional<std::int64_t> offset) {
  return of(x).as_strided(x, shape, strides, offset);
}
AnyTensor clone(const AnyTensor& x) { return of(x).clone(x); }
AnyTensor contiguous(const AnyTensor& x, MemoryLayout layout) {
  return of(x).contiguous(x, layout);
}
AnyTensor to(const AnyTensor& x, DType dtype) { return of(x).to(x, dtype); }
AnyTensor copy_(const AnyTensor& target, const AnyTensor& source) {
  return of(target).copy(target, source);
}
AnyTensor fill_(const AnyTensor& target, const Scalar& value) {
  return of(target).fill(target, value);
}
AnyTensor cat(const std::vector<AnyTensor>& tensors, std::int64_t dim) {
  return joined("cat", tensors, dim);
}
AnyTensor stack(const std::vector<AnyTensor>& tensors, std::int64_t dim) {
  return joined("stack", tensors, dim);
}
AnyTensor nonzero(const AnyTensor& x) { return of(x).nonzero(x); }
AnyTensor zeros_like(const AnyTensor& x) {
  return fill_(x.type().empty_grad("zeros_like", x, x.device(), detail::GradLayout::reduced), 0);
}

}  // namespace stridemesh
