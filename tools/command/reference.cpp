#include <algorithm>
#include <fstream>

#include <stridemesh/dense/error.h>
#include <stridemesh/io/format/npy_header.h>
#include <stridemesh/tools/command/reference.h>

namespace stridemesh::command {

void for_each_index(const Reference::Numbers& shape,
                    const std::function<void(const Reference::Numbers&)>& visit) {
  if (std::ranges::find(shape, 0) != shape.end()) return;
  for (Reference::Numbers index(shape.size());;) {
    visit(index);
    std::size_t dim = shape.size();
    while (dim > 0 && ++index[dim - 1] == shape[dim - 1]) index[--dim] = 0;
    if (dim == 0) return;
  }
}

std::string row_major_bytes(const Reference& x) {
  std::string bytes;
  for (std::size_t i = 0; i < x.places.size(); ++i) bytes += x.element(i);
  return bytes;
}

Reference Reference::from_row_major(Numbers shape, DType dtype, std::string bytes) {
  Numbers places;
  places.reserve(bytes.size() / element_size(dtype));
  for (std::int64_t at = 0; at < std::ssize(bytes); at += element_size(dtype)) places.push_back(at);
  return {std::move(shape), dtype, std::make_shared<std::string>(std::move(bytes)),
          std::move(places)};
}

Reference Reference::from_npy(const std::filesystem::path& path) {
  const TensorInfo header = detail::read_npy_header(detail::File("run", path));
  std::string bytes(header.nbytes(), '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(header.offset).read(bytes.data(), header.nbytes())) {
    detail::fail<IoError>("run", "cannot read ", path.string());
  }
  if (header.dtype == DType::bool_) {
    for (char& byte : bytes) byte = byte != 0 ? 1 : 0;  // Any byte but 0 loads as true.
  }
  if (header.big_endian) {
    const std::int64_t width = element_size(header.dtype) / (is_complex(header.dtype) ? 2 : 1);
    for (auto at = bytes.begin(); at != bytes.end(); at += width) std::reverse(at, at + width);
  }
  const Numbers shape(header.shape.begin(), header.shape.end());
  if (!header.fortran_order) return from_row_major(shape, header.dtype, std::move(bytes));

  const Reference values =
      from_row_major({shape.rbegin(), shape.rend()}, header.dtype, std::move(bytes))
          .remap(shape, [](const Numbers& index) { return Numbers(index.rbegin(), index.rend()); });
  return from_row_major(shape, header.dtype, row_major_bytes(values));
}

Reference Reference::remap(const Numbers& new_shape,
                           const std::function<Numbers(Numbers)>& source_of) const {
  Reference result{new_shape, dtype, bytes, {}};
  for_each_index(new_shape, [&](const Numbers& index) {
    const Numbers source = source_of(index);
    std::int64_t position = 0;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      position = position * shape[dim] + source.at(dim);
    }
    result.places.push_back(places.at(position));
  });
  return result;
}

Reference Reference::take(const std::vector<Numbers>& indices) const {
  Numbers new_shape;
  for (const Numbers& list : indices) new_shape.push_back(std::ssize(list));
  return remap(new_shape, [&](Numbers index) {
    for (std::size_t dim = 0; dim < index.size(); ++dim) index[dim] = indices[dim][index[dim]];
    return index;
  });
}

std::uint64_t Reference::checksum() const {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  std::uint64_t sum = 0;
  std::uint64_t count = 0;
  for (std::size_t i = 0; i < places.size(); ++i) {
    for (const char byte : element(i)) {
      const std::uint64_t term =
          (256 * count++ + static_cast<unsigned char>(byte) + 1) * kGoldenRatio;
      sum += (term ^ (term >> 32)) * kGoldenRatio;
    }
  }
  return sum;
}

}  // namespace stridemesh::command
