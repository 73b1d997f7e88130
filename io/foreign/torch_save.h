#pragma once

// What torch.save writes: a pickle, and the storages that its tensors are views of.

#include <stridemesh/io/format/chunk.h>

namespace stridemesh::detail {

bool is_torch_archive(const ZipArchive& archive);
/// Whether it has the format that came before PyTorch 1.6, which is no zip archive.
bool has_old_torch_magic(const File& file);

/// Lists the tensors and values, with the keys of nested dicts and lists joined by dots. A tensor
/// that was saved by itself is named "tensor".
Listing read_torch_archive(const ZipArchive& archive);
Listing read_old_torch_file(const File& file);

/// All that the archive holds, as one value.
StateValue read_torch_value(const ZipArchive& archive);

}  // namespace stridemesh::detail
