// A rank first settles the repeats among its own items. It then sends one row for each key to
// every rank that holds that row and does not have the same items itself.

#include <exception>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/comm/control.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/indexing/indexing.h>
#include <stridemesh/dist/indexing/ragged.h>
#include <stridemesh/dist/indexing/requests.h>
#include <stridemesh/dist/indexing/route.h>
#include <stridemesh/dist/lockstep.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/rows.h>

namespace stridemesh::detail {
namespace {

/// Of a Partial table, coordinate 0 takes the values and the others the identity.
bool takes_values(const Distribution& table, int position) {
  return table.partial.index_at(table.mesh, position) == 0;
}

/// Rows with their keys into the whole table.
struct Updates {
  DenseTensor keys;
  DenseTensor rows;
  int item_dims;
};

/// One row for each outgoing key: the sum of its repeats, or the last of them.
DenseTensor settled_rows(const Route& route, std::string_view op, const Updates& own,
                         bool accumulate) {
  const std::int64_t count = std::ssize(route.outgoing);
  if (accumulate) return sum_rows(op, own.rows, own.item_dims, route.slots, count);
  DenseTensor rows = empty(joined_dims(op, {count}, own.rows.shape(), own.item_dims),
                           own.rows.dtype(), own.rows.device());
  get_rows(rows, own.rows, own.item_dims, to_list(route.last, rows.device()));
  return rows;
}

/// What all ranks have for this rank's shard. Replicas get the same rows in the same order.
Updates deliver(const Requests& requests, const Updates& own, Device device, bool accumulate) {
  const ProcessMesh& mesh = requests.mesh();
  const Route route(requests.op, mesh, requests.item_axes, requests.owner_axes, from_list(own.keys),
                    [&](std::int64_t key) { return requests.owner_of(key); });
  const DenseTensor settled =
      own.rows.has_storage() ? settled_rows(route, requests.op, own, accumulate) : DenseTensor();
  const DType dtype = accumulate ? accumulator_of(own.rows.dtype()) : own.rows.dtype();
  const DenseTensor arrived =
      empty(requests.piece_shape(mesh.position(), std::ssize(route.incoming)), dtype, device);

  std::vector<DenseTensor> sent(route.peers.size());
  std::vector<DenseTensor> received(route.peers.size());
  for (std::size_t k = 0; k < route.peers.size(); ++k) {
    const Route::Peer& peer = route.peers[k];
    if (takes_values(requests.table, mesh.position()))
      received[k] = rows_in(arrived, peer.received);
    if (peer.sent.empty() || !takes_values(requests.table, peer.position)) continue;
    sent[k] = rows_in(settled, peer.sent);
    const Dims shape = requests.piece_shape(peer.position, peer.sent.size());
    if (shape == sent[k].shape()) continue;
    const DenseTensor piece = empty(shape, dtype, device);
    requests.for_each_part(
        peer.position, sent[k], piece,
        [](const DenseTensor& from, const DenseTensor& to) { copy_disjoint(to, from); });
    sent[k] = piece;
  }
  route.exchange(sent, received);

  const Route::List keys =
      accumulate
          ? route.incoming
          : without_losers(route.incoming, route.forward(requests.among_all_items(route.last)));
  return {to_list(keys, Device::cpu()), arrived, 1};
}

/// `values` with a row for each item.
DistTensor rows_of(const Selection<DistTensor>& selection, const DistTensor& values) {
  IndexOps<DistTensor>::operand(selection.op, selection.table, values);
  return permute(broadcast_source(selection.op, values, selection.shape), selection.to_rows);
}

/// The updates that may concern this rank, on `device`. Outside the mesh there are none.
Updates gather_updates(const Requests& requests, const DistTensor& values, DType dtype,
                       Device device, bool accumulate) {
  const DType carried = update_dtype(dtype, values.dtype(), accumulate);
  DenseTensor rows = aligned(requests.op, values, requests.rows, carried).local();
  if (rows.has_storage()) rows = to(rows, device);
  Updates own{requests.keys, rows, requests.items.shape.ndim()};
  if (requests.mesh().position() < 0 || requests.items_are_everywhere()) return own;
  const auto lock = requests.meet_to(accumulate ? "add to" : "write to", carried, device);
  return among_peers(requests.op, values.context(),
                     [&] { return deliver(requests, own, device, accumulate); });
}

/// Runs `work`, which throws on all ranks of `mesh` or on none, and lets the other ranks throw too.
void share_refusal(std::string_view op, const ProcessMesh& mesh,
                   const std::function<void()>& work) {
  if (mesh.size() == mesh.context().world_size()) return work();
  std::exception_ptr refusal;
  try {
    work();
  } catch (const IndexError&) {
    refusal = std::current_exception();
  } catch (const ValueError&) {
    refusal = std::current_exception();
  }
  agree(mesh.context().state().comm(), op, [&] {
    if (refusal) std::rethrow_exception(refusal);
  });
}

}  // namespace

void IndexOps<DistTensor>::write(const Selection<T>& selection, const T& values, bool accumulate) {
  const TraceScope span(selection.op);
  const DistTensor& table = selection.table;
  const Distribution& layout = DistAccess::layout(table);
  check_writable(selection.op, table);
  if (accumulate && layout.is_pending() && layout.reduce != ReduceOp::sum) {
    fail<ValueError>(selection.op, "cannot add to a tensor that is Partial(", layout.reduce,
                     "); call reshard() first");
  }
  const DistTensor rows = rows_of(selection, values);
  const Requests requests(selection, layout, &rows, checks_indices());
  Updates updates = gather_updates(requests, rows, table.dtype(), table.device(), accumulate);
  requests.origin().add_hash(accumulate ? 1 : 0).record_write(table);
  if (!table.has_local()) return;

  if (!takes_values(layout, layout.mesh.position())) {
    if (accumulate) return;
    updates.rows =
        expand(full({}, identity_of(layout.reduce, table.dtype()), table.dtype(), table.device()),
               updates.rows.shape());
  }
  if (!requests.is_single(requests.owner_axes)) {
    updates.keys = to_list(requests.in_shard(from_list(updates.keys)), table.device());
  }
  (accumulate ? add_rows : put_rows)(table.local(), requests.key_dims, updates.keys, updates.rows);
}

DistSelectedRows IndexOps<DistTensor>::collect(const Selection<T>& selection, const T& values) {
  const TraceScope span(selection.op);
  const DType dtype = selection.table.dtype();
  const Distribution owners = in_intervals(DistAccess::layout(selection.table).reduced());
  const DistTensor rows = rows_of(selection, values);
  Updates updates{};
  std::optional<Origin> origin;
  // Every rank of the context is about to wait for the number of rows.
  share_refusal(selection.op, owners.mesh, [&] {
    const Requests requests(selection, owners, &rows, checks_indices());
    updates = gather_updates(requests, rows, dtype, values.device(), true);
    origin.emplace(requests.origin());
  });

  SelectedRows own(DenseTensor({}, DType::int64, {0}, {1}), DenseTensor({}, dtype, {0}, {1}), 0);
  if (const int position = owners.mesh.position(); owners.is_present(position)) {
    const IndexSet held = owners.held(position, 0);
    Route::List keys = from_list(updates.keys);
    for (std::int64_t& key : keys) key = held.contains(key) ? key : -1;
    own = merge_rows(selection.op, updates.rows, updates.item_dims, keys, owners.shape[0], dtype);
  }
  const Distribution layout = with_counted_rows(selection.op, owners, own.rows().size(0));
  const DistTensor ids = from_dense_shards(along_dim0(layout), own.rows(), values.device());
  const DistTensor sums = from_dense_shards(layout, own.values(), values.device());
  origin->record_result(ids);
  origin->record_result(sums);
  return {ids, sums, owners.shape[0]};
}

}  // namespace stridemesh::detail
