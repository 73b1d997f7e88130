// Each built-in op's function, method, in-place form, operators and gradient, from its definition.

#include <algorithm>
#include <array>

#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/reductions.h>

#include "docstrings.h"
#include "families.h"
#include "op_call.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

using Objects = std::span<const nb::handle>;

/// One of an op's forms in Python.
struct Form {
  std::string name;
  std::vector<OpParam> params;
  std::string doc{};
  std::string result = "DenseTensor";
  Scope::Kind kind = Scope::Kind::function;

  template <class Run>
  void add(const Scope& scope, const Run& run) const {
    add_erased(scope, [run, count = params.size()](const Call& call) {
      return run(Objects(call.objects, count));
    });
  }

  void add_erased(const Scope& scope, std::function<nb::object(const Call&)> run) const {
    Definition definition{name, doc.c_str(), result, replaced(result, "DenseTensor", "DistTensor")};
    for (const OpParam& param : params) {
      // As in PyTorch, x.permute(1, 0) is x.permute((1, 0)).
      const bool spreads = params.size() == 2 && param.type == ArgType::dims && !param.fallback;
      definition.parameters.push_back(
          {param.name, annotation_of(param),
           param.fallback ? argument_to_python(param, *param.fallback) : nb::object(), spreads});
    }
    definition.run = std::move(run);
    scope.add(kind, definition);
  }
};

/// nanobind makes overloads of the functions of one name, and tries them in order.
std::string_view name_of(const OpDef& op) {
  return std::string_view(op.name).substr(0, op.name.find('.'));
}

auto plain_call(const OpDef& op) {
  return [&op, name = name_of(op)](Objects objects) { return OpCall(op, name, objects).run(); };
}

void bind_operators(const Scopes& in, const OpDef& op) {
  const std::string symbol = op.traits.symbol;
  Form form{concat("__", symbol, "__"), op.params, ""};
  if (op.params.size() > 1) form.kind = Scope::Kind::binary_operator;
  form.add(in.methods, plain_call(op));
  // Python reflects comparisons itself.
  constexpr std::array kComparisons{"eq", "ne", "lt", "le", "gt", "ge"};
  if (op.params.size() == 1 || std::ranges::count(kComparisons, symbol) > 0) return;
  form.name = concat("__r", symbol, "__");
  form.add(in.methods, [&op](Objects objects) {
    return OpCall(op, op.name, std::array{objects[1], objects[0]}).run();
  });
}

void bind_in_place(const Scopes& in, const OpDef& op) {
  Form form{concat(name_of(op), "_"), op.params, in_place_doc(op)};
  form.params[0].name = "target";
  const int sign = &op == &detail::kAddOp ? 1 : &op == &detail::kSubOp ? -1 : 0;
  const auto run = [&op, sign, name = form.name, module = nb::handle(in.module)](Objects objects) {
    if (sign != 0 && instance_of<SparseRows>(objects[1]) != nullptr) {
      return module.attr("sparse_add_")(objects[0], objects[1], sign);
    }
    OpCall call(op, name, objects);
    // An array or a list must pass the checks of a target.
    is_tensor(objects[0]) ? call.write_to_first() : call.add_output({name, "target"}, objects[0]);
    return call.run();
  };
  form.add(in.ops, run);
  if (op.traits.symbol == nullptr ||
      !nb::hasattr(nb::type<DenseTensor>(), concat("__r", op.traits.symbol, "__").c_str())) {
    return;
  }
  Form{concat("__i", op.traits.symbol, "__"), op.params, "", "Self"}.add(in.methods, run);
}

void bind_gradient(const Scopes& in, const OpDef& op) {
  Form form{concat(op.name, op.name.ends_with('_') ? "grad" : "_grad"), op.params,
            gradient_doc(op)};
  std::vector<std::string> types;
  for (const OpGradient& gradient : op.gradients) {
    const OpParam& param = *std::ranges::find(op.params, gradient.of, &OpParam::name);
    types.emplace_back(param.type == ArgType::tensors ? "list[DenseTensor]"
                       : param.fallback               ? "DenseTensor | None"
                                                      : "DenseTensor");
  }
  form.params.insert(form.params.begin() + 1, {"dout"});
  form.result = types.size() == 1 ? types[0] : concat("tuple[", detail::join(types), "]");
  form.add(in.functions, [&op, name = form.name](Objects objects) {
    std::vector<nb::handle> rest(objects.begin(), objects.end());
    rest.erase(rest.begin() + 1);
    return OpCall(op, name, rest).run_gradient(objects[1]);
  });
}

void bind_op(const Scopes& in, const OpDef& op) {
  const Scope& scope = op.traits.is_method ? in.ops : in.functions;
  Form form{std::string(name_of(op)), op.params, op_doc(op)};
  if (op.traits.result_type != nullptr) form.result = op.traits.result_type;
  if (op.traits.returns_list) form.result = "tuple[DenseTensor, ...]";
  if (op.traits.is_elementwise) {
    form.params.push_back({"out", ArgType::tensor, kOptional});
    form.add(scope, [&op, name = name_of(op)](Objects objects) {
      OpCall call(op, name, objects.first(op.params.size()));
      if (!objects.back().is_none()) call.add_output({name, "out"}, objects.back());
      return call.run();
    });
  } else {
    form.add(scope, plain_call(op));
  }
  if (op.traits.symbol != nullptr) bind_operators(in, op);
  if (op.traits.is_elementwise && op.traits.is_method) bind_in_place(in, op);
  if (!op.gradients.empty() && op.params[0].access != Access::out) bind_gradient(in, op);
}

/// PyTorch's third argument is `unbiased`, so a keepdim in its place must not pass.
void bind_var(const Scopes& in) {
  in.ops.def<Tensor, std::optional<Dims>, nb::handle, bool, std::optional<double>,
             std::optional<bool>>(
      "var(x, dim=None, unnamed: None=None, keepdim=False, correction=None, unbiased=None)",
      concat(op_doc(detail::kVarOp), R"(
unnamed: It must stay None. PyTorch has `unbiased` in this place, so pass the rest by name.
unbiased: True means `correction=1`, and False means `correction=0`.)")
          .c_str(),
      [](const auto& x, const std::optional<Dims>& dims, nb::handle unnamed, bool keepdim,
         std::optional<double> correction, std::optional<bool> unbiased) {
        if (!unnamed.is_none()) {
          fail<TypeError>("var", "PyTorch reads the argument after dim as `unbiased`; pass ",
                          "keepdim=, unbiased= and correction= by name");
        }
        if (correction && unbiased)
          fail<TypeError>("var", "pass `unbiased` or `correction`, not both");
        return var(x, dims.value_or(Dims()), keepdim, correction.value_or(unbiased.value_or(true)));
      });
}

/// As in PyTorch, these take their tensors one by one, or as one list.
void bind_variadic(nb::module_& module) {
  static constexpr auto kListed = [](const nb::args& tensors) {
    const bool is_list = tensors.size() == 1 && (nb::isinstance<nb::list>(tensors[0]) ||
                                                 nb::isinstance<nb::tuple>(tensors[0]));
    return is_list ? nb::object(tensors[0]) : nb::object(tensors);
  };
  static constexpr auto kRun = [](const char* name, nb::handle first, nb::handle second) {
    return OpScope::run(true, [&] {
      return OpCall(detail::builtin_op(name), name, std::array{first, second}).run();
    });
  };
  module.def(
      "einsum",
      [](nb::handle equation, const nb::args& operands) {
        return kRun("einsum", equation, kListed(operands));
      },
      nb::sig("def einsum(equation: str, *operands: _Tensor | _Array) -> _Tensor"),
      docstring(op_doc(detail::builtin_op("einsum"))).c_str());
  module.def(
      "meshgrid",
      [](const nb::args& tensors, nb::handle indexing) {
        return kRun("meshgrid", kListed(tensors), indexing);
      },
      nb::arg("tensors"), nb::arg("indexing") = "ij",
      nb::sig("def meshgrid(*tensors: _Tensor | _Array, indexing: Literal['ij', 'xy'] = 'ij') -> "
              "tuple[_Tensor, ...]"),
      docstring(op_doc(detail::builtin_op("meshgrid"))).c_str());
}

}  // namespace

void bind_ops(const Scopes& in) {
  bind_var(in);
  bind_variadic(in.module);
  // The quickest ops, and those whose arguments take several forms in Python, are bound already.
  for (const OpDef* op : builtin_ops()) {
    if (!nb::hasattr(in.module, op->name.c_str())) bind_op(in, *op);
  }
  in.ops.def<Tensor, Dims, Dims, std::optional<Int>>(
      "as_strided(x, size, stride, storage_offset=None)",
      op_doc(detail::builtin_op("as_strided")).c_str(),
      [](const auto&... args) { return as_strided(args...); });
  in.ops.def_with_gil<Tensor, bool>(
      "nonzero(x, as_tuple) -> Any", op_doc(detail::builtin_op("nonzero")).c_str(),
      [](const auto& x, bool as_tuple) {
        auto places = [&] {
          const WithoutGil released;
          return nonzero(as_tuple && x.ndim() == 0 ? unsqueeze(x, 0) : x);
        }();
        return as_tuple ? nb::tuple(to_python(unbind(places, 1))) : to_python(std::move(places));
      });
}

}  // namespace stridemesh::python
