#include <algorithm>
#include <unordered_map>

#include <stridemesh/dense/in_flight.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/layout/layout_spec.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/catalog.h>
#include <stridemesh/dist/weight_sync/capture.h>
#include <stridemesh/dist/weight_sync/link.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kSpotAlignment = 256;

bool has_memory(const DenseTensor& x) { return x.has_storage() && x.numel() > 0; }

bool is_own(const TransferEntry& entry) {
  return !entry.attr || entry.attr->mesh().position() >= 0;
}

/// Checks the sources.
std::string manifest_of(std::string_view op, const Context& context, const TransferSide& sources) {
  const TransferSide none;
  std::array<std::vector<const TransferEntry*>, 2> held;
  return write_manifest(op, context, {&sources, &none}, held);
}

/// A snapshot is planned at addresses that no memory has.
std::byte* planned_address(std::size_t arena, std::int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>((std::uintptr_t{16 + arena} << 52) + offset);
}

TransferSide stand_ins_for(const TransferSide& sources) {
  TransferSide side;
  for (TransferEntry entry : sources.entries()) {
    entry.local = stand_in_for(entry.local);
    entry.history = nullptr;
    entry.snapshot = nullptr;
    side.add_entry(std::move(entry));
  }
  return side;
}

Listing listing_of(const Catalog& catalog) {
  Listing listing;
  for (const NamedTensor& tensor : catalog.tensors()) {
    const auto& [versions, blocks] = tensor.sides[kSource];
    listing[std::string(tensor.name)] = {
        tensor.shape, versions.empty() ? blocks.front().entry->dtype : versions.front().dtype};
  }
  return listing;
}

}  // namespace

DenseTensor stand_in_for(const DenseTensor& x) {
  if (!x.has_storage()) return DenseAccess::metadata_of(x);
  if (x.numel() == 0) return empty(x.shape(), x.dtype(), x.device());
  return from_blob(x.raw_data(), x.dtype(), x.shape(), x.strides(), x.device());
}

void point_at(const DenseTensor& stand_in, std::byte* address) {
  if (!has_memory(stand_in)) return;
  stand_in.storage().block()->data = address - stand_in.offset() * element_size(stand_in.dtype());
}

Capture::Capture(std::string_view op, const Context& context, const TransferSide& sources,
                 const QuantizeRules& rules, bool is_live, std::int64_t edition_number)
    : context_(context), is_live_(is_live) {
  Communicator& comm = context.state().comm();
  agree(comm, op, [&] {
    sources_ = stand_ins_for(sources);
    manifest_ = manifest_of(op, context, sources_);
  });
  if (!rules.empty()) quantizer_.emplace(context, sources_, rules, std::string(op));

  Edition edition{edition_number, {}, {}};
  std::string manifest;
  agree(comm, op, [&] {
    TransferSide side;
    for (const TransferEntry& entry : sources_.entries()) {
      if (is_own(entry) && !(quantizer_ && quantizer_->replaces(entry.name))) side.add_entry(entry);
    }
    std::vector<bool> is_quantized(side.entries().size());
    if (quantizer_) quantizer_->add_outputs(side, quantizer_->allocate());
    is_quantized.resize(side.entries().size(), true);
    manifest = quantizer_ ? manifest_of(op, context, side) : manifest_;
    edition.entries = side.entries();
    lay_out(edition.entries, is_quantized, manifest);
  });
  const Catalog catalog(op, context, manifest);
  if (context.rank() == 0) edition.listing = write_listing(listing_of(catalog));

  devices_ = devices_of(edition.entries);
  std::unordered_map<std::shared_ptr<const DistAttr>, std::shared_ptr<const DistAttr>> unbound;
  for (TransferEntry& entry : edition.entries) {
    published_.push_back(entry.local);
    entry.local = stand_in_for(entry.local);
    std::shared_ptr<const DistAttr>& attr = unbound[entry.attr];
    if (entry.attr && !attr) attr = std::make_shared<DistAttr>(LayoutSpec(*entry.attr).formula());
    entry.attr = attr;
  }
  edition_ = std::make_shared<const Edition>(std::move(edition));
}

// Each entry's tensor becomes its place in a snapshot. Tied ones share that.
void Capture::lay_out(std::vector<TransferEntry>& entries, const std::vector<bool>& is_quantized,
                      const std::string& manifest) {
  const std::vector<ManifestEntry> described = read_manifest(manifest)[kSource];
  std::vector<DenseTensor> sources;
  std::vector<DenseTensor> targets;
  spots_.resize(entries.size());
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (is_live_ && !is_quantized[i]) continue;
    DenseTensor& local = entries[i].local;
    if (const int tie = described[i].tied_to; tie >= 0) {
      spots_[i] = spots_[tie];
      local = entries[tie].local;
    } else if (has_memory(local)) {
      auto arena =
          std::ranges::find(arenas_, local.device(), [](const auto& a) { return a.first; });
      if (arena == arenas_.end()) arena = arenas_.emplace(arena, local.device(), 0);
      spots_[i] = Spot{static_cast<std::size_t>(arena - arenas_.begin()), arena->second};
      arena->second += ceil_div(local.nbytes(), kSpotAlignment) * kSpotAlignment;
      const DenseTensor source = local;
      local = from_blob(planned_address(spots_[i]->arena, spots_[i]->offset), source.dtype(),
                        source.shape(), std::nullopt, source.device());
      if (!is_quantized[i]) {
        sources.push_back(source);
        targets.push_back(local);
      }
    }
    if (is_quantized[i]) quantized_.push_back(local);
  }
  if (sources.empty()) return;
  copies_ = std::make_unique<Schedule>(context_.state(), sources, targets, false);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    copies_->add_copy(Schedule::Order::blocks, {Box(copies_->target(i)), Box(copies_->source(i))});
  }
  copies_->finish();
}

bool Capture::has_same_geometry(const TransferSide& sources) const {
  const auto is_same = [](const TransferEntry& a, const TransferEntry& b) {
    const bool has_same_layout =
        a.attr && b.attr ? DistAccess::layout(*a.attr) == DistAccess::layout(*b.attr)
                         : a.attr == b.attr && a.shape == b.shape && a.offset == b.offset;
    const DenseTensor& x = a.local;
    const DenseTensor& y = b.local;
    return has_same_layout && a.name == b.name && x.dtype() == y.dtype() &&
           x.device() == y.device() && x.shape() == y.shape() && has_memory(x) == has_memory(y) &&
           (x.strides() == y.strides() || !has_memory(x));
  };
  return std::ranges::equal(sources.entries(), sources_.entries(), is_same);
}

bool Capture::follow(std::string_view op, const TransferSide& sources, bool are_new) {
  for (const TransferEntry& entry : sources.entries()) {
    if (entry.snapshot) check_readable(op, *entry.snapshot);
  }
  if (are_new && !has_same_geometry(sources)) return false;
  for (std::size_t i = 0; i < sources.entries().size(); ++i) {
    std::byte* const address = sources.entries()[i].local.raw_data();
    const DenseTensor& stand_in = sources_.entries()[i].local;
    has_moved_ = has_moved_ || address != stand_in.raw_data();
    point_at(stand_in, address);
  }
  // Tensors that have moved may be tied in another way.
  has_moved_ = has_moved_ && manifest_of(op, context_, sources_) != manifest_;
  return !has_moved_;
}

std::vector<Storage> Capture::allocate() const {
  std::vector<Storage> memory;
  memory.reserve(arenas_.size());
  for (const auto& [device, bytes] : arenas_) memory.push_back(Storage::allocate(bytes, device));
  return memory;
}

void Capture::begin_fill(Offer& offer) {
  offer.edition = edition_;
  offer.addresses.reserve(published_.size());
  for (std::size_t i = 0; i < published_.size(); ++i) {
    if (const std::optional<Spot>& spot = spots_[i]) {
      point_at(published_[i], offer.memory[spot->arena].data() + spot->offset);
    }
    offer.addresses.push_back(published_[i].raw_data());
  }
  if (quantizer_) quantizer_->run(quantized_);
}

void Capture::finish_fill(std::string_view op) {
  if (copies_) copies_->run(op, nullptr);
  synchronize_all(devices_);
}

}  // namespace stridemesh::detail
