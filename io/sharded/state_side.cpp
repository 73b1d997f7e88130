#include <algorithm>

#include <stridemesh/dense/text.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/dist/transfer/assignment.h>
#include <stridemesh/io/format/match.h>
#include <stridemesh/io/sharded/state_side.h>

namespace stridemesh::detail {

StateSide::StateSide(FileJob& job, const StateDict& state, Side side) : side_(side) {
  std::string manifest;
  job.attempt([&] {
    const std::vector<TransferEntry>& entries = state.tensors().entries();
    const auto is_per_rank = [&](const TransferEntry& own) { return state.is_per_rank(own.name); };
    const bool renames = std::ranges::any_of(entries, is_per_rank);
    for (std::size_t i = 0; renames && i < entries.size(); ++i) {
      TransferEntry entry = entries[i];
      if (is_per_rank(entry) && entry.attr) {
        fail<ValueError>(job.op(), in_quotes(entry.name), " is sharded, so it cannot be PerRank");
      }
      if (is_per_rank(entry)) entry.name = name_on_rank(entry.name, job.rank());
      renamed_.add_entry(std::move(entry));
    }
    const TransferSide none;
    std::array<const TransferSide*, 2> sides{&none, &none};
    sides[side] = renames ? &renamed_ : &state.tensors();
    manifest = write_manifest(job.op(), job.context(), sides, held_);
  });
  job.check();
  catalog_.emplace(job.op(), job.context(), manifest);
}

const NamedTensor* StateSide::tie_of(const NamedTensor& tensor) const {
  const std::vector<Holder> all = all_holders(holders(tensor));
  const std::optional<std::string_view> name = common_tie(all, side_);
  if (!name) return nullptr;
  const NamedTensor& other = catalog_->find(*name);
  const bool is_alike =
      other.shape == tensor.shape && all_holders(holders(other)).size() == all.size();
  return is_alike && &other != &tensor ? &other : nullptr;
}

TensorPart part_of(const TransferEntry& entry) {
  const Region region = region_of(entry);
  return {region.begin(), region.end()};
}

DenseTensor values_of(const TransferEntry& entry) {
  DenseTensor values = entry.local;
  if (!values.has_storage()) return {Storage(), values.dtype(), {0}, {1}};
  while (values.ndim() < entry.shape.ndim()) values = unsqueeze(values, 0);
  return values;
}

bool is_whole(const Holder& block, const Dims& shape) {
  return std::ranges::equal(block.entry->box, shape, {}, &Range::size);
}

}  // namespace stridemesh::detail
