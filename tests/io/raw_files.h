#pragma once

// Files made and read byte by byte, with none of the library's format code.

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include <gmock/gmock.h>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::test {

void write_file(const std::filesystem::path& path, std::string_view bytes);
std::string read_file(const std::filesystem::path& path);
std::set<std::string> names_in(const std::filesystem::path& folder);

std::string npy_bytes(std::string_view header, std::string_view data, int version = 1);
std::string npy_bytes(std::string_view descr, bool fortran_order, const Dims& shape,
                      std::string_view data);
std::string safetensors_bytes(std::string_view header, std::string_view data);

/// A row-major host tensor of random bits.
DenseTensor noise(const Dims& shape, DType dtype, std::uint64_t seed = 0);

/// The elements in row-major order, by an index loop.
std::string bytes_of(const DenseTensor& x);

template <class E>
auto fails_with(const std::string& text) {
  return ::testing::ThrowsMessage<E>(::testing::HasSubstr(text));
}

/// A new folder that goes with this object.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  /// Writes a file, and returns its path.
  std::filesystem::path put(std::string_view name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace stridemesh::test
