#pragma once

/// @file
/// These ops have PyTorch's names and meanings, and the Python reference describes each in full.
/// Call them with their namespace, as in `sm::sin(x)`. They return new tensors, except for the
/// views and the names that end in an underscore. An OpArg is a tensor or a number, or `{}` where
/// it may be left out. The ops that take `operands` have the three forms of an elementwise op, and
/// communicate and throw as those do.
/// @code
/// const auto [values, indices] = sm::topk(sm::square(x), 2, /*dim=*/0);
/// assert(sm::item(values[{0, 0}])->to<float>() == 324);
/// assert(sm::item(indices[{0, 0}])->to<int>() == 3);
/// @endcode

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/layers.h>

namespace stridemesh {

/// Whether div() rounds toward 0 or toward minus infinity.
enum class Rounding : std::uint8_t { trunc, floor };
/// Whether gelu() is exact, or uses the formula with tanh.
enum class Approximate : std::uint8_t { none, tanh };
/// What pad() adds: a value, the mirror image, the edge, or the other end.
enum class PadMode : std::uint8_t { constant, reflect, replicate, circular };
/// `xy` swaps the first two dims of the results of meshgrid().
enum class GridOrder : std::uint8_t { ij, xy };

namespace detail {

/// The type of a call's results. An OpArg has no say in it.
template <class... Args>
using TypedBy = TensorOf<std::conditional_t<std::same_as<Args, OpArg>, int, Args>...>;

template <class... Args>
OpResults call_builtin(std::string_view name, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  return dispatch_checked(builtin_op(name), values);
}

template <TensorLike T, class... Args>
T call_builtin_into(std::string_view name, const T& out, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  const AnyTensor target = AnyTensor::borrow(out);
  dispatch_checked(builtin_op(name), values, {&target, 1});
  return out;
}

template <class... Args>
TypedBy<Args...> one_of(std::string_view name, const Args&... args) {
  return std::move(call_builtin(name, args...)[0]).template as<TypedBy<Args...>>();
}

template <class... Args>
std::vector<TypedBy<Args...>> list_of(std::string_view name, const Args&... args) {
  return typed_list<TypedBy<Args...>>(call_builtin(name, args...));
}

template <class... Args>
std::pair<TypedBy<Args...>, TypedBy<Args...>> pair_of(std::string_view name, const Args&... args) {
  const auto both = list_of(name, args...);
  return {both[0], both[1]};
}

}  // namespace detail

// A function, its parameters, and the arguments of its op. A PAIR gives a std::pair.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define STRIDEMESH_AS(name, params, ...) \
  template <TensorLike T>                \
  auto name params {                     \
    return detail::__VA_ARGS__;          \
  }
#define STRIDEMESH_ONE(name, params, ...) STRIDEMESH_AS(name, params, one_of(#name, __VA_ARGS__))
#define STRIDEMESH_PAIR(name, params, ...) STRIDEMESH_AS(name, params, pair_of(#name, __VA_ARGS__))
// NOLINTEND(bugprone-macro-parentheses)

// The three forms of elementwise.h.
#define STRIDEMESH_FORMS(name)                                                                 \
  template <class... Args>                                                                     \
  requires detail::Operands<Args...> detail::TensorOf<Args...> name(const Args&... operands) { \
    return std::move(detail::call_builtin(#name, operands...)[0])                              \
        .template as<detail::TensorOf<Args...>>();                                             \
  }                                                                                            \
  template <TensorLike T, TensorOrNumber... Args>                                              \
  T name##_(const T& target, const Args&... operands) {                                        \
    return detail::call_builtin_into(#name, target, target, operands...);                      \
  }                                                                                            \
  template <TensorLike T, class... Args>                                                       \
  requires detail::Operands<Args...> T name##_out(const T& out, const Args&... operands) {     \
    return detail::call_builtin_into(#name, out, operands...);                                 \
  }

// clang-format off

/// These forms of add(), add_(), sub() and sub_() first multiply `other` by `alpha`.
STRIDEMESH_AS(add, (const T& x, const TensorOrNumber auto& other, const Scalar& alpha),
              one_of("add.alpha", x, other, alpha))
STRIDEMESH_AS(add_, (const T& target, const TensorOrNumber auto& other, const Scalar& alpha),
              call_builtin_into("add.alpha", target, target, other, alpha))
STRIDEMESH_AS(sub, (const T& x, const TensorOrNumber auto& other, const Scalar& alpha),
              one_of("sub.alpha", x, other, alpha))
STRIDEMESH_AS(sub_, (const T& target, const TensorOrNumber auto& other, const Scalar& alpha),
              call_builtin_into("sub.alpha", target, target, other, alpha))
/// Division that rounds its result to a whole number.
STRIDEMESH_AS(div, (const T& x, const TensorOrNumber auto& other, Rounding rounding_mode),
              one_of("div.rounding_mode", x, other, rounding_mode))
/// GELU, exact or by the formula with tanh.
STRIDEMESH_AS(gelu, (const T& x, Approximate approximate),
              one_of("gelu.approximate", x, approximate))
/// These forms of sum(), prod(), mean(), norm(), cumsum(), softmax() and log_softmax() take the
/// dtype of their result.
STRIDEMESH_AS(sum, (const T& x, const DimList& dims, bool keepdim, DType dtype),
              one_of("sum.dtype", x, dims, keepdim, dtype))
STRIDEMESH_AS(prod, (const T& x, const DimList& dims, bool keepdim, DType dtype),
              one_of("prod.dtype", x, dims, keepdim, dtype))
STRIDEMESH_AS(mean, (const T& x, const DimList& dims, bool keepdim, DType dtype),
              one_of("mean.dtype", x, dims, keepdim, dtype))
STRIDEMESH_AS(norm, (const T& x, double p, const DimList& dims, bool keepdim, DType dtype),
              one_of("norm.dtype", x, p, dims, keepdim, dtype))
STRIDEMESH_AS(cumsum, (const T& x, std::int64_t dim, DType dtype),
              one_of("cumsum.dtype", x, dim, dtype))
STRIDEMESH_AS(softmax, (const T& x, std::int64_t dim, DType dtype),
              one_of("softmax.dtype", x, dim, dtype))
STRIDEMESH_AS(log_softmax, (const T& x, std::int64_t dim, DType dtype),
              one_of("log_softmax.dtype", x, dim, dtype))
/// Picks one element along `dim` for each element of `index`, which gives the result its shape and
/// layout.
STRIDEMESH_AS(gather, (const T& x, std::int64_t dim, const TensorLike auto& index),
              one_of("gather.index", x, dim, index))
/// embedding() with PyTorch's other options. The row `padding_idx` gets no gradient.
STRIDEMESH_AS(embedding,
              (const T& weight, const TensorLike auto& ids, bool sparse,
               std::optional<std::int64_t> padding_idx, std::optional<double> max_norm = {},
               double norm_type = 2, bool scale_grad_by_freq = false),
              one_of("embedding.padding_idx", weight, ids, sparse, padding_idx, max_norm, norm_type,
                     scale_grad_by_freq))

// These are named as stridemesh::sin. Argument-dependent lookup ignores the using-directive below,
// so it cannot confuse them with a program's own square() or sort().
namespace derived_ops {

/// sin, cos, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh, deg2rad and rad2deg take one
/// operand, and `atan2(y, x)` and `hypot(a, b)` take two. Integers give floats.
STRIDEMESH_FORMS(sin) STRIDEMESH_FORMS(asin) STRIDEMESH_FORMS(sinh) STRIDEMESH_FORMS(asinh)
STRIDEMESH_FORMS(cos) STRIDEMESH_FORMS(acos) STRIDEMESH_FORMS(cosh) STRIDEMESH_FORMS(acosh)
STRIDEMESH_FORMS(tan) STRIDEMESH_FORMS(atan) STRIDEMESH_FORMS(atanh) STRIDEMESH_FORMS(atan2)
STRIDEMESH_FORMS(deg2rad) STRIDEMESH_FORMS(rad2deg) STRIDEMESH_FORMS(hypot)
/// exp2, expm1, erf, erfc, log1p, log2 and log10 take one operand. The others are
/// `logit(x[, eps])`, `logaddexp(a, b)` and `xlogy(a, b)`. Integers give floats.
STRIDEMESH_FORMS(exp2) STRIDEMESH_FORMS(expm1) STRIDEMESH_FORMS(erf) STRIDEMESH_FORMS(erfc)
STRIDEMESH_FORMS(log1p) STRIDEMESH_FORMS(log2) STRIDEMESH_FORMS(log10) STRIDEMESH_FORMS(logit)
STRIDEMESH_FORMS(logaddexp) STRIDEMESH_FORMS(xlogy)
/// floor, ceil, trunc, round, frac, sign and conj take one operand, and `copysign(x, other)` takes
/// two. Halves round to the even integer.
STRIDEMESH_FORMS(floor) STRIDEMESH_FORMS(ceil) STRIDEMESH_FORMS(trunc) STRIDEMESH_FORMS(round)
STRIDEMESH_FORMS(frac) STRIDEMESH_FORMS(sign) STRIDEMESH_FORMS(copysign) STRIDEMESH_FORMS(conj)

/// - `square(x)`, `reciprocal(x)`, `true_divide(x, other)` and `fmod(x, other)`, whose result has
///   the sign of `x`.
/// - `rsub(x, other[, alpha])` is `other - alpha * x`.
/// - `addcmul(x, a, b[, value])` and `addcdiv(x, a, b[, value])` add `value * a * b` or
///   `value * a / b` to `x`.
/// - `lerp(x, end, weight)` is `x + weight * (end - x)`.
/// - `fmax(a, b)` and `fmin(a, b)` ignore NaN, and `clamp_min(x, low)` and `clamp_max(x, high)`
///   apply one bound.
/// - `masked_fill(x, mask, value)` and `nan_to_num(x[, nan, posinf, neginf])` replace elements.
STRIDEMESH_FORMS(square) STRIDEMESH_FORMS(reciprocal) STRIDEMESH_FORMS(rsub) STRIDEMESH_FORMS(fmod)
STRIDEMESH_FORMS(true_divide) STRIDEMESH_FORMS(addcmul) STRIDEMESH_FORMS(addcdiv)
STRIDEMESH_FORMS(lerp) STRIDEMESH_FORMS(fmax) STRIDEMESH_FORMS(fmin) STRIDEMESH_FORMS(clamp_min)
STRIDEMESH_FORMS(clamp_max) STRIDEMESH_FORMS(masked_fill) STRIDEMESH_FORMS(nan_to_num)
/// isnan, isinf, isfinite, isposinf, isneginf and signbit test one operand, and
/// `isclose(a, b[, rtol, atol, equal_nan])` compares two. They give bool.
STRIDEMESH_FORMS(isnan) STRIDEMESH_FORMS(isinf) STRIDEMESH_FORMS(isfinite) STRIDEMESH_FORMS(isclose)
STRIDEMESH_FORMS(isposinf) STRIDEMESH_FORMS(isneginf) STRIDEMESH_FORMS(signbit)
/// Rounds to `decimals` digits after the point.
STRIDEMESH_AS(round, (const T& x, const std::integral auto& decimals),
              one_of("round.decimals", x, decimals))

/// The max(), min() and median() of all elements. Along a dim, they give a pair of the values and
/// their indices.
STRIDEMESH_ONE(max, (const T& x), x)
STRIDEMESH_ONE(min, (const T& x), x)
STRIDEMESH_ONE(median, (const T& x), x)
STRIDEMESH_PAIR(max, (const T& x, std::int64_t dim, bool keepdim = false), x, dim, keepdim)
STRIDEMESH_PAIR(min, (const T& x, std::int64_t dim, bool keepdim = false), x, dim, keepdim)
STRIDEMESH_PAIR(median, (const T& x, std::int64_t dim, bool keepdim = false), x, dim, keepdim)
/// A pair of amin() and amax().
STRIDEMESH_PAIR(aminmax, (const T& x, const DimList& dims = {}, bool keepdim = false),
                x, dims, keepdim)
/// stddev() is PyTorch's `std`, and takes the arguments of var(). std_mean() and var_mean() give a
/// pair with the mean as its second.
STRIDEMESH_AS(stddev,
              (const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1),
              one_of("std", x, dims, std::nullopt, keepdim, correction))
STRIDEMESH_PAIR(std_mean,
                (const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1),
                x, dims, std::nullopt, keepdim, correction)
STRIDEMESH_PAIR(var_mean,
                (const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1),
                x, dims, std::nullopt, keepdim, correction)
/// vector_norm() is the norm of order `ord`, and dist() is that of `x - other`.
STRIDEMESH_ONE(vector_norm,
               (const T& x, double ord = 2, const DimList& dims = {}, bool keepdim = false),
               x, ord, dims, keepdim)
STRIDEMESH_ONE(dist, (const T& x, const TensorLike auto& other, double p = 2), x, other, p)
/// `log(sum(exp(x)))`, without overflow.
STRIDEMESH_ONE(logsumexp, (const T& x, const DimList& dims, bool keepdim = false), x, dims, keepdim)
/// nansum() and nanmean() leave NaN out, and count_nonzero() counts the elements that are not 0.
STRIDEMESH_ONE(nansum, (const T& x, const DimList& dims = {}, bool keepdim = false),
               x, dims, keepdim)
STRIDEMESH_ONE(nanmean, (const T& x, const DimList& dims = {}, bool keepdim = false),
               x, dims, keepdim)
STRIDEMESH_ONE(count_nonzero, (const T& x, const DimList& dims = {}), x, dims)
/// Counts each integer from 0 up, or sums its `weights`. The result's size is read from the data.
STRIDEMESH_ONE(bincount, (const T& x, const OpArg& weights = {}, std::int64_t minlength = 0),
               x, weights, minlength)
/// The running products along `dim`.
STRIDEMESH_ONE(cumprod, (const T& x, std::int64_t dim, std::optional<DType> dtype = {}),
               x, dim, dtype)
/// The differences of neighbours along `dim`, taken `n` times.
STRIDEMESH_ONE(diff, (const T& x, std::int64_t n = 1, std::int64_t dim = -1,
                      const OpArg& prepend = {}, const OpArg& append = {}),
               x, n, dim, prepend, append)

/// sort() gives a pair of the sorted values and their indices, and argsort() only the indices.
/// Sorts are stable, and NaN is their largest value.
/// @communicates Along a sharded dim, each element may move to another rank and back.
STRIDEMESH_PAIR(sort, (const T& x, std::int64_t dim = -1, bool descending = false),
                x, dim, descending)
STRIDEMESH_ONE(argsort, (const T& x, std::int64_t dim = -1, bool descending = false),
               x, dim, descending)

/// topk() gives the `k` largest or smallest elements, and kthvalue() the one at place `k` from the
/// smallest, counted from 1. Each returns a pair of values and indices.
/// @communicates Along a sharded dim, the best `k` of each shard. For a large `k`, as sort().
STRIDEMESH_PAIR(topk, (const T& x, std::int64_t k, std::int64_t dim = -1, bool largest = true),
                x, k, dim, largest)
STRIDEMESH_PAIR(kthvalue, (const T& x, std::int64_t k, std::int64_t dim = -1, bool keepdim = false),
                x, k, dim, keepdim)
/// searchsorted() and bucketize() find where values belong in a sorted sequence. With `right`, a
/// value comes after the elements that equal it.
STRIDEMESH_ONE(searchsorted, (const T& sorted, const TensorOrNumber auto& values,
                              bool out_int32 = false, bool right = false),
               sorted, values, out_int32, right)
STRIDEMESH_ONE(bucketize, (const T& x, const TensorLike auto& boundaries, bool out_int32 = false,
                           bool right = false),
               x, boundaries, out_int32, right)
/// Whether each element is among `test_elements`.
STRIDEMESH_ONE(isin, (const T& elements, const TensorOrNumber auto& test_elements),
               elements, test_elements)
/// Draws classes by their weights. One seed gives the same classes in every layout.
STRIDEMESH_ONE(multinomial,
               (const T& weights, std::int64_t num_samples, bool replacement, std::uint64_t seed),
               weights, num_samples, replacement, seed)

/// take() picks elements by their row-major index, take_along_dim() by their index along a dim, and
/// masked_select() by a mask. They communicate and throw as index_get() does.
STRIDEMESH_ONE(take, (const T& x, const TensorLike auto& index), x, index)
STRIDEMESH_ONE(take_along_dim,
               (const T& x, const TensorLike auto& indices, std::optional<std::int64_t> dim = {}),
               x, indices, dim)
STRIDEMESH_ONE(masked_select, (const T& x, const TensorLike auto& mask), x, mask)
#define STRIDEMESH_WRITE(name)                                                                   \
  STRIDEMESH_ONE(name, (const T& x, std::int64_t dim, const OpArg& index, const OpArg& source), \
                 x, dim, index, source)

/// scatter() and scatter_add() write or add single elements along `dim`, as the reverse of
/// gather(). index_copy(), index_fill() and index_add() write or add whole slices, and index_put()
/// takes any index. These change a copy of `x`, while scatter_(), scatter_add_(), index_copy_() and
/// index_fill_() change `x` itself. They communicate and throw as index_put_() does.
STRIDEMESH_WRITE(scatter) STRIDEMESH_WRITE(scatter_)
STRIDEMESH_WRITE(scatter_add) STRIDEMESH_WRITE(scatter_add_)
STRIDEMESH_WRITE(index_copy) STRIDEMESH_WRITE(index_copy_)
STRIDEMESH_WRITE(index_fill) STRIDEMESH_WRITE(index_fill_)
STRIDEMESH_ONE(index_add, (const T& x, std::int64_t dim, const OpArg& index, const OpArg& source,
                           const Scalar& alpha = 1),
               x, dim, index, source, alpha)
STRIDEMESH_ONE(index_put, (const T& x, const AdvancedIndices<T>& indices, const OpArg& values,
                           bool accumulate = false),
               x, indices, values, accumulate)

/// Up to `chunks` views of equal size along `dim`. The last may be shorter.
STRIDEMESH_AS(chunk, (const T& x, std::int64_t chunks, std::int64_t dim = 0),
              list_of("chunk", x, chunks, dim))
/// A view of each vector, expanded to the grid that they span.
STRIDEMESH_AS(meshgrid, (const std::vector<T>& tensors, GridOrder indexing = GridOrder::ij),
              list_of("meshgrid", tensors, indexing))
/// A view in which the dims `source` are at the places `destination`.
STRIDEMESH_ONE(movedim, (const T& x, const DimList& source, const DimList& destination),
               x, source, destination)
/// Splits `dim` into dims of these sizes, as view() would.
STRIDEMESH_ONE(unflatten, (const T& x, std::int64_t dim, const Dims& sizes), x, dim, sizes)
/// broadcast_to() is expand(). expand_as(), view_as() and reshape_as() take their shape from
/// `other`.
STRIDEMESH_ONE(broadcast_to, (const T& x, const Dims& shape), x, shape)
STRIDEMESH_ONE(expand_as, (const T& x, const OpArg& other), x, other)
STRIDEMESH_ONE(view_as, (const T& x, const OpArg& other), x, other)
STRIDEMESH_ONE(reshape_as, (const T& x, const OpArg& other), x, other)

/// tril() and triu() keep the lower or upper triangle of the last two dims, and zero the rest.
/// Nothing moves between ranks.
STRIDEMESH_ONE(tril, (const T& x, std::int64_t diagonal = 0), x, diagonal)
STRIDEMESH_ONE(triu, (const T& x, std::int64_t diagonal = 0), x, diagonal)
/// diag() makes a diagonal matrix of a vector, or copies the diagonal of a matrix. diag_embed()
/// makes such a matrix of each row of a batch.
STRIDEMESH_ONE(diag, (const T& x, std::int64_t diagonal = 0), x, diagonal)
STRIDEMESH_ONE(diag_embed, (const T& x, std::int64_t offset = 0, std::int64_t dim1 = -2,
                            std::int64_t dim2 = -1),
               x, offset, dim1, dim2)

/// roll() shifts elements round a dim, and pad() adds `widths` elements before and after each dim,
/// starting with the last.
/// @communicates Along a sharded dim, the elements that change ranks.
STRIDEMESH_ONE(roll, (const T& x, const DimList& shifts, const DimList& dims = {}), x, shifts, dims)
STRIDEMESH_ONE(pad, (const T& x, const Dims& widths, PadMode mode = PadMode::constant,
                     const Scalar& value = 0),
               x, widths, mode, value)
/// tile() and repeat() repeat the whole tensor along each dim, and repeat_interleave() repeats each
/// element in its place.
STRIDEMESH_ONE(tile, (const T& x, const Dims& counts), x, counts)
STRIDEMESH_ONE(repeat, (const T& x, const Dims& counts), x, counts)
STRIDEMESH_ONE(repeat_interleave,
               (const T& x, const TensorOrNumber auto& repeats,
                std::optional<std::int64_t> dim = {}, std::optional<std::int64_t> output_size = {}),
               x, repeats, dim, output_size)
/// hstack() joins tensors side by side, and vstack() one below another. They communicate as cat()
/// does.
STRIDEMESH_ONE(hstack, (const std::vector<T>& tensors), tensors)
STRIDEMESH_ONE(vstack, (const std::vector<T>& tensors), tensors)

// Products.
#define STRIDEMESH_PRODUCT(name) STRIDEMESH_ONE(name, (const T& a, const TensorLike auto& b), a, b)
/// mm() multiplies two matrices, bmm() two batches of them, and mv() a matrix and a vector. dot()
/// and outer() multiply two vectors, and vdot() conjugates the first.
STRIDEMESH_PRODUCT(mm) STRIDEMESH_PRODUCT(bmm) STRIDEMESH_PRODUCT(mv) STRIDEMESH_PRODUCT(dot)
STRIDEMESH_PRODUCT(vdot) STRIDEMESH_PRODUCT(outer)
#define STRIDEMESH_UPDATE(name)                                                         \
  STRIDEMESH_ONE(name, (const T& x, const TensorLike auto& a, const TensorLike auto& b, \
                        const Scalar& beta = 1, const Scalar& alpha = 1),               \
                 x, a, b, beta, alpha)
/// addmm(), addmv() and baddbmm() give `beta * x + alpha * (a @ b)`.
STRIDEMESH_UPDATE(addmm) STRIDEMESH_UPDATE(addmv) STRIDEMESH_UPDATE(baddbmm)
/// The cross product along a dim of size 3.
STRIDEMESH_ONE(cross, (const T& a, const TensorLike auto& b, std::optional<std::int64_t> dim = {}),
               a, b, dim)
/// The sum of a matrix's diagonal.
STRIDEMESH_ONE(trace, (const T& x), x)
/// A sum of products in Einstein's notation, such as `ij,jk->ik`.
STRIDEMESH_ONE(einsum,
               (const std::string& equation, const T& first, const TensorLike auto&... rest),
               std::any(equation), std::vector<T>{first, rest...})

}  // namespace derived_ops

using namespace derived_ops;  // NOLINT(google-build-using-namespace)

namespace nn {

/// Reduction for kl_div(). `batchmean` divides the sum by the size of dim 0.
enum class KlReduction : std::uint8_t { mean, sum, none, batchmean };

/// The activations selu, relu6, hardsigmoid, hardswish, softsign, logsigmoid and mish take one
/// operand. The others are `elu(x[, alpha])`, `celu(x[, alpha])`,
/// `leaky_relu(x[, negative_slope])`, `hardtanh(x[, min_val, max_val])` and
/// `softplus(x[, beta, threshold])`.
STRIDEMESH_FORMS(elu) STRIDEMESH_FORMS(celu) STRIDEMESH_FORMS(selu) STRIDEMESH_FORMS(leaky_relu)
STRIDEMESH_FORMS(hardtanh) STRIDEMESH_FORMS(relu6) STRIDEMESH_FORMS(hardsigmoid)
STRIDEMESH_FORMS(hardswish) STRIDEMESH_FORMS(softplus) STRIDEMESH_FORMS(softsign)
STRIDEMESH_FORMS(logsigmoid) STRIDEMESH_FORMS(mish)

/// `x @ weight.T + bias`. It communicates as matmul() does.
STRIDEMESH_ONE(linear, (const T& x, const TensorLike auto& weight, const OpArg& bias = {}),
               x, weight, bias)
/// The first half of `dim` times the sigmoid of its second half.
STRIDEMESH_ONE(glu, (const T& x, std::int64_t dim = -1), x, dim)
/// Adds a last dim that is 1 at each element's class. By default the number of classes is read from
/// the data.
STRIDEMESH_ONE(one_hot, (const T& x, std::int64_t num_classes = -1), x, num_classes)
/// Divides by the `p`-norm over `dims`, or by `eps` if that is larger.
STRIDEMESH_ONE(normalize, (const T& x, double p = 2, const DimList& dims = 1, double eps = 1e-12),
               x, p, dims, eps)
/// The cosine of the angle between the vectors along `dim`.
STRIDEMESH_ONE(cosine_similarity,
               (const T& a, const TensorLike auto& b, std::int64_t dim = 1, double eps = 1e-8),
               a, b, dim, eps)
/// Normalizes each of `num_groups` groups of the channels in dim 1, and then scales and shifts each
/// channel.
STRIDEMESH_ONE(group_norm, (const T& x, std::int64_t num_groups, const OpArg& weight = {},
                            const OpArg& bias = {}, double eps = 1e-5),
               x, num_groups, weight, bias, eps)

/// mse_loss() is the squared error, and l1_loss() the absolute one. smooth_l1_loss() and
/// huber_loss() are quadratic up to `beta` or `delta`, and linear beyond.
STRIDEMESH_ONE(mse_loss, (const T& x, const OpArg& target, Reduction reduction = Reduction::mean),
               x, target, reduction)
STRIDEMESH_ONE(l1_loss, (const T& x, const OpArg& target, Reduction reduction = Reduction::mean),
               x, target, reduction)
STRIDEMESH_ONE(smooth_l1_loss, (const T& x, const OpArg& target,
                                Reduction reduction = Reduction::mean, double beta = 1),
               x, target, reduction, beta)
STRIDEMESH_ONE(huber_loss, (const T& x, const OpArg& target, Reduction reduction = Reduction::mean,
                            double delta = 1),
               x, target, reduction, delta)
/// binary_cross_entropy() takes probabilities, and binary_cross_entropy_with_logits() takes logits.
STRIDEMESH_ONE(binary_cross_entropy, (const T& x, const OpArg& target, const OpArg& weight = {},
                                      Reduction reduction = Reduction::mean),
               x, target, weight, reduction)
STRIDEMESH_ONE(binary_cross_entropy_with_logits,
               (const T& x, const OpArg& target, const OpArg& weight = {},
                Reduction reduction = Reduction::mean, const OpArg& pos_weight = {}),
               x, target, weight, reduction, pos_weight)
/// The Kullback-Leibler divergence, for log-probabilities `x`.
STRIDEMESH_ONE(kl_div, (const T& x, const OpArg& target, KlReduction reduction = KlReduction::mean,
                        bool log_target = false),
               x, target, reduction, log_target)
/// The negative log-likelihood of the classes `target`, for log-probabilities `x`.
STRIDEMESH_ONE(nll_loss, (const T& x, const OpArg& target, const OpArg& weight = {},
                          Reduction reduction = Reduction::mean, std::int64_t ignore_index = -100),
               x, target, weight, reduction, ignore_index)

}  // namespace nn

// clang-format on

#undef STRIDEMESH_UPDATE
#undef STRIDEMESH_PRODUCT
#undef STRIDEMESH_WRITE
#undef STRIDEMESH_FORMS
#undef STRIDEMESH_PAIR
#undef STRIDEMESH_ONE
#undef STRIDEMESH_AS

}  // namespace stridemesh
