#pragma once

// Safetensors files and Hugging Face folders as DistTensors. Every rank of the context calls
// these, inside the mesh or not.

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <type_traits>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/io/dense/safetensors.h>

namespace stridemesh {

using DistTensorMap = std::map<std::string, DistTensor>;

/// Says how load() places each tensor: a function `(name, shape) -> Placements`, or a table by
/// name. A tensor that gets no placements is replicated.
class PlacementRule {
 public:
  using Table = std::map<std::string, Placements>;

  PlacementRule() = default;
  PlacementRule(Table table) : table_(std::move(table)) {}
  PlacementRule(std::initializer_list<Table::value_type> table) : table_(table) {}
  template <class Function>
  requires std::is_invocable_r_v<Placements, Function&, const std::string&, const Dims&>
  PlacementRule(Function function) : function_(std::move(function)) {}

  /// Empty for a replicated tensor.
  Placements operator()(const std::string& name, const Dims& shape) const;
  const Table& table() const { return table_; }

 private:
  Table table_;
  std::function<Placements(const std::string&, const Dims&)> function_;
};

/// New tensors from a file, a folder or a folder's index. Each rank reads its own shards.
DistTensorMap load(const std::filesystem::path& path, const ProcessMesh& mesh,
                   const PlacementRule& placements = {}, const LoadOptions& options = {});

/// Fills each tensor or view from the one of its name and shape, with a cast if the dtypes differ.
/// The targets may be on any meshes of one context.
SkippedKeys load_into(const std::filesystem::path& path, const DistTensorMap& targets,
                      const Progress& progress = {});
SkippedKeys load_into(const std::filesystem::path& path, const DistTensorMap& targets,
                      const LoadIntoOptions& options);

/// Saves the values, atomically and durably, and returns once the files are in place. The result
/// is a folder if `path` is one, ends in a slash or comes with `max_file_bytes`; otherwise one
/// file. Moves data for tensors that are Partial or whose shards interleave finely in the file.
void save(const std::filesystem::path& path, const DistTensorMap& tensors,
          const SaveOptions& options = {});

}  // namespace stridemesh
