#pragma once

/// @file
/// Safetensors files and Hugging Face folders as DistTensors. The loads also read .npz,
/// `torch.save` and DCP. Every rank of the context calls these, inside the mesh or not, and all
/// throw IoError if a file is missing or damaged, or cannot be written.

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <type_traits>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/io/dense/safetensors.h>

namespace stridemesh {

/// Sharded tensors by name.
using DistTensorMap = std::map<std::string, DistTensor>;

/// Says how load() places each tensor: a function `(name, shape) -> Placements`, or a table by
/// name. A tensor that gets no placements is replicated.
class PlacementRule {
 public:
  /// Placements by the name of their tensor.
  using Table = std::map<std::string, Placements>;

  PlacementRule() = default;
  /// Converts from a table or from a function.
  PlacementRule(Table table) : table_(std::move(table)) {}
  PlacementRule(std::initializer_list<Table::value_type> table) : table_(table) {}
  template <class Function>
  requires std::is_invocable_r_v<Placements, Function&, const std::string&, const Dims&>
  PlacementRule(Function function) : function_(std::move(function)) {}

  /// The placements of one tensor, which are empty if it is replicated.
  Placements operator()(const std::string& name, const Dims& shape) const;
  /// The table, which is empty if the rule is a function.
  const Table& table() const { return table_; }

 private:
  Table table_;
  std::function<Placements(const std::string&, const Dims&)> function_;
};

/// Reads new tensors on `mesh`.
/// @param path A file, a folder or a folder's index.
/// @param placements A table by name, or a function of the name and shape. By default every tensor
///     is replicated.
/// @communicates Only metadata and checksums. Each rank reads its own shards from the files.
DistTensorMap load(const std::filesystem::path& path, const ProcessMesh& mesh,
                   const PlacementRule& placements = {}, const LoadOptions& options = {});

/// Fills each tensor or view from the one of its name and shape, with a cast if the dtypes differ.
/// An error while it reads may leave the targets partly filled.
/// @param targets They may be on any meshes of one context.
/// @return The names that only one side has.
SkippedKeys load_into(const std::filesystem::path& path, const DistTensorMap& targets,
                      const Progress& progress = {});
SkippedKeys load_into(const std::filesystem::path& path, const DistTensorMap& targets,
                      const LoadIntoOptions& options);

/// Saves the values, atomically and durably, and returns once the files are in place.
/// @param path It becomes a folder if it is one, ends in a slash or comes with
///     SaveOptions::max_file_bytes. Otherwise it becomes one file.
/// @communicates Data moves for tensors that are Partial, or whose shards interleave finely in the
///     file.
///
/// @code
/// sm::save("model/", sm::DistTensorMap{{"w", x}});
/// const sm::DistTensorMap loaded = sm::load("model/", mesh, {{"w", {sm::Shard(1)}}});
/// assert(loaded.at("w").local().shape() == sm::Dims({4, 3}));
/// @endcode
void save(const std::filesystem::path& path, const DistTensorMap& tensors,
          const SaveOptions& options = {});

}  // namespace stridemesh
