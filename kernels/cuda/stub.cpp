// Stands in for the CUDA kernels in a build without CUDA, where no tensor can be on a GPU.

#include <stridemesh/kernels/builtins.h>

namespace stridemesh::detail {

std::vector<Kernel> cuda_kernels() { return {}; }

}  // namespace stridemesh::detail
