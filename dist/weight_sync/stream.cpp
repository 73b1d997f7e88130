#include <algorithm>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/weight_sync/delta.h>
#include <stridemesh/dist/weight_sync/stream.h>

namespace stridemesh::detail {
namespace {

/// Shorter messages are mostly the ranks' own checks, which differ each time.
constexpr std::size_t kShortestWithDelta = 1 << 10;

/// One call seldom moves more, and listing buffers takes time too.
constexpr std::size_t kMostGatheredBytes = 2 << 20;
constexpr std::size_t kMostGatheredParts = 256;

/// Lists what is left of `bytes` once `skipped` are passed, and takes those it has from `skipped`.
void add_part(std::vector<iovec>& parts, std::span<std::byte> bytes, std::size_t& skipped) {
  const std::size_t passed = std::min(skipped, bytes.size());
  skipped -= passed;
  if (passed < bytes.size()) parts.push_back({bytes.data() + passed, bytes.size() - passed});
}

}  // namespace

std::span<iovec> MessageStream::plain_frames() {
  parts_.clear();
  std::size_t skipped = frame_position_;
  std::size_t bytes = 0;
  for (Message& message : messages_) {
    if (bytes >= frame_position_ + kMostGatheredBytes || parts_.size() >= kMostGatheredParts) break;
    add_part(parts_, std::as_writable_bytes(std::span(&message.header, 1)), skipped);
    add_part(parts_, message.bytes, skipped);
    bytes += message.bytes.size();
  }
  return parts_;
}

std::size_t MessageStream::count_plain(std::size_t bytes) {
  const std::size_t own =
      std::min(bytes, sizeof(Header) + messages_.front().bytes.size() - frame_position_);
  count(own);
  return bytes - own;
}

bool MessageStream::has_plain_frame_ended() const {
  return frame_position_ == sizeof(Header) + messages_.front().bytes.size();
}

std::span<std::byte> MessageStream::next_bytes(bool is_chunk) const {
  const std::span rest = messages_.front().bytes.subspan(position_);
  return is_chunk ? rest.first(std::min(rest.size(), kChunkBytes)) : rest;
}

void MessageStream::count(std::size_t bytes) {
  frame_position_ += bytes;
  bytes_moved_ += static_cast<std::int64_t>(bytes);
}

void MessageStream::finish_frame() {
  frame_position_ = 0;
  position_ += next_bytes(header().chunk != kNoChunk).size();
  if (position_ < messages_.front().bytes.size()) return;
  position_ = 0;
  messages_.pop_front();
  ++finished_;
}

void SendStream::start_frame() {
  const std::size_t size = messages_.front().bytes.size();
  const bool is_chunk = size >= kShortestWithDelta;
  payload_ = next_bytes(is_chunk);
  if (is_chunk) {
    if (next_chunk_ == chunks_.size()) chunks_.emplace_back();
    // The message is read once, so both ends keep the same bytes even if it is being overwritten.
    spare_.assign(payload_.begin(), payload_.end());
    std::vector<std::byte>& kept = chunks_[next_chunk_];
    const bool pays = kept.size() == spare_.size() && encode_delta(kept, spare_, delta_);
    kept.assign(spare_.begin(), spare_.end());
    payload_ = pays ? delta_ : kept;
  }
  header() = {size, payload_.size(), is_chunk ? next_chunk_++ : kNoChunk};
  has_frame_ = true;
}

void SendStream::advance(const Socket& socket) {
  if (next_chunk_ == kNoChunk) {
    for (std::size_t sent = socket.send_some(plain_frames()); sent > 0;) {
      sent = count_plain(sent);
      if (has_plain_frame_ended()) finish_frame();
    }
    return;
  }
  if (!has_frame_) start_frame();
  parts_.clear();
  std::size_t skipped = frame_position_;
  add_part(parts_, std::as_writable_bytes(std::span(&header(), 1)), skipped);
  add_part(parts_, payload_, skipped);
  count(socket.send_some(parts_));
  if (frame_position_ < sizeof(Header) + payload_.size()) return;
  has_frame_ = false;
  finish_frame();
}

void ReceiveStream::check_size(const Socket& socket) {
  const std::size_t expected = messages_.front().bytes.size();
  if (header().message_bytes == expected) return;
  fail<CommError>(kWeightSync, socket.peer, " sent ", header().message_bytes, " bytes, where ",
                  expected, " were expected");
}

// A header is checked after the bytes behind it have landed, but those stay within the buffers.
void ReceiveStream::advance_plain(const Socket& socket) {
  for (std::size_t received = socket.receive_some(plain_frames()); received > 0;) {
    received = count_plain(received);
    if (frame_position_ < sizeof(Header)) return;
    check_size(socket);
    if (header() != plain_header(messages_.front().bytes)) {
      fail<CommError>(kWeightSync, socket.peer, " sent a damaged frame");
    }
    if (has_plain_frame_ended()) finish_frame();
  }
}

void ReceiveStream::start_frame(const Socket& socket) {
  check_size(socket);
  const auto [message_bytes, payload_bytes, chunk] = header();
  payload_ = next_bytes(chunk != kNoChunk);
  const bool is_plain = payload_bytes == payload_.size();
  const bool is_delta = payload_bytes > 0 && payload_bytes < payload_.size() &&
                        chunk < chunks_.size() && chunks_[chunk].size() == payload_.size();
  if (!is_delta && !(is_plain && (chunk == kNoChunk || chunk <= chunks_.size()))) {
    fail<CommError>(kWeightSync, socket.peer, " sent a damaged frame");
  }
  if (chunk == kNoChunk) return;
  if (chunk == chunks_.size()) chunks_.emplace_back();
  std::vector<std::byte>& buffer = is_plain ? chunks_[chunk] : delta_;
  buffer.resize(payload_bytes);
  payload_ = buffer;
}

void ReceiveStream::advance(const Socket& socket) {
  if (next_chunk_ == kNoChunk) return advance_plain(socket);
  if (frame_position_ < sizeof(Header)) {
    const std::span bytes = std::as_writable_bytes(std::span(&header(), 1));
    count(socket.receive_some(bytes.subspan(frame_position_)));
    if (frame_position_ < sizeof(Header)) return;
    start_frame(socket);
  }
  count(socket.receive_some(payload_.subspan(frame_position_ - sizeof(Header))));
  if (frame_position_ < sizeof(Header) + payload_.size()) return;
  if (header().chunk != kNoChunk) {
    std::vector<std::byte>& kept = chunks_[header().chunk];
    if (payload_.size() < kept.size()) apply_delta(payload_, kept);
    std::ranges::copy(kept, next_bytes(true).begin());
  }
  finish_frame();
}

}  // namespace stridemesh::detail
