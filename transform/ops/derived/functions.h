#pragma once

// The C++ names of the ops in this folder. They have PyTorch's meanings; docs/compute.md lists
// them, and says what communicates. An OpArg is a tensor or a number, or `{}` where it may be left
// out.

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/layers.h>

namespace stridemesh {

enum class Rounding : std::uint8_t { trunc, floor };
enum class Approximate : std::uint8_t { none, tanh };
enum class PadMode : std::uint8_t { constant, reflect, replicate, circular };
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

// More arguments for the ops of the other headers.
STRIDEMESH_AS(add, (const T& x, const TensorOrNumber auto& other, const Scalar& alpha),
              one_of("add.alpha", x, other, alpha))
STRIDEMESH_AS(add_, (const T& target, const TensorOrNumber auto& other, const Scalar& alpha),
              call_builtin_into("add.alpha", target, target, other, alpha))
STRIDEMESH_AS(sub, (const T& x, const TensorOrNumber auto& other, const Scalar& alpha),
              one_of("sub.alpha", x, other, alpha))
STRIDEMESH_AS(sub_, (const T& target, const TensorOrNumber auto& other, const Scalar& alpha),
              call_builtin_into("sub.alpha", target, target, other, alpha))
STRIDEMESH_AS(div, (const T& x, const TensorOrNumber auto& other, Rounding rounding_mode),
              one_of("div.rounding_mode", x, other, rounding_mode))
STRIDEMESH_AS(gelu, (const T& x, Approximate approximate),
              one_of("gelu.approximate", x, approximate))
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
STRIDEMESH_AS(gather, (const T& x, std::int64_t dim, const TensorLike auto& index),
              one_of("gather.index", x, dim, index))
STRIDEMESH_AS(embedding,
              (const T& weight, const TensorLike auto& ids, bool sparse,
               std::optional<std::int64_t> padding_idx, std::optional<double> max_norm = {},
               double norm_type = 2, bool scale_grad_by_freq = false),
              one_of("embedding.padding_idx", weight, ids, sparse, padding_idx, max_norm, norm_type,
                     scale_grad_by_freq))

// These are named as stridemesh::sin. Argument-dependent lookup ignores the using-directive below,
// so it cannot confuse them with a program's own square() or sort().
namespace derived_ops {

STRIDEMESH_FORMS(sin) STRIDEMESH_FORMS(asin) STRIDEMESH_FORMS(sinh) STRIDEMESH_FORMS(asinh)
STRIDEMESH_FORMS(cos) STRIDEMESH_FORMS(acos) STRIDEMESH_FORMS(cosh) STRIDEMESH_FORMS(acosh)
STRIDEMESH_FORMS(tan) STRIDEMESH_FORMS(atan) STRIDEMESH_FORMS(atanh) STRIDEMESH_FORMS(atan2)
STRIDEMESH_FORMS(deg2rad) STRIDEMESH_FORMS(rad2deg) STRIDEMESH_FORMS(hypot)
STRIDEMESH_FORMS(exp2) STRIDEMESH_FORMS(expm1) STRIDEMESH_FORMS(erf) STRIDEMESH_FORMS(erfc)
STRIDEMESH_FORMS(log1p) STRIDEMESH_FORMS(log2) STRIDEMESH_FORMS(log10) STRIDEMESH_FORMS(logit)
STRIDEMESH_FORMS(logaddexp) STRIDEMESH_FORMS(xlogy)
STRIDEMESH_FORMS(floor) STRIDEMESH_FORMS(ceil) STRIDEMESH_FORMS(trunc) STRIDEMESH_FORMS(round)
STRIDEMESH_FORMS(frac) STRIDEMESH_FORMS(sign) STRIDEMESH_FORMS(copysign) STRIDEMESH_FORMS(conj)
STRIDEMESH_FORMS(square) STRIDEMESH_FORMS(reciprocal) STRIDEMESH_FORMS(rsub) STRIDEMESH_FORMS(fmod)
STRIDEMESH_FORMS(true_divide) STRIDEMESH_FORMS(addcmul) STRIDEMESH_FORMS(addcdiv)
STRIDEMESH_FORMS(lerp) STRIDEMESH_FORMS(fmax) STRIDEMESH_FORMS(fmin) STRIDEMESH_FORMS(clamp_min)
STRIDEMESH_FORMS(clamp_max) STRIDEMESH_FORMS(masked_fill) STRIDEMESH_FORMS(nan_to_num)
STRIDEMESH_FORMS(isnan) STRIDEMESH_FORMS(isinf) STRIDEMESH_FORMS(isfinite) STRIDEMESH_FORMS(isclose)
STRIDEMESH_FORMS(isposinf) STRIDEMESH_FORMS(isneginf) STRIDEMESH_FORMS(signbit)
STRIDEMESH_AS(round, (const T& x, const std::integral auto& decimals),
              one_of("round.decimals", x, decimals))

// Reductions and scans. Along a dim, max, min and median give the values and their indices.
STRIDEMESH_ONE(max, (const T& x), x)
STRIDEMESH_ONE(min, (const T& x), x)
STRIDEMESH_ONE(median, (const T& x), x)
STRIDEMESH_PAIR(max, (const T& x, std::int64_t dim, bool keepdim = false), x, dim, keepdim)
STRIDEMESH_PAIR(min, (const T& x, std::int64_t dim, bool keepdim = false), x, dim, keepdim)
STRIDEMESH_PAIR(median, (const T& x, std::int64_t dim, bool keepdim = false), x, dim, keepdim)
STRIDEMESH_PAIR(aminmax, (const T& x, const DimList& dims = {}, bool keepdim = false),
                x, dims, keepdim)
/// PyTorch's std(). These three take the arguments of var().
STRIDEMESH_AS(stddev,
              (const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1),
              one_of("std", x, dims, std::nullopt, keepdim, correction))
STRIDEMESH_PAIR(std_mean,
                (const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1),
                x, dims, std::nullopt, keepdim, correction)
STRIDEMESH_PAIR(var_mean,
                (const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1),
                x, dims, std::nullopt, keepdim, correction)
STRIDEMESH_ONE(vector_norm,
               (const T& x, double ord = 2, const DimList& dims = {}, bool keepdim = false),
               x, ord, dims, keepdim)
STRIDEMESH_ONE(dist, (const T& x, const TensorLike auto& other, double p = 2), x, other, p)
STRIDEMESH_ONE(logsumexp, (const T& x, const DimList& dims, bool keepdim = false), x, dims, keepdim)
STRIDEMESH_ONE(nansum, (const T& x, const DimList& dims = {}, bool keepdim = false),
               x, dims, keepdim)
STRIDEMESH_ONE(nanmean, (const T& x, const DimList& dims = {}, bool keepdim = false),
               x, dims, keepdim)
STRIDEMESH_ONE(count_nonzero, (const T& x, const DimList& dims = {}), x, dims)
STRIDEMESH_ONE(bincount, (const T& x, const OpArg& weights = {}, std::int64_t minlength = 0),
               x, weights, minlength)
STRIDEMESH_ONE(cumprod, (const T& x, std::int64_t dim, std::optional<DType> dtype = {}),
               x, dim, dtype)
STRIDEMESH_ONE(diff, (const T& x, std::int64_t n = 1, std::int64_t dim = -1,
                      const OpArg& prepend = {}, const OpArg& append = {}),
               x, n, dim, prepend, append)

// Sorting. The pairs are the values and their indices.
STRIDEMESH_PAIR(sort, (const T& x, std::int64_t dim = -1, bool descending = false),
                x, dim, descending)
STRIDEMESH_ONE(argsort, (const T& x, std::int64_t dim = -1, bool descending = false),
               x, dim, descending)
STRIDEMESH_PAIR(topk, (const T& x, std::int64_t k, std::int64_t dim = -1, bool largest = true),
                x, k, dim, largest)
STRIDEMESH_PAIR(kthvalue, (const T& x, std::int64_t k, std::int64_t dim = -1, bool keepdim = false),
                x, k, dim, keepdim)
STRIDEMESH_ONE(searchsorted, (const T& sorted, const TensorOrNumber auto& values,
                              bool out_int32 = false, bool right = false),
               sorted, values, out_int32, right)
STRIDEMESH_ONE(bucketize, (const T& x, const TensorLike auto& boundaries, bool out_int32 = false,
                           bool right = false),
               x, boundaries, out_int32, right)
STRIDEMESH_ONE(isin, (const T& elements, const TensorOrNumber auto& test_elements),
               elements, test_elements)
STRIDEMESH_ONE(multinomial,
               (const T& weights, std::int64_t num_samples, bool replacement, std::uint64_t seed),
               weights, num_samples, replacement, seed)

// Gathers and scatters.
STRIDEMESH_ONE(take, (const T& x, const TensorLike auto& index), x, index)
STRIDEMESH_ONE(take_along_dim,
               (const T& x, const TensorLike auto& indices, std::optional<std::int64_t> dim = {}),
               x, indices, dim)
STRIDEMESH_ONE(masked_select, (const T& x, const TensorLike auto& mask), x, mask)
#define STRIDEMESH_WRITE(name)                                                                   \
  STRIDEMESH_ONE(name, (const T& x, std::int64_t dim, const OpArg& index, const OpArg& source), \
                 x, dim, index, source)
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

// Views.
STRIDEMESH_AS(chunk, (const T& x, std::int64_t chunks, std::int64_t dim = 0),
              list_of("chunk", x, chunks, dim))
STRIDEMESH_AS(meshgrid, (const std::vector<T>& tensors, GridOrder indexing = GridOrder::ij),
              list_of("meshgrid", tensors, indexing))
STRIDEMESH_ONE(movedim, (const T& x, const DimList& source, const DimList& destination),
               x, source, destination)
STRIDEMESH_ONE(unflatten, (const T& x, std::int64_t dim, const Dims& sizes), x, dim, sizes)
STRIDEMESH_ONE(broadcast_to, (const T& x, const Dims& shape), x, shape)
STRIDEMESH_ONE(expand_as, (const T& x, const OpArg& other), x, other)
STRIDEMESH_ONE(view_as, (const T& x, const OpArg& other), x, other)
STRIDEMESH_ONE(reshape_as, (const T& x, const OpArg& other), x, other)

// Rearranged copies.
STRIDEMESH_ONE(tril, (const T& x, std::int64_t diagonal = 0), x, diagonal)
STRIDEMESH_ONE(triu, (const T& x, std::int64_t diagonal = 0), x, diagonal)
STRIDEMESH_ONE(diag, (const T& x, std::int64_t diagonal = 0), x, diagonal)
STRIDEMESH_ONE(diag_embed, (const T& x, std::int64_t offset = 0, std::int64_t dim1 = -2,
                            std::int64_t dim2 = -1),
               x, offset, dim1, dim2)
STRIDEMESH_ONE(roll, (const T& x, const DimList& shifts, const DimList& dims = {}), x, shifts, dims)
STRIDEMESH_ONE(pad, (const T& x, const Dims& widths, PadMode mode = PadMode::constant,
                     const Scalar& value = 0),
               x, widths, mode, value)
STRIDEMESH_ONE(tile, (const T& x, const Dims& counts), x, counts)
STRIDEMESH_ONE(repeat, (const T& x, const Dims& counts), x, counts)
STRIDEMESH_ONE(repeat_interleave,
               (const T& x, const TensorOrNumber auto& repeats,
                std::optional<std::int64_t> dim = {}, std::optional<std::int64_t> output_size = {}),
               x, repeats, dim, output_size)
STRIDEMESH_ONE(hstack, (const std::vector<T>& tensors), tensors)
STRIDEMESH_ONE(vstack, (const std::vector<T>& tensors), tensors)

// Products.
#define STRIDEMESH_PRODUCT(name) STRIDEMESH_ONE(name, (const T& a, const TensorLike auto& b), a, b)
STRIDEMESH_PRODUCT(mm) STRIDEMESH_PRODUCT(bmm) STRIDEMESH_PRODUCT(mv) STRIDEMESH_PRODUCT(dot)
STRIDEMESH_PRODUCT(vdot) STRIDEMESH_PRODUCT(outer)
#define STRIDEMESH_UPDATE(name)                                                         \
  STRIDEMESH_ONE(name, (const T& x, const TensorLike auto& a, const TensorLike auto& b, \
                        const Scalar& beta = 1, const Scalar& alpha = 1),               \
                 x, a, b, beta, alpha)
STRIDEMESH_UPDATE(addmm) STRIDEMESH_UPDATE(addmv) STRIDEMESH_UPDATE(baddbmm)
STRIDEMESH_ONE(cross, (const T& a, const TensorLike auto& b, std::optional<std::int64_t> dim = {}),
               a, b, dim)
STRIDEMESH_ONE(trace, (const T& x), x)
STRIDEMESH_ONE(einsum,
               (const std::string& equation, const T& first, const TensorLike auto&... rest),
               std::any(equation), std::vector<T>{first, rest...})

}  // namespace derived_ops

using namespace derived_ops;  // NOLINT(google-build-using-namespace)

namespace nn {

enum class KlReduction : std::uint8_t { mean, sum, none, batchmean };

STRIDEMESH_FORMS(elu) STRIDEMESH_FORMS(celu) STRIDEMESH_FORMS(selu) STRIDEMESH_FORMS(leaky_relu)
STRIDEMESH_FORMS(hardtanh) STRIDEMESH_FORMS(relu6) STRIDEMESH_FORMS(hardsigmoid)
STRIDEMESH_FORMS(hardswish) STRIDEMESH_FORMS(softplus) STRIDEMESH_FORMS(softsign)
STRIDEMESH_FORMS(logsigmoid) STRIDEMESH_FORMS(mish)

STRIDEMESH_ONE(linear, (const T& x, const TensorLike auto& weight, const OpArg& bias = {}),
               x, weight, bias)
STRIDEMESH_ONE(glu, (const T& x, std::int64_t dim = -1), x, dim)
STRIDEMESH_ONE(one_hot, (const T& x, std::int64_t num_classes = -1), x, num_classes)
STRIDEMESH_ONE(normalize, (const T& x, double p = 2, const DimList& dims = 1, double eps = 1e-12),
               x, p, dims, eps)
STRIDEMESH_ONE(cosine_similarity,
               (const T& a, const TensorLike auto& b, std::int64_t dim = 1, double eps = 1e-8),
               a, b, dim, eps)
STRIDEMESH_ONE(group_norm, (const T& x, std::int64_t num_groups, const OpArg& weight = {},
                            const OpArg& bias = {}, double eps = 1e-5),
               x, num_groups, weight, bias, eps)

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
STRIDEMESH_ONE(binary_cross_entropy, (const T& x, const OpArg& target, const OpArg& weight = {},
                                      Reduction reduction = Reduction::mean),
               x, target, weight, reduction)
STRIDEMESH_ONE(binary_cross_entropy_with_logits,
               (const T& x, const OpArg& target, const OpArg& weight = {},
                Reduction reduction = Reduction::mean, const OpArg& pos_weight = {}),
               x, target, weight, reduction, pos_weight)
STRIDEMESH_ONE(kl_div, (const T& x, const OpArg& target, KlReduction reduction = KlReduction::mean,
                        bool log_target = false),
               x, target, reduction, log_target)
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
