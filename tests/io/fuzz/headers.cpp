// libFuzzer's entry point for the parser that STRIDEMESH_FUZZ_PARSER names. An input is either
// refused with a printable IoError, or yields only what a load can safely act on.

#include <algorithm>
#include <cstdlib>

#include <sys/mman.h>
#include <unistd.h>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/text.h>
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
  make_safetensors_header("fuzz", info.tensors, info.metadata);  // What loads can be saved.
}

[[maybe_unused]] void fuzz_index(const File& file) {
  for (const auto& [name, path] : read_index(file).files) {
    require((std::filesystem::path("/in") / path).lexically_normal().native().starts_with("/in/"));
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
