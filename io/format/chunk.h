#pragma once

// Where the elements of a stored tensor lie.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <stridemesh/dist/transfer/bounds.h>
#include <stridemesh/io/foreign/zip.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

/// Where the elements of a box of a tensor lie: packed, from byte `offset` of a file.
struct StoredBox {
  std::shared_ptr<const File> file;
  std::int64_t offset;
  Dims origin;  ///< Of the box.
  Dims shape;
  Dims order;  ///< The dims, from the outermost in the file.
  bool big_endian = false;
  std::optional<ZipEntry> entry{};  ///< The one that they are in.
};

/// All of `tensor`, as its TensorInfo places it.
StoredBox stored_box(const TensorInfo& tensor, std::shared_ptr<const File> file = nullptr);

/// A box of a tensor in a foreign format. Its bytes are looked for only by a rank that needs them.
struct Chunk {
  using Locate = std::function<StoredBox(const std::shared_ptr<const File>& file,
                                         const TensorInfo& tensor, const Bounds& bounds)>;

  std::size_t file;
  Bounds bounds;
  Locate locate;
};

/// By the tensor's name. No chunk is empty, and together they cover the tensor once.
using ChunkMap = std::unordered_map<std::string, std::vector<Chunk>>;

/// What the headers of a file say.
struct Listing {
  FileInfo info;
  ChunkMap chunks{};

  /// Adds a tensor that is one chunk.
  void add(TensorInfo tensor, Chunk::Locate locate);
};

}  // namespace stridemesh::detail
