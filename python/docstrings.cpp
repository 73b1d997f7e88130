// See Note [Doc text] in docstrings.h.

#include "docstrings.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace stridemesh::python {
namespace {

using Text = std::string_view;

/// This runs for every function at import, where the streams of concat() would be felt.
void append(std::string& text, std::initializer_list<Text> parts) {
  for (const Text part : parts) text += part;
}

Text take_line(Text& text) {
  const Text line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

/// Removes a line and those after it for which `goes_on` holds, and returns them.
template <class GoesOn>
Text take_lines(Text& text, GoesOn goes_on) {
  const char* const begin = text.data();
  Text last = take_line(text);
  while (!text.empty() && goes_on(text.front())) last = take_line(text);
  return {begin, last.data() + last.size()};
}

/// The word before the colon, if the text begins with an entry.
Text entry_name(Text text) {
  const std::size_t end = std::min(text.find_first_of(" :`\n"), text.size());
  return text.substr(end).starts_with(": ") ? text.substr(0, end) : Text();
}

bool is_argument(Text name) { return name.front() >= 'a'; }

/// It points into the texts that it has read.
struct ParsedDoc {
  std::vector<Text> paragraphs;
  std::vector<std::pair<Text, Text>> entries;
  std::vector<Text> examples;

  explicit ParsedDoc(Text text) { read(text); }

  void read(Text text) {
    while (!text.empty()) {
      if (text.front() == '\n') {
        text.remove_prefix(1);
      } else if (text.starts_with(">>>")) {
        examples.push_back(take_lines(text, [](char first) { return first != '\n'; }));
      } else if (const Text name = entry_name(text); !name.empty()) {
        text.remove_prefix(name.size() + 2);
        add(name, take_lines(text, [](char first) { return first == ' '; }));
      } else {
        paragraphs.push_back(take_lines(text, [&](char first) {
          return first != '\n' && first != '>' && entry_name(text).empty();
        }));
      }
    }
  }

  Text operator[](Text name) const {
    const auto found = std::ranges::find(entries, name, &std::pair<Text, Text>::first);
    return found != entries.end() ? found->second : Text();
  }

  void add(Text name, Text meaning) {
    if (!meaning.empty() && (*this)[name].empty()) entries.emplace_back(name, meaning);
  }
};

void append_indented(std::string& text, Text lines, Text first_indent, Text indent) {
  append(text, {first_indent, take_line(lines), "\n"});
  while (!lines.empty()) append(text, {indent, take_line(lines), "\n"});
}

const std::vector<const OpDef*>& ops_by_name() {
  static const std::vector<const OpDef*> ops = builtin_ops();
  return ops;
}

Text function_name(const OpDef& op) { return Text(op.name).substr(0, op.name.find('.')); }

/// The definitions behind one Python function.
std::span<const OpDef* const> overloads_of(const OpDef& op) {
  const auto name_of = [](const OpDef* own) { return function_name(*own); };
  return {std::ranges::lower_bound(ops_by_name(), function_name(op), {}, name_of),
          std::ranges::upper_bound(ops_by_name(), function_name(op), {}, name_of)};
}

bool has_parameter(const OpDef& op, Text name) {
  return std::ranges::any_of(overloads_of(op), [&](const OpDef* own) {
    return std::ranges::find(own->params, name, &OpParam::name) != own->params.end();
  });
}

/// The entries that follow from the definition.
void add_implied_entries(ParsedDoc& doc, const OpDef& op) {
  const auto tensors = std::ranges::count_if(
      op.params, [](const OpParam& param) { return detail::holds_tensors(param.type); });
  if (op.traits.is_elementwise) {
    for (const OpParam& param : op.params) {
      if (tensors > 1 && param.type == ArgType::operand)
        doc.add(param.name, "A tensor or a number.");
    }
    doc.add("out", "A tensor or view to write the result to. It keeps its dtype and layout.");
    doc.add("Aliases", "Only `out`, which is returned if it is given.");
    if (tensors > 1) {
      doc.add("Returns", "A tensor of the shape that the operands broadcast to.");
      doc.add(
          "Communicates",
          "Nothing if the operands are sharded alike or replicated. Otherwise they move to the\n"
          "  layout of `out` or of the largest one. Partial operands may have to be reduced.");
      doc.add("ValueError",
              "The shapes do not broadcast, or the operands are on different meshes.");
    }
    doc.add("Returns", "A tensor of the shape of `x`, sharded like it.");
    doc.add("Communicates", "Nothing, unless `x` is Partial or `out` has another layout.");
  } else if (op.traits.is_instant) {
    doc.add("Aliases", op.traits.returns_list ? "Each result is a view of `x`."
                                              : "The result is a view of `x`.");
    doc.add("Communicates", "Nothing.");
  }
  doc.add("x", "The input tensor.");
  doc.add("Aliases", "Nothing. The result has memory of its own.");
  if (has_parameter(op, "dim")) doc.add("IndexError", "`dim` is out of range.");
}

ParsedDoc described(const OpDef& op) {
  ParsedDoc doc("");
  for (const OpDef* own : overloads_of(op)) doc.read(own->doc);
  if (op.params[0].access != Access::in) {
    doc.add("Returns", "The tensor that it has written, in its own dtype and layout.");
    doc.add("Aliases", "It writes its first argument in place, and so every view of that.");
  }
  for (Text like = doc["Like"]; !like.empty();) {
    const ParsedDoc other(detail::builtin_op(like).doc);
    for (const auto& [name, meaning] : other.entries) {
      if (!is_argument(name) || has_parameter(op, name)) doc.add(name, meaning);
    }
    like = other["Like"];
  }
  add_implied_entries(doc, op);
  return doc;
}

void append_entry(std::string& text, Text name, Text meaning) {
  if (!meaning.empty()) append(text, {name, ": ", meaning, "\n"});
}

/// Those of the parameters from `first` on, in the order of the signature.
void append_arguments(std::string& text, const ParsedDoc& doc, const OpDef& op, std::size_t first) {
  for (const OpParam& param : std::span(op.params).subspan(first)) {
    append_entry(text, param.name, doc[param.name]);
  }
}

/// The first call of an op in its example, and the lines before it.
struct ExampleCall {
  Text setup;
  Text first;
  Text rest;  ///< The other arguments, with the comma before them.

  ExampleCall(const ParsedDoc& doc, Text name) {
    const Text example = doc.examples.empty() ? Text() : doc.examples[0];
    std::string start;
    append(start, {">>> sm.", name, "("});
    const std::size_t line = example.find(start);
    if (line == Text::npos) return;
    setup = example.substr(0, line);
    const Text call = example.substr(line + start.size());
    std::size_t end = 0;
    for (int depth = 1; end < call.size(); ++end) {
      depth += static_cast<int>(call[end] == '(') - static_cast<int>(call[end] == ')');
      if (depth == 0) break;
    }
    first = call.substr(0, std::min(call.find(','), end));
    rest = call.substr(first.size(), end - first.size());
  }
};

}  // namespace

std::string docstring(std::string_view text) {
  const ParsedDoc doc(text);
  std::string result;
  result.reserve(2 * text.size());
  for (const Text paragraph : doc.paragraphs) append(result, {paragraph, "\n\n"});
  const auto append_list = [&](Text heading, bool (*belongs)(Text)) {
    const std::size_t before = result.size();
    for (const auto& [name, meaning] : doc.entries) {
      if (!belongs(name)) continue;
      append(result, {result.size() == before ? heading : "", "    ", name});
      append_indented(result, meaning, ": ", "      ");
    }
    if (result.size() > before) result += '\n';
  };
  append_list("Args:\n", is_argument);
  for (const Text section : {"Returns", "Aliases", "Communicates"}) {
    if (doc[section].empty()) continue;
    append(result, {section, ":\n"});
    append_indented(result, doc[section], "    ", "  ");
    result += '\n';
  }
  append_list("Raises:\n", [](Text name) { return name.ends_with("Error"); });
  if (!doc.examples.empty()) result += "Example:\n";
  if (std::ranges::any_of(doc.examples, [](Text example) {
        return example.find("mesh,") != Text::npos || example.find("ctx") != Text::npos ||
               example.find("mesh)") != Text::npos;
      })) {
    result += "    On two ranks, with `mesh = sm.ProcessMesh(ctx, (2,))`, rank 0 prints:\n\n";
  }
  for (const Text example : doc.examples) append_indented(result, example, "    ", "    ");
  result.erase(result.find_last_not_of('\n') + 1);
  return result;
}

std::string op_doc(const OpDef& overload) {
  const OpDef& op = *overloads_of(overload).front();
  const ParsedDoc doc = described(op);
  const Text name = function_name(op);
  std::string text;
  for (const Text paragraph : doc.paragraphs) append(text, {paragraph, "\n\n"});
  if (op.traits.is_elementwise && op.traits.is_method) {
    append(text, {"`", name, "_()` works in place. "});
  }
  if (!op.gradients.empty() && op.params[0].access != Access::out) {
    append(text, {"`", name, name.ends_with('_') ? "" : "_",
                  "grad()` gives the gradient without a graph."});
  }
  if (text.ends_with(' ')) text.pop_back();
  text += "\n\n";
  for (const OpDef* own : overloads_of(op)) append_arguments(text, doc, *own, 0);
  for (const auto& [entry, meaning] : doc.entries) append_entry(text, entry, meaning);
  for (const Text example : doc.examples) append(text, {example, "\n\n"});
  return text;
}

std::string in_place_doc(const OpDef& overload) {
  const OpDef& op = *overloads_of(overload).front();
  const ParsedDoc doc = described(op);
  const Text name = function_name(op);
  std::string text;
  append(text, {"Computes `", name, "()` of a tensor or view, and writes the result into it.\n",
                "target: The operand `x` of `", name, "()`. It keeps its dtype and layout.\n"});
  for (const OpDef* own : overloads_of(op)) append_arguments(text, doc, *own, 1);
  text +=
      "Returns: The target.\n"
      "Aliases: It writes the target in place, and so every view of that.\n"
      "Communicates: What the target's ranks lack of the other operands, if there are any. A\n"
      "  Partial target may have to be reduced.\n"
      "ValueError: The target is read-only or overlaps itself, or the result has another shape.\n"
      "TypeError: The target's dtype cannot hold the result, as integers cannot hold floats.\n";
  if (const ExampleCall call(doc, name); !call.first.empty()) {
    append(text, {call.setup, ">>> expected = sm.", name, "(", call.first, call.rest, ")\n",
                  ">>> target = sm.", name, "_(", call.first, call.rest, ")\n",
                  ">>> np.array_equal(", call.first, ", expected, equal_nan=True)\nTrue"});
  }
  return text;
}

std::string gradient_doc(const OpDef& op) {
  const ParsedDoc doc = described(op);
  const Text name = op.name;
  // A view has no formula, and its gradient is that of x.
  const Text input = op.gradients.empty() ? Text("x") : Text(op.gradients[0].of);
  const bool has_several = op.gradients.size() > 1;
  const bool is_list = op.params[0].type == ArgType::tensors;
  std::string text;
  append(text, {"Returns the gradient of `", name, "()` for these arguments, without a graph.\n"});
  append_entry(text, op.params[0].name, doc[op.params[0].name]);
  append(text, {"dout: The gradient of the result of `", name, "()`, in any layout.\n"});
  append_arguments(text, doc, op, 1);
  append(text, {"Returns: The gradient of `", input, "`"});
  for (std::size_t i = 1; i < op.gradients.size(); ++i) {
    append(text, {i + 1 < op.gradients.size() ? ", of `" : " and of `", op.gradients[i].of, "`"});
  }
  append(text, {has_several || is_list ? ". Each is" : ". It is",
                " a new tensor of its input's shape\n  and dtype, and is sharded like it.\n",
                "Communicates: The parts of `dout` and of the operands that a rank lacks, and "
                "sums across ranks.\n",
                "ValueError: `dout` does not have the shape of the result.\n"});
  if (const ExampleCall call(doc, name); !call.first.empty()) {
    append(text, {call.setup,
                  ">>> dout = sm.ones_like(sm.",
                  name,
                  "(",
                  call.first,
                  call.rest,
                  "))\n",
                  ">>> gradient",
                  has_several || is_list ? ", *others" : "",
                  " = sm.",
                  name,
                  name.ends_with('_') ? "grad(" : "_grad(",
                  call.first,
                  ", dout",
                  call.rest,
                  ")\n",
                  ">>> gradient.shape == ",
                  input,
                  is_list ? "[0]" : "",
                  ".shape\nTrue"});
  }
  return text;
}

}  // namespace stridemesh::python
