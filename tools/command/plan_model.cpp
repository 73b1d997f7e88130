// `plan --model`: a weight sync of a whole model, from a trainer to an engine on other hosts.

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <iostream>
#include <numeric>

#include <boost/json/object.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <malloc.h>

#include <stridemesh/dense/parse.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/dry_run.h>
#include <stridemesh/dist/transfer/binding.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/model.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {
namespace {

using detail::Bounds;
using detail::concat;
using detail::kSource;
using detail::kTarget;
using detail::Range;

constexpr std::int64_t kScaleBlock = 128;

std::int64_t blocks_below(std::int64_t index) { return (index + kScaleBlock - 1) / kScaleBlock; }

std::int64_t elements_in(const Bounds& box) {
  std::int64_t count = 1;
  for (const Range& range : box) count *= std::max<std::int64_t>(range.size(), 0);
  return count;
}

/// The scales that a box of a weight needs.
Bounds scales_of(Bounds box) {
  for (Range& range : box) range = {range.begin / kScaleBlock, blocks_below(range.end)};
  return box;
}

/// Who holds and wants what. The trainer shards dim 0 of each weight over all its ranks, and the
/// engine is tensor parallel. Both deal experts out to as many groups of ranks as divide them.
class SyncLayout {
 public:
  explicit SyncLayout(const PlanOptions& options)
      : ranks{options.trainer_ranks, options.engine_ranks},
        ranks_per_host(options.ranks_per_host.value_or(8)),
        tp(options.tp.value_or(std::gcd(options.engine_ranks, ranks_per_host))),
        dtype_(parse_dtype(options.job.dtype.value_or("float8_e4m3fn"), {"--dtype"})) {
    if (ranks[kTarget] % tp != 0) {
      detail::fail<ValueError>("--tp", tp, " does not divide the engine's ", ranks[kTarget],
                               " ranks");
    }
    if (dtype_ != DType::float8_e4m3fn &&
        (!is_floating_point(dtype_) || element_size(dtype_) < 2)) {
      detail::fail<ValueError>("--dtype", "a model is float8_e4m3fn or a wider float, not ",
                               dtype_);
    }
  }

  bool has_scales(const ModelWeight& weight) const {
    return dtype_ == DType::float8_e4m3fn && weight.is_projection();
  }
  DType dtype_of(const ModelWeight& weight) const {
    return dtype_ != DType::float8_e4m3fn || has_scales(weight) ? dtype_ : DType::bfloat16;
  }
  std::int64_t bytes_of(const ModelWeight& weight, const Bounds& box) const {
    if (is_empty(box)) return 0;
    return elements_in(box) * element_size(dtype_of(weight)) +
           (has_scales(weight) ? elements_in(scales_of(box)) * element_size(DType::float32) : 0);
  }

  /// The ranks of a side that have a part of an expert; all, for another weight.
  Range ranks_with(const ModelWeight& weight, std::int64_t expert, detail::Side side) const {
    if (weight.experts == 0) return {0, ranks[side]};
    const std::int64_t groups = std::gcd<std::int64_t>(weight.experts, ranks[side]);
    const std::int64_t size = ranks[side] / groups;
    const std::int64_t first = expert / (weight.experts / groups) * size;
    return {first, first + size};
  }

  /// For one of those ranks.
  Bounds box_of(const ModelWeight& weight, detail::Side side, std::int64_t rank) const {
    Bounds box = detail::bounds_of_shape(weight.shape);
    const int dim = side == kSource ? 0 : weight.parallel_dim;
    if (dim < 0) return box;
    const bool is_tp = side == kTarget && weight.experts == 0;
    const std::int64_t group = is_tp ? tp : ranks_with(weight, 0, side).size();
    const std::int64_t parts =
        is_tp && weight.most_parts > 0 ? std::min(group, weight.most_parts) : group;
    const std::int64_t size = (weight.shape[dim] + parts - 1) / parts;
    const std::int64_t begin = std::min(rank % group * parts / group * size, weight.shape[dim]);
    box[dim] = {begin, std::min(begin + size, weight.shape[dim])};
    return box;
  }

  std::array<int, 2> ranks;  ///< By Side.
  int ranks_per_host;
  int tp;

 private:
  DType dtype_;
};

struct SyncTraffic {
  std::int64_t parameters = 0;
  std::int64_t tensors = 0;
  std::int64_t model_bytes = 0;
  std::int64_t largest_tensor_bytes = 0;
  std::vector<std::int64_t> received;              ///< By rank of the engine.
  std::array<std::vector<std::int64_t>, 2> links;  ///< By Side and host: sent, or received.
};

/// Disjoint boxes with the same elements. The boxes differ in `dim` alone.
std::vector<Bounds> merged(const std::vector<Bounds>& boxes, int dim) {
  std::vector<Range> ranges(boxes.size());
  std::ranges::transform(boxes, ranges.begin(), [&](const Bounds& box) { return box[dim]; });
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Bounds> result;
  for (const Range& range : ranges) {
    if (result.empty() || result.back()[dim].end < range.begin) {
      result.emplace_back(boxes.front())[dim] = range;
    }
    result.back()[dim].end = std::max(result.back()[dim].end, range.end);
  }
  return result;
}

std::int64_t elements_within(const std::vector<Bounds>& boxes, const Bounds& within) {
  std::int64_t count = 0;
  for (const Bounds& box : boxes) count += elements_in(intersection(box, within));
  return count;
}

/// What any of `ranks`, which share a host, want of a weight crosses to that host once, from its
/// holder. See Note [Planning a transfer].
void count_host(const SyncLayout& layout, const ModelWeight& weight, Range senders, Range ranks,
                SyncTraffic& total) {
  const std::int64_t layers = std::max<std::int64_t>(weight.layers.size(), 1);
  std::vector<Bounds> values;
  std::vector<Bounds> scales;
  for (std::int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
    const Bounds wanted = layout.box_of(weight, kTarget, rank);
    if (is_empty(wanted)) continue;
    total.received[rank] += layers * layout.bytes_of(weight, wanted);
    values.push_back(wanted);
    if (layout.has_scales(weight)) scales.push_back(scales_of(wanted));
  }
  values = merged(values, std::max(weight.parallel_dim, 0));
  scales = merged(scales, std::max(weight.parallel_dim, 0));
  for (std::int64_t from = senders.begin; from < senders.end; ++from) {
    const Bounds held = layout.box_of(weight, kSource, from);
    // A row of scales that several senders hold counts for the first.
    Bounds held_scales = scales_of(held);
    held_scales[0].begin = blocks_below(held[0].begin);
    const std::int64_t bytes =
        elements_within(values, held) * element_size(layout.dtype_of(weight)) +
        elements_within(scales, held_scales) * element_size(DType::float32);
    total.links[kSource][from / layout.ranks_per_host] += layers * bytes;
    total.links[kTarget][ranks.begin / layout.ranks_per_host] += layers * bytes;
  }
}

SyncTraffic count_traffic(const std::vector<ModelWeight>& model, const SyncLayout& layout) {
  SyncTraffic total;
  total.received.resize(layout.ranks[kTarget]);
  for (const detail::Side side : {kSource, kTarget}) {
    total.links[side].resize((layout.ranks[side] - 1) / layout.ranks_per_host + 1);
  }
  for (const ModelWeight& weight : model) {
    const std::int64_t layers = std::max<std::int64_t>(weight.layers.size(), 1);
    const std::int64_t bytes = layout.bytes_of(weight, detail::bounds_of_shape(weight.shape));
    total.largest_tensor_bytes = std::max(total.largest_tensor_bytes, bytes);
    for (std::int64_t expert = 0; expert < std::max<std::int64_t>(weight.experts, 1); ++expert) {
      total.parameters += layers * weight.shape.product();
      total.tensors += layers * (layout.has_scales(weight) ? 2 : 1);
      total.model_bytes += layers * bytes;
      const Range senders = layout.ranks_with(weight, expert, kSource);
      const Range receivers = layout.ranks_with(weight, expert, kTarget);
      for (std::int64_t first = receivers.begin, end = 0; first < receivers.end; first = end) {
        end = std::min((first / layout.ranks_per_host + 1) * layout.ranks_per_host, receivers.end);
        count_host(layout, weight, senders, {first, end}, total);
      }
    }
  }
  return total;
}

/// What one rank brings to the sync's Transfer. Its tensors have addresses, but no memory.
class PlannedRank {
 public:
  PlannedRank(const std::vector<ModelWeight>& model, const SyncLayout& layout, detail::Side side,
              int rank)
      : context(detail::detached_context(side == kSource ? rank : layout.ranks[kSource] + rank,
                                         layout.ranks[kSource] + layout.ranks[kTarget],
                                         layout.ranks_per_host)),
        side_(side) {
    std::vector<int> trainer(layout.ranks[kSource]);
    std::iota(trainer.begin(), trainer.end(), 0);
    const ProcessMesh mesh(context, {layout.ranks[kSource]}, {}, trainer);
    for (const ModelWeight& weight : model) {
      const Bounds box = layout.box_of(weight, side, rank);
      std::optional<DistAttr> attr;
      if (side == kSource && weight.experts == 0) {
        attr.emplace(mesh, weight.shape, Placements{Shard(0)});
      }
      for (std::int64_t expert = 0; expert < std::max<std::int64_t>(weight.experts, 1); ++expert) {
        const Range holders = layout.ranks_with(weight, expert, side);
        if (rank < holders.begin || rank >= holders.end) continue;
        for (std::int64_t k = 0; k < std::max<std::int64_t>(weight.layers.size(), 1); ++k) {
          const std::string name = weight.full_name(weight.layers.begin + k, expert);
          add(name, detail::bounds_of_shape(weight.shape), box, layout.dtype_of(weight), attr);
          if (!layout.has_scales(weight) || is_empty(box)) continue;
          add(name + "_scale_inv", scales_of(detail::bounds_of_shape(weight.shape)), scales_of(box),
              DType::float32, std::nullopt);
        }
      }
    }
  }

  std::string manifest() {
    return detail::write_manifest("plan", context, {&sides_[kSource], &sides_[kTarget]}, held);
  }

  Context context;
  std::array<std::vector<const detail::TransferEntry*>, 2> held;

 private:
  void add(const std::string& name, const Bounds& all, const Bounds& box, DType dtype,
           const std::optional<DistAttr>& attr) {
    Block block{{}, name, {}, {}};
    Dims extent;
    for (std::size_t d = 0; d < box.size(); ++d) {
      block.shape.push_back(all[d].end);
      block.offset.push_back(box[d].begin);
      extent.push_back(box[d].size());
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    block.local = from_blob(reinterpret_cast<void*>(address_), dtype, extent);
    address_ += (block.local.nbytes() / 64 + 1) * 64;
    attr ? sides_[side_].add(name, *attr, block.local) : sides_[side_].add(std::move(block));
  }

  detail::Side side_;
  std::array<TransferSide, 2> sides_;
  std::uintptr_t address_ = 4096;
};

struct PlanningCost {
  double seconds = 0;
  std::int64_t memory_bytes = 0;
  std::int64_t manifest_bytes = 0;
  std::int64_t bytes_received = 0;
};

std::int64_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

/// Runs the planner of one of the engine's ranks, up to where it would send its requests.
PlanningCost measure_planning(const std::vector<ModelWeight>& model, const SyncLayout& layout,
                              int engine_rank) {
  PlanningCost cost;
  PlannedRank own(model, layout, kTarget, engine_rank);
  const std::int64_t heap_before = heap_bytes();
  std::vector<std::string> manifests;
  for (const detail::Side side : {kSource, kTarget}) {
    for (int rank = 0; rank < layout.ranks[side]; ++rank) {
      manifests.push_back(PlannedRank(model, layout, side, rank).manifest());
      cost.manifest_bytes += std::ssize(manifests.back());
    }
  }

  const std::clock_t start = std::clock();
  const int rank = own.context.rank();
  manifests[rank] = own.manifest();
  const detail::Catalog catalog("plan", own.context, std::move(manifests));
  const std::vector<const detail::TransferEntry*>& targets = own.held[kTarget];
  const detail::Assignment assignment =
      make_assignment("plan", catalog, own.context.state().hosts, rank, true, false, targets);
  std::array<std::vector<DenseTensor>, 2> locals;
  for (const detail::TransferEntry* target : targets) locals[kTarget].push_back(target->local);
  const std::shared_ptr<void> bound = bind_own_part(own.context, assignment, targets, locals);
  cost.seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  cost.memory_bytes = heap_bytes() - heap_before;

  for (const detail::Assignment::Fetch& fetch : assignment.fetches) {
    const auto& [entry, bounds] = assignment.slots[fetch.slot];
    cost.bytes_received += elements_in(bounds) * element_size(targets[entry]->local.dtype());
  }
  return cost;
}

std::string with_decimals(double value, int decimals) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*f", decimals, value);
  return text.data();
}

}  // namespace

int plan_model(const PlanOptions& options) {
  const SyncLayout layout(options);
  const std::vector<ModelWeight> model = read_model(*options.model);
  const SyncTraffic traffic = count_traffic(model, layout);
  const std::vector<std::int64_t>& received = traffic.received;
  const auto busiest = static_cast<int>(std::ranges::max_element(received) - received.begin());
  const PlanningCost cost = measure_planning(model, layout, busiest);

  const std::int64_t host_sends = std::ranges::max(traffic.links[kSource]);
  const std::vector<std::int64_t>& by_host = traffic.links[kTarget];
  const std::int64_t host_receives = std::ranges::max(by_host);
  const std::int64_t link = std::max(host_sends, host_receives);
  const std::int64_t moved = std::reduce(received.begin(), received.end());
  const std::int64_t between_hosts = std::reduce(by_host.begin(), by_host.end());
  // At its best, a pipelined broadcast takes the model over each host's link once.
  const std::int64_t all = traffic.model_bytes;
  if (options.json) {
    using Object = boost::json::object;
    std::cout << boost::json::serialize(
                     Object{{"is_calculation", true},
                            {"parameters", traffic.parameters},
                            {"tensors", traffic.tensors},
                            {"model_bytes", all},
                            {"stridemesh", Object{{"busiest_link_bytes", link},
                                                  {"trainer_host_bytes", host_sends},
                                                  {"engine_host_bytes", host_receives},
                                                  {"engine_rank_bytes", received[busiest]},
                                                  {"bytes_moved", moved},
                                                  {"bytes_between_hosts", between_hosts}}},
                            {"gather_and_broadcast",
                             Object{{"busiest_link_bytes", all},
                                    {"engine_rank_bytes", all},
                                    {"gathered_bytes", traffic.largest_tensor_bytes}}},
                            {"planning", Object{{"engine_rank", busiest},
                                                {"seconds", cost.seconds},
                                                {"memory_bytes", cost.memory_bytes},
                                                {"manifest_bytes", cost.manifest_bytes},
                                                {"bytes_received", cost.bytes_received}}}})
              << '\n';
    return kSuccess;
  }
  const std::string all_text = format_bytes(all);
  std::cout
      << "This is a calculation: no data has moved.\n\n"
      << format_table(
             {{"model", concat(with_decimals(static_cast<double>(traffic.parameters) / 1e9, 1),
                               " billion parameters in ", traffic.tensors, " tensors, ", all_text)},
              {"trainer", concat(layout.ranks[kSource], " ranks, fully sharded")},
              {"engine", concat(layout.ranks[kTarget], " ranks, tensor parallel over ", layout.tp)},
              {"hosts", concat(layout.ranks_per_host, " ranks and one link each")}})
      << '\n'
      << format_table(
             {{"", "stridemesh", "gather and broadcast"},
              {"busiest link", format_bytes(link), all_text},
              {"most out of a trainer host", format_bytes(host_sends), all_text},
              {"most into an engine host", format_bytes(host_receives), all_text},
              {"most into an engine rank", format_bytes(received[busiest]), all_text},
              {"largest gathered tensor", "none", format_bytes(traffic.largest_tensor_bytes)}})
      << "\nThe planner of engine rank " << busiest << ", run here without its messages:\n"
      << format_table({{"planning time", with_decimals(cost.seconds, 2) + " s of CPU"},
                       {"planner's memory", format_bytes(cost.memory_bytes)},
                       {"manifests of all ranks", format_bytes(cost.manifest_bytes)}});
  return kSuccess;
}

}  // namespace stridemesh::command
