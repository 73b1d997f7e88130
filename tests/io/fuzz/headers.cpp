// libFuzzer's entry point for the parser that STRIDEMESH_FUZZ_PARSER names. An input is either
// refused with a printable IoError, or yields only what a load can safely act on.

#include <algorithm>
#include <cstdlib>

#include <sys/mman.h>
#include <unistd.h>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/dcp.h>
#include <stridemesh/io/foreign/npz.h>
#include <stridemesh/io/foreign/torch_save.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/npy_header.h>
#include <stridemesh/io/format/safetensors_header.h>

namespace stridemesh::detail {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void check_loadable(const File& file, const TensorInfo& tensor) {
  require(tensor.offset > 0 && tensor.nbytes() >= 0);
  require(tensor.offset + tensor.nbytes() <= file.size());
  require(empty(tensor.shape, tensor.dtype).nbytes() == tensor.nbytes());
}

[[maybe_unused]] void fuzz_npy(const File& file) { check_loadable(file, read_npy_header(file)); }

[[maybe_unused]] void fuzz_safetensors(const File& file) {
  FileInfo info = read_safetensors_header(file);
  for (const TensorInfo& tensor : info.tensors) check_loadable(file, tensor);
  // What loads can be saved.
  make_safetensors_header("fuzz", info.tensors, info.metadata, info.values);
}

void check_inside(const std::string& path) {
  require((std::filesystem::path("/in") / path).lexically_normal().native().starts_with("/in/"));
}

[[maybe_unused]] void fuzz_index(const File& file) {
  for (const auto& [name, path] : read_index(file).files) check_inside(path);
}

/// Reads the first and the last bytes of each tensor, as an expanded one can be of any size.
void check_readable(const File& file, const Listing& listing) {
  const std::shared_ptr<const File> shared(&file, [](const File*) {});
  for (const TensorInfo& tensor : listing.info.tensors) {
    for (const Chunk& chunk : listing.chunks.at(tensor.name)) {
      const StoredBox box = chunk.locate(shared, tensor, chunk.bounds);
      require(box.offset >= 0 && box.offset + tensor.nbytes() <= box.file->size());
      const std::int64_t count = std::min<std::int64_t>(tensor.nbytes(), 256);
      box.file->read_text(box.offset + tensor.nbytes() - count, count);
      box.file->read_text(box.offset, count);
    }
  }
}

[[maybe_unused]] void fuzz_zip(const File& file) {
  const ZipArchive archive(file, 0, file.size());
  check_readable(file, is_torch_archive(archive) ? read_torch_archive(archive) : read_npz(archive));
}

// The old format has no CRC, so changes reach the tensors in its pickle.
[[maybe_unused]] void fuzz_torch(const File& file) {
  check_readable(file, read_old_torch_file(file));
}

[[maybe_unused]] void fuzz_dcp(const File& file) {
  const DcpMetadata metadata = read_dcp_metadata(file);
  for (const DcpFile& listed : metadata.files) check_inside(listed.name);
  for (const TensorInfo& tensor : metadata.listing.info.tensors) {
    std::int64_t elements = 0;
    for (const Chunk& chunk : metadata.listing.chunks.at(tensor.name)) {
      std::int64_t own = 1;
      for (const Range& range : chunk.bounds) own *= range.size();
      elements += own;
    }
    require(elements == tensor.shape.product());
  }
}

void fuzz(std::span<const std::byte> bytes) {
  static const Descriptor memory(memfd_create("input", 0));
  require(ftruncate(memory.get(), 0) == 0);
  require(pwrite(memory.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  try {
    STRIDEMESH_FUZZ_PARSER(File("fuzz", concat("/proc/self/fd/", memory.get())));
  } catch (const IoError& error) {
    const std::string_view text = error.what();
    require(is_utf8(text));
    require(std::none_of(text.begin(), text.end(), [](unsigned char c) { return c < ' '; }));
  }
}

}  // namespace
}  // namespace stridemesh::detail

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  stridemesh::detail::fuzz(std::as_bytes(std::span(data, size)));
  return 0;
}
