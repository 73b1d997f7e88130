// See Note [Direct copies] in direct.h.

#include <algorithm>

#include <boost/container/static_vector.hpp>
#include <sys/uio.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/lane.h>
#include <stridemesh/kernels/cpu/rows.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail {
namespace {

/// Between two turns of the rings. Each turn ends with a fence, and restarts the prefetchers.
constexpr std::int64_t kRowTurnBytes = 256 << 10;
/// The tiled kernels need more, to prefetch, stream and use threads.
constexpr std::int64_t kTiledTurnBytes = 32 << 20;
constexpr std::int64_t kBounceBytes = kRowTurnBytes;

/// Below these, a read across processes costs more in calls and page lookups than the ring does.
constexpr std::int64_t kShortestFetch = 256 << 10;
constexpr std::int64_t kShortestFetchedRow = 1 << 10;
constexpr std::int64_t kFetchTurnBytes = 1 << 20;
/// Beyond the caches, a fetch takes at least so many times as long as either end of a ring.
constexpr std::int64_t kRingsPerFetch = 2;

/// For elements that cannot go between their box and a peer as they are. It stays in cache.
const Storage& bounce_buffer() {
  thread_local const Storage buffer = Storage::allocate(kBounceBytes);
  return buffer;
}

}  // namespace

std::int64_t turn_size(const Place& to, const Place& from, std::int64_t left, bool is_in_haste) {
  const std::int64_t size = element_size(to.dtype());
  const bool is_short = is_in_haste && copies_rows(to, from) && cpu::threads_for(left * size) == 1;
  const std::int64_t most = (is_short ? kRowTurnBytes : kTiledTurnBytes) / size;
  return left <= most ? left : to.box()->whole_steps(most);
}

Lane::Lane(SharedHost& host, std::span<const Flow> flows)
    : host_(&host), peer_(host.peer(flows.front().peer)), flows_(flows) {
  for (const Flow& flow : flows) bytes_ += flow.bytes();
}

bool Lane::pass(std::int64_t elements) {
  position_ += elements;
  if (position_ < flow().box.size()) return false;
  ++at_;
  position_ = 0;
  has_header_ = false;
  return true;
}

const void* SendLane::address_of(const Flow& flow) const {
  if (host_->has_threads()) return &flow.box;
  // Partial values go through the ring, from which they are folded.
  const bool may_fetch = flow.bytes() >= kShortestFetch && flow.box.is_contiguous() &&
                         flow.box.dtype() == flow.wire && flows_.front().fold < 0 &&
                         peer_->to->can_fetch;
  if (!may_fetch) return nullptr;
  const std::int64_t peers_work = peer_->state->bytes_to_receive.load(std::memory_order_relaxed);
  const bool helps = only_work_ > 0 && only_work_ <= kRingsPerFetch * peers_work;
  return helps ? nullptr : flow.box.data();
}

bool SendLane::advance() {
  RingEnd& ring = peer_->out;
  for (std::int64_t written = 0; written < kRowTurnBytes && !has_ended();) {
    const std::span room = ring.next();
    if (room.empty()) break;
    const Flow& own = flow();
    if (!has_header_) {
      const void* const address = address_of(own);
      *reinterpret_cast<RingHeader*>(room.data()) = {own.bytes(), address};
      ring.advance(sizeof(RingHeader));
      has_header_ = true;
      gives_addresses_ = gives_addresses_ || address != nullptr;
      if (address != nullptr) pass(own.box.size());
      continue;
    }
    const std::int64_t size = element_size(own.wire);
    const std::int64_t count =
        std::min(own.box.size() - position_,
                 std::min({std::ssize(room), kRowTurnBytes, ring.capacity() / 2}) / size);
    write(room.data(), {position_, position_ + count});
    ring.advance(count * size);
    written += count * size;
    pass(count);
  }
  return SharedHost::publish(*peer_, ring);
}

void SendLane::write(std::byte* ring, Range range) const {
  const Flow& own = flow();
  const Storage& segment = host_->segment();
  const Place in_ring(segment, ring - segment.data(), own.wire, range.begin);
  const std::int64_t bytes = range.size() * element_size(own.wire);
  // A long stream would flush the caches anyway. But on a crowded host the reader is often next on
  // this core.
  const bool is_long = bytes_ >= cpu::thresholds().stream / 4;
  const bool streams = is_long ? !host_->is_crowded() : peer_->is_far();
  if (!streams || own.bytes() < cpu::kShortestStreamedToPeer)
    return copy_range(in_ring, own.box, range);
  const bool fills_lines = own.box.is_contiguous() || own.box.row_bytes() % cpu::kCacheLine == 0;
  if (fills_lines && copies_rows(in_ring, own.box)) {
    copy_range(in_ring, own.box, range, true);
    return cpu::end_streaming();
  }
  copy_range(Place(bounce_buffer(), 0, own.wire, range.begin), own.box, range);
  cpu::copy_to_peer(ring, bounce_buffer().data(), bytes);
}

bool ReceiveLane::read_header(std::string_view op) {
  const std::span next = peer_->in.next();
  if (next.empty()) return false;
  const auto& header = *reinterpret_cast<const RingHeader*>(next.data());
  if (header.bytes != flow().bytes()) {
    fail<CommError>(op, "rank ", rank(), " sent ", header.bytes, " bytes, where ", flow().bytes(),
                    " were expected");
  }
  address_ = header.address;
  if (address_ == nullptr) peer_->in.advance(sizeof header);
  return has_header_ = true;
}

std::int64_t ReceiveLane::acquire(std::string_view op) {
  if (has_ended() || (!has_header_ && !read_header(op))) return 0;
  const std::int64_t left = flow().box.size() - position_;
  if (address_ == nullptr) {
    return std::min(left, std::ssize(peer_->in.next()) / element_size(flow().wire));
  }
  peer_->from->is_fetching = true;
  if (peer_->state->has_withdrawn) {
    release(0);
    return 0;
  }
  if (host_->has_threads() && !values().box()->has_sizes_of(flow().box)) {
    release(0);
    fail<CommError>(op, "rank ", rank(), " sent elements of another shape than was expected");
  }
  return left;
}

Place ReceiveLane::values() const {
  if (address_ != nullptr) return *static_cast<const Box*>(address_);
  const Storage& segment = host_->segment();
  return {segment, peer_->in.next().data() - segment.data(), flow().wire, position_};
}

void ReceiveLane::release(std::int64_t elements) {
  if (address_ == nullptr) {
    peer_->in.advance(elements * element_size(flow().wire));
    pass(elements);
    return;
  }
  peer_->from->is_fetching = false;
  if (pass(elements)) peer_->in.advance(sizeof(RingHeader));
}

bool ReceiveLane::advance(std::string_view op, bool streams) {
  bool moved = false;
  for (std::int64_t read = 0; read < kRowTurnBytes;) {
    std::int64_t count = acquire(op);
    if (count == 0) break;
    const Flow& own = flow();
    if (address_ != nullptr && !host_->has_threads()) {
      count = fetch(count, streams);
    } else {
      // In the ring, all but a flow's last chunk must fill their lines.
      count = address_ != nullptr ? turn_size(own.box, values(), count, false)
                                  : std::min(count, kBounceBytes / element_size(own.wire));
      copy_range(own.box, values(), {position_, position_ + count}, streams);
    }
    release(count);
    if (count == 0) break;
    read += count * element_size(own.wire);
    moved = true;
  }
  return publish() || moved;
}

// Returns 0 if the peer has gone, which the wait then reports.
std::int64_t ReceiveLane::fetch(std::int64_t most, bool streams) const {
  const Flow& own = flow();
  const std::int64_t size = element_size(own.wire);
  const Place bounced(bounce_buffer(), 0, own.wire, position_);
  const bool lands = own.box.dtype() == own.wire && own.box.row_bytes() >= kShortestFetchedRow;
  Range range{position_,
              position_ + std::min(most, (lands ? kFetchTurnBytes : kBounceBytes) / size)};

  boost::container::static_vector<iovec, kFetchTurnBytes / kShortestFetchedRow> rows;
  if (lands) {
    const std::int64_t row = own.box.row_bytes() / size;
    std::int64_t at = range.begin;
    while (at < range.end && rows.size() < rows.capacity()) {
      const std::int64_t end = std::min(at - at % row + row, range.end);
      rows.push_back({own.box.data(at), static_cast<std::size_t>((end - at) * size)});
      at = end;
    }
    range.end = at;
  } else {
    rows.push_back({bounced.data(position_), static_cast<std::size_t>(range.size() * size)});
  }
  const iovec remote{
      const_cast<std::byte*>(static_cast<const std::byte*>(address_)) + position_ * size,
      static_cast<std::size_t>(range.size() * size)};
  const ssize_t bytes =
      process_vm_readv(peer_->state->pid, rows.data(), rows.size(), &remote, 1, 0);
  if (peer_->state->has_withdrawn) return 0;
  if (bytes != range.size() * size) {
    if (bytes < 0 && errno == ESRCH) return 0;
    fail<CommError>("copy", "cannot read the memory of rank ", rank(),
                    "; STRIDEMESH_DIRECT_COPIES=0 copies without that");
  }
  if (!lands) copy_range(own.box, bounced, range, streams);
  return range.size();
}

}  // namespace stridemesh::detail
