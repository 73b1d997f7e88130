#pragma once

// Llama on a mesh of (data, tensor) parallel axes. No size needs to divide by the mesh.

#include <map>
#include <string>
#include <vector>

#include <stridemesh/stridemesh.h>

#include "config.h"

namespace llama {

namespace sm = stridemesh;
using Tensor = sm::DistTensor;

/// The keys and the values of each layer, (batch, KV heads, capacity, head_dim).
struct Cache {
  std::vector<Tensor> keys;
  std::vector<Tensor> values;
  std::int64_t length = 0;
};

class Model {
 public:
  /// For training, the weights are sharded over the data axis too, and are gathered for each use.
  Model(const std::filesystem::path& folder, const sm::ProcessMesh& mesh, sm::DType dtype,
        bool trains)
      : config(read_config(folder / "config.json")),
        mesh_(mesh),
        dtype_(dtype),
        gathers_weights_(trains && mesh.shape()[0] > 1),
        frequencies_(sm::distribute(sm::from_vector(config.frequencies), mesh,
                                    {sm::Replicate(), sm::Replicate()})) {
    for (const sm::TensorInfo& info : sm::inspect(folder).tensors) {
      if (!info.name.ends_with(".weight")) continue;
      if (config.ties_embeddings && info.name == "lm_head.weight") continue;
      sm::Placements placements = gathered_placements(info.name);
      const int across = is_row_parallel(info.name) || info.shape.ndim() == 1 ? 0 : 1;
      if (gathers_weights_) placements[0].emplace<sm::Shard>(across);
      weights.emplace(info.name, sm::empty(info.shape, mesh, placements, dtype));
    }
    sm::load_into(folder, weights);
  }

  Cache new_cache(std::int64_t batch, std::int64_t capacity) const {
    Cache cache;
    for (std::int64_t layer = 0; layer < config.layers; ++layer) {
      for (std::vector<Tensor>* list : {&cache.keys, &cache.values}) {
        list->push_back(sm::empty({batch, config.kv_heads, capacity, config.head_dim}, mesh_,
                                  {sm::Replicate(), by_kv_heads(1, 1)}, dtype_));
      }
    }
    return cache;
  }

  /// The logits (batch, length, vocabulary) of `tokens` (batch, length). With a cache, the tokens
  /// follow those that it holds, and only the last gets logits.
  Tensor forward(const Tensor& tokens, Cache* cache = nullptr) {
    const auto prefix = [](std::int64_t layer) {
      return "model.layers." + std::to_string(layer) + ".";
    };
    prefetch("model.embed_tokens.");
    prefetch(prefix(0));
    Tensor x = sm::embedding(weight("model.embed_tokens"), tokens);
    for (std::int64_t layer = 0; layer < config.layers; ++layer) {
      const std::string own = prefix(layer);
      prefetch(layer + 1 < config.layers ? prefix(layer + 1) : "lm_head.");
      // Each product with a row-parallel weight is Partial, and the add reduces it.
      x = x + attention(own + "self_attn.", norm(x, own + "input_layernorm"), cache, layer);
      x = x + mlp(own + "mlp.", norm(x, own + "post_attention_layernorm"));
    }
    if (cache != nullptr) {
      cache->length += tokens.size(1);
      x = sm::narrow(x, 1, -1, 1);
    }
    prefetch("model.norm.");
    x = linear(norm(x, "model.norm"), config.ties_embeddings ? "model.embed_tokens" : "lm_head");
    gathers_.clear();
    return x;
  }

  const Config config;
  sm::DistTensorMap weights;  ///< Under Hugging Face's names.

 private:
  Tensor attention(const std::string& name, const Tensor& x, Cache* cache, std::int64_t layer) {
    const std::int64_t start = cache != nullptr ? cache->length : 0;
    const auto heads = [&](const char* projection) {
      const Tensor y = linear(x, name + projection);
      return sm::transpose(sm::view(y, {x.size(0), x.size(1), -1, config.head_dim}), 1, 2);
    };
    const auto remember = [&](const Tensor& all, const Tensor& latest) {
      sm::copy_(sm::narrow(all, 2, start, x.size(1)), latest);
      return all;
    };
    const Tensor q = sm::nn::rope(heads("q_proj"), start, config.theta, frequencies_);
    Tensor k = sm::nn::rope(heads("k_proj"), start, config.theta, frequencies_);
    Tensor v = heads("v_proj");
    if (cache != nullptr) {
      k = remember(cache->keys[layer], k);
      v = remember(cache->values[layer], v);
    }
    const Tensor y = sm::nn::scaled_dot_product_attention(
        q, k, v, std::nullopt, {.is_causal = true, .enable_gqa = true, .query_offset = start});
    return linear(sm::flatten(sm::transpose(y, 1, 2), 2), name + "o_proj");
  }

  Tensor mlp(const std::string& name, const Tensor& x) {
    const Tensor gate = linear(x, name + "gate_proj");
    return linear(sm::nn::swiglu(gate, linear(x, name + "up_proj")), name + "down_proj");
  }

  Tensor norm(const Tensor& x, const std::string& name) {
    return sm::nn::rms_norm(x, {x.size(-1)}, weight(name), config.eps);
  }

  Tensor linear(const Tensor& x, const std::string& name) {
    return sm::matmul(x, sm::transpose(weight(name)));
  }

  /// Starts to gather some weights beside the compute. Their gradients come back reduce-scattered.
  void prefetch(const std::string& prefix) {
    for (auto it = weights.lower_bound(prefix);
         gathers_weights_ && it != weights.end() && it->first.starts_with(prefix); ++it) {
      gathers_.emplace(it->first, sm::reshard_async(it->second, gathered_placements(it->first)));
    }
  }

  Tensor weight(std::string name) {
    name += ".weight";
    if (!weights.contains(name)) throw std::runtime_error("the model has no " + name);
    return gathers_weights_ ? gathers_.at(name).wait() : weights.at(name);
  }

  static bool is_row_parallel(const std::string& name) {
    return name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight");
  }

  /// A matrix has the shape (outputs, inputs).
  sm::Placements gathered_placements(const std::string& name) const {
    if (name.ends_with("norm.weight")) return {sm::Replicate(), sm::Replicate()};
    const int dim = is_row_parallel(name) ? 1 : 0;
    if (name.find("self_attn") == std::string::npos) return {sm::Replicate(), sm::Shard(dim)};
    const bool is_kv = name.ends_with("k_proj.weight") || name.ends_with("v_proj.weight");
    const std::int64_t size = config.head_dim * (is_kv ? 1 : config.heads / config.kv_heads);
    return {sm::Replicate(), by_kv_heads(dim, size)};
  }

  /// Each KV head, which has `size` indices of `dim`, lies on one rank with its query heads.
  sm::Shard by_kv_heads(int dim, std::int64_t size) const {
    std::vector<std::int64_t> sizes(mesh_.shape()[1]);
    for (std::int64_t head = 0; head < config.kv_heads; ++head)
      sizes[head % std::ssize(sizes)] += size;
    return {dim, sizes};
  }

  sm::ProcessMesh mesh_;
  sm::DType dtype_;
  bool gathers_weights_;
  Tensor frequencies_;
  std::map<std::string, sm::ReshardHandle> gathers_;
};

}  // namespace llama
