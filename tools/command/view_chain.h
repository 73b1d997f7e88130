#pragma once

// The language of --view: Python's indexing and method calls, as in "[::-1, 3::2].T.diagonal(1)".

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/dtype.h>
#include <stridemesh/dense/index.h>

namespace stridemesh {
class DistTensor;
}

namespace stridemesh::command {

enum class ViewOp : std::uint8_t {
  index,
  narrow,
  select,
  flip,
  permute,
  transpose,
  reverse_dims,
  diagonal,
  unfold,
  expand,
  squeeze,
  unsqueeze,
  split,
  unbind,
  view,
  reshape,
  flatten,
  as_real,
  as_complex,
  real,
  imag,
  as_strided,
  contiguous,
  clone,
};

struct ViewArgument {
  std::vector<std::int64_t> values;
  bool is_list = false;
};

struct ViewStep {
  ViewOp op = ViewOp::index;
  std::string text;                               ///< As it was typed.
  std::vector<Index> index;                       ///< Of `[...]`.
  std::map<std::string, ViewArgument> arguments;  ///< By parameter, with defaults filled in.
  std::optional<DType> dtype;                     ///< Of view(dtype).
  std::int64_t piece = 0;                         ///< The i of split(...)[i] and unbind(...)[i].

  bool has(const std::string& name) const { return arguments.contains(name); }
  std::int64_t number(const std::string& name) const { return arguments.at(name).values.at(0); }
  const std::vector<std::int64_t>& list(const std::string& name) const {
    return arguments.at(name).values;
  }
};

using ViewChain = std::vector<ViewStep>;

/// Throws ValueError, naming the column, unless `text` is well formed. "" is the empty chain.
ViewChain parse_view_chain(std::string_view text);

/// Takes the views with the library's ops.
DistTensor apply_view_chain(const DistTensor& x, const ViewChain& chain);

}  // namespace stridemesh::command
