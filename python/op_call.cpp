#include "op_call.h"

#include <algorithm>
#include <array>
#include <memory>

#include <stridemesh/transform/ops/grads.h>

#include "gil.h"
#include "torch_autograd.h"

namespace stridemesh::python {
namespace {

template <std::derived_from<Tensor> X>
Operand as_operand(X x) {
  Operand operand;
  static_cast<Tensor&>(operand) = std::move(x);
  return operand;
}

/// A number stays one, so that the ranks compare it.
OpArg read_object(const Site& site, nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyLong_CheckExact(raw) || PyFloat_CheckExact(raw) || PyBool_Check(raw)) {
    return read(As<Scalar>(), site, object);
  }
  return std::any(share(nb::borrow(object)));
}

/// PyTorch's names for the results of sort() and its kin.
nb::object with_indices(const nb::object& pair) {
  return nb::module_::import_("stridemesh._results").attr("ValuesAndIndices")(*pair);
}

nb::object tuple_or_one(OpResults& results, bool is_list) {
  if (!is_list && results.size() == 1) return to_python(As<AnyTensor>(), std::move(results[0]));
  nb::list items;
  for (AnyTensor& x : results) items.append(to_python(As<AnyTensor>(), std::move(x)));
  return nb::tuple(items);
}

}  // namespace

OpCall::OpCall(const OpDef& op, std::string_view name, std::span<const nb::handle> objects)
    : op_(op), name_(name), fitter_(name), values_(objects.size(), boost::container::default_init) {
  for (std::size_t place = 0; place < objects.size(); ++place) read_argument(place, objects[place]);
}

void OpCall::hold(std::size_t place, Operand&& operand) {
  fitter_.consider(operand);
  held_.emplace_back(std::move(operand), place);
}

void OpCall::read_argument(std::size_t place, nb::handle object) {
  const OpParam& param = op_.params[place];
  const Site site{name_, param.name};
  OpArg& value = values_[place];
  if (object.is_none() &&
      (param.type == ArgType::object || (param.fallback && param.fallback->is_none()))) {
    return;
  }
  switch (param.type) {
    case ArgType::tensor:
      return hold(place, param.access == Access::in ? as_operand(read(As<Tensor>(), site, object))
                                                    : as_operand(read(As<Target>(), site, object)));
    case ArgType::operand: {
      Operand operand = read(As<Operand>(), site, object);
      return operand.number ? void(value = *operand.number) : hold(place, std::move(operand));
    }
    case ArgType::ids:
      return hold(place, as_operand(read(As<Ids>(), site, object)));
    case ArgType::tensors:
      value = std::vector<AnyTensor>();
      for (Tensor& x : read(As<std::vector<Tensor>>(), site, object)) hold(place, as_operand(x));
      return;
    case ArgType::indices:
      return fitter_.consider(keys_.emplace_back(place, read(As<Indices>(), site, object)).second);
    case ArgType::number:
      return void(value = read(As<Scalar>(), site, object));
    case ArgType::integer:
      return void(value = read(As<std::int64_t>(), site, object));
    case ArgType::real:
      return void(value = read(As<double>(), site, object));
    case ArgType::flag:
      return void(value = read(As<bool>(), site, object));
    case ArgType::dims:
      return void(value = read(As<Dims>(), site, object));
    case ArgType::choice: {
      const std::vector<std::string_view> names(param.choices.begin(), param.choices.end());
      return void(value = read_choice(site, object, names));
    }
    case ArgType::dtype:
      return void(value = read(As<DType>(), site, object));
    case ArgType::text:
      return void(value = std::any(read(As<std::string>(), site, object)));
    case ArgType::object:
      value = read_object(site, object);
  }
}

void OpCall::add_output(const Site& site, nb::handle out) {
  fitter_.consider(outputs_.emplace_back(as_operand(read(As<Target>(), site, out))));
}

void OpCall::write_to_first() { outputs_.push_back(held_.front().operand); }

AnyTensor OpCall::fitted(Operand& operand, ArgType type, bool is_written) const {
  if (is_written) {
    if (fitter_.is_sharded()) return AnyTensor::borrow(fitter_.sharded_target(operand));
  } else if (type == ArgType::tensor || type == ArgType::tensors) {
    Tensor& x = operand;
    return fitter_.is_sharded() ? AnyTensor::borrow(fitter_.fit(As<DistTensor>(), x))
                                : AnyTensor::borrow(fitter_.fit(As<DenseTensor>(), x));
  } else {
    op_.traits.is_elementwise ? fitter_.follow(operand) : fitter_.keep(operand);
  }
  return operand.dist ? AnyTensor::borrow(*operand.dist) : AnyTensor::borrow(*operand.dense);
}

void OpCall::autocast(nb::handle modes) {
  if (!detail::is_builtin(op_) || !outputs_.empty() || held_.empty()) return;
  const auto tensor_of = [](const Operand& x) {
    return x.dist != nullptr ? AnyTensor::borrow(*x.dist) : AnyTensor::borrow(*x.dense);
  };
  Device device;
  for (const Held& held : held_) {
    if (op_.params[held.place].access != Access::in) return;
    if (device.is_cpu()) device = tensor_of(held.operand).device();
  }
  const nb::object wanted =
      modes.attr("autocast_dtype")(to_python(std::string(op_.name)), to_python(device));
  if (wanted.is_none()) return;
  const auto dtype = convert<DType>(name_, "the autocast dtype", wanted);
  for (Held& held : held_) {
    Operand& operand = held.operand;
    const DType own = tensor_of(operand).dtype();
    if (!is_floating_point(own) || own == DType::float64 || own == dtype) continue;
    const nb::object cast = to_python([&] {
      const WithoutGil released;
      return to(tensor_of(operand), dtype);
    }());
    // The fitter may still point to the original, which the caller keeps alive.
    operand.owner = cast;
    operand.dist = instance_of<DistTensor>(cast);
    operand.dense = instance_of<DenseTensor>(cast);
  }
}

void OpCall::fit_arguments() {
  for (auto& [operand, place] : held_) {
    const OpParam& param = op_.params[place];
    AnyTensor x = fitted(operand, param.type, param.access != Access::in);
    if (const auto* list = values_[place].get_if<std::vector<AnyTensor>>()) {
      const_cast<std::vector<AnyTensor>*>(list)->push_back(std::move(x));
    } else {
      std::construct_at(&values_[place], std::move(x));  // It holds nothing yet.
    }
  }
  for (auto& [place, key] : keys_) {
    values_[place] = fitter_.fit(As<DistTensor>(), key).advanced<DistTensor>();
  }
}

nb::object OpCall::run() {
  if (const nb::handle modes = torch_modes()) autocast(modes);
  fit_arguments();
  OpResults outputs;
  for (Operand& out : outputs_) outputs.push_back(fitted(out, ArgType::tensor, true));
  OpResults results = [&] {
    std::optional<WithoutGil> released;
    if (!op_.traits.is_instant) released.emplace();
    return detail::dispatch_borrowing(
        {op_, name_, {values_.data(), values_.size()}, {outputs.data(), outputs.size()}});
  }();

  // What the op has written comes back as the object that was passed.
  boost::container::small_vector<nb::handle, 2> written;
  for (const auto& [operand, place] : held_) {
    if (op_.params[place].access != Access::in) written.push_back(operand.owner);
  }
  for (const Operand& out : outputs_) written.push_back(out.owner);
  if (op_.traits.returns_indices && results.size() == 2) {
    return with_indices(tuple_or_one(results, true));
  }
  if (written.empty()) return tuple_or_one(results, op_.traits.returns_list);
  if (results.size() == 1) return nb::borrow(written[0]);
  nb::list items;
  for (AnyTensor& x : results) {
    items.append(items.size() < written.size() ? nb::borrow(written[items.size()])
                                               : to_python(As<AnyTensor>(), std::move(x)));
  }
  return nb::tuple(items);
}

nb::object OpCall::run_gradient(nb::handle dout) {
  Operand incoming = as_operand(read(As<Tensor>(), {name_, "dout"}, dout));
  fitter_.consider(incoming);
  fit_arguments();
  const AnyTensor given = fitted(incoming, ArgType::tensor, false);
  OpResults grads = [&] {
    const WithoutGil released;
    return detail::gradients_of(op_, {values_.data(), values_.size()}, given);
  }();
  nb::list items;
  auto next = grads.begin();
  for (const OpGradient& gradient : op_.gradients) {
    const OpArg& input =
        values_[std::ranges::find(op_.params, gradient.of, &OpParam::name) - op_.params.begin()];
    if (input.get_if<std::vector<AnyTensor>>() != nullptr)
      return nb::list(tuple_or_one(grads, true));
    items.append(input.is_none() ? nb::none() : to_python(As<AnyTensor>(), std::move(*next++)));
  }
  return items.size() == 1 ? nb::object(items[0]) : nb::tuple(items);
}

nb::object argument_to_python(const OpParam& param, const OpArg& value) {
  if (const auto* number = value.get_if<Scalar>()) {
    if (param.type == ArgType::dtype) return to_python(static_cast<DType>(number->to<int>()));
    const bool is_choice = param.type == ArgType::choice;
    return is_choice ? to_python(param.choices.at(number->to<std::size_t>())) : to_python(*number);
  }
  if (const auto* x = value.get_if<AnyTensor>()) return to_python(*x);
  if (const auto* list = value.get_if<std::vector<AnyTensor>>()) return to_python(*list);
  if (const auto* dims = value.get_if<Dims>()) return to_python(*dims);
  if (const auto* object = value.get_if<std::any>()) {
    const auto* text = std::any_cast<std::string>(object);
    return text != nullptr ? to_python(*text) : *std::any_cast<SharedObject>(*object);
  }
  const auto* indices = value.get_if<AdvancedIndices<AnyTensor>>();
  if (indices == nullptr) return nb::none();
  nb::list entries;
  for (const auto& entry : *indices) {
    entries.append(std::visit(
        []<class Entry>(const Entry& own) -> nb::object {
          if constexpr (std::same_as<Entry, Slice>) {
            return nb::builtins()["slice"](to_python(own.start), to_python(own.stop), own.step);
          } else if constexpr (std::is_empty_v<Entry>) {
            return nb::borrow(std::same_as<Entry, NewAxis> ? Py_None : Py_Ellipsis);
          } else {
            return to_python(own);
          }
        },
        entry));
  }
  return nb::tuple(entries);
}

std::string annotation_of(const OpParam& param) {
  // In the order of ArgType.
  constexpr std::array kNames{"$ | _Array",
                              "$ | _Array",
                              "$ | _Array",
                              "Iterable[$ | _Array]",
                              "_Key",
                              "_Number",
                              "SupportsIndex",
                              "float",
                              "bool",
                              "_Dims",
                              "",
                              "object",
                              "_DType",
                              "str"};
  const std::string name = param.type == ArgType::choice
                               ? concat("Literal['", detail::join(param.choices, "', '"), "']")
                               : kNames.at(static_cast<std::size_t>(param.type));
  return param.fallback && param.fallback->is_none() ? concat(name, " | None") : name;
}

}  // namespace stridemesh::python
