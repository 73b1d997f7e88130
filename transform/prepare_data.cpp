#include <algorithm>

#include <stridemesh/dense/trace.h>
#include <stridemesh/transform/autograd/graph.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh {
namespace {

using detail::fail;

std::string describe_copied(const DenseTensor& x) {
  return detail::concat(x.nbytes(), " bytes: ", x.dtype(), " ", x.shape(), " with strides ",
                        x.strides(), " on ", x.device());
}

DenseTensor fit_one(const DenseTensor& x, const ArgNeeds& needs, TransformFlag flag,
                    bool must_copy) {
  if (!x.has_storage()) return x;
  const detail::Fit fit(x.dtype(), x.device(), x.memory_layout(), needs, flag);
  if (!must_copy && fit.dtype == x.dtype() && fit.device == x.device() &&
      (!fit.order || x.is_contiguous(*fit.order))) {
    return needs.layout && fit.order ? detail::retagged(x, *fit.order) : x;
  }
  const detail::TraceScope span(detail::TraceKind::copy, "prepare_data",
                                [&] { return describe_copied(x); });
  DenseTensor result =
      empty(x.shape(), fit.dtype, fit.device, fit.order.value_or(x.memory_layout()));
  if (needs.access != Access::out) detail::copy_disjoint(result, x);
  detail::DenseAccess::share_lod(result, x);
  return detail::with_gradient("prepare_data", std::move(result), x);
}

}  // namespace

void detail::check_one_each(std::string_view op, std::size_t arguments, std::size_t count,
                            std::string_view things) {
  if (count != arguments) {
    fail<ValueError>(op, "there are ", arguments, " tensors but ", count, " ", things);
  }
}

detail::Fit::Fit(DType own_dtype, Device own_device, MemoryLayout own_layout, const ArgNeeds& needs,
                 TransformFlag flag)
    : dtype(flag.dtype ? needs.dtype.value_or(own_dtype) : own_dtype),
      device(flag.device ? needs.device.value_or(own_device) : own_device) {
  if (needs.layout && flag.layout) {
    order = needs.layout;
  } else if (flag.contiguous && needs.layout) {
    order = own_layout;
  } else if (flag.contiguous && needs.contiguous) {
    order = MemoryLayout::nchw;
  }
}

std::vector<DenseTensor> prepare_data(std::span<const DenseTensor> args,
                                      std::span<const ArgNeeds> needs, TransformFlag flag) {
  detail::check_one_each("prepare_data", args.size(), needs.size(), "needs");
  std::vector<DenseTensor> outputs;
  for (std::size_t i = 0; i < args.size(); ++i) {
    if (needs[i].access == Access::in || !args[i].has_storage()) continue;
    detail::check_writable("prepare_data", args[i]);
    outputs.push_back(args[i]);
  }
  std::vector<DenseTensor> prepared;
  prepared.reserve(args.size());
  for (std::size_t i = 0; i < args.size(); ++i) {
    const bool gets_overwritten =
        needs[i].access == Access::in &&
        std::any_of(outputs.begin(), outputs.end(),
                    [&](const DenseTensor& out) { return detail::may_share_memory(args[i], out); });
    prepared.push_back(fit_one(args[i], needs[i], flag, gets_overwritten));
  }
  return prepared;
}

DenseTensor prepare_data(const DenseTensor& x, const ArgNeeds& needs, TransformFlag flag) {
  return prepare_data(std::span(&x, 1), std::span(&needs, 1), flag).front();
}

void write_back(const DenseTensor& original, const DenseTensor& prepared) {
  if (original.shape() != prepared.shape()) {
    fail<ValueError>("write_back", "shape ", prepared.shape(), " was not prepared from shape ",
                     original.shape());
  }
  if (!original.has_storage()) return;
  std::optional<detail::TraceScope> span;
  if (detail::is_tracing() && !detail::same_elements(original, prepared)) {
    span.emplace(detail::TraceKind::copy, "write_back", [&] { return describe_copied(original); });
  }
  copy_(original, prepared);
}

}  // namespace stridemesh
