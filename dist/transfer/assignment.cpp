// See Note [Planning a transfer] in assignment.h.

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>

#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/assignment.h>
#include <stridemesh/dist/transfer/record.h>
#include <stridemesh/dist/transfer/scales.h>

namespace stridemesh::detail {
namespace {

constexpr int kNone = Assignment::kNone;

std::int64_t size_of(const Region& region) {
  std::int64_t size = 1;
  for (const IndexSet& set : region) size *= set.size();
  return size;
}

std::vector<NamedCopy> named_copies(const Catalog& catalog) {
  const auto dtypes_of = [](const NamedTensor::Holders& side) {
    boost::container::small_vector<std::optional<DType>, 2> dtypes;
    const auto add = [&](DType dtype) {
      if (std::ranges::count(dtypes, std::optional(dtype)) == 0) dtypes.emplace_back(dtype);
    };
    for (const Version& version : side.versions) add(version.dtype);
    for (const Holder& block : side.blocks) add(block.entry->dtype);
    if (dtypes.empty()) dtypes.emplace_back();
    return dtypes;
  };
  std::vector<NamedCopy> copies;
  copies.reserve(catalog.tensors().size());
  for (const NamedTensor& tensor : catalog.tensors()) {
    for (const std::optional<DType> source : dtypes_of(tensor.sides[kSource])) {
      for (const std::optional<DType> target : dtypes_of(tensor.sides[kTarget])) {
        copies.push_back({tensor.name, tensor.shape.product(), source, target});
      }
    }
  }
  return copies;
}

/// The source blocks of one name, nearest first, each box once.
class BlockSources {
 public:
  struct Source {
    Holder block;
    int rank;
    std::pair<int, int> remoteness;
  };

  explicit BlockSources(std::vector<Source> sources)
      : sources_(distinct(std::move(sources))), index_(boxes_of(sources_)) {}

  /// Calls `visit(source, box)` for disjoint boxes that cover as much of `wanted` as can be.
  template <class Visit>
  void cover(const Bounds& wanted, const Visit& visit) const {
    for (const std::size_t number : index_.meeting(wanted)) {
      std::vector<Bounds> boxes{intersection(wanted, sources_[number].block.entry->box)};
      for (const std::size_t nearer : index_.meeting(boxes.front())) {
        if (nearer < number) boxes = without(boxes, sources_[nearer].block.entry->box);
      }
      for (const Bounds& box : boxes) visit(sources_[number], box);
    }
  }

 private:
  static std::vector<Source> distinct(std::vector<Source> sources) {
    std::ranges::stable_sort(sources, {}, &Source::remoteness);
    std::set<std::vector<std::int64_t>> seen;
    std::erase_if(sources, [&](const Source& source) {
      std::vector<std::int64_t> key;
      for (const Range& range : source.block.entry->box)
        key.insert(key.end(), {range.begin, range.end});
      return source.block.entry->is_empty || !seen.insert(std::move(key)).second;
    });
    return sources;
  }

  static std::vector<const Bounds*> boxes_of(const std::vector<Source>& sources) {
    std::vector<const Bounds*> boxes;
    boxes.reserve(sources.size());
    for (const Source& source : sources) boxes.push_back(&source.block.entry->box);
    return boxes;
  }

  std::vector<Source> sources_;
  BoundsIndex index_;
};

class Assigner {
 public:
  Assigner(std::string_view op, const Catalog& catalog, const Hosts& hosts, int rank, bool strict,
           bool checksums, const std::vector<const TransferEntry*>& targets)
      : op_(op), catalog_(catalog), hosts_(hosts), rank_(rank), strict_(strict), targets_(targets) {
    result_.has_checksums = checksums;
    result_.is_read.resize(catalog.own_entries(kSource).size());
  }

  Assignment finish() && {
    std::vector<std::string_view> missing;
    for (const NamedTensor& tensor : catalog_.tensors()) {
      ++turn_;
      if (tensor.sides[kTarget].empty()) {
        result_.unread.emplace_back(tensor.name);
      } else if (tensor.sides[kSource].empty()) {
        missing.push_back(tensor.name);
        count_as_unwritten(tensor);
      } else {
        assign_name(tensor, origin_of(tensor));
      }
    }
    std::ranges::sort(result_.unread);
    if (strict_ && !missing.empty()) {
      std::ranges::sort(missing);
      fail<ValueError>(op_, "no rank has a source for ", abbreviate(missing),
                       "; strict=False copies the rest");
    }
    sort_slots();
    return std::move(result_);
  }

 private:
  void count_as_unwritten(const NamedTensor& tensor) {
    std::int64_t& count = result_.unwritten[std::string(tensor.name)];
    for (const Holder& holder : all_holders(tensor.sides[kTarget])) {
      if (holder.group->is_own && !holder.entry->is_empty) {
        count += targets_[holder.index]->local.numel();
      }
    }
  }

  /// The first name whose sources are the same memory as those of `tensor`.
  const NamedTensor& origin_of(const NamedTensor& tensor) const {
    const std::vector<Holder> holders = all_holders(tensor.sides[kSource]);
    const std::optional<std::string_view> name = common_tie(holders, kSource);
    if (!name) return tensor;
    const NamedTensor& first = catalog_.find(*name);
    return all_holders(first.sides[kSource]).size() == holders.size() ? first : tensor;
  }

  /// Whether a later target that is tied to these is sure to be written in full.
  bool is_overwritten(std::span<const Holder> holders) const {
    const std::optional<std::string_view> name = common_tie(holders, kTarget);
    if (!name) return false;
    const NamedTensor::Holders& sources = catalog_.find(*name).sides[kSource];
    return strict_ || !sources.versions.empty();
  }

  void assign_name(const NamedTensor& tensor, const NamedTensor& origin) {
    const NamedTensor::Holders& sources = origin.sides[kSource];
    for (const Holder& holder : all_holders(sources)) {
      if (holder.group->is_own) result_.is_read[holder.index] = true;
    }
    blocks_.reset();
    relays_.clear();
    for (const Version& target : tensor.sides[kTarget].versions) {
      if (is_overwritten({target.holders.data(), target.holders.size()})) continue;
      const int entry = target.index_on(rank_);
      if (!sources.versions.empty() && result_.has_checksums) {
        fetch_shard(origin, version_for_blocks(sources.versions), entry);
      } else if (!sources.versions.empty()) {
        add_move(origin, target, entry);
      } else if (entry != kNone) {
        fetch_from_blocks(origin, entry);
      }
    }
    const std::vector<Holder>& blocks = tensor.sides[kTarget].blocks;
    const Version* const version = blocks.empty() || sources.versions.empty()
                                       ? nullptr
                                       : &version_for_blocks(sources.versions);
    for (const Holder& block : blocks) {
      if (!block.group->is_own || block.entry->is_empty || is_overwritten({&block, 1})) continue;
      if (version == nullptr) {
        fetch_from_blocks(origin, block.index);
      } else {
        add_fetches(origin, block.index, block.entry->box, {kNone, version});
      }
    }
  }

  /// False on all but the first rank of a Partial target's axes.
  static bool takes_values(const TransferEntry& target) {
    if (!target.attr) return true;
    const Distribution& layout = DistAccess::layout(*target.attr);
    return layout.partial.index_at(layout.mesh, layout.mesh.position()) == 0;
  }

  void fetch_shard(const NamedTensor& origin, const Version& source, int entry) {
    if (entry == kNone || catalog_.own_entries(kTarget)[entry].is_empty) return;
    add_fetches(origin, entry, bounds_of(region_of(*targets_[entry])), {kNone, &source});
  }

  bool may_cross_hosts(const Assignment::Fetch& fetch) const {
    const auto is_far = [&](int rank) { return distance_to(hosts_, rank_, rank) == 2; };
    if (hosts_.is_single()) return false;
    return fetch.version != nullptr
               ? std::ranges::any_of(fetch.version->layout->mesh.ranks(), is_far)
               : is_far(fetch.rank);
  }

  /// The blocks like `own` that this host wants, in the order in which they are relays. Null if all
  /// are this rank's.
  const BlockSources* relays_for(const NamedTensor& origin, const ManifestEntry& own) {
    const auto [known, is_new] = relays_.try_emplace({own.dtype, own.memory.device});
    if (!is_new) return known->second ? &*known->second : nullptr;
    const std::vector<int>& neighbours = hosts_.ranks_on(hosts_.host_of(rank_));
    // Names take turns.
    const std::size_t start = std::hash<std::string_view>()(origin.name) % neighbours.size();
    std::vector<BlockSources::Source> relays;
    for (const Holder& block : catalog_.find(own.name).sides[kTarget].blocks) {
      if (block.entry->dtype != own.dtype || block.entry->memory.device != own.memory.device)
        continue;
      for (int place = 0; place < std::ssize(neighbours); ++place) {
        const int rank = neighbours[(start + place) % neighbours.size()];
        if (!std::ranges::binary_search(block.group->ranks, rank)) continue;
        if (!is_overwritten({&block, 1})) relays.push_back({block, rank, {place, 0}});
        break;
      }
    }
    const auto is_own = [&](const BlockSources::Source& relay) { return relay.rank == rank_; };
    return std::ranges::all_of(relays, is_own) ? nullptr
                                               : &known->second.emplace(std::move(relays));
  }

  /// Fills the part of a target inside `bounds`, from the source that `fetch` names.
  void add_fetches(const NamedTensor& origin, int entry, const Bounds& bounds,
                   Assignment::Fetch fetch) {
    const TransferEntry& target = *targets_[entry];
    if (!takes_values(target)) {
      result_.identities.push_back(static_cast<int>(result_.slots.size()));
      return result_.slots.push_back({entry, bounds});
    }
    const auto add = [&](const Bounds& box) {
      fetch.slot = add_slot(origin, entry, box, fetch.relay_rank != kNone);
      if (fetch.slot != kNone) result_.fetches.push_back(fetch);
    };
    const BlockSources* const relays =
        !target.attr && may_cross_hosts(fetch)
            ? relays_for(origin, catalog_.own_entries(kTarget)[entry])
            : nullptr;
    if (relays == nullptr) return add(bounds);
    relays->cover(bounds, [&](const BlockSources::Source& relay, const Bounds& box) {
      fetch.relay = relay.block;
      fetch.relay_rank = relay.rank == rank_ ? kNone : relay.rank;
      add(box);
    });
  }

  /// Returns kNone if another slot gets the same values, from which this one is then copied.
  int add_slot(const NamedTensor& origin, int entry, const Bounds& bounds, bool is_relayed) {
    const auto slot = static_cast<int>(result_.slots.size());
    result_.slots.push_back({entry, bounds});
    const TransferEntry& target = *targets_[entry];
    RecordWriter key;
    key.number(reinterpret_cast<std::intptr_t>(&origin));
    key.number(reinterpret_cast<std::intptr_t>(target.attr.get()));
    key.number(is_relayed);
    key.number(target.local.dtype());
    key.number(target.local.device().type);
    for (const Range& range : bounds) key.dims({range.begin, range.end});
    const auto [first, is_new] = slots_by_values_.try_emplace(key.bytes(), slot);
    if (!is_new) result_.repeats.push_back({slot, first->second, is_relayed});
    return is_new ? slot : kNone;
  }

  void add_move(const NamedTensor& origin, const Version& target, int entry) {
    const auto [move, is_new] = moves_by_values_.try_emplace(
        {&origin, target.layout, target.dtype, target.memory.device}, kNone);
    int slot = kNone;
    if (entry != kNone && target.layout->is_present(target.layout->mesh.position())) {
      slot = static_cast<int>(result_.slots.size());
      result_.slots.push_back({entry, bounds_of(region_of(*targets_[entry]))});
    }
    if (!is_new) {
      if (slot != kNone) result_.repeats.push_back({slot, move->second});
      return;
    }
    move->second = slot;
    // The source that shares the most ranks with the target. Equals take turns.
    const std::vector<Version>& sources = origin.sides[kSource].versions;
    const auto shared_ranks = [&](const Version& source) {
      return std::ranges::count_if(source.layout->mesh.ranks(),
                                   [&](int rank) { return target.layout->mesh.contains(rank); });
    };
    const Version* best = &sources[++turn_ % sources.size()];
    for (const Version& source : sources) {
      if (&source != best && shared_ranks(source) > shared_ranks(*best)) best = &source;
    }
    result_.moves.push_back({best, &target, slot});
  }

  /// The nearest that needs no reduction. Otherwise the first, which all ranks then reduce.
  const Version& version_for_blocks(const std::vector<Version>& sources) {
    const auto remoteness = [&](const Version& source) {
      int nearest = 2;
      for (const int rank : source.layout->mesh.ranks()) {
        nearest = std::min(nearest, distance_to(hosts_, rank_, rank));
      }
      const std::size_t turn = (&source - sources.data() + rank_) % sources.size();
      return std::tuple(source.layout->is_pending(), nearest, turn);
    };
    const Version& best = *std::ranges::min_element(sources, {}, remoteness);
    if (!best.layout->is_pending()) return best;
    const Version& first = sources.front();
    if (reduced_.insert(&first).second) {
      const bool is_present = first.layout->is_present(first.layout->mesh.position());
      result_.moves.push_back(
          {&first, nullptr, is_present ? static_cast<int>(result_.slots.size()) : kNone});
      if (is_present) result_.slots.push_back({kNone, {}});
    }
    return first;
  }

  const BlockSources& block_sources(const NamedTensor& origin) {
    if (blocks_) return *blocks_;
    std::vector<BlockSources::Source> sources;
    for (const Holder& block : origin.sides[kSource].blocks) {
      // Among copies that are equally near, ranks and names start at different ones.
      const auto remoteness = [&](int rank) {
        return std::pair(
            distance_to(hosts_, rank_, rank),
            static_cast<int>((rank + hosts_.ranks() - rank_ + turn_) % hosts_.ranks()));
      };
      const int rank = *std::ranges::min_element(block.group->ranks, {}, remoteness);
      sources.push_back({block, rank, remoteness(rank)});
    }
    return blocks_.emplace(std::move(sources));
  }

  void fetch_from_blocks(const NamedTensor& origin, int entry) {
    const TransferEntry& target = *targets_[entry];
    if (!target.local.has_storage() || target.local.numel() == 0) return;
    const Bounds wanted = bounds_of(region_of(target));
    std::int64_t left = target.local.numel();
    block_sources(origin).cover(wanted, [&](const BlockSources::Source& source, const Bounds& box) {
      const std::int64_t size = size_of(region_of(target, &box));
      if (size == 0) return;
      left -= size;
      add_fetches(origin, entry, box, {kNone, nullptr, source.block, source.rank});
    });
    if (left == 0) return;
    result_.unwritten[target.name] += left;
    if (!strict_) return;
    std::vector<std::string> ranges;
    for (const Range& range : wanted) ranges.push_back(concat(range.begin, ":", range.end));
    fail<ValueError>(op_, "rank ", rank_, " wants [", join(ranges), "] of '", target.name,
                     "', but no rank holds ", left, " of those elements; strict=False leaves them");
  }

  /// Where targets overlap the later one wins, so slots must follow their entries.
  void sort_slots() {
    std::vector<int> order(result_.slots.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int slot) { return result_.slots[slot].entry; });
    std::vector<int> places(order.size());
    std::vector<Assignment::Slot> slots;
    slots.reserve(order.size());
    for (const int slot : order) {
      places[slot] = static_cast<int>(slots.size());
      slots.push_back(std::move(result_.slots[slot]));
    }
    result_.slots = std::move(slots);
    const auto renumber = [&](int& slot) { slot = slot == kNone ? kNone : places[slot]; };
    for (Assignment::LayoutMove& move : result_.moves) renumber(move.slot);
    for (Assignment::Fetch& fetch : result_.fetches) renumber(fetch.slot);
    for (int& slot : result_.identities) renumber(slot);
    for (Assignment::Repeat& repeat : result_.repeats) {
      renumber(repeat.slot);
      renumber(repeat.from_slot);
    }
  }

  std::string_view op_;
  const Catalog& catalog_;
  const Hosts& hosts_;
  int rank_;
  bool strict_;
  const std::vector<const TransferEntry*>& targets_;
  Assignment result_;

  std::size_t turn_ = 0;  // Equal on all ranks.
  // These two are of the current name.
  std::optional<BlockSources> blocks_;
  std::map<std::pair<DType, DeviceType>, std::optional<BlockSources>> relays_;
  std::unordered_map<std::string, int> slots_by_values_;
  std::map<std::tuple<const NamedTensor*, const Distribution*, DType, DeviceType>, int>
      moves_by_values_;
  std::set<const Version*> reduced_;
};

}  // namespace

Region region_of(const TransferEntry& target, const Bounds* bounds) {
  Region region;
  const int leading = target.shape.ndim() - target.local.ndim();
  for (int d = 0; d < target.shape.ndim(); ++d) {
    if (target.attr) {
      const Distribution& layout = DistAccess::layout(*target.attr);
      region.push_back(layout.held(layout.mesh.position(), d));
    } else {
      const std::int64_t size = d < leading ? 1 : target.local.shape()[d - leading];
      region.emplace_back(Range{target.offset[d], target.offset[d] + size});
    }
    if (bounds != nullptr) region.back().intersect((*bounds)[d]);
  }
  return region;
}

Assignment make_assignment(std::string_view op, const Catalog& catalog, const Hosts& hosts,
                           int rank, bool strict, bool checksums,
                           const std::vector<const TransferEntry*>& targets) {
  check_scales(op, named_copies(catalog), false);
  return Assigner(op, catalog, hosts, rank, strict, checksums, targets).finish();
}

}  // namespace stridemesh::detail
