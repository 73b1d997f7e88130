// See Note [Defining a function] in define.h.

#include "define.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>

#include <nanobind/eval.h>

#include "observer.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

struct Definition {
  std::string_view text;
  const char* doc;
  std::vector<std::string> parameter_types;
  std::string dense_result;
  std::string dist_result;
  std::function<nb::object(const Call&)> run;
};

struct Parameter {
  std::string name;
  std::string type;
  std::string fallback;
  bool is_variadic = false;
};

struct Signature {
  std::string name;
  std::vector<Parameter> parameters;
  std::string result;
};

/// Removes `mark` and what follows it from `text`, and returns the latter.
std::string cut_off(std::string& text, std::string_view mark) {
  const std::size_t place = text.find(mark);
  if (place == std::string::npos) return {};
  std::string tail = text.substr(place + mark.size());
  text.resize(place);
  return tail;
}

Parameter parse_parameter(std::string text) {
  Parameter parameter;
  parameter.fallback = cut_off(text, "=");
  parameter.type = cut_off(text, ": ");
  parameter.is_variadic = text.starts_with('*');
  parameter.name = text.substr(parameter.is_variadic ? 1 : 0);
  return parameter;
}

Signature parse_signature(const Definition& definition) {
  Signature signature{std::string(definition.text), {}, {}};
  signature.result = cut_off(signature.name, " -> ");
  std::string list = cut_off(signature.name, "(");
  if (list.empty()) list = "self)";
  list.back() = ',';
  std::string text;
  int depth = 0;
  for (const char letter : list) {
    depth += (letter == '[' || letter == '(') - (letter == ']' || letter == ')');
    if (letter == ',' && depth == 0) {
      signature.parameters.push_back(parse_parameter(std::exchange(text, {})));
    } else if (letter != ' ' || !text.empty()) {
      text += letter;
    }
  }
  if (signature.parameters.size() != definition.parameter_types.size()) {
    throw std::logic_error(concat("the types do not match ", definition.text));
  }
  for (std::size_t i = 0; i < signature.parameters.size(); ++i) {
    Parameter& parameter = signature.parameters[i];
    if (parameter.type.empty()) parameter.type = definition.parameter_types[i];
  }
  return signature;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at)) {
    text.replace(at, from.size(), to);
    at += to.size();
  }
  return text;
}

/// The line that help() and the stub show.
std::string declaration(const Signature& signature, const Definition& definition,
                        nb::handle owner) {
  const bool is_method = owner.is_type();
  std::vector<std::string> parts;
  for (const Parameter& parameter : signature.parameters) {
    if (is_method && parts.empty()) {
      parts.emplace_back("self");
      continue;
    }
    const std::string fallback =
        parameter.fallback.empty() ? "" : concat(" = ", parameter.fallback);
    parts.push_back(concat(parameter.name, ": ", parameter.type, fallback));
    if (parameter.is_variadic) parts.emplace_back("*more: SupportsIndex");
  }
  const std::string list = detail::join(parts);
  if (signature.result.find('@') != std::string::npos) {
    return concat("def ", signature.name, "(",
                  replaced(list, "ProcessMesh | None", "_MeshFor[_Tensor] | None"), ") -> ",
                  replaced(signature.result, "@", "_Tensor"));
  }

  const bool is_dist = owner.is(nb::type<DistTensor>());
  const bool varies = !is_dist && definition.dense_result != definition.dist_result &&
                      list.find('$') != std::string::npos;
  std::string result = is_dist ? definition.dist_result : definition.dense_result;
  if (varies) result = replaced(result, "DenseTensor", "_Tensor");
  if (!signature.result.empty()) result = signature.result;
  return concat("def ", signature.name, "(", replaced(list, "$", varies ? "_Tensor" : "DistTensor"),
                ") -> ", result);
}

/// What a function object owns. It holds nothing of Python's, which the collector could not see.
struct Body {
  Signature signature;
  std::function<nb::object(const Call&)> run;
  std::vector<Site> sites;

  Body(Signature parsed, const Definition& definition)
      : signature(std::move(parsed)), run(definition.run) {
    for (const Parameter& parameter : signature.parameters) {
      sites.push_back({signature.name, parameter.name});
    }
  }

  nb::object call(std::span<const nb::handle> objects) const {
    const auto run_on = [this](const nb::handle* given) { return run({sites.data(), given}); };
    if (current_observer == nullptr) return run_on(objects.data());
    return call_observed(signature.name, objects, sites.back().name == "out", run_on);
  }
};

using Annotation = decltype(nb::arg() = nb::none());

struct Draft {
  std::shared_ptr<const Body> body;
  std::string declaration;
  const char* doc;
  std::vector<Annotation> annotations;
  nb::handle owner;
};

template <std::size_t>
using HandleAt = nb::handle;

template <std::size_t... I>
nb::object make_function(const Draft& draft, std::index_sequence<I...>) {
  return nb::cpp_function(
      [body = draft.body](HandleAt<I>... objects) {
        const std::array all{objects...};
        return body->call(all);
      },
      nb::scope(draft.owner), nb::sig(draft.declaration.c_str()), draft.doc,
      draft.annotations[I]...);
}

template <std::size_t... I>
nb::object make_method(const Draft& draft, std::index_sequence<I...>) {
  return nb::cpp_function(
      [body = draft.body](nb::handle self, HandleAt<I>... objects) {
        const std::array<nb::handle, 1 + sizeof...(I)> all{self, objects...};
        return body->call(all);
      },
      nb::is_method(), nb::scope(draft.owner), nb::sig(draft.declaration.c_str()), draft.doc,
      draft.annotations[I + 1]...);
}

nb::object make_variadic(const Draft& draft) {
  const auto function = [body = draft.body](nb::handle x, nb::handle first, const nb::args& more) {
    const nb::object dims = more.empty() ? nb::borrow(first) : nb::make_tuple(first) + more;
    const std::array<nb::handle, 2> all{x, dims};
    return body->call(all);
  };
  const nb::sig line(draft.declaration.c_str());
  if (draft.owner.is_type()) {
    return nb::cpp_function(function, nb::is_method(), nb::scope(draft.owner), line, draft.doc,
                            draft.annotations[1], nb::arg("more"));
  }
  return nb::cpp_function(function, nb::scope(draft.owner), line, draft.doc, draft.annotations[0],
                          draft.annotations[1], nb::arg("more"));
}

template <std::size_t Count = 1>
nb::object make_callable(const Draft& draft) {
  constexpr std::size_t kMostParameters = 7;
  if constexpr (Count > kMostParameters) {
    throw std::logic_error(concat("too many parameters in ", draft.declaration));
  } else {
    if (draft.annotations.size() != Count) return make_callable<Count + 1>(draft);
    return draft.owner.is_type() ? make_method(draft, std::make_index_sequence<Count - 1>())
                                 : make_function(draft, std::make_index_sequence<Count>());
  }
}

nb::object evaluate(const std::string& text) {
  if (text.empty()) return {};
  nb::dict names;
  names["float32"] = DType::float32;
  return nb::eval(nb::str(text.c_str()), names);
}

}  // namespace

void Scope::add(Kind kind, std::string_view text, const char* doc, const Erased& erased,
                const void* function) const {
  Definition definition{text, doc, {}, erased.dense_result(), erased.dist_result(), {}};
  for (std::size_t i = 0; i < erased.parameter_count; ++i) {
    definition.parameter_types.push_back(erased.parameter_types[i]());
  }
  std::vector<std::byte> bytes(erased.function_size);
  std::memcpy(bytes.data(), function, bytes.size());
  definition.run = [kind, run = erased.run, bytes](const Call& call) {
    const bool declines = kind == Kind::binary_operator && !is_operand(call.objects[1]);
    if (declines) return nb::borrow(Py_NotImplemented);
    const bool uses_data = kind != Kind::metadata && kind != Kind::property;
    return OpScope::run(uses_data, [&] { return run(bytes.data(), call); });
  };

  Draft draft{std::make_shared<const Body>(parse_signature(definition), definition),
              {},
              definition.doc,
              {},
              {}};
  const Signature& signature = draft.body->signature;
  for (const Parameter& parameter : signature.parameters) {
    draft.annotations.emplace_back(nb::arg(parameter.name.c_str()), evaluate(parameter.fallback));
  }
  for (const nb::handle owner : owners_) {
    draft.owner = owner;
    draft.declaration = declaration(signature, definition, owner);
    const nb::object callable =
        signature.parameters.back().is_variadic ? make_variadic(draft) : make_callable(draft);
    if (kind == Kind::property || kind == Kind::data_property) {
      nb::setattr(owner, signature.name.c_str(), nb::builtins()["property"](callable));
    }
  }
}

}  // namespace stridemesh::python
