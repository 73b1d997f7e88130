#include <stridemesh/io/format/chunk.h>

namespace stridemesh::detail {

StoredBox stored_box(const TensorInfo& tensor, std::shared_ptr<const File> file) {
  const int ndim = tensor.shape.ndim();
  Dims order;
  for (int k = 0; k < ndim; ++k) order.push_back(tensor.fortran_order ? ndim - 1 - k : k);
  return {std::move(file), tensor.offset, Dims::filled(ndim, 0),
          tensor.shape,    order,         tensor.big_endian};
}

void Listing::add(TensorInfo tensor, Chunk::Locate locate) {
  std::vector<Chunk>& own = chunks[tensor.name];
  if (tensor.nbytes() > 0) own.push_back({0, bounds_of_shape(tensor.shape), std::move(locate)});
  info.tensors.push_back(std::move(tensor));
}

}  // namespace stridemesh::detail
