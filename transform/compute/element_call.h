#pragma once

// One elementwise op, from the checks of its operands to its kernel. The checks read only shapes,
// dtypes and numbers, so all ranks decide alike.

#include <span>
#include <string_view>

#include <boost/container/static_vector.hpp>

#include <stridemesh/kernels/element_op.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/transform/compute/operand.h>

namespace stridemesh::detail {

inline constexpr int kMaxElementInputs = 3;
template <class T>
using PerInput = boost::container::static_vector<T, kMaxElementInputs>;

struct ElementSpec {
  std::string_view name;  ///< As the user called it.
  ElementOp op;
  bool on_truth = false;  ///< Operands are first cast to bool.
};

/// The dtype that PyTorch gives these operands. A number counts only by its kind, and so does a 0-d
/// tensor beside one with dims.
DType promoted_dtype(std::string_view op, std::span<const OperandInfo* const> operands);

/// Widens `shape` so that `other` broadcasts to it. False if they do not broadcast together.
bool broadcast_with(Dims& shape, const Dims& other);

class ElementCall {
 public:
  template <class T>
  ElementCall(const ElementSpec& spec, std::span<const Operand<T>> operands, DeviceType device)
      : spec_(spec) {
    for (const OperandInfo& operand : operands) operands_.push_back(&operand);
    resolve(device);
  }

  const Dims& shape() const { return shape_; }
  DType dtype() const { return result_; }

  /// Refuses a given output that cannot take the result. The operands then broadcast to it.
  void set_output(const Dims& shape, DType dtype);

  /// Whether the op on the addends of Partial(`reduce`) tensors gives the addends of its result.
  bool commutes_with(ReduceOp reduce) const;

  /// `inputs` has one entry for each operand, null for a number. They are read before `out` is
  /// written, and broadcast to it.
  void run(const DenseTensor& out, std::span<const DenseTensor* const> inputs) const;

 private:
  void resolve(DeviceType device);
  DType choose_dtype() const;
  DType dtype_of_input(std::size_t input) const;
  Scalar number_for_kernel(std::size_t input) const;

  ElementSpec spec_;
  PerInput<const OperandInfo*> operands_;
  PerInput<Scalar> numbers_;
  Dims shape_;
  DType computed_in_ = DType::float32;
  DType result_ = DType::float32;
  const Kernel* kernel_ = nullptr;
};

}  // namespace stridemesh::detail
