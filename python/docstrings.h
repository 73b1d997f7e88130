#pragma once

// Note [Doc text]
//
// The doc text of a binding or of an OpDef is a Google-style docstring without the headings:
//
//   Returns the running sums along a dim.
//   dim: The dim to sum along. An entry goes on
//     in indented lines.
//   Returns: A tensor of the shape of `x`.
//   Communicates: The total of each shard.
//   IndexError: `dim` is out of range.
//   >>> sm.cumsum([1, 2, 3], 0).numpy()
//   array([1, 3, 6])
//
// An entry is named after an argument, an exception, or one of the sections Returns, Aliases and
// Communicates. An example ends at an empty line. So texts can be joined with an empty line between
// them, and the first entry of each name counts.
//
// An op needs only the entries that its definition does not imply. "Like: sum" takes those that are
// still missing from another op. An overload such as "sum.dtype" adds to the text of its op. The
// examples of `name_` and `name_grad` are made from the first line that begins with `sm.name(`, so
// call the op there on variables that are named after its parameters.

#include <string>
#include <string_view>

#include <stridemesh/transform/op_def.h>

namespace stridemesh::python {

/// Doc text in Google's style.
std::string docstring(std::string_view text);

/// The doc text of an op's functions. All overloads get the same, so that nanobind shows it once.
std::string op_doc(const OpDef& overload);
std::string in_place_doc(const OpDef& overload);
std::string gradient_doc(const OpDef& op);

}  // namespace stridemesh::python
