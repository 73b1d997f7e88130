#include <utility>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dist/comm/supervisor.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/history_check.h>
#include <stridemesh/dist/lockstep.h>

namespace stridemesh::detail {
namespace {

Rosters::Mesh entry_of(const ProcessMesh& mesh) {
  Rosters& rosters = mesh.context().state().supervisor().rosters();
  return rosters.of_mesh(mesh_id(mesh), mesh.shape(), mesh.ranks());
}

/// Once the work in the background is over.
Supervisor& idle_supervisor(const Context& context) {
  context.state().comm();
  return context.state().supervisor();
}

Supervisor::Lock meet_on(std::string_view op, const Context& context, Roster& roster,
                         Subject subject) {
  Supervisor& comm = idle_supervisor(context);
  Supervisor::Lock lock = comm.lock_for(op);
  Meeting(op, roster, std::move(subject)).hold(comm);
  return lock;
}

}  // namespace

Roster& roster_of(const ProcessMesh& mesh) { return *entry_of(mesh).roster; }

std::uint64_t digest_of(const Distribution& layout) {
  std::size_t digest = hash_value(layout);
  boost::hash_combine(digest, entry_of(layout.mesh).digest);
  boost::hash_combine(digest, layout.shape.size());
  if (!layout.partial.empty()) boost::hash_combine(digest, layout.reduce);
  for (const Split& split : layout.splits) {
    boost::hash_combine(digest, split.period);
    boost::hash_combine(digest, split.unit);
  }
  return digest;
}

Supervisor::Lock meet(std::string_view op, const ProcessMesh& mesh, Subject subject) {
  return meet_on(op, mesh.context(), roster_of(mesh), std::move(subject));
}

void check_same_tensor(std::string_view op, const DistTensor& x) {
  if (!keeps_histories(x.mesh())) return;
  const auto check = std::make_shared<HistoryCheck>(x.context());
  check->add(x, "the operand");
  meet_on(op, x.context(), roster_of(x.mesh()),
          {digest_of(DistAccess::layout(x)), [&] { return concat("of ", x.dist_attr()); }, check});
}

void check_same_tensors(std::string_view op, const Context& context,
                        const std::map<std::string, DistTensor>& tensors) {
  const auto check = std::make_shared<HistoryCheck>(context);
  for (const auto& [name, x] : tensors) {
    check_readable(op, x);
    check->add(x, name.empty() ? "the tensor" : concat("the tensor '", name, "'"));
  }
  meet_on(op, context, context.state().supervisor().rosters().of({}),
          {tensors.size() + 1, [&] { return concat("of ", tensors.size(), " tensors"); }, check});
}

void abandon_op(std::string_view op, const Context& context) {
  Supervisor& comm = idle_supervisor(context);
  const Supervisor::Lock lock = comm.lock_for(op);
  comm.fail_inside(op);
}

}  // namespace stridemesh::detail
