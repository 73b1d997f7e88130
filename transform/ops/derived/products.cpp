// Products that come down to matmul, and so are sharded as it is.

#include <algorithm>
#include <string>

#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

/// The product of the tensors from `first` on, which must have these numbers of dims.
AnyTensor product_of(A a, int first, int left_dims, int right_dims) {
  X left = a.tensor(first);
  X right = a.tensor(first + 1);
  if (left.ndim() != left_dims || right.ndim() != right_dims ||
      (left_dims == 3 && left.size(0) != right.size(0))) {
    fail<ValueError>(a.name, "the operands must have ", left_dims, " and ", right_dims, " dims",
                     left_dims == 3 ? " and one batch size" : "", ", not the shapes ", left.shape(),
                     " and ", right.shape());
  }
  return matmul(left, right);
}

/// With a beta of 0, not even a NaN in x counts.
AnyTensor plus_scaled(X x, A a, X product) {
  if (!broadcasts_to(x.shape(), product.shape())) {
    fail<ValueError>(a.name, "shape ", x.shape(), " does not broadcast to ", product.shape());
  }
  const Scalar& beta = a.number("beta");
  const bool ignores = !is_complex(beta.dtype()) && beta.to<double>() == 0;
  return add(ignores ? where(true, false, x) : scaled(x, beta), product, a.number("alpha"));
}

AnyTensor cross_product(X x, A a) {
  X y = a.tensor(1);
  const Int dim =
      a.has("dim") ? a.integer("dim") : std::ranges::find(x.shape(), 3) - x.shape().begin();
  if (x.ndim() != y.ndim() || (!a.has("dim") && dim == x.ndim()) || x.size(dim) != 3 ||
      y.size(dim) != 3) {
    fail<ValueError>(a.name, "the shapes ", x.shape(), " and ", y.shape(),
                     " have no such dim of size 3");
  }
  return roll(x * roll(y, -1, dim) - roll(x, -1, dim) * y, -1, dim);
}

/// A tensor with a letter for each dim. The dims of "..." are the digits, from the last one on.
struct Term {
  AnyTensor x;
  std::string letters;

  bool has(char letter) const { return letters.find(letter) != std::string::npos; }
  Int place_of(char letter) const { return static_cast<Int>(letters.find(letter)); }
  Int size_of(char letter) const { return has(letter) ? x.size(place_of(letter)) : 1; }

  /// Sums over the dims that `is_kept` rejects.
  template <class Keeps>
  void keep(const Keeps& is_kept) {
    for (Int d = std::ssize(letters) - 1; d >= 0; --d) {
      if (is_kept(letters[d])) continue;
      x = x.size(d) == 1 ? select(x, d, 0) : to(sum(x, d), x.dtype());
      letters.erase(d, 1);
    }
  }

  /// With the dims in this order, and of size 1 for the letters that it lacks.
  AnyTensor arranged(const std::string& order) const {
    Term all = *this;
    Dims dims;
    for (const char letter : order) {
      if (!all.has(letter)) all = {unsqueeze(all.x, -1), all.letters + letter};
      dims.push_back(all.place_of(letter));
    }
    return permute(all.x, dims);
  }
};

/// Spells out "..." as `count` dims.
std::string letters_in(A a, std::string text, int count) {
  const std::size_t dots = text.find("...");
  if (dots != std::string::npos) text.erase(dots, 3);
  for (const char c : text) {
    if ((c | 32) >= 'a' && (c | 32) <= 'z') continue;
    fail<ValueError>(a.name, "'", std::string(1, c), "' is no letter, in '",
                     a.object<std::string>(0), "'");
  }
  for (int i = 0; i < count && dots != std::string::npos; ++i)
    text.insert(dots, 1, static_cast<char>('0' + i));
  return text;
}

Term term_of(A a, const std::string& text, X x) {
  Term term{x, letters_in(a, text, x.ndim() + 3 - static_cast<int>(text.size()))};
  if (std::ssize(term.letters) != x.ndim()) {
    fail<ValueError>(a.name, "the term '", text, "' does not fit shape ", x.shape());
  }
  // A letter that is repeated names a diagonal.
  for (Int d = 0; d < std::ssize(term.letters); ++d) {
    const char letter = term.letters[d];
    const Int first = term.place_of(letter);
    if (first == d) continue;
    if (term.x.size(first) != term.x.size(d)) {
      fail<ValueError>(a.name, "the term '", text, "' repeats a letter for unequal dims of ",
                       x.shape());
    }
    term = {diagonal(term.x, 0, first, d), term.letters.erase(d, 1).erase(first, 1) + letter};
    d = 0;
  }
  return term;
}

/// The product of two terms, summed over the letters that are not `needed` later.
Term contracted(A a, Term left, Term right, const std::string& needed) {
  const auto is_needed = [&](char letter) { return needed.find(letter) != std::string::npos; };
  for (const char letter : left.letters) {
    const Int size = left.size_of(letter);
    if (size == 1 || right.size_of(letter) == 1 || size == right.size_of(letter)) continue;
    fail<ValueError>(a.name, "a dim has both size ", size, " and size ", right.size_of(letter),
                     ", in '", a.object<std::string>(0), "'");
  }
  left.keep(
      [&](char c) { return is_needed(c) || (left.size_of(c) != 1 && right.size_of(c) != 1); });
  right.keep([&](char c) { return is_needed(c) || left.has(c); });

  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  for (const char c : left.letters) (!right.has(c) ? rows : is_needed(c) ? batch : inner) += c;
  for (const char c : right.letters) columns.append(left.has(c) ? 0 : 1, c);
  const std::string letters = batch + rows + columns;
  if (inner.empty()) return {left.arranged(letters) * right.arranged(letters), letters};

  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    Dims shape;
    for (const char c : batch) shape.push_back(term.size_of(c));
    for (const std::string& group : {first, second}) {
      shape.push_back(1);
      for (const char c : group) shape.back() *= term.size_of(c);
    }
    return reshape(term.arranged(batch + first + second), shape);
  };
  const AnyTensor product = matmul(matrices(left, rows, inner), matrices(right, inner, columns));
  check_ndim(a.name, letters.size());
  Dims shape = product.shape();
  shape.resize(batch.size());
  for (const char c : rows) shape.push_back(left.size_of(c));
  for (const char c : columns) shape.push_back(right.size_of(c));
  return {reshape(product, shape), letters};
}

AnyTensor einstein_sum(X /*first*/, A a) {
  std::string text = a.object<std::string>(0);
  std::erase(text, ' ');
  const std::size_t arrow = std::min(text.find("->"), text.size());
  if (std::ranges::count(text.substr(0, arrow), ',') + 1 != std::ssize(a.tensors(1))) {
    fail<ValueError>(a.name, "'", text, "' does not have ", a.tensors(1).size(), " terms");
  }
  std::vector<Term> terms;
  int dotted = 0;
  for (std::size_t start = 0; start <= arrow;) {
    const std::size_t end = std::min(text.find(',', start), arrow);
    terms.push_back(term_of(a, text.substr(start, end - start), a.tensors(1)[terms.size()]));
    for (const char c : terms.back().letters) dotted = std::max(dotted, c < 'A' ? c - '0' + 1 : 0);
    start = end + 1;
  }

  std::string result = letters_in(a, arrow < text.size() ? text.substr(arrow + 2) : "...", dotted);
  for (char c = 'A'; c <= 'z' && arrow == text.size(); ++c) {
    if (std::ranges::count(text, c) == 1) result += c;
  }
  for (const char c : result) {
    if (std::ranges::count(result, c) == 1 && (c < 'A' || text.find(c) < arrow)) continue;
    fail<ValueError>(a.name, "the result's '", std::string(1, c),
                     "' is repeated or in no operand of '", text, "'");
  }
  check_ndim(a.name, result.size());

  Term total = terms[0];
  for (std::size_t i = 1; i < terms.size(); ++i) {
    std::string needed = result;
    for (const Term& later : std::span(terms).subspan(i + 1)) needed += later.letters;
    total = contracted(a, total, terms[i], needed);
  }
  // A plain sum of integers is as wide as sum()'s.
  if (terms.size() == 1 && total.letters.size() > result.size() &&
      kind_of(total.x.dtype()) < kFloats) {
    total.x = to(total.x, DType::int64);
  }
  total.keep([&](char c) { return result.find(c) != std::string::npos; });
  return total.arranged(result);
}

// clang-format off
constexpr auto kProductRows = std::to_array<Row>({
    {"x.mm(mat2)", R"(
Returns the product of two matrices, with no broadcasting.
x: A matrix of shape (m, k).
mat2: A matrix of shape (k, n).
Returns: A matrix of shape (m, n).
Communicates: As `matmul()`, after a Partial operand has been reduced.
ValueError: The shapes do not fit.
>>> sm.mm([[1, 2], [3, 4]], [[0, 1], [1, 0]]).tolist()
[[2, 1], [4, 3]])",
     copied,
     [](X, A a) { return product_of(a, 0, 2, 2); }, "(2,3) (3,2)"},
    {"x.bmm(mat2)", R"(
Returns the products of two batches of matrices, with no broadcasting.
x: Matrices of shape (batch, m, k).
mat2: Matrices of shape (batch, k, n).
Returns: Matrices of shape (batch, m, n).
Like: mm
>>> sm.bmm(sm.ones((5, 2, 3)), sm.ones((5, 3, 4))).shape
(5, 2, 4))",
     copied,
     [](X, A a) { return product_of(a, 0, 3, 3); }, "(2,1,2) (2,2,2)"},
    {"x.mv(vec)", R"(
Returns the product of a matrix and a vector.
vec: A vector of k.
Returns: A vector of m.
Like: mm
>>> sm.mv([[1, 2], [3, 4]], [1, 10]).tolist()
[21, 43])",
     copied,
     [](X, A a) { return product_of(a, 0, 2, 1); }, "(2,3) (3)"},
    {"x.dot(other)", R"(
Returns the sum of the products of two vectors' elements.
x: A vector.
other: A vector of the same length.
Returns: A tensor with no dims.
Like: mm
>>> sm.dot([1, 2], [3, 4]).item()
11)",
     copied,
     [](X, A a) { return product_of(a, 0, 1, 1); }, "(4) (4)"},
    {"x.vdot(other)", R"(
Returns `dot()` of the complex conjugate of `x` and of `other`.
Like: dot
>>> sm.vdot([1j, 2], [1j, 2]).item()
(5+0j))",
     copied,
     [](X x, A a) { return dot(conj(x), a.tensor(1)); }, "(4) (4)"},
    {"x.addmm(mat1, mat2, beta:number=1, alpha:number=1)", R"(
Returns `beta * x + alpha * mm(mat1, mat2)`.
x: A tensor that broadcasts to the shape of the product.
mat1: A matrix of shape (m, k).
beta: The factor of `x`. With 0, not even a NaN in `x` counts.
alpha: The factor of the product.
Like: mm
>>> sm.addmm([10, 20], [[1, 2]], [[1, 0], [0, 1]]).tolist()
[[11, 22]])",
     copied, [](X x, A a) { return plus_scaled(x, a, product_of(a, 1, 2, 2)); },
     "(2) (2,2) (2,2) 0.5 2"},
    {"x.addmv(mat, vec, beta:number=1, alpha:number=1)", R"(
Returns `beta * x + alpha * mv(mat, vec)`.
mat: A matrix of shape (m, k).
vec: A vector of k.
Returns: A vector of m.
Like: addmm
>>> sm.addmv([100, 200], [[1, 2], [3, 4]], [1, 10]).tolist()
[121, 243])",
     copied,
     [](X x, A a) { return plus_scaled(x, a, product_of(a, 1, 2, 1)); }, "(2) (2,3) (3) 0 2"},
    {"x.baddbmm(batch1, batch2, beta:number=1, alpha:number=1)", R"(
Returns `beta * x + alpha * bmm(batch1, batch2)`.
batch1: Matrices of shape (batch, m, k).
batch2: Matrices of shape (batch, k, n).
Returns: Matrices of shape (batch, m, n).
Like: addmm
>>> sm.baddbmm([10], [[[1, 2]]], [[[3], [4]]]).tolist()
[[[21]]])",
     copied,
     [](X x, A a) { return plus_scaled(x, a, product_of(a, 1, 3, 3)); }, "(2) (2,1,2) (2,2,2)"},
    {"x.outer(vec2)", R"(
Returns the product of each element of one vector with each element of another.
x: A vector of m.
vec2: A vector of n.
Returns: A matrix of shape (m, n).
Communicates: One vector is gathered if both are sharded on the same mesh axis.
ValueError: An operand is not a vector.
>>> sm.outer([1, 2], [1, 10, 100]).numpy()
array([[  1,  10, 100],
       [  2,  20, 200]]))",
     copied,
     [](X x, A a) {
       if (x.ndim() == 1 && a.tensor(1).ndim() == 1) return unsqueeze(x, 1) * a[1];
       fail<ValueError>(a.name, "the shapes ", x.shape(), " and ", a.tensor(1).shape(),
                        " are not those of vectors");
     }, "(3) (2)"},
    {"x.cross(other, dim:integer=None)", R"(
Returns the cross product of vectors of three elements.
x: The first vectors.
other: The second vectors, with as many dims. The other dims broadcast.
dim: The dim of size 3 that a vector lies along, by default the first of that size.
Returns: A tensor of the broadcast shape.
Communicates: Nothing if the operands are sharded alike along other dims than `dim`.
ValueError: There is no such dim of size 3.
>>> sm.cross([1, 0, 0], [0, 1, 0]).tolist()
[0, 0, 1])",
     promoted, cross_product,
     "(2,3) (2,3) 1"},
    {"x.trace()", R"(
Returns the sum of the main diagonal of a matrix.
x: A matrix.
Returns: A tensor with no dims.
Communicates: As `sum()` of `diagonal()`, so the result of a sharded matrix may be Partial.
ValueError: `x` is not a matrix.
>>> sm.trace([[1, 2], [3, 4]]).item()
5)",
     copied,
     [](X x, A a) {
       if (x.ndim() != 2) fail<ValueError>(a.name, "x of shape ", x.shape(), " is no matrix");
       return sum(diagonal(x));
     }, "(3,3)"},
    {"einsum(equation:text, operands:tensors)", R"(
Returns sums of products, in Einstein's notation. The operands are multiplied from left to
right, so order them to keep the intermediate results small.
equation: A letter for each dim of each operand and of the result, as in 'bij,bjk->bik'.
  '...' stands for dims that broadcast. Without '->', the result has the letters that occur
  once.
operands: The tensors, one by one or as a list.
Returns: A tensor with a dim for each letter of the result.
Communicates: Each product communicates as `matmul()` does.
ValueError: The equation is malformed, or does not fit the shapes.
>>> sm.einsum('ij,j->i', [[1, 2], [3, 4]], [1, 10]).tolist()
[21, 43])",
     copied, einstein_sum, "...ij,kj->...ik (2,1,3)&(2,3); ii,i,j (2,2)&(2)&(2)"},
    {"linear(x, weight, bias=None)", R"(
Returns `x @ weight.T + bias`.
x: Inputs of shape (..., in_features).
weight: A matrix of shape (out_features, in_features).
bias: A vector of `out_features`, or None.
Returns: A tensor of shape (..., out_features).
Like: mm
>>> sm.linear([[1, 2]], [[1, 0], [1, 1]], [10, 20]).tolist()
[[11, 23]])",
     copied,
     [](X x, A a) {
       const AnyTensor product = matmul(x, one_of("t", a.tensor(1)));
       return a.has("bias") ? product + a["bias"] : product;
     }, "(2,3) (2,3) (2)"},
});
// clang-format on

[[maybe_unused]] const bool has_products = define_rows(kProductRows);

}  // namespace
}  // namespace stridemesh::detail::derived
