#pragma once

// The checked headers of one file, or of all the files of a folder.

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stridemesh/io/format/chunk.h>

namespace stridemesh::detail {

/// An .npy file holds one array, and every other format holds named tensors.
enum class Format : std::uint8_t { npy, named };

/// It never changes once it is read, so several loads may share it.
struct Contents {
  FileInfo info;
  ChunkMap chunks;
  bool is_foreign = false;  ///< Whether it is of DCP, torch.save or np.savez.
  /// Of each file, as of when its header was read.
  std::vector<FileStamp> stamps;
  /// The folder and the index, which said which files there are.
  std::vector<std::pair<std::filesystem::path, FileStamp>> guides;

  /// Each name and alias with its tensor's index, sorted.
  std::vector<std::pair<std::string_view, std::size_t>> by_name;
  /// The tensors that are named like scales, by scale_owner().
  std::unordered_multimap<std::string, std::size_t> scales;
  std::size_t metadata_digest = 0;  ///< It covers the values too.

  std::optional<std::size_t> find(std::string_view name) const;
};

/// For each file of the Contents. It is null for one that is not open.
using OpenFiles = std::vector<std::shared_ptr<const File>>;

/// `files` gets the files whose headers were read, as far as descriptors last.
std::shared_ptr<const Contents> read_contents(std::string_view op,
                                              const std::filesystem::path& path, Format format,
                                              OpenFiles& files);

/// Null if descriptors run short.
std::shared_ptr<const File> kept_open(File file);

}  // namespace stridemesh::detail
