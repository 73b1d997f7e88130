#include <algorithm>
#include <cctype>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/tools/command/view_chain.h>

namespace stridemesh::command {
namespace {

struct Parameter {
  enum Kind : std::uint8_t {
    number,
    optional_number,
    list,    // A tuple, or a number.
    spread,  // A tuple, or all the arguments.
  };
  std::string name;
  Kind kind = number;
  std::optional<std::int64_t> fallback = std::nullopt;
};

struct Method {
  ViewOp op;
  std::vector<Parameter> parameters = {};
};

const std::map<std::string, Method>& methods() {
  const auto with_default = [](const char* name, std::int64_t value) {
    return Parameter{name, Parameter::optional_number, value};
  };
  const Parameter dims{"dims", Parameter::spread};
  const Parameter shape{"shape", Parameter::spread};
  static const std::map<std::string, Method> kMethods{
      {"T", {ViewOp::reverse_dims}},
      {"as_complex", {ViewOp::as_complex}},
      {"as_real", {ViewOp::as_real}},
      {"as_strided",
       {ViewOp::as_strided,
        {{"size", Parameter::list},
         {"stride", Parameter::list},
         {"storage_offset", Parameter::optional_number}}}},
      {"clone", {ViewOp::clone}},
      {"contiguous", {ViewOp::contiguous}},
      {"diagonal",
       {ViewOp::diagonal,
        {with_default("offset", 0), with_default("dim1", 0), with_default("dim2", 1)}}},
      {"expand", {ViewOp::expand, {shape}}},
      {"flatten", {ViewOp::flatten, {with_default("start_dim", 0), with_default("end_dim", -1)}}},
      {"flip", {ViewOp::flip, {dims}}},
      {"imag", {ViewOp::imag}},
      {"narrow", {ViewOp::narrow, {{"dim"}, {"start"}, {"length"}}}},
      {"permute", {ViewOp::permute, {dims}}},
      {"real", {ViewOp::real}},
      {"reshape", {ViewOp::reshape, {shape}}},
      {"select", {ViewOp::select, {{"dim"}, {"index"}}}},
      {"split", {ViewOp::split, {{"size", Parameter::list}, with_default("dim", 0)}}},
      {"squeeze", {ViewOp::squeeze, {{"dim", Parameter::optional_number}}}},
      {"transpose", {ViewOp::transpose, {{"dim0"}, {"dim1"}}}},
      {"unbind", {ViewOp::unbind, {with_default("dim", 0)}}},
      {"unfold", {ViewOp::unfold, {{"dim"}, {"size"}, {"step"}}}},
      {"unsqueeze", {ViewOp::unsqueeze, {{"dim"}}}},
      {"view", {ViewOp::view, {shape}}},
  };
  return kMethods;
}

class Parser : detail::Scanner {
 public:
  using Scanner::Scanner;

  ViewChain chain() {
    ViewChain steps;
    while (peek() != '\0') {
      const std::size_t begin = offset();
      const bool is_index = accept("[");
      if (!is_index && !accept(".") && !steps.empty()) refuse("expected '.' or '['");
      ViewStep step = is_index ? index_step() : method_step();
      step.text = text_.substr(begin, offset() - begin);
      steps.push_back(std::move(step));
    }
    return steps;
  }

 private:
  ViewStep index_step() {
    ViewStep step;
    until("]", [&] { step.index.push_back(index_entry()); });
    return step;
  }

  Index index_entry() {
    if (accept("...")) return Ellipsis();
    const bool is_none = accept("None");
    if (peek() != ':' && is_none) return NewAxis();
    const std::optional<std::int64_t> start = is_none ? std::nullopt : slice_bound();
    if (!accept(":")) {
      if (!start) refuse("expected a number, a slice, None or ...");
      return *start;
    }
    const std::optional<std::int64_t> stop = slice_bound();
    return Slice(start, stop, accept(":") ? slice_bound().value_or(1) : 1);
  }

  std::optional<std::int64_t> slice_bound() {
    if (accept("None") || !at_number()) return std::nullopt;
    return number();
  }

  ViewStep method_step() {
    peek();
    const std::size_t begin = offset();
    const std::string name = word();
    const auto found = methods().find(name);
    if (found == methods().end()) {
      std::vector<std::string> names;
      for (const auto& method : methods()) names.push_back(method.first);
      rest_ = text_.substr(begin);
      refuse("expected one of ", detail::join(names));
    }
    const std::vector<Parameter>& parameters = found->second.parameters;
    ViewStep step;
    step.op = found->second.op;
    std::size_t position = 0;
    if (accept("(")) until(")", [&] { argument(name, parameters, position, step); });
    fill_defaults(name, parameters, step);
    if (step.op == ViewOp::split || step.op == ViewOp::unbind) {
      if (!accept("[")) refuse(name, " gives several tensors, so pick one, as in ", name, "(1)[0]");
      step.piece = number();
      expect("]");
    }
    return step;
  }

  void argument(const std::string& method, const std::vector<Parameter>& parameters,
                std::size_t& position, ViewStep& step) {
    if (step.op == ViewOp::view && accept_dtype(step)) return;
    const std::string name = word();
    if (!name.empty() && !accept("=")) refuse("expected '='");
    const auto parameter =
        name.empty() ? parameters.begin() + static_cast<std::ptrdiff_t>(position)
                     : std::ranges::find_if(
                           parameters, [&](const Parameter& each) { return each.name == name; });
    if (parameter == parameters.end()) {
      refuse(method, name.empty() ? " takes fewer arguments" : " has no parameter ", name);
    }
    const bool spreads = parameter->kind == Parameter::spread && name.empty();
    if (name.empty() && !spreads) ++position;
    if (step.has(parameter->name) && !spreads) refuse(parameter->name, " is given twice");

    ViewArgument& given = step.arguments[parameter->name];
    const auto take_number = [&] { given.values.push_back(number()); };
    const char next = peek();
    given.is_list = parameter->kind >= Parameter::list && (accept("(") || accept("["));
    given.is_list ? until(next == '(' ? ")" : "]", take_number) : take_number();
  }

  /// Such as `int16`, `torch.int16` or `dtype="int16"`.
  bool accept_dtype(ViewStep& step) {
    if (accept("dtype=")) {
      peek();
    } else if (at_number() || at("(") || at("[") || at("shape")) {
      return false;
    }
    std::string name(rest_.substr(0, rest_.find_first_of(",)")));
    rest_.remove_prefix(name.size());
    std::erase_if(name, [](char c) { return c == '"' || c == '\''; });
    step.dtype = parse_dtype(name, {"--view"});
    return true;
  }

  void fill_defaults(const std::string& method, const std::vector<Parameter>& parameters,
                     ViewStep& step) const {
    if (step.dtype && step.has("shape")) refuse("view takes a shape or a dtype, not both");
    for (const Parameter& parameter : parameters) {
      if (step.has(parameter.name)) continue;
      if (parameter.fallback) {
        step.arguments[parameter.name].values.push_back(*parameter.fallback);
      } else if (parameter.kind == Parameter::spread) {
        step.arguments[parameter.name].is_list = true;
      } else if (parameter.kind != Parameter::optional_number) {
        refuse(method, " needs the argument ", parameter.name);
      }
    }
  }

  /// Items with commas between them, and perhaps one after them.
  template <class Item>
  void until(std::string_view close, const Item& item) {
    while (!accept(close)) {
      item();
      if (!accept(",")) return expect(close);
    }
  }

  bool at_number() { return peek() == '-' || (peek() >= '0' && peek() <= '9'); }

  std::int64_t number() {
    if (!at_number()) refuse("expected a number");
    std::int64_t value = 0;
    if (accept_integer(value) != std::errc()) refuse("expected a 64-bit number");
    return value;
  }

  std::string word() {
    std::string name;
    if (at_number()) return name;
    for (; !rest_.empty() && is_word_character(rest_[0]); rest_.remove_prefix(1)) name += rest_[0];
    return name;
  }

  static bool is_word_character(char c) {
    return c == '_' || std::isalnum(static_cast<unsigned char>(c)) != 0;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse("expected '", token, "'");
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... cause) const {
    detail::fail<ValueError>("--view", "at column ", offset() + 1, " of '", text_, "': ", cause...);
  }
};

}  // namespace

ViewChain parse_view_chain(std::string_view text) { return Parser(text).chain(); }

}  // namespace stridemesh::command
