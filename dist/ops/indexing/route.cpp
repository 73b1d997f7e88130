#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/rounds.h>
#include <stridemesh/dist/ops/indexing/route.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/kernels/key_groups.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {

DenseTensor rows_in(const DenseTensor& x, Range range) {
  return narrow(x, 0, range.begin, range.size());
}

Route::Route(std::string_view op, const ProcessMesh& mesh, const Axes& group,
             const Axes& owner_axes, std::span<const std::int64_t> keys,
             const std::function<int(std::int64_t)>& owner_of)
    : op_(op), mesh_(mesh) {
  KeyGroups groups(keys);
  std::vector<List> by_owner(mesh.size());
  for (std::int64_t i = 0; i < std::ssize(groups.distinct); ++i) {
    by_owner[owner_of(groups.distinct[i])].push_back(i);
  }

  List places(groups.distinct.size(), -1);
  std::vector<Range> ranges(mesh.size());
  const int origin = mesh.position() - group.offset_at(mesh, mesh.position());
  for (int k = 0; k < group.count(mesh); ++k) {
    const int position = origin + group.offset_of(mesh, k);
    const int owner = owner_axes.offset_at(mesh, position);
    if (ranges[owner].empty()) {
      ranges[owner] = {std::ssize(outgoing), std::ssize(outgoing) + std::ssize(by_owner[owner])};
      for (const std::int64_t i : by_owner[owner]) {
        places[i] = std::ssize(outgoing);
        outgoing.push_back(groups.distinct[i]);
        last.push_back(groups.last[i]);
      }
    }
    peers.push_back({position, ranges[owner], {}});
  }
  slots = std::move(groups.slots);
  for (std::int64_t& slot : slots) slot = slot < 0 ? slot : places[slot];

  if (mesh.context().state().no_communication_depth > 0) check_stays_home();
  exchange_counts();
  incoming = forward(outgoing);
}

void Route::check_stays_home() const {
  const auto check = [&] {
    for (const Peer& peer : peers) {
      if (peer.position == mesh_.position() || peer.sent.empty()) continue;
      fail<ValueError>(op_, "this would send ", peer.sent.size(), " indices from rank ",
                       mesh_.context().rank(), " to rank ", mesh_.ranks()[peer.position],
                       " inside no_communication()");
    }
  };
  agree(mesh_.context().state().comm(), op_, check, mesh_.ranks());
}

void Route::swap_lists(const std::vector<List>& mine, std::vector<List>& theirs) const {
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (std::size_t k = 0; k < peers.size(); ++k) {
    if (peers[k].position == mesh_.position()) {
      theirs[k] = mine[k];
      continue;
    }
    const int rank = mesh_.ranks()[peers[k].position];
    const auto out = std::as_bytes(std::span(mine[k]));
    const auto in = std::as_writable_bytes(std::span(theirs[k]));
    if (!out.empty()) sends.push_back({rank, out.data(), out.size()});
    if (!in.empty()) receives.push_back({rank, in.data(), in.size()});
  }
  if (sends.empty() && receives.empty()) return;
  mesh_.context().state().comm().start_exchange(op_, Device::cpu(), sends, receives)->wait();
}

std::vector<Route::List> Route::swap_metadata(const std::vector<List>& mine) const {
  std::vector<List> lengths;
  lengths.reserve(mine.size());
  for (const List& list : mine) lengths.push_back({std::ssize(list)});
  std::vector<List> theirs(peers.size(), List(1));
  swap_lists(lengths, theirs);
  for (List& list : theirs) list = List(list.front());
  swap_lists(mine, theirs);
  return theirs;
}

void Route::exchange_counts() {
  std::vector<List> mine;
  mine.reserve(peers.size());
  for (const Peer& peer : peers) mine.push_back({peer.sent.size()});
  std::vector<List> theirs(peers.size(), List(1));
  swap_lists(mine, theirs);
  std::int64_t total = 0;
  for (std::size_t k = 0; k < peers.size(); ++k) {
    peers[k].received = {total, total + theirs[k].front()};
    total = peers[k].received.end;
  }
}

Route::List Route::forward(const List& of_outgoing) const {
  List result(peers.back().received.end);
  exchange_lists(of_outgoing, &Peer::sent, result, &Peer::received);
  return result;
}

Route::List Route::backward(const List& of_incoming) const {
  List result(outgoing.size());
  exchange_lists(of_incoming, &Peer::received, result, &Peer::sent);
  return result;
}

void Route::exchange_lists(const List& from, Range Peer::*sent, List& to,
                           Range Peer::*received) const {
  const auto part = [](const List& list, Range range) {
    if (range.empty()) return DenseTensor();
    return from_blob(const_cast<std::int64_t*>(&list[range.begin]), DType::int64, {range.size()});
  };
  std::vector<DenseTensor> sends;
  std::vector<DenseTensor> receives;
  for (const Peer& peer : peers) {
    sends.push_back(part(from, peer.*sent));
    receives.push_back(part(to, peer.*received));
  }
  exchange(sends, receives);
}

void Route::exchange(const std::vector<DenseTensor>& sent,
                     const std::vector<DenseTensor>& received) const {
  const Wire wire = mesh_.context().state().wire();
  std::vector<Send> sends;
  std::vector<Receive> receives;
  Device device;
  for (std::size_t k = 0; k < peers.size(); ++k) {
    const DenseTensor& out = sent[k];
    const DenseTensor& in = received[k];
    if (peers[k].position == mesh_.position()) {
      copy_disjoint(in, out);
      continue;
    }
    const int rank = mesh_.ranks()[peers[k].position];
    if (out.numel() > 0) {
      sends.push_back({rank, out.raw_data(), static_cast<std::size_t>(out.nbytes())});
      wire.count_sent(rank, out.nbytes());
      device = out.device();
    }
    if (in.numel() > 0) {
      receives.push_back({rank, in.raw_data(), static_cast<std::size_t>(in.nbytes())});
      wire.stats.bytes_received += in.nbytes();
      device = in.device();
    }
  }
  if (sends.empty() && receives.empty()) return;
  wire.comm.start_exchange(op_, device, sends, receives)->wait();
}

}  // namespace stridemesh::detail
