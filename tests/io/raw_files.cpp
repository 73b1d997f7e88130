#include "io/raw_files.h"

#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

#include <stridemesh/transform/copy.h>

namespace stridemesh::test {

namespace fs = std::filesystem;

namespace {

std::string little_endian(std::uint64_t number, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(number >> (8 * i));
  return text;
}

}  // namespace

void write_file(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

std::string npy_bytes(std::string_view header, std::string_view data, int version) {
  return detail::concat("\x93NUMPY", little_endian(version, 2),
                        little_endian(header.size(), version == 1 ? 2 : 4), header, data);
}

std::string npy_bytes(std::string_view descr, bool fortran_order, const Dims& shape,
                      std::string_view data) {
  return npy_bytes(detail::concat("{'descr': '", descr, "', 'fortran_order': ",
                                  fortran_order ? "True" : "False", ", 'shape': ", shape, "}\n"),
                   data);
}

std::string safetensors_bytes(std::string_view header, std::string_view data) {
  return detail::concat(little_endian(header.size(), 8), header, data);
}

DenseTensor noise(const Dims& shape, DType dtype, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  DenseTensor x = empty(shape, dtype);
  for (std::byte& byte : std::span(x.raw_data(), x.nbytes())) {
    byte = static_cast<std::byte>(dtype == DType::bool_ ? random() % 2 : random());
  }
  return x;
}

std::string bytes_of(const DenseTensor& x) {
  const DenseTensor host = to(x, Device::cpu());
  const std::int64_t size = element_size(x.dtype());
  std::string bytes;
  for (std::int64_t i = 0; i < x.numel(); ++i) {
    std::int64_t position = 0;
    std::int64_t rest = i;
    for (int d = x.ndim() - 1; d >= 0; --d) {
      position += rest % x.shape()[d] * host.strides()[d];
      rest /= x.shape()[d];
    }
    bytes.append(reinterpret_cast<const char*>(host.raw_data() + position * size), size);
  }
  return bytes;
}

TempFolder::TempFolder() {
  std::string name = fs::temp_directory_path() / "stridemesh données XXXXXX";
  if (mkdtemp(name.data()) == nullptr) detail::fail<IoError>("tests", "cannot create ", name);
  path_ = name;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempFolder::put(std::string_view name, std::string_view bytes) const {
  write_file(path_ / name, bytes);
  return path_ / name;
}

}  // namespace stridemesh::test
