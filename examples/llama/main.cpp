// Generates with a Hugging Face Llama, or fine-tunes it. run.sh starts it on text; see
// docs/llama.md.
//
//   stridemesh launch -n 4 llama generate|train FOLDER TOKENS.npy [NAME=VALUE]...

#include <chrono>
#include <cstdio>

#include <boost/lexical_cast.hpp>

#include "model.h"

namespace {

namespace fs = std::filesystem;
namespace sm = stridemesh;
using llama::Tensor;

struct Options {
  std::map<std::string, std::string> values{
      {"dp", "1"},       {"dtype", "float32"}, {"steps", "64"},    {"batch", "4"},
      {"length", "128"}, {"lr", "1e-5"},       {"checkpoint", ""}, {"save_every", "100"}};

  void set(const std::string& word) {
    const std::size_t sign = word.find('=');
    const auto found = values.find(word.substr(0, sign));
    if (sign == std::string::npos || found == values.end())
      throw std::runtime_error("there is no option " + word);
    found->second = word.substr(sign + 1);
  }

  template <class Number = std::int64_t>
  Number positive(const std::string& name) const {
    Number number = 0;
    if (boost::conversion::try_lexical_convert(values.at(name), number) && number > 0)
      return number;
    throw std::runtime_error(name + " must be a positive number, not " + values.at(name));
  }
};

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Greedy decoding. It prints each token on a line of its own.
void generate(const fs::path& folder, const sm::DenseTensor& prompt, const sm::ProcessMesh& mesh,
              const Options& options) {
  llama::Model model(folder, mesh, sm::parse_dtype(options.values.at("dtype")), false);
  const std::int64_t steps = options.positive("steps");
  llama::Cache cache = model.new_cache(1, prompt.numel() + steps);
  Tensor tokens =
      sm::distribute(sm::unsqueeze(prompt, 0), mesh, {sm::Replicate(), sm::Replicate()});
  std::vector<double> times{seconds()};
  for (std::int64_t step = 0; step < steps; ++step) {
    tokens = sm::argmax(model.forward(tokens, &cache), -1);
    const auto token = sm::item(tokens).value().to<std::int64_t>();
    times.push_back(seconds());
    if (mesh.position() == 0) std::printf("token %lld\n", static_cast<long long>(token));
    if (model.config.end_tokens.contains(token)) break;
  }
  if (mesh.position() != 0) return;
  std::printf("prompt: %.1f tokens/s\n",
              static_cast<double>(prompt.numel()) / (times[1] - times[0]));
  if (times.size() == 2) return;
  std::printf("decoding: %.1f tokens/s\n",
              static_cast<double>(times.size() - 2) / (times.back() - times[1]));
}

/// AdamW on the text, in order. A run resumes from its checkpoint, on any mesh.
void train(const fs::path& folder, const sm::DenseTensor& text, const sm::ProcessMesh& mesh,
           const Options& options) {
  const std::int64_t batch = options.positive("batch");
  const std::int64_t length = options.positive("length");
  const std::int64_t steps = options.positive("steps");
  const std::int64_t save_every = options.positive("save_every");
  const sm::nn::AdamWOptions adamw{.lr = options.positive<double>("lr")};
  llama::Model model(folder, mesh, sm::parse_dtype(options.values.at("dtype")), true);

  sm::DistTensorMap state;
  std::vector<Tensor> weights;
  std::vector<Tensor> exp_avgs;
  std::vector<Tensor> exp_avg_sqs;
  for (auto& [name, weight] : model.weights) {
    state.emplace(name, weights.emplace_back(weight.requires_grad_()));
    state.emplace(name + ".exp_avg", exp_avgs.emplace_back(sm::zeros_like(weight)));
    state.emplace(name + ".exp_avg_sq", exp_avg_sqs.emplace_back(sm::zeros_like(weight)));
  }
  const fs::path checkpoint = options.values.at("checkpoint");
  std::int64_t step = 0;
  if (!checkpoint.empty() && fs::exists(checkpoint) && !fs::is_empty(checkpoint)) {
    const sm::Metadata metadata = sm::inspect(checkpoint).metadata;
    if (!metadata.contains("step"))
      throw std::runtime_error(checkpoint.string() + " is no checkpoint");
    sm::load_into(checkpoint, state);
    step = std::stoll(metadata.at("step"));
  }

  // Each row has one token more, the last one's target. The text repeats.
  const sm::DenseTensor places = sm::unfold(sm::arange(batch * length + 1), 0, length + 1, length);
  while (++step <= steps) {
    const double start = seconds();
    const Tensor rows =
        sm::distribute(text[sm::remainder(places + (step - 1) * batch * length, text.numel())],
                       mesh, {sm::Shard(0), sm::Replicate()});
    const Tensor logits = model.forward(sm::narrow(rows, 1, 0, length));
    const Tensor loss =
        sm::cross_entropy(sm::flatten(logits, 0, 1), sm::flatten(sm::narrow(rows, 1, 1, length)));
    const std::vector<Tensor> gradients =
        sm::grad(loss, weights);  // Each is sharded like its weight.

    const auto updating = sm::no_grad();
    sm::nn::adamw_(weights, gradients, exp_avgs, exp_avg_sqs, step, adamw);
    const auto value = sm::item(loss).value().to<double>();
    if (mesh.position() == 0) {
      std::printf("step %lld  loss %.6f  %.1f tokens/s\n", static_cast<long long>(step), value,
                  static_cast<double>(batch * length) / (seconds() - start));
    }
    if (checkpoint.empty() || (step % save_every != 0 && step != steps)) continue;
    sm::save(checkpoint / "", state, {.metadata = {{"step", std::to_string(step)}}});
    if (mesh.position() == 0 && !fs::exists(checkpoint / "config.json")) {
      fs::copy_file(folder / "config.json", checkpoint / "config.json");  // Now it is a model too.
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const sm::Context ctx = sm::init(argc, argv);
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3 || (words[0] != "generate" && words[0] != "train")) {
    throw std::runtime_error("usage: llama generate|train FOLDER TOKENS.npy [NAME=VALUE]...");
  }
  Options options;
  for (std::size_t i = 3; i < words.size(); ++i) options.set(words[i]);
  const std::int64_t dp = options.positive("dp");
  if (ctx.world_size() % dp != 0) throw std::runtime_error("dp must divide the number of ranks");
  const sm::DenseTensor tokens = sm::load_npy(words[2]);
  if (tokens.ndim() != 1 || tokens.numel() == 0)
    throw std::runtime_error(words[2] + " holds no list of tokens");

  const sm::ProcessMesh mesh(ctx, {dp, ctx.world_size() / dp}, {"dp", "tp"});
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (ctx.rank() == 0)
    std::printf("%s on %s\n", to_string(mesh).c_str(), to_string(ctx.device()).c_str());
  (words[0] == "train" ? train : generate)(words[1], tokens, mesh, options);
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama: %s\n", error.what());
  return 1;
}
