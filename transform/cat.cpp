#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/copies.h>

namespace stridemesh {
namespace {

DenseTensor concatenate(std::string_view op, const std::vector<DenseTensor>& tensors,
                        std::int64_t dim) {
  const detail::Joined joined = detail::describe_cat(op, tensors, dim);
  for (const DenseTensor& x : tensors) detail::check_has_storage(op, x);
  DenseTensor result = empty(joined.shape, joined.dtype, tensors.front().device(), joined.layout);
  const std::vector<DenseTensor> places = split(result, joined.sizes, joined.dim);
  for (std::size_t i = 0; i < tensors.size(); ++i) detail::copy_disjoint(places[i], tensors[i]);
  const auto sequenced = std::find_if(tensors.begin(), tensors.end(), [&](const DenseTensor& x) {
    return x.lod() != nullptr && joined.dim != 0 && x.shape()[0] == joined.shape[0];
  });
  if (sequenced != tensors.end()) detail::DenseAccess::share_lod(result, *sequenced);
  return result;
}

}  // namespace

DenseTensor cat(const std::vector<DenseTensor>& tensors, std::int64_t dim) {
  if (detail::any_recorded(tensors)) return detail::run_op(detail::kCatOp, tensors, dim);
  return concatenate("cat", tensors, dim);
}

DenseTensor stack(const std::vector<DenseTensor>& tensors, std::int64_t dim) {
  if (detail::any_recorded(tensors)) return detail::run_op(detail::kStackOp, tensors, dim);
  return concatenate("stack", detail::unsqueeze_all("stack", tensors, dim), dim);
}

}  // namespace stridemesh
