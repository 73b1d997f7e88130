// An OpDef as an object, and the inside of stridemesh.custom_op.

#include <algorithm>
#include <memory>

#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/dispatch.h>

#include "docstrings.h"
#include "families.h"
#include "op_call.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

struct OpObject {
  std::shared_ptr<const OpDef> definition;

  static OpObject of(const OpDef& lasting) { return {{std::shared_ptr<void>(), &lasting}}; }
};

nb::object call_with_keywords(const OpObject& self, const nb::args& args,
                              const nb::kwargs& kwargs) {
  const OpDef& op = *self.definition;
  if (args.size() > op.params.size()) {
    fail<TypeError>(op.name, "the op takes ", op.params.size(), " arguments, not ", args.size());
  }
  const auto named = nb::borrow<nb::dict>(kwargs.attr("copy")());
  const nb::object out = named.attr("pop")("out", nb::none());
  nb::list objects(args);
  for (const OpParam& param : std::span(op.params).subspan(args.size())) {
    const bool is_named = named.contains(param.name.c_str());
    if (!is_named && !param.fallback) fail<TypeError>(op.name, "`", param.name, "` is missing");
    objects.append(is_named ? named.attr("pop")(param.name.c_str())
                            : argument_to_python(param, *param.fallback));
  }
  if (!named.empty()) {
    fail<TypeError>(op.name, repr_of((*named.begin()).first),
                    " is given twice, or is no parameter");
  }
  return OpScope::run(true, [&] {
    std::vector<nb::handle> handles;
    for (const nb::handle object : objects) handles.push_back(object);
    OpCall call(op, op.name, handles);
    if (out.is_none()) return call.run();
    for (const nb::handle x : PyTuple_Check(out.ptr()) ? nb::tuple(out) : nb::make_tuple(out)) {
      call.add_output({op.name, "out"}, x);
    }
    return call.run();
  });
}

nb::list listed_arguments(const OpArgs& args) {
  nb::list objects;
  for (const OpArg& value : args.values) {
    objects.append(argument_to_python(args.op.params[objects.size()], value));
  }
  return objects;
}

std::vector<AnyTensor> tensors_from(std::string_view op, std::string_view what,
                                    nb::handle objects) {
  std::vector<AnyTensor> tensors;
  for (const nb::handle object : objects) {
    const auto x = convert<Tensor>(op, what, object);
    tensors.push_back(x.dist != nullptr ? AnyTensor(*x.dist) : AnyTensor(*x.dense));
  }
  return tensors;
}

/// Calls function(arguments, outputs, offsets), with this rank's parts in place of the tensors.
void run_python_kernel(const SharedObject& function, const KernelArgs& local) {
  const WithGil locked;
  std::vector<OpArg> values(local.args.values.begin(), local.args.values.end());
  auto input = local.inputs.begin();
  for (std::size_t place = 0; place < values.size(); ++place) {
    const bool is_read = local.args.op.params[place].access == Access::in;
    values[place].for_each_tensor([&](AnyTensor& x) {
      const DenseTensor shard = (*input++)->detach();
      x = AnyTensor(is_read ? shard.as_read_only() : shard);
    });
  }
  std::vector<DenseTensor> outputs;
  for (std::size_t i = 0; i < local.outputs.size(); ++i) {
    if (!local.rule.outputs[i].param) outputs.push_back(local.output(i));
  }
  const auto offset = nb::cpp_function([&](char label) { return local.offset(label); });
  (*function)(listed_arguments({local.args.op, local.args.name, values}), to_python(outputs),
              offset);
}

/// A function of a call's arguments that Python answers.
template <class Result>
std::function<Result(const OpArgs&)> asking(nb::handle function, const char* what) {
  if (function.is_none()) return nullptr;
  return [own = share(nb::borrow(function)), what](const OpArgs& args) {
    const WithGil locked;
    [[maybe_unused]] const nb::object answer = (*own)(listed_arguments(args));
    if constexpr (std::same_as<Result, OpResults>) {
      const std::vector<AnyTensor> results = tensors_from(args.name, what, answer);
      return OpResults(results.begin(), results.end());
    } else if constexpr (!std::is_void_v<Result>) {
      return convert<Result>(args.name, what, answer);
    }
  };
}

/// function(douts, arguments) gives a list of tensors, or None, for each parameter.
OpGradient python_gradient(const SharedObject& function, const std::string& param) {
  return {param, [function, param](const AnyTensor& /*dout*/, const GradientArgs& args) {
            const auto& found = args.once([&] {
              const WithGil locked;
              const std::vector<AnyTensor> douts(args.douts.begin(), args.douts.end());
              std::vector<std::vector<AnyTensor>> grads;
              for (const nb::handle own : (*function)(to_python(douts), listed_arguments(args))) {
                grads.push_back(tensors_from(args.name, "a gradient", own));
              }
              return grads;
            })[args.place_of(param.c_str())];
            if (args.item < found.size()) return found[args.item];
            fail<ValueError>(args.name, "the gradient function gave none for `", param, "`");
          }};
}

OpObject define_op(const nb::kwargs& given) {
  const auto name = convert<std::string>("custom_op", "name", nb::object(given["name"]));
  const auto field = [&]<class T>(As<T>, const char* key) {
    return convert<T>(name, key, nb::object(given[key]));
  };
  OpDef op{.name = name, .params = {}};
  for (const nb::handle param : given["params"]) {
    const int kind = read_choice({name, "a kind"}, nb::object(param[1]),
                                 {"tensor", "written", "optional", "list", "object"});
    op.params.push_back({convert<std::string>(name, "a name", nb::object(param[0])),
                         kind == 4   ? ArgType::object
                         : kind == 3 ? ArgType::tensors
                                     : ArgType::tensor,
                         kind == 2 ? kOptional : std::nullopt,
                         kind == 1 ? Access::in_out : Access::in});
  }
  const auto reduce = field(As<std::optional<std::string>>(), "reduce");
  op.rule = LabelRule{field(As<std::string>(), "dims"),
                      field(As<std::string>(), "unsharded"),
                      reduce ? std::optional(parse_reduce_op(*reduce)) : std::nullopt,
                      field(As<bool>(), "accumulates"),
                      asking<std::vector<Dims>>(given["shapes"], "the shapes"),
                      field(As<std::vector<DType>>(), "dtypes"),
                      asking<void>(given["check"], "")};
  op.kernels = {{std::bind_front(run_python_kernel, share(given["kernel"])), std::nullopt}};
  op.composite = asking<OpResults>(given["composite"], "a result");
  for (const OpParam& param : op.params) {
    if (given["gradient"].is_none() || !detail::holds_tensors(param.type)) continue;
    op.gradients.push_back(python_gradient(share(given["gradient"]), param.name));
  }
  detail::check_definition(op);
  return {std::make_shared<const OpDef>(std::move(op))};
}

}  // namespace

void bind_user_ops(const Scopes& in) {
  nb::class_<OpObject> type(in.module, "Op",
                            docstring(R"(
The definition of an op that is built in, or that C++ code has registered. Call it to run the
op; `out=` then takes a tensor to write to, or a tuple of them. `find_op()` returns one.
>>> op = sm.find_op('cumsum')
>>> op.parameters, op([1, 2, 3], dim=0).tolist()
(['x', 'dim'], [1, 3, 6]))")
                                .c_str());
  type.def("__call__", call_with_keywords,
           nb::sig("def __call__(self, *args: object, **kwargs: object) -> Any"),
           "Runs the op. `out` may be a tensor to write to, or a tuple of them.");
  const Scope own{type};
  own.property<OpObject>("name",
                         "The name of the op. That of an overload has a suffix, as in 'sum.dtype'.",
                         [](const OpObject& op) { return op.definition->name; });
  own.def_with_gil<OpObject>("__repr__", "", [](const OpObject& op) {
    std::vector<std::string> names;
    for (const OpParam& param : op.definition->params) names.push_back(param.name);
    return concat("<op ", op.definition->name, "(", detail::join(names), ")>");
  });
  own.property<OpObject>("parameters", "The names of the op's parameters, in order.",
                         [](const OpObject& op) {
                           std::vector<std::string> names;
                           for (const OpParam& param : op.definition->params)
                             names.push_back(param.name);
                           return names;
                         });
  own.property<OpObject>("doc", "The text that the op's definition gives as its documentation.",
                         [](const OpObject& op) { return op.definition->doc; });
  own.def_with_gil<OpObject>(
      "samples", R"(
Returns the arguments on which the op's definition asks to be tested.
Returns: A list with a list of arguments for each call.
>>> op = sm.find_op('neg')
>>> [op(*arguments).shape for arguments in op.samples()]
[(3, 5), ()])",
      [](const OpObject& self) {
        const OpDef& op = *self.definition;
        nb::list samples;
        for (const std::vector<OpArg>& values : op.samples ? op.samples() : OpSamples()) {
          samples.append(listed_arguments({op, op.name, values}));
        }
        return samples;
      });
  in.functions.def_with_gil<std::string>(
      "find_op(name)", R"(
Looks up an op by its name. One that C++ code has registered comes before a built-in one.
name: The name. A plug-in's ops are known once `ctypes.CDLL()` has loaded it.
Returns: An `Op`, which can be called.
ValueError: There is no such op.
>>> sm.find_op('neg')([1, -2]).tolist()
[-1, 2])",
      [](const std::string& name) { return OpObject::of(find_op(name)); });
  in.module.def(
      "builtin_ops",
      [] {
        nb::list ops;
        for (const OpDef* op : builtin_ops()) ops.append(OpObject::of(*op));
        return ops;
      },
      nb::sig("def builtin_ops() -> list[Op]"),
      docstring(R"(
Returns the definitions of all built-in ops.
Returns: A list of `Op`, sorted by name.
>>> [op.name for op in sm.builtin_ops() if op.name.startswith('cumsum')]
['cumsum', 'cumsum.dtype'])")
          .c_str());
  in.module.def_submodule("_bridge").def("define_op", define_op);
}

}  // namespace stridemesh::python
