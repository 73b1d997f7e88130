#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/dcp.h>
#include <stridemesh/io/foreign/folder_names.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/folder_index.h>

namespace stridemesh::detail {
namespace {

/// Of transformers, diffusers, PEFT and Mistral.
constexpr auto kWeightStems = std::to_array<std::string_view>(
    {"model", "diffusion_pytorch_model", "adapter_model", "consolidated"});

struct Candidate {
  std::string_view stem;
  /// The lowest wins. As in Hugging Face's loaders, a variant such as fp16 comes last, safetensors
  /// comes before a pickle, and a single file before an index.
  int cost;
};

std::optional<Candidate> as_candidate(std::string_view name) {
  if (name == kDcpMetadataName) return Candidate{kDcpMetadataName, 0};
  if (is_part_name(name)) return std::nullopt;
  std::vector<std::string_view> words;
  for (; name.find('.') != std::string_view::npos; name.remove_prefix(name.find('.') + 1)) {
    words.push_back(name.substr(0, name.find('.')));
  }
  if (words.empty()) return std::nullopt;
  const auto* const stem =
      std::ranges::find(kWeightStems, words[0] == "pytorch_model" ? "model" : words[0]);
  // Versions differ in where they put a variant in the name of an index.
  const bool is_index = name == "json" && std::erase(words, "index") == 1;
  if (!is_index && name != "safetensors" && name != "bin") return std::nullopt;
  if (!is_index) words.push_back(name);
  const bool is_pickle = std::erase(words, "bin") == 1;
  if (stem == kWeightStems.end() || (!is_pickle && std::erase(words, "safetensors") != 1)) {
    return std::nullopt;
  }
  return Candidate{*stem, (words.size() > 1 ? 4 : 0) + (is_pickle ? 2 : 0) + (is_index ? 1 : 0)};
}

std::string quoted_names(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 12;
  std::vector<std::string> shown(std::min(names.size(), kShown));
  for (std::size_t k = 0; k < shown.size(); ++k) shown[k] = in_quotes(names[k]);
  return concat(join(shown), names.size() > kShown ? " and more" : "");
}

[[noreturn]] void refuse_without_weights(std::string_view op, const std::filesystem::path& folder,
                                         std::vector<std::string> names) {
  const auto has_ending = [&](std::string_view ending) {
    return std::ranges::any_of(names, [&](const std::string& n) { return n.ends_with(ending); });
  };
  if (has_ending(kDcpMetadataName)) {
    fail_file(op, folder,
              "each rank has its own metadata (use_collectives=False), which is not supported");
  }
  if (has_ending(".distcp")) {
    fail_file(
        op, folder,
        concat(
            "it is an unfinished save of a distributed checkpoint: it has .distcp files, but no ",
            kDcpMetadataName));
  }
  const auto inner = std::ranges::find_if(
      names, [&](const std::string& name) { return holds_model_files(folder / name); });
  const std::string hint = inner == names.end()
                               ? ""
                               : concat("; it holds checkpoints such as ", in_quotes(*inner),
                                        ", and latest_checkpoint() finds the newest of a run");
  std::erase_if(names, [](const std::string& name) {
    constexpr auto kEndings =
        std::to_array<std::string_view>({".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz"});
    return is_part_name(name) ||
           std::ranges::count(kEndings, std::filesystem::path(name).extension().native()) == 0;
  });
  fail_file(op, folder,
            concat("the folder has neither ", kOnlyFileName, " nor ", kIndexName,
                   ", nor weights by another usual name",
                   names.empty() ? hint : "; name one of its files: " + quoted_names(names)));
}

}  // namespace

std::filesystem::path find_foreign_checkpoint(std::string_view op,
                                              const std::filesystem::path& folder) {
  std::vector<std::string> names = names_in(folder);
  std::ranges::sort(names);
  std::map<std::string_view, std::map<int, std::vector<std::string>>> by_stem;
  for (const std::string& name : names) {
    if (const auto found = as_candidate(name)) by_stem[found->stem][found->cost].push_back(name);
  }
  if (by_stem.empty()) refuse_without_weights(op, folder, std::move(names));
  std::vector<std::string> best;
  for (const auto& stem : by_stem) {
    const std::vector<std::string>& own = stem.second.begin()->second;
    best.insert(best.end(), own.begin(), own.end());
  }
  if (best.size() > 1) {
    fail_file(op, folder,
              "the folder holds several checkpoints; name one of " + quoted_names(best));
  }
  return folder / best.front();
}

bool is_part_name(std::string_view name) {
  const std::size_t at = name.find("-of-");
  const auto is_digit = [&](std::size_t k) {
    return k < name.size() && name[k] >= '0' && name[k] <= '9';
  };
  return name.ends_with(".distcp") ||
         (at != std::string_view::npos && is_digit(at - 1) && is_digit(at + 4));
}

}  // namespace stridemesh::detail
