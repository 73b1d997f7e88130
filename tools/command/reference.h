#pragma once

// The one-process reference of `run` and `verify`. It is slow and plain on purpose: it lists where
// every element lies, knows nothing of strides, and calls none of the library's views, copies or
// kernels.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <stridemesh/tools/command/view_chain.h>

namespace stridemesh::command {

struct Reference {
  using Numbers = std::vector<std::int64_t>;

  Numbers shape;
  DType dtype = DType::float32;
  std::shared_ptr<std::string> bytes;  ///< Shared by its views.
  Numbers places;  ///< Where each element starts in `bytes`, in row-major order.

  static Reference from_row_major(Numbers shape, DType dtype, std::string bytes);
  static Reference from_npy(const std::filesystem::path& path);

  std::string_view element(std::size_t position) const {
    return std::string_view(*bytes).substr(places.at(position), element_size(dtype));
  }

  /// The array of `new_shape` whose element at an index is this one's at `source_of(index)`.
  Reference remap(const Numbers& new_shape, const std::function<Numbers(Numbers)>& source_of) const;

  /// The elements at the listed indices of each dim.
  Reference take(const std::vector<Numbers>& indices) const;

  /// What the kernel "checksum" must give for these elements.
  std::uint64_t checksum() const;
};

/// The elements, one after the other.
std::string row_major_bytes(const Reference& x);

/// Calls `visit` with each index of `shape`, in row-major order.
void for_each_index(const Reference::Numbers& shape,
                    const std::function<void(const Reference::Numbers&)>& visit);

/// Takes the views of a chain that the library has accepted.
Reference apply_view_chain(Reference x, const ViewChain& chain);

}  // namespace stridemesh::command
