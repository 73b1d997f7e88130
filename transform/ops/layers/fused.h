#pragma once

// From a layer's tensors to the jobs of kernels/layers.h.

#include <vector>

#include <stridemesh/kernels/layers.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>

namespace stridemesh::detail {

/// Whether there are fused kernels for these.
bool can_fuse(DeviceType device, std::initializer_list<DType> dtypes);
/// The same for a tensor, which must also have elements, and the usual memory layout.
bool can_fuse(const AnyTensor& x);

/// Refuses all but the floats that x's device has arithmetic for.
void check_floats(std::string_view op, const AnyTensor& x);

/// Whether each rank that has a part of a row has all of it. Rows are the dims from `first_dim` on.
bool has_local_rows(const AnyTensor& x, int first_dim);

/// The rule of a kernel that runs where its first tensor lies, and has one output like that. The
/// other tensors broadcast to it, and have gone through beside_rows().
OpRule row_rule(const OpArgs& args);
/// An optional tensor, on the ranks that hold the parts of x that it goes with.
OpArg beside_rows(std::string_view op, const AnyTensor& x, const OpArg& other);

/// Fits tensors to a job, and keeps them until it is queued.
class FusedCall {
 public:
  FusedCall(std::string_view op, Device device) : op_(op), device_(device) {}
  explicit FusedCall(const KernelArgs& local)
      : FusedCall(local.args.name, local.output().device()) {}

  /// x is copied only if it has no view as evenly spaced rows on the device.
  layers::FloatRows rows(const DenseTensor& x, std::int64_t width);
  /// For a parameter that may be left out.
  layers::FloatRows rows(const KernelArgs& local, ArgKey key, std::int64_t width) {
    return local.args.has(key) ? rows(local.input(key), width) : layers::FloatRows();
  }

  /// The elements in row-major order.
  template <class T>
  T* list(const DenseTensor& x) {
    return reinterpret_cast<T*>(block(x, dtype_of<T>()));
  }
  template <class T>
  T* list(const KernelArgs& local, ArgKey key) {
    return local.args.has(key) ? list<T>(local.input(key)) : nullptr;
  }

  /// For a tensor that the job takes as it is.
  std::byte* keep(DenseTensor x) { return kept_.emplace_back(std::move(x)).raw_data(); }

  void run(const layers::Job& job) const;

 private:
  std::byte* block(const DenseTensor& x, DType dtype);

  std::string_view op_;
  Device device_;
  std::vector<DenseTensor> kept_;
};

/// x in the dtype that carries its arithmetic, for a composite form that runs on shards.
DenseTensor widened_on(Device device, const DenseTensor& x, DType dtype);

}  // namespace stridemesh::detail
