#include <algorithm>
#include <cmath>

#include <stridemesh/transform/ops/attention.h>
#include <stridemesh/transform/ops/attention_block.h>
#include <stridemesh/transform/ops/definitions.h>

namespace stridemesh::detail {
namespace {

AttentionCall attention_call(const OpArgs& args) {
  return {args.name,    args.tensor(0), args.tensor(1), args.tensor(2), args[3].get_if<AnyTensor>(),
          args.real(4), args.integer(5)};
}

OpGradient attention_gradient(const char* of, std::size_t place) {
  return {of, [place](const AnyTensor& dout, const GradientArgs& args) {
            return args.once([&] {
              const std::array saved{args.result(0), args.result(1), args.result(2), dout};
              AttentionCall call = attention_call(args);
              call.saved = saved;
              call.wants_dmask = args.flag("wants_dmask");
              return dout.type().attend(call);
            })[place];
          }};
}

/// Its arguments and results are those of an AttentionCall.
const OpDef& attend_in_blocks = define_builtin({
    .name = "_attend_in_blocks",
    .params = {{"query"},
               {"key"},
               {"value"},
               {"mask", ArgType::tensor, kOptional},
               {"scale", ArgType::real},
               {"diagonal", ArgType::integer},
               {"wants_dmask", ArgType::flag}},
    .composite =
        [](const OpArgs& args) { return args.tensor(0).type().attend(attention_call(args)); },
    .gradients = {attention_gradient("query", 0), attention_gradient("key", 1),
                  attention_gradient("value", 2), attention_gradient("mask", 3)},
});

/// Checks a call, and gives the shape of its scores, (batch..., heads, queries, keys).
Dims checked_score_shape(const OpArgs& args) {
  const AnyTensor& query = args.tensor("query");
  const AnyTensor& key = args.tensor("key");
  const AnyTensor& value = args.tensor("value");
  const auto refuse = [&](const auto&... why) {
    fail<ValueError>(args.name, "the query has shape ", query.shape(), ", the key ", key.shape(),
                     " and the value ", value.shape(), ": ", why...);
  };
  check_kind(args.name, query.dtype(), kFloats);
  if (key.dtype() != query.dtype() || value.dtype() != query.dtype()) {
    fail<TypeError>(args.name, "the query, key and value must have one dtype, not ", query.dtype(),
                    ", ", key.dtype(), " and ", value.dtype());
  }
  if (std::min({query.ndim(), key.ndim(), value.ndim()}) < 2) refuse("each needs at least 2 dims");
  if (query.size(-1) != key.size(-1)) refuse("the query and the key differ in width");
  if (key.size(-2) != value.size(-2)) refuse("the key and the value differ in length");

  const auto leading = [](Dims shape) {
    shape.resize(shape.ndim() - 2);
    return shape;
  };
  Dims scores = leading(query.shape());
  Dims shared = leading(key.shape());
  if (!broadcast_with(shared, leading(value.shape()))) refuse("the key and value do not broadcast");
  if (!scores.empty() && !shared.empty() && scores.back() != shared.back()) {
    const bool divides = shared.back() > 0 && scores.back() % shared.back() == 0;
    if (args.flag("enable_gqa")) {
      if (!divides) refuse("the key's heads must divide the query's");
      shared.back() = 1;
    } else if (divides && shared.back() > 1) {
      refuse("grouped heads need enable_gqa");
    }
  }
  if (!broadcast_with(scores, shared)) refuse("the batch dims and heads do not broadcast");
  scores.push_back(query.size(-2));
  scores.push_back(key.size(-2));

  if (const auto* mask = args["attn_mask"].get_if<AnyTensor>()) {
    if (mask->dtype() != DType::bool_ && kind_of(mask->dtype()) != kFloats) {
      fail<TypeError>(args.name, "attn_mask must hold bool or floats, not ", mask->dtype());
    }
    if (!broadcasts_to(mask->shape(), scores)) {
      fail<ValueError>(args.name, "attn_mask has shape ", mask->shape(),
                       ", which does not broadcast to the scores' shape ", scores);
    }
  }
  if (args.real("dropout_p") != 0) {
    fail<ValueError>(args.name, "dropout_p must be 0, not ", args.number("dropout_p"));
  }
  const std::int64_t offset = args.integer("query_offset");
  if (offset < 0 || (offset > 0 && !args.flag("is_causal"))) {
    fail<ValueError>(args.name, "query_offset is ", offset,
                     ", but it must not be negative, and needs is_causal");
  }
  return scores;
}

OpResults attention(const OpArgs& args) {
  const Dims scores = checked_score_shape(args);
  const AnyTensor& leader = leader_of(args);
  const int ndim = std::max(scores.ndim(), 3);
  const auto padded = [&](const char* name) {
    leader.type().check_together(args.name, leader, args.tensor(name));
    AnyTensor x = beside(args.name, leader, args.tensor(name));
    while (x.ndim() < ndim) x = unsqueeze(x, 0);
    return x;
  };
  const auto expanded = [&](const AnyTensor& x, std::int64_t heads) {
    Dims shape = x.shape();
    std::copy_n(scores.begin(), ndim - 3, shape.begin());
    shape[ndim - 3] = heads;
    return shape == x.shape() ? x : expand(x, shape);
  };
  const AnyTensor query = expanded(padded("query"), scores.ndim() > 2 ? scores[ndim - 3] : 1);
  AnyTensor key = padded("key");
  AnyTensor value = padded("value");
  key = expanded(key, key.size(-3) == 1 ? value.size(-3) : key.size(-3));
  value = expanded(value, key.size(-3));
  std::optional<AnyTensor> mask;
  if (args.has("attn_mask")) mask = padded("attn_mask");

  const std::int64_t keys = key.size(-2);
  const std::int64_t diagonal =
      args.flag("is_causal") ? std::min(args.integer("query_offset"), keys) : keys;
  // The rest of a cache is neither read nor sent.
  if (const std::int64_t seen = query.size(-2) + diagonal; seen < keys) {
    key = narrow(key, -2, 0, seen);
    value = narrow(value, -2, 0, seen);
    if (mask && mask->size(-1) > 1) mask = narrow(*mask, -1, 0, seen);
  }
  const double scale = args.has("scale") ? args.real("scale")
                                         : 1 / std::sqrt(std::max<std::int64_t>(key.size(-1), 1));
  const AnyTensor out = to(run_as(args.name, attend_in_blocks, query, key, value, mask, scale,
                                  diagonal, mask && mask->requires_grad()),
                           query.dtype());
  return {scores.ndim() < ndim ? select(out, 0, 0) : out};
}

}  // namespace

const OpDef& kAttentionOp = define_builtin({
    .name = "scaled_dot_product_attention",
    .doc = R"(
Returns `softmax(scale * query @ key.mT + attn_mask) @ value`, in memory that is linear in the
sequence. A query that sees no key gives zeros.
query: Floats of shape (..., heads, queries, width).
key: Floats of shape (..., heads, keys, width).
value: Floats of shape (..., heads, keys, value width).
attn_mask: It broadcasts to (..., heads, queries, keys). A bool mask is true where a query
  may attend, and a float mask is added to the scores.
dropout_p: It must be 0. It is here so that the arguments have PyTorch's places.
is_causal: Whether query i sees only the keys up to `i + query_offset`.
scale: The factor of the scores, by default `1 / sqrt(width)`.
enable_gqa: Whether each head of the keys and values serves a run of query heads.
query_offset: The position of the first query among the keys. It needs `is_causal`.
Returns: A tensor of shape (..., heads, queries, value width).
Communicates: Nothing if the batch or the heads are sharded alike. If the sequence is
  sharded, keys and values pass round a ring; with few queries, the result is all-reduced
  instead.
ValueError: The shapes do not fit, or `dropout_p` is not 0.
>>> query = key = np.zeros((1, 3, 4))
>>> value = np.array([[[0.0], [2.0], [4.0]]])
>>> sm.scaled_dot_product_attention(query, key, value, is_causal=True).tolist()
[[[0.0], [1.0], [2.0]]])",
    .params = {{"query"},
               {"key"},
               {"value"},
               {"attn_mask", ArgType::tensor, kOptional},
               {"dropout_p", ArgType::real, 0.0},
               {"is_causal", ArgType::flag, false},
               {"scale", ArgType::real, kOptional},
               {"enable_gqa", ArgType::flag, false},
               {"query_offset", ArgType::integer, 0}},
    .composite = attention,
    .samples =
        [] {
          return OpSamples{
              {sample({2, 3, 2}), sample({2, 4, 2}), sample({2, 4, 3}), sample({3, 4})},
              {sample({2, 2, 2, 2}), sample({2, 3, 2}), sample({2, 3, 1}),
               mask_sample({2, 1, 2, 3})},
              {sample({4, 3, 2}), sample({2, 4, 2}), sample({2, 4, 2}), std::nullopt, 0.0, true,
               0.7, true}};
        },
});

}  // namespace stridemesh::detail
