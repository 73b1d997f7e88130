#pragma once

// What the model needs of a Hugging Face folder's config.json.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <numbers>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include <boost/property_tree/json_parser.hpp>

namespace llama {

struct Config {
  std::int64_t layers;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t head_dim;
  double eps;
  double theta;
  bool ties_embeddings;
  std::vector<double> frequencies{};  ///< Of RoPE.
  std::set<std::int64_t> end_tokens{};
};

inline Config read_config(const std::filesystem::path& file) {
  boost::property_tree::ptree json;
  read_json(file.string(), json);
  const auto& rope =
      json.get_child(json.count("rope_parameters") ? "rope_parameters" : "rope_scaling", json);
  const auto rope_type = rope.get("rope_type", rope.get("type", "default"));
  if (json.get("model_type", "") != "llama" || json.get("hidden_act", "silu") != "silu" ||
      json.get("attention_bias", false) || json.get("mlp_bias", false) ||
      (rope_type != "default" && rope_type != "llama3")) {
    throw std::runtime_error(file.string() +
                             " is not that of a Llama with SwiGLU, no biases, and " +
                             "the rope_type default or llama3");
  }
  const auto heads = json.get<std::int64_t>("num_attention_heads");
  const auto kv_heads = json.get("num_key_value_heads", heads);
  if (kv_heads < 1 || heads < 1 || heads % kv_heads != 0) {
    throw std::runtime_error(file.string() + ": num_key_value_heads must divide the heads");
  }
  Config config{json.get<std::int64_t>("num_hidden_layers"),
                heads,
                kv_heads,
                json.get("head_dim", json.get<std::int64_t>("hidden_size") / heads),
                json.get("rms_norm_eps", 1e-6),
                rope.get("rope_theta", json.get("rope_theta", 10000.0)),
                json.get("tie_word_embeddings", false)};

  for (std::int64_t i = 0; i < config.head_dim; i += 2) {
    double frequency =
        std::pow(config.theta, -static_cast<double>(i) / static_cast<double>(config.head_dim));
    if (rope_type == "llama3") {  // It stretches the waves that turn seldom in the first context.
      const double turns =
          rope.get<double>("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
      const auto low = rope.get<double>("low_freq_factor");
      const double kept =
          std::clamp((turns - low) / (rope.get<double>("high_freq_factor") - low), 0., 1.);
      frequency *= kept + (1 - kept) / rope.get<double>("factor");
    }
    config.frequencies.push_back(frequency);
  }

  if (const auto ends = json.get_child_optional("eos_token_id")) {  // One, or a list.
    config.end_tokens.insert(ends->get_value(-1));
    for (const auto& end : *ends) config.end_tokens.insert(end.second.get_value(-1));
  }
  return config;
}

}  // namespace llama
