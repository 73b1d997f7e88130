#pragma once

// The folders of torch.distributed.checkpoint. A pickle lists the chunks of each tensor, and where
// each chunk and each other value lies in the .distcp files, as an archive of torch.save.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/format/chunk.h>

namespace stridemesh::detail {

inline constexpr std::string_view kDcpMetadataName = ".metadata";

struct DcpFile {
  struct Item {
    std::int64_t offset;
    std::int64_t bytes;
    std::optional<std::string> value;  ///< Its name, unless it is a chunk.
  };

  std::string name;         ///< A relative path that stays inside the folder.
  std::vector<Item> items;  ///< In order. They do not overlap.
};

struct DcpMetadata {
  Listing listing;  ///< Its file 0 is the metadata, and `files` follow.
  std::vector<DcpFile> files;
};

DcpMetadata read_dcp_metadata(const File& file);

/// Checks that `file` is long enough for all its items, and reads those that are values.
ValueMap read_dcp_values(const File& file, const DcpFile& listed);

}  // namespace stridemesh::detail
