#pragma once

/// @file
/// An op, built in or a user's, is one OpDef.

#include <any>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <boost/container/static_vector.hpp>

#include <stridemesh/kernels/dim_rule.h>
#include <stridemesh/transform/op_args.h>

namespace stridemesh {

/// What a parameter of an op takes.
enum class ArgType : std::uint8_t {
  tensor,
  operand,  ///< A tensor or a number.
  ids,      ///< A tensor of integers that pick elements.
  tensors,
  indices,  ///< An advanced index.
  number,
  integer,
  real,
  flag,
  dims,
  choice,
  object,  ///< Any other value, in a std::any.
  dtype,
  text,  ///< A std::string, in a std::any.
};

/// One parameter of an op.
struct OpParam {
  /// Its `name` and its `type`.
  std::string name;
  ArgType type = ArgType::tensor;
  /// The default. kOptional lets the argument be left out.
  std::optional<OpArg> fallback{};
  /// Whether the op writes this tensor, which is then one of its results.
  Access access = Access::in;
  /// The names that a choice has in Python, in the order of its enum.
  std::vector<std::string> choices{};
};

/// The default of a parameter that may be left out.
inline const std::optional<OpArg> kOptional{std::in_place};

/// One result of a call, as a rule describes it.
struct OpOutput {
  /// Its global `shape`, its `dtype`, and the `labels` of its dims.
  Dims shape;
  DType dtype = DType::float32;
  Dims labels{};
  /// If set, partial values are kept in this wider dtype and reduced at once.
  std::optional<DType> partial_dtype{};
  /// The parameter that this output is, if the op writes one.
  std::optional<std::size_t> param{};
};

/// What an op makes of one call's shapes and dtypes. Dims with one label, a number below 64, are
/// sharded alike; kNoLabel marks a dim of size 1 that is broadcast.
struct OpRule {
  /// The results.
  boost::container::small_vector<OpOutput, 1> outputs{};
  /// For each tensor argument. With none, the op is elementwise: all broadcast to the output.
  boost::container::small_vector<Dims, 2> labels{};
  /// A bit for each label that the kernel must see all of.
  std::uint64_t unsharded = 0;
  /// Joins the results of ranks that share out a label which an output lacks.
  ReduceOp reduce = ReduceOp::sum;
  /// The kernel adds to the parameters that it writes, so ranks can each add a share.
  bool accumulates = false;
  /// The kernel may ask for its offsets, so each shard must be an interval of each dim.
  bool uses_offsets = false;
  /// The kernel itself brings DenseTensors to its device.
  bool takes_any_device = false;
  /// For each tensor argument, how many leading dims to broadcast against the others', or -1.
  std::vector<int> leading_dims{};

  /// `device_kernel`, `compute_dtype` and `attributes` pass on what a built-in op's rule has found
  /// out for a kernel of the device's own set.
  const Kernel* device_kernel = nullptr;
  DType compute_dtype = DType::float32;
  boost::container::static_vector<Scalar, 3> attributes{};
};

/// The usual way to write a rule, with a letter for each dim.
struct LabelRule {
  /// As in `...d,d->...d`, there is a term for each parameter that holds tensors, and after `->`
  /// one for each that is written and then for each new output. The dims that `...` stands for
  /// broadcast.
  std::string dims;
  /// The labels that the kernel must see all of, such as that of a row which it normalizes.
  std::string unsharded{};
  /// Set it if results from parts of a label that an output lacks make the right one under this
  /// op. That output is then Partial. Otherwise such a label is unsharded.
  std::optional<ReduceOp> reduce{};
  /// Set it if the kernel only adds to the parameters that it writes.
  bool accumulates = false;
  /// The shapes of the new outputs, where the inputs do not give the size of every label.
  std::function<std::vector<Dims>(const OpArgs&)> shapes{};
  /// Those of the new outputs. By default they have the first tensor's.
  std::vector<DType> dtypes{};
  /// Runs on all ranks before any data moves, to refuse bad arguments.
  std::function<void(const OpArgs&)> check{};

  /// Applies the rule to a call.
  OpRule operator()(const OpArgs& args) const;
};

/// What a kernel gets: this rank's part of each tensor, and where that lies in the global one.
struct KernelArgs {
  const OpArgs& args;  ///< The global shapes, and the arguments that are no tensors.
  /// What the op's rule made of the call.
  const OpRule& rule;
  /// This rank's parts of the `inputs`, one for each tensor in `args`, and of the `outputs`.
  std::span<const DenseTensor* const> inputs;
  std::span<const DenseTensor* const> outputs;
  std::span<const std::int64_t> offsets{};  ///< By label; empty if all are 0.

  /// input() and input_list() give this rank's part of a parameter, and output() that of a result.
  const DenseTensor& input(ArgKey key) const;
  std::vector<DenseTensor> input_list(ArgKey key) const;
  const DenseTensor& output(std::size_t index = 0) const { return *outputs[index]; }

  /// The global index at which this rank's part of a LabelRule's label begins.
  std::int64_t offset(char label) const;
  /// The same for each dim of an output.
  Dims output_offset(std::size_t index = 0) const;
};

/// Computes an op on one rank's parts, and knows nothing of ranks.
struct OpKernel {
  /// It queues its work on the current stream.
  std::function<void(const KernelArgs&)> function;
  /// Unset, it serves every device.
  std::optional<DeviceType> device = DeviceType::cpu;
  /// Those of the first tensor that it serves; empty means all.
  std::vector<DType> dtypes{};
  /// What every tensor is fitted to, and outputs are written back from. Unset, tensors come as they
  /// are: they may be strided, and may share memory.
  std::optional<ArgNeeds> needs = ArgNeeds{.contiguous = true};
};

/// What a gradient gets: the call, in which only the tensors that it `reads` have elements.
struct GradientArgs : OpArgs {
  /// The gradient of each result.
  std::span<const AnyTensor> douts;
  /// @private
  std::function<const AnyTensor&(std::size_t)> results;
  /// @private
  std::any& cache;
  std::size_t item = 0;  ///< Which tensor of a list this gradient is for.

  /// A result of the call.
  const AnyTensor& result(std::size_t index = 0) const { return results(index); }

  /// make(), which runs once for all the gradients of a call.
  template <class Make>
  const auto& once(const Make& make) const {
    if (!cache.has_value()) cache = make();
    return std::any_cast<const decltype(make())&>(cache);
  }
};

/// A gradient may have any layout and dtype, and a shape that its input broadcasts to.
using GradientValue = std::variant<AnyTensor, SelectedRowsOf<AnyTensor>>;

/// The gradient of one parameter.
struct OpGradient {
  /// The parameter.
  std::string of;
  /// `dout` is the gradient of the first result.
  std::function<GradientValue(const AnyTensor& dout, const GradientArgs& args)> formula;
  /// The parameters whose elements it uses, and "result". Unset, it is all of them.
  std::optional<std::vector<std::string>> reads{};
};

/// How an op appears in Python, and what the dispatcher may assume of it.
struct OpTraits {
  /// In Python it is also a method of tensors.
  bool is_method = false;
  /// It also has the forms `name_` and `out=`.
  bool is_elementwise = false;
  /// It only edits metadata, and never waits for another rank.
  bool is_instant = false;
  /// It does no arithmetic, so `name_grad` takes any dtype and keeps Partial.
  bool only_moves_data = false;
  /// Python returns its results as a list.
  bool returns_list = false;
  /// Python's operator, without its underscores.
  const char* symbol = nullptr;
  /// Python's annotation of the result, if that is neither one tensor nor a list.
  const char* result_type = nullptr;
  /// Python names two results `values` and `indices`.
  bool returns_indices = false;
};

/// The arguments of several calls.
using OpSamples = std::vector<std::vector<OpArg>>;

/// All that the library knows of an op. It then runs on dense and sharded tensors in every layout.
/// @code
/// static const sm::OpDef& twice = sm::register_op({
///     .name = "twice",
///     .params = {{"x"}},
///     .rule = sm::LabelRule{.dims = "...->..."},
///     .kernels = {{.function = [](const sm::KernelArgs& k) {
///       sm::mul_out(k.output(), k.input("x"), 2);
///     }}},
/// });
/// assert(sm::item(sm::call_op(twice, x)[{3, 5}])->to<float>() == 46);
/// @endcode
struct OpDef {
  /// Its `name`, its `doc` text for Python, and its `params`.
  std::string name;
  std::string doc{};
  std::vector<OpParam> params;
  /// Checks a call on its global shapes, and gives those of its results. Kernels need one.
  std::function<OpRule(const OpArgs&)> rule{};
  /// Whether the op on the partial values of Partial tensors gives those of its result.
  std::function<bool(const OpArgs&, const OpRule&, ReduceOp)> commutes{};
  /// The tensors' device and the first one's dtype choose among them.
  std::vector<OpKernel> kernels{};
  /// The op made of other ops. It runs where no kernel serves, or a label that the kernel needs
  /// unsharded is sharded.
  std::function<OpResults(const OpArgs&)> composite{};
  /// With none, the composite is differentiated.
  std::vector<OpGradient> gradients{};
  /// Arguments on which tests check the op and its gradients in every layout.
  std::function<OpSamples()> samples{};
  /// How it appears in Python.
  OpTraits traits{};
};

/// Adds an op for all threads, and for Python's `find_op`.
/// @return The definition, which lives as long as the process.
/// @throws ValueError if it is malformed, or another user's op has its name. The names of built-in
///     ops are free.
const OpDef& register_op(OpDef op);

/// The user's op of this name, or else the built-in one.
/// @throws ValueError if there is neither.
const OpDef& find_op(std::string_view name);

/// The library's own ops.
std::vector<const OpDef*> builtin_ops();

namespace detail {

/// One whose name begins with "_" serves other ops, and is not listed. One named like "add.alpha"
/// is an overload of add that takes more arguments.
const OpDef& define_builtin(OpDef op);
const OpDef& builtin_op(std::string_view name);
bool is_builtin(const OpDef& op);
void check_definition(const OpDef& op);

inline bool holds_tensors(ArgType type) { return type <= ArgType::indices; }

/// The rule for operands that bind_rule() has labelled. `dtype_of` gives that of an operand.
OpRule rule_from(const BoundRule& bound, std::span<const RuleOperand> operands,
                 std::span<const std::size_t> params,
                 const std::function<DType(std::size_t)>& dtype_of);

/// The tensor that the caller gave for an output, or null.
const AnyTensor* given_output(const OpArgs& args, const OpRule& rule, std::size_t index);

}  // namespace detail
}  // namespace stridemesh
