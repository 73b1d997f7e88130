#pragma once

// The messages of one direction of a socket.
//
// A message is one frame, and one system call moves many of them, straight between their buffers.
// With deltas, a long one is a frame for each chunk, and both ends keep the chunks of the last run,
// by their number in it. So a delta is right whatever has become of the tensors since.

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include <stridemesh/dist/weight_sync/socket.h>

namespace stridemesh::detail {

class MessageStream {
 public:
  /// Returns a number for is_done().
  std::uint64_t add(std::span<std::byte> message) {
    messages_.push_back({message, plain_header(message)});
    return finished_ + messages_.size();
  }
  /// From now on, messages go as deltas from those after the last such call, or as they are. Both
  /// ends call it between the same two messages, while they are idle.
  void use_deltas(bool is_on) { next_chunk_ = is_on ? 0 : kNoChunk; }
  bool is_done(std::uint64_t number) const { return number <= finished_; }
  bool is_idle() const { return messages_.empty(); }
  /// Over the socket, so far.
  std::int64_t bytes_moved() const { return bytes_moved_; }

 protected:
  static constexpr std::size_t kChunkBytes = 256 << 10;
  static constexpr std::uint64_t kNoChunk = UINT64_MAX;

  struct Header {
    std::uint64_t message_bytes;
    std::uint64_t payload_bytes;  ///< Fewer than the chunk's mean a delta.
    std::uint64_t chunk;

    friend bool operator==(const Header&, const Header&) = default;
  };

  struct Message {
    std::span<std::byte> bytes;
    Header header;  ///< Of its current frame.
  };

  static Header plain_header(std::span<std::byte> message) {
    return {message.size(), message.size(), kNoChunk};
  }
  Header& header() { return messages_.front().header; }

  /// What is left of the first frames, if there are no deltas.
  std::span<iovec> plain_frames();
  /// Counts as many of `bytes` as belong to the first of those, and returns the rest.
  std::size_t count_plain(std::size_t bytes);
  bool has_plain_frame_ended() const;

  /// What is left of the first message, or the next chunk of it.
  std::span<std::byte> next_bytes(bool is_chunk) const;
  void count(std::size_t bytes);
  void finish_frame();

  std::deque<Message> messages_;
  std::uint64_t next_chunk_ = kNoChunk;
  std::vector<iovec> parts_;
  std::span<std::byte> payload_;
  std::size_t frame_position_ = 0;  // It counts the header.
  std::vector<std::vector<std::byte>> chunks_;
  std::vector<std::byte> delta_;

 private:
  std::size_t position_ = 0;  // In the first message.
  std::uint64_t finished_ = 0;
  std::int64_t bytes_moved_ = 0;
};

class SendStream : public MessageStream {
 public:
  /// Sends some bytes without waiting.
  void advance(const Socket& socket);

 private:
  void start_frame();

  bool has_frame_ = false;
  std::vector<std::byte> spare_;
};

class ReceiveStream : public MessageStream {
 public:
  /// Receives some bytes without waiting.
  void advance(const Socket& socket);

 private:
  void check_size(const Socket& socket);
  void advance_plain(const Socket& socket);
  void start_frame(const Socket& socket);
};

}  // namespace stridemesh::detail
