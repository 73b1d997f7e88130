#include <utility>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history_check.h>
#include <stridemesh/dist/tensor/lockstep.h>

namespace stridemesh::detail {
namespace {

RankSets::Mesh entry_of(const ProcessMesh& mesh) {
  RankSets& rank_sets = mesh.context().state().supervisor().rank_sets();
  return rank_sets.of_mesh(mesh_id(mesh), mesh.shape(), mesh.ranks());
}

/// Once the work in the background is over.
Supervisor& idle_supervisor(const Context& context) {
  context.state().comm();
  return context.state().supervisor();
}

Supervisor::Lock check_same_op_on(std::string_view op, const Context& context, RankSet& rank_set,
                                  OpDescription description) {
  Supervisor& comm = idle_supervisor(context);
  Supervisor::Lock lock = comm.lock_for(op);
  MismatchCheck(op, rank_set, std::move(description)).hold(comm);
  return lock;
}

}  // namespace

RankSet& rank_set_of(const ProcessMesh& mesh) { return *entry_of(mesh).rank_set; }

std::uint64_t digest_of(const Distribution& layout) {
  std::size_t digest = hash_value(layout);
  boost::hash_combine(digest, entry_of(layout.mesh).digest);
  boost::hash_combine(digest, layout.shape.size());
  if (!layout.partial.empty()) boost::hash_combine(digest, layout.reduce);
  return digest;
}

Supervisor::Lock check_same_op(std::string_view op, const ProcessMesh& mesh,
                               OpDescription description) {
  return check_same_op_on(op, mesh.context(), rank_set_of(mesh), std::move(description));
}

void check_same_tensor(std::string_view op, const DistTensor& x) {
  if (!keeps_histories(x.mesh())) return;
  const auto check = std::make_shared<HistoryCheck>(x.context());
  check->add(x, "the operand");
  check_same_op_on(
      op, x.context(), rank_set_of(x.mesh()),
      {digest_of(DistAccess::layout(x)), [&] { return concat("of ", x.dist_attr()); }, check});
}

void check_same_tensors(std::string_view op, const Context& context,
                        std::shared_ptr<HistoryCheck> check) {
  check_same_op_on(op, context, context.state().supervisor().rank_sets().of({}),
                   {1, [] { return std::string("of named tensors"); }, std::move(check)});
}

void abandon_op(std::string_view op, const Context& context) {
  Supervisor& comm = idle_supervisor(context);
  const Supervisor::Lock lock = comm.lock_for(op);
  comm.fail_inside(op);
}

}  // namespace stridemesh::detail
