#pragma once

// The ops in this folder are made of other ops, so they run on every device and in every layout,
// and autograd differentiates them. Each is one row of a table.
//
// A signature reads "x.roll(shifts:dims, dims:dims=None)", where "x." makes the op a method too. A
// type is the name of an ArgType, or the choices as in "mean|sum"; the default is a tensor. After
// "->", `list`, `pair` or `indices` (values and their indices) marks several results, and `any` one
// or two. An op whose name ends in "_" writes x.
//
// Samples are divided by ";", and their arguments by spaces. [1,2] is a list of dims, and "&" joins
// a list of tensors. A tensor is a letter or a sign and then its shape:
//
//   (2,3) floats       +(2,3) positive    u(2,3) between 0 and 1    g(2,3) greater than 1
//   ?(2,3) a mask      5(2,3) ids below 5    r(4) the ids 3, 2, 1, 0    s(2,3) sorted rows

#include <array>
#include <span>
#include <variant>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/derived/functions.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/matmul.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail::derived {

using X = const AnyTensor&;
using A = const OpArgs&;
using Int = std::int64_t;

/// How an op's tensors are prepared. Each includes the one before it.
enum class Inputs : std::uint8_t {
  viewed,    ///< Not at all, and the results may be views.
  copied,    ///< They are of one type and not Partial, and the results are new blocks of memory.
  promoted,  ///< They have one dtype, as numbers do. Narrow floats are widened and rounded once.
  floats,    ///< Bool and integers become float32.
};

/// The gradient of an elementwise op from dout and its operands, which have dout's dtype.
using Formula = AnyTensor (*)(X g, X x, X y);

struct Row {
  const char* signature;
  const char* doc;  ///< See Note [Doc text] in python/docstrings.h.
  Inputs inputs;
  /// It gets the first tensor, and the call.
  std::variant<AnyTensor (*)(X, A), OpResults (*)(X, A)> body;
  const char* samples;
  /// For where the body's own gradient would be wrong at some points, or slow.
  std::array<Formula, 2> gradients{};
};

OpDef definition_of(const Row& row, bool is_elementwise);
bool define_rows(std::span<const Row> rows, bool are_elementwise = false);

/// The Formula of a step function.
AnyTensor no_slope(X g, X x, X y);

/// As in PyTorch, a tensor with no dims counts as a vector, and so has a dim 0.
inline AnyTensor with_dim(X x) { return x.ndim() == 0 ? unsqueeze(x, 0) : x; }
int dim_of(X x, A args);

/// The dtype that the call names, or else `fallback`.
DType dtype_or(A args, DType fallback);
/// `value` in every element, laid out as by TensorType::empty_as().
AnyTensor full_as(A args, X x, const Dims& shape, const Scalar& value, DType dtype);
/// x times a number, with no work for 1. Integers stay integers.
AnyTensor scaled(X x, const Scalar& factor);
/// The one element of x. A rank outside its mesh gets 0.
Int integer_in(A args, X x);
/// Throws IndexError, on all ranks, unless the integers `ids` lie in [0, count).
void check_ids(A args, X ids, Int count);
/// Throws ValueError with this text, on all ranks, if `is_bad` holds anywhere.
void refuse_any(A args, X is_bad, std::string_view text);

}  // namespace stridemesh::detail::derived
