#include <stridemesh/io/dense/file_runs.h>

namespace stridemesh::detail {

FileRuns::FileRuns(const TensorInfo& tensor, const Dims& local_shape, const PartRuns& part)
    : part_(part), offset_(tensor.offset), current_{tensor.offset, tensor.nbytes()} {
  const int ndim = tensor.shape.ndim();
  std::int64_t stride = element_size(tensor.dtype);
  for (int k = 0; k < ndim; ++k) {
    const int dim = tensor.fortran_order ? k : ndim - 1 - k;
    const bool is_unsharded = local_shape[dim] == tensor.shape[dim];
    if (!is_unsharded || !levels_.empty()) {
      const Run first = is_unsharded ? Run{0, tensor.shape[dim]} : part(dim, 0);
      levels_.insert(levels_.begin(),
                     {dim, stride, first.length == local_shape[dim], first, first});
    }
    stride *= tensor.shape[dim];
  }
  if (!levels_.empty()) locate();
  is_one_run_ = current_.length == local_shape.product() * element_size(tensor.dtype);
}

void FileRuns::advance() {
  // An odometer whose last wheel moves by whole runs, and the others by single indices.
  std::int64_t step = levels_.back().rest.length;
  for (auto level = levels_.rbegin(); level != levels_.rend(); ++level, step = 1) {
    Run& rest = level->rest;
    rest = {rest.begin + step, rest.length - step};
    if (rest.length == 0 && !level->is_interval) rest = part_(level->dim, rest.begin);
    if (rest.length > 0) break;
    rest = level->first;
  }
  locate();
}

void FileRuns::locate() {
  current_ = {offset_, levels_.back().rest.length * levels_.back().stride};
  for (const Level& level : levels_) current_.begin += level.rest.begin * level.stride;
}

}  // namespace stridemesh::detail
