#pragma once

// The flows of a stage through one ring. See Note [Direct copies] in direct.h.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <stridemesh/dist/execute/stage.h>
#include <stridemesh/dist/transport/shared_host.h>

namespace stridemesh::detail {

/// How many of the next `left` elements to copy before the rings get their next turn.
std::int64_t turn_size(const Place& to, const Place& from, std::int64_t left, bool is_in_haste);

class Lane {
 public:
  Lane(SharedHost& host, std::span<const Flow> flows);

  int rank() const { return peer_->rank; }
  std::int64_t bytes() const { return bytes_; }
  void rewind() { at_ = position_ = 0; }

 protected:
  const Flow& flow() const { return flows_[at_]; }
  bool has_ended() const { return at_ == flows_.size(); }
  /// Returns whether that ends the flow.
  bool pass(std::int64_t elements);

  SharedHost* host_;
  SharedHost::Peer* peer_;
  std::span<const Flow> flows_;
  std::int64_t bytes_ = 0;
  std::size_t at_ = 0;
  std::int64_t position_ = 0;  // In the current flow.
  bool has_header_ = false;
};

class SendLane : public Lane {
 public:
  using Lane::Lane;

  /// This rank has nothing to do in the stage but to send `bytes` in all.
  void set_only_work(std::int64_t bytes) { only_work_ = bytes; }

  /// Returns whether it got on.
  bool advance();
  bool is_done() const { return has_ended() && (!gives_addresses_ || peer_->out.is_drained()); }

 private:
  const void* address_of(const Flow& flow) const;
  void write(std::byte* ring, Range range) const;

  std::int64_t only_work_ = 0;
  bool gives_addresses_ = false;
};

class ReceiveLane : public Lane {
 public:
  using Lane::Lane;

  /// Copies some flows into their boxes. Returns whether it got on.
  bool advance(std::string_view op, bool streams);
  bool is_done() const { return has_ended(); }

  // A fold takes these steps itself.
  /// How many elements of the current flow can be read now. If any, release() must follow.
  std::int64_t acquire(std::string_view op);
  Place values() const;
  void release(std::int64_t elements);
  bool publish() { return SharedHost::publish(*peer_, peer_->in); }

 private:
  bool read_header(std::string_view op);
  std::int64_t fetch(std::int64_t most, bool streams) const;

  const void* address_ = nullptr;
};

}  // namespace stridemesh::detail
