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

#include "docstrings.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

/// Python compiles `text`, a definition from its bracket on, and so reads it.
void read_signature(Definition& definition, std::string_view text) {
  nb::dict names;
  names["__builtins__"] = nb::builtins();
  names["float32"] = DType::float32;
  const std::string source = concat("from __future__ import annotations\ndef f", text, ": pass");
  nb::exec(nb::str(source.c_str()), names);
  const nb::object function = names["f"];
  const nb::dict annotations = function.attr("__annotations__");
  const nb::object code = function.attr("__code__");
  const nb::object defaults = function.attr("__defaults__");
  const nb::tuple given = code.attr("co_varnames");
  const auto plain = nb::cast<std::size_t>(code.attr("co_argcount"));
  const std::size_t required = plain - (defaults.is_none() ? 0 : nb::len(defaults));
  if (given.size() != definition.parameters.size()) {
    throw std::logic_error(concat("the types do not match ", definition.name, text));
  }

  if (annotations.contains("return")) definition.result = nb::str(annotations["return"]).c_str();
  for (std::size_t i = 0; i < given.size(); ++i) {
    Parameter& parameter = definition.parameters[i];
    const nb::object name = given[i];
    parameter.name = nb::str(name).c_str();
    if (annotations.contains(name)) parameter.type = nb::str(annotations[name]).c_str();
    if (i >= required && i < plain) parameter.fallback = defaults[i - required];
    parameter.is_variadic = i >= plain;
  }
}

/// The line that help() and the stub show.
std::string declaration(const Definition& definition, nb::handle owner) {
  const bool is_method = owner.is_type();
  std::vector<std::string> parts;
  for (const Parameter& parameter : definition.parameters) {
    if (is_method && parts.empty()) {
      parts.emplace_back("self");
      continue;
    }
    const nb::handle value = parameter.fallback;
    const std::string fallback = !value ? "" : " = " + replaced(repr_of(value), "stridemesh.", "");
    parts.push_back(concat(parameter.name, ": ", parameter.type, fallback));
    if (parameter.is_variadic) parts.emplace_back("*more: SupportsIndex");
  }
  const std::string list = detail::join(parts);
  if (definition.result.find("_Tensor") != std::string::npos) {
    return concat("def ", definition.name, "(",
                  replaced(list, "ProcessMesh | None", "_MeshFor[_Tensor] | None"), ") -> ",
                  definition.result);
  }

  const bool is_dist = owner.is(nb::type<DistTensor>());
  const bool varies = !is_dist && definition.dense_result != definition.dist_result &&
                      list.find('$') != std::string::npos;
  std::string result = is_dist ? definition.dist_result : definition.dense_result;
  if (varies) result = replaced(result, "DenseTensor", "_Tensor");
  if (!definition.result.empty()) result = definition.result;
  return concat("def ", definition.name, "(",
                replaced(list, "$", varies ? "_Tensor" : "DistTensor"), ") -> ", result);
}

/// What a function object owns. It holds nothing of Python's, which the collector could not see.
struct Body {
  Scope::Kind kind;
  std::function<nb::object(const Call&)> run;
  std::vector<std::string> names;  ///< Of the function, and of each parameter.
  std::vector<Site> sites;

  Body(Scope::Kind own_kind, const Definition& definition)
      : kind(own_kind), run(definition.run), names{definition.name} {
    for (const Parameter& parameter : definition.parameters) names.push_back(parameter.name);
    for (const std::string& name : std::span(names).subspan(1)) sites.push_back({names[0], name});
  }

  nb::object call(std::span<const nb::handle> objects) const {
    using Kind = Scope::Kind;
    if (kind == Kind::binary_operator && !is_operand(objects[1]))
      return nb::borrow(Py_NotImplemented);
    const bool uses_data = kind != Kind::metadata && kind != Kind::property;
    return OpScope::run(uses_data, [&] { return run({sites.data(), objects.data()}); });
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
  constexpr std::size_t kMostParameters = 9;
  if constexpr (Count > kMostParameters) {
    throw std::logic_error(concat("too many parameters in ", draft.declaration));
  } else {
    if (draft.annotations.size() != Count) return make_callable<Count + 1>(draft);
    return draft.owner.is_type() ? make_method(draft, std::make_index_sequence<Count - 1>())
                                 : make_function(draft, std::make_index_sequence<Count>());
  }
}

}  // namespace

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at)) {
    text.replace(at, from.size(), to);
    at += to.size();
  }
  return text;
}

void Scope::add(Kind kind, std::string_view text, const char* doc, const Erased& erased,
                const void* function) const {
  const std::size_t open = text.find('(');
  Definition definition{std::string(text.substr(0, open)), doc, erased.dense_result(),
                        erased.dist_result()};
  for (std::size_t i = 0; i < erased.parameter_count; ++i) {
    definition.parameters.push_back({"self", erased.parameter_types[i]()});
  }
  if (open != std::string_view::npos) read_signature(definition, text.substr(open));
  std::vector<std::byte> bytes(erased.function_size);
  std::memcpy(bytes.data(), function, bytes.size());
  definition.run = [run = erased.run, bytes](const Call& call) { return run(bytes.data(), call); };
  add(kind, definition);
}

void Scope::add(Kind kind, const Definition& definition) const {
  const std::string doc = docstring(definition.doc);
  Draft draft{std::make_shared<const Body>(kind, definition), {}, doc.c_str(), {}, {}};
  for (std::size_t i = 0; i < definition.parameters.size(); ++i) {
    draft.annotations.emplace_back(nb::arg(draft.body->names[i + 1].c_str()),
                                   nb::object(definition.parameters[i].fallback));
  }
  for (const nb::handle owner : owners_) {
    draft.owner = owner;
    draft.declaration = declaration(definition, owner);
    const nb::object callable =
        definition.parameters.back().is_variadic ? make_variadic(draft) : make_callable(draft);
    if (kind == Kind::property || kind == Kind::data_property) {
      nb::setattr(owner, definition.name.c_str(), nb::builtins()["property"](callable));
    }
  }
}

}  // namespace stridemesh::python
