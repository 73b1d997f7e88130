#include <filesystem>
#include <optional>

#include <boost/json/parse.hpp>
#include <boost/json/value.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/io/format/file.h>
#include <stridemesh/tools/command/model.h>

namespace stridemesh::command {
namespace {

constexpr std::string_view kModelFlag = "--model";

// The published sizes of moonshotai/Kimi-K2-Instruct.
constexpr std::string_view kKimiK2 = R"({
  "hidden_size": 7168, "vocab_size": 163840, "num_hidden_layers": 61, "intermediate_size": 18432,
  "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
  "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 1, "n_routed_experts": 384,
  "n_shared_experts": 1, "moe_intermediate_size": 2048
})";

std::string config_text(const std::string& source) {
  if (detail::folded(source) == "kimi-k2") return std::string(kKimiK2);
  std::filesystem::path path = source;
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) path /= "config.json";
  const detail::File file(kModelFlag, path);
  if (file.size() > 1 << 24) file.fail("it is too large for a config.json");
  return file.read_text(0, file.size());
}

class ModelConfig {
 public:
  explicit ModelConfig(const std::string& source) : source_(source) {
    boost::json::error_code error;
    const boost::json::value all = boost::json::parse(config_text(source), error);
    if (error || !all.is_object()) {
      detail::fail<ValueError>(kModelFlag, source, " does not hold a JSON object");
    }
    const boost::json::value* const inner = all.get_object().if_contains("text_config");
    values_ = (inner != nullptr && inner->is_object() ? *inner : all).get_object();
  }

  /// Without a `fallback`, it must be there and positive.
  std::int64_t size(const char* key, std::optional<std::int64_t> fallback = std::nullopt) const {
    constexpr std::int64_t kLargest = 1 << 20;
    const boost::json::value* const value = values_.if_contains(key);
    if (fallback && (value == nullptr || value->is_null())) return *fallback;
    const std::int64_t least = fallback ? 0 : 1;
    if (value == nullptr || !value->is_int64() || value->get_int64() < least ||
        value->get_int64() > kLargest) {
      detail::fail<ValueError>(kModelFlag, source_, " needs a '", key, "' from ", least, " to ",
                               kLargest);
    }
    return value->get_int64();
  }

  bool is_true(const char* key) const {
    const boost::json::value* const value = values_.if_contains(key);
    return value != nullptr && value->is_bool() && value->get_bool();
  }

 private:
  std::string source_;
  boost::json::object values_;
};

std::vector<ModelWeight> attention_of(const ModelConfig& config) {
  const std::int64_t hidden = config.size("hidden_size");
  const std::int64_t heads = config.size("num_attention_heads");
  const std::int64_t latent = config.size("kv_lora_rank", 0);
  if (latent == 0) {
    const std::int64_t width = config.size("head_dim", hidden / heads);
    const std::int64_t groups = config.size("num_key_value_heads", heads);
    return {{"q_proj", {heads * width, hidden}, 0},
            {"k_proj", {groups * width, hidden}, 0, groups},
            {"v_proj", {groups * width, hidden}, 0, groups},
            {"o_proj", {hidden, heads * width}, 1}};
  }
  const std::int64_t plain = config.size("qk_nope_head_dim");
  const std::int64_t rotary = config.size("qk_rope_head_dim");
  const std::int64_t value = config.size("v_head_dim");
  std::vector<ModelWeight> weights{{"kv_a_proj_with_mqa", {latent + rotary, hidden}},
                                   {"kv_a_layernorm", {latent}},
                                   {"kv_b_proj", {heads * (plain + value), latent}, 0},
                                   {"o_proj", {hidden, heads * value}, 1}};
  if (const std::int64_t query = config.size("q_lora_rank", 0); query > 0) {
    weights.insert(weights.end(), {{"q_a_proj", {query, hidden}},
                                   {"q_a_layernorm", {query}},
                                   {"q_b_proj", {heads * (plain + rotary), query}, 0}});
  } else {
    weights.push_back({"q_proj", {heads * (plain + rotary), hidden}, 0});
  }
  return weights;
}

}  // namespace

std::string ModelWeight::full_name(std::int64_t layer, std::int64_t expert) const {
  if (layers.empty()) return name + ".weight";
  return detail::concat("model.layers.", layer, ".",
                        experts > 0 ? detail::concat("mlp.experts.", expert, ".") : "", name,
                        ".weight");
}

std::vector<ModelWeight> read_model(const std::string& source) {
  const ModelConfig config(source);
  const std::int64_t hidden = config.size("hidden_size");
  const Dims table{config.size("vocab_size"), hidden};
  std::vector<ModelWeight> model{{"model.embed_tokens", table, 0}, {"model.norm", {hidden}}};
  if (!config.is_true("tie_word_embeddings")) model.push_back({"lm_head", table, 0});

  const auto add = [&](const char* prefix, const std::vector<ModelWeight>& weights,
                       detail::Range layers, std::int64_t experts = 0) {
    for (ModelWeight weight : weights) {
      if (layers.empty() || std::ranges::count(weight.shape, 0) > 0) continue;
      weight.name.insert(0, prefix);
      weight.layers = layers;
      weight.experts = experts;
      model.push_back(std::move(weight));
    }
  };
  const auto mlp = [&](std::int64_t inner) {
    return std::vector<ModelWeight>{{"gate_proj", {inner, hidden}, 0},
                                    {"up_proj", {inner, hidden}, 0},
                                    {"down_proj", {hidden, inner}, 1}};
  };
  const std::int64_t layers = config.size("num_hidden_layers");
  add("", {{"input_layernorm", {hidden}}, {"post_attention_layernorm", {hidden}}}, {0, layers});
  add("self_attn.", attention_of(config), {0, layers});
  const std::int64_t experts = config.size(
      "n_routed_experts", config.size("num_experts", config.size("num_local_experts", 0)));
  const std::int64_t dense =
      experts == 0 ? layers : std::min(layers, config.size("first_k_dense_replace", 0));
  if (dense > 0) add("mlp.", mlp(config.size("intermediate_size")), {0, dense});
  if (dense < layers) {
    const std::int64_t own = config.size("moe_intermediate_size", 0);
    const std::int64_t inner = own > 0 ? own : config.size("intermediate_size");
    add("mlp.", {{"gate", {experts, hidden}}}, {dense, layers});
    add("mlp.shared_experts.", mlp(inner * config.size("n_shared_experts", 0)), {dense, layers});
    add("", mlp(inner), {dense, layers}, experts);
  }

  double parameters = 0;
  double tensors = 0;
  for (const ModelWeight& weight : model) {
    double count = std::max<double>(weight.layers.size(), 1) * std::max<double>(weight.experts, 1);
    tensors += count;
    for (const std::int64_t size : weight.shape) count *= static_cast<double>(size);
    parameters += count;
  }
  if (parameters > 1e14 || tensors > 1e6) {
    detail::fail<ValueError>(kModelFlag, source,
                             " has more than 100 trillion parameters or a million tensors");
  }
  return model;
}

}  // namespace stridemesh::command
