#include "torch_support.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/from_shards.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transport/ucx_communicator.h>
#include <stridemesh/launch/startup.h>

#include "agreement.h"
#include "define.h"
#include "dlpack.h"
#include "link_communicator.h"
#include "op_scope.h"
#include "torch_autograd.h"
#include "torch_cuda.h"
#include "torch_survey.h"

namespace stridemesh::python {
namespace {

using detail::DistAccess;
using detail::Distribution;
using detail::Split;

Context start_on_link(nb::handle connect, std::optional<int> gpu, nb::handle comm,
                      std::optional<Duration> timeout, std::optional<Int> staging_bytes,
                      std::optional<bool> direct_copies) {
  // The link takes the place of MPI.
  const auto choice =
      static_cast<CommChoice>(read_choice({"context", "comm"}, comm, {"auto", "gloo", "nccl"}));
  const bool wants_gpu = gpu || choice == CommChoice::nccl;
  InitOptions options{.device = wants_gpu ? DeviceChoice::automatic : DeviceChoice::cpu,
                      .comm = choice};
  if (timeout) options.context.timeout = *timeout;
  if (staging_bytes) options.context.staging_bytes = *staging_bytes;
  if (direct_copies) options.context.direct_copies = *direct_copies;
  const detail::Seconds limit = detail::startup_timeout(options);
  auto host = make_link_communicator(connect(limit.count()), limit);
  const WithoutGil released;
  if (std::ranges::max(host->hosts()) > 0) {
    // The network on which gloo has just reached every rank.
    const char* const interfaces = std::getenv("GLOO_SOCKET_IFNAME");
    host = detail::over_ucx(std::move(host), limit, interfaces != nullptr ? interfaces : "");
  }
  return detail::start_on(std::move(host), options, gpu).context;
}

nb::list all_gather_objects(const Context& context, const std::string& op, nb::handle own) {
  const auto bytes = nb::cast<nb::bytes>(own);
  const std::string_view text(bytes.c_str(), bytes.size());
  std::vector<std::string> texts;
  {
    const WithoutGil released;
    texts = detail::all_gather_bytes(context.state().comm(), op, text);
  }
  nb::list all;
  for (const std::string& one : texts) all.append(nb::bytes(one.data(), one.size()));
  return all;
}

nb::bytes broadcast_object(const Context& context, const std::string& op, int root,
                           nb::handle own) {
  const auto bytes = nb::cast<nb::bytes>(own);
  std::string text(bytes.c_str(), bytes.size());
  {
    const WithoutGil released;
    text = detail::broadcast_bytes(context.state().comm(), op, root, text);
  }
  return nb::bytes(text.data(), text.size());
}

// Python writes a Split as (dim, period, axis, axis, ...). It has default shard boundaries: of the
// dim, or of each period unless that is 0.
using SplitList = std::vector<Dims>;

DistAttr attr_of_splits(const ProcessMesh& mesh, const Dims& shape, const SplitList& splits,
                        const Placements& others) {
  constexpr std::string_view kOp = "from_dtensor";
  Distribution layout = Distribution::from(kOp, mesh, shape, others);
  for (const Dims& entry : splits) {
    const int dim = detail::wrap_dim(kOp, entry.at(0), shape.ndim());
    const Int period = entry.at(1);
    detail::Axes axes;
    axes.assign(entry.begin() + 2, entry.end());
    Split& split =
        layout.splits.emplace_back(Split::even(mesh, axes, dim, period > 0 ? period : shape[dim]));
    if (period == 0) continue;
    split.period = period;
    split.simplify(shape[dim]);
  }
  return DistAttr(layout);
}

/// x's Splits without their shard boundaries, and its other placements.
std::pair<SplitList, Placements> splits_of(const DistTensor& x) {
  const Distribution& layout = DistAccess::layout(x);
  SplitList splits;
  for (const Split& split : layout.splits) {
    if (split.dim == Split::kHeldByOne) continue;
    Dims& entry = splits.emplace_back(Dims{split.dim, split.period});
    entry.insert(entry.end(), split.axes.begin(), split.axes.end());
  }
  Placements others(layout.mesh.ndim(), Replicate());
  for (const int axis : layout.partial) others[axis] = Partial(layout.reduce);
  return {splits, others};
}

DistTensor from_contiguous_shards(const std::optional<DenseTensor>& shard, const DistAttr& attr,
                                  DType dtype, Device device) {
  const Distribution& layout = DistAccess::layout(attr);
  const int position = layout.mesh.position();
  if (position >= 0 && (!shard || !shard->is_contiguous() || shard->dtype() != dtype ||
                        shard->shape() != layout.local_shape(position))) {
    fail<ValueError>("from_dtensor", "this rank's shard does not fit ", attr);
  }
  if (position >= 0) return detail::from_dense_shards(layout, *shard, shard->device());
  return detail::from_dense_shards(layout, DenseTensor({}, dtype, {}, {}),
                                   layout.mesh.context().state().own_device(device.type));
}

/// `shards` yields each name, shard, and DistAttr or None. If it raises, it does so on all ranks.
std::vector<DistTensor> from_named_shards(const std::string& op, const Context& context,
                                          nb::handle shards) {
  std::vector<detail::NamedShard> named;
  agree_with_gil(op, context, [&] {
    for (const nb::handle item : shards) {
      named.push_back({convert<std::string>(op, "each name", item[0]),
                       nb::cast<DenseTensor>(item[1]),
                       convert<std::optional<DistAttr>>(op, "attr", item[2])});
    }
  });
  const WithoutGil released;
  return detail::from_shards(op, context, named);
}

}  // namespace

void bind_torch_support(nb::module_& module) {
  nb::module_ bridge = module.def_submodule("_bridge");
  bind_torch_autograd(bridge);
  bind_torch_survey(bridge);
  const Scope own{bridge};
  own.def_with_gil<nb::handle, std::optional<int>, nb::handle, std::optional<Duration>,
                   std::optional<Int>, std::optional<bool>>(
      "start(connect, gpu, comm, timeout, staging_bytes, direct_copies)",
      "A context on the link `connect(timeout)`.", start_on_link);
  own.def_with_gil<nb::handle, nb::handle>(
      "read_limits(timeout, staging_bytes)", "As seconds and bytes.",
      [](nb::handle timeout, nb::handle staging_bytes) {
        const auto limit = convert<std::optional<Duration>>("context", "timeout", timeout);
        return std::pair(
            limit ? std::optional(limit->count()) : std::nullopt,
            bytes_of(convert<std::optional<ByteCount>>("context", "staging_bytes", staging_bytes)));
      });
  own.def_with_gil<Context, std::string, nb::handle>("all_gather(ctx, op, own)", "Of bytes.",
                                                     all_gather_objects);
  own.def_with_gil<Context, std::string, int, nb::handle>("broadcast(ctx, op, root, own)",
                                                          "Of bytes.", broadcast_object);

  own.def_with_gil<ProcessMesh, Dims, SplitList, Placements>("attr_of(mesh, shape, splits, others)",
                                                             "", attr_of_splits);
  own.def_metadata<DistTensor>("splits_of(x)", "", splits_of);
  own.def<std::string, std::optional<DenseTensor>, DistAttr>(
      "from_shards(op, shard, attr)", "The ranks of the mesh call it, and agree on the strides.",
      [](const std::string& op, const std::optional<DenseTensor>& shard, const DistAttr& attr) {
        return detail::from_shards(op, shard.value_or(DenseTensor()), DistAccess::layout(attr));
      });
  own.def_with_gil<std::string, Context, nb::handle>("from_named_shards(op, ctx, shards)", "",
                                                     from_named_shards);
  own.def_with_gil<std::optional<DenseTensor>, DistAttr, DType, Device>(
      "from_contiguous_shards(shard, attr, dtype, device)", "It does not communicate.",
      from_contiguous_shards);
  own.def<std::string, DistTensor, DistAttr>(
      "moved_to(op, x, attr)", "",
      [](const std::string& op, const DistTensor& x, const DistAttr& to) {
        return detail::moved_to(op, x, DistAccess::layout(to), x.dtype());
      });

  own.def_metadata<DistTensor>("base_of(x)", "Equal for the views of one tensor.",
                               [](const DistTensor& x) { return DistAccess::parts(x).base; });
  own.def_metadata<DistTensor>(
      "strides_of(x)", "Those that x would have on one rank.",
      [](const DistTensor& x) { return DistAccess::parts(x).model.strides; });
  own.def<std::string, DistTensor, Int>("averaged(op, x, count)", "",
                                        [](const std::string& op, const DistTensor& x, Int count) {
                                          DistTensor copy = detail::averaged(op, x, count);
                                          watch_base_of(copy);
                                          return copy;
                                        });

  bridge.def("import_array", [](nb::handle array) {
    return OpScope::run(true, [&] { return nb::cast(import_array(array)); });
  });
  bridge.def("watch", watch);
  bridge.def("watcher_of", watcher_of);
  bridge.def("chosen_stream", chosen_stream);
  bridge.def("follow_cuda_stream", follow_cuda_stream, nb::arg("index"),
             nb::arg("current_stream").none());
  bridge.def("set_cuda_allocator", set_cuda_allocator, nb::arg("allocate").none(),
             nb::arg("free").none());
}

}  // namespace stridemesh::python
