#include <utility>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dist/comm/supervisor.h>
#include <stridemesh/dist/context_state.h>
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

void count_local_op(std::string_view op, const ProcessMesh& mesh) {
  mesh.context().state().supervisor().check_usable(op);
  roster_of(mesh).count_local(op);
}

void meet(std::string_view op, const ProcessMesh& mesh, Subject subject) {
  Supervisor& comm = idle_supervisor(mesh.context());
  Meeting(op, roster_of(mesh), std::move(subject)).hold(comm);
}

void abandon_op(std::string_view op, const Context& context) {
  idle_supervisor(context).fail_inside(op);
}

}  // namespace stridemesh::detail
