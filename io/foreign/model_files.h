#pragma once

// The files of a Hugging Face folder that are not weights.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/dtype.h>

namespace stridemesh::detail {

/// What a conversion has changed about the weights, and config.json has to say too.
struct ConfigChanges {
  std::optional<DType> dtype;
  bool is_dequantized = false;
};

/// Copies the configs, the tokenizer and the model's code, durably. Returns the names of the files.
std::vector<std::string> copy_model_files(std::string_view op, const std::filesystem::path& from,
                                          const std::filesystem::path& to,
                                          const ConfigChanges& changes);

}  // namespace stridemesh::detail
