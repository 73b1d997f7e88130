// Into a mesh, and from one layout to another.

#include <functional>
#include <memory>

#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/reshard.h>

#include "docstrings.h"
#include "families.h"
#include "op_scope.h"
#include "pending.h"

namespace stridemesh::python {
namespace {

/// Runs a collective that takes an array of each rank's own. A rank whose argument is wrong still
/// takes part, with no tensor, so that the others raise too instead of waiting.
DistTensor with_own_array(const Site& site, nb::handle object, bool may_be_none,
                          const std::function<DistTensor(const DenseTensor&)>& collective) {
  const auto run = [&](const DenseTensor& array) {
    const WithoutGil released;
    return collective(array);
  };
  DenseTensor array;
  try {
    if (!may_be_none || !object.is_none()) array = read(As<DenseTensor>(), site, object);
  } catch (const std::exception&) {
    try {
      run(DenseTensor());
    } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): this rank knows the real cause.
    }
    throw;
  }
  return run(array);
}

DistTensor join_shards(nb::handle shard, nb::handle where,
                       const std::optional<Placements>& placements, bool mesh_only) {
  constexpr std::string_view kOp = "from_local";
  const DistAttr* attr = instance_of<DistAttr>(where);
  const ProcessMesh* mesh = instance_of<ProcessMesh>(where);
  if (attr == nullptr && mesh == nullptr)
    refuse({kOp, "mesh"}, "a ProcessMesh or a DistAttr", where);
  if (mesh != nullptr && !placements) fail<TypeError>(kOp, "a mesh needs placements");
  if (attr != nullptr && placements) fail<TypeError>(kOp, "a DistAttr takes no placements");
  return with_own_array({kOp, "shard"}, shard, true, [&](const DenseTensor& own) {
    return attr != nullptr ? from_local(own, *attr)
                           : from_local(own, *mesh, *placements, {mesh_only});
  });
}

/// Once the call has returned, PyTorch may free its memory under the copy.
template <class Handle>
Pending<Handle> ended_if_on_torch_memory(Handle handle) {
  if (OpScope::uses_torch_memory()) handle.wait();
  return Pending(std::move(handle));
}

template <class Handle>
void bind_handle(const Scopes& in, const char* name, const char* doc) {
  Scope{nb::class_<Pending<Handle>>(in.module, name, docstring(doc).c_str())}
      .template def<Pending<Handle>>("wait", R"(
Blocks until the work has ended, and raises what it raised. On a GPU it orders the current
stream behind the work.
Returns: The new tensor of a `ReshardHandle`, and None for a `CopyHandle`.
>>> sm.arange(4, mesh, 'S0').reshard_async('R').wait().local().tolist()
[0, 1, 2, 3])",
                                     [](Pending<Handle>& pending) { return pending.wait(); });
}

}  // namespace

void bind_moves(const Scopes& in) {
  in.functions.def_with_gil<nb::handle, ProcessMesh, Placements, std::optional<int>>(
      "distribute(array: _Array | None, mesh, placements, src=None)",
      R"(
Makes a `DistTensor` from a whole array, of which each rank keeps its part.
array: The array, which every rank has. With `src`, only that rank has it and the others
  pass None.
mesh: The ranks that will hold the tensor.
placements: One placement for each mesh axis, or the short form, such as 'S0,R'.
src: The rank that has the array, if only one has.
Returns: A tensor with the array's shape and dtype, on the context's device.
Aliases: Nothing. The shards are copies.
Communicates: The ranks compare checksums of their arrays. With `src`, that rank sends the
  shards, and all ranks of the context call it.
ValueError: The placements do not fit the mesh or the shape.
IndexError: A placement names a dim that the tensor lacks.
>>> sm.distribute(np.arange(4), mesh, [sm.Shard(0)]).local().tolist()
[0, 1]
>>> array = np.arange(4) if ctx.rank == 1 else None
>>> sm.distribute(array, mesh, 'S0', src=1).local().tolist()
[0, 1])",
      [](nb::handle array, const ProcessMesh& mesh, const Placements& placements,
         std::optional<int> src) {
        return with_own_array(
            {"distribute", "array"}, array, src.has_value(),
            [&](const DenseTensor& whole) { return distribute(whole, mesh, placements, src); });
      });
  in.functions.def_with_gil<nb::handle, nb::handle, std::optional<Placements>, bool>(
      "from_local(shard: _Array | None, mesh: ProcessMesh | DistAttr, placements=None, "
      "mesh_only=False)",
      R"(
Joins shards that the ranks already have into a `DistTensor`, with no copy. They may be uneven
and strided.
shard: This rank's part. A rank that has none passes None; if it will take part in a move,
  it passes an empty array of the shards' dtype and device.
mesh: A mesh, on which the global shape is found from the shards. A `DistAttr` in its place
  gives the whole layout.
placements: With a mesh, one placement for each of its axes.
mesh_only: Whether only the ranks of the mesh call it, and not all ranks of the context.
Returns: A tensor whose `local()` is `shard`.
Aliases: The tensor is on the memory of `shard`, and keeps it alive. With `Partial('avg')`
  it is a read-only copy.
Communicates: Only shapes and dtypes. All ranks of the context call it; with `mesh_only` or
  a `DistAttr`, those of the mesh.
ValueError: The shards do not fit together. All ranks of the mesh raise it.
NoGradientError: The shard requires a gradient. Make the result the leaf instead.
>>> shard = np.full(1 + 2 * ctx.rank, ctx.rank)
>>> sm.from_local(shard, mesh, [sm.Shard(0)]).tolist()
[0, 1, 1, 1])",
      [](const auto&... args) { return join_shards(args...); });

  const Scope ops{in.module, nb::type<DistTensor>()};
  ops.def<DistTensor, Placements, MaybeMesh>("reshard(x, placements, mesh=None)",
                                             R"(
Returns the value of a tensor in another layout, on the same mesh or on another. Gradients flow
through it.
x: Any view in any layout.
placements: One placement for each axis of the new mesh, or the short form, such as 'S0,R'.
mesh: The new mesh, which may overlap the old one or not. By default it is that of `x`.
Returns: A tensor with the shape, dtype and value of `x`.
Aliases: Nothing. The result is a copy, even if the layout stays.
Communicates: Each rank receives exactly the elements that it lacks, and Partial values are
  reduced on the way. The ranks of both meshes call it.
ValueError: The placements do not fit the mesh or the shape.
IndexError: A placement names a dim that the tensor lacks.
>>> rows = sm.distribute([[0, 1], [2, 3]], mesh, [sm.Shard(0)])
>>> sm.reshard(rows, [sm.Shard(1)]).local().tolist()
[[0], [2]])",
                                             reshard);
  ops.def<DistTensor>("rebalance(x)",
                      R"(
Evens out the shards of a tensor, as after a slice that has left most of it on one rank.
x: Any view in any layout.
Returns: A tensor that is sharded along the same dims, with the default shard boundaries.
Aliases: Nothing. The result is a copy.
Communicates: The elements that change ranks.
>>> x = sm.arange(8, mesh, 'S0')[:4]
>>> x.local().tolist(), sm.rebalance(x).local().tolist()
([0, 1, 2, 3], [0, 1]))",
                      rebalance);
  in.functions.def<DistTensor, DistTensor>("reshard_into(out, x)", R"(
Writes the value of a tensor into one that exists already, and so allocates no result.
out: The tensor or view to write. It has the shape of `x`, and any layout, mesh and dtype.
x: The tensor to read.
Aliases: It writes `out` in place.
Communicates: Each rank receives what its part of `out` lacks. The ranks of both meshes call
  it.
ValueError: The shapes differ, or `out` is read-only or overlaps itself.
>>> out = sm.zeros(4, mesh, 'R')
>>> _ = sm.reshard_into(out, sm.arange(4, mesh, 'S0'))
>>> out.local().tolist()
[0.0, 1.0, 2.0, 3.0])",
                                           reshard_into);

  bind_handle<ReshardHandle>(in, "ReshardHandle", R"(
A reshard in flight, which `reshard_async()` has started. An op that writes its source first
waits for it.
>>> handle = sm.arange(4, mesh, 'S0').reshard_async('R')
>>> handle.wait().local().tolist()
[0, 1, 2, 3])");
  bind_handle<CopyHandle>(in, "CopyHandle",
                          R"(
Copies in flight, which `copy_many_async_()` or `Transfer.start()` has started. An op that
writes a source or uses a target first waits for them.
>>> target = sm.zeros(4, mesh, 'R')
>>> handle = sm.copy_many_async_([target], [sm.arange(4, mesh, 'S0')])
>>> handle.wait())");
  ops.def<DistTensor, Placements, MaybeMesh>(
      "reshard_async(x, placements, mesh=None)",
      R"(
Starts `reshard()` in the background. Later ops that communicate run after it. On PyTorch's
memory it ends before it returns, since PyTorch could free that.
x: Any view in any layout. Other libraries must not write its memory until `wait()` has
  returned.
placements: One placement for each axis of the new mesh, or the short form, such as 'S0,R'.
mesh: The new mesh, by default that of `x`.
Returns: A `ReshardHandle`, whose `wait()` gives the new tensor.
Communicates: As `reshard()`. The ranks of both meshes call it.
ValueError: The placements do not fit the mesh or the shape.
IndexError: A placement names a dim that the tensor lacks.
>>> x = sm.arange(4, mesh, 'S0')
>>> handle = sm.reshard_async(x, 'R')
>>> doubled = 2 * x
>>> handle.wait().local().tolist()
[0, 1, 2, 3])",
      [](const DistTensor& x, const Placements& placements, const MaybeMesh& mesh) {
        return ended_if_on_torch_memory(reshard_async(x, placements, mesh));
      });
  in.functions.def<std::vector<DistTensor>, std::vector<DistTensor>>(
      "copy_many_async_(targets, sources)",
      R"(
Starts `copy_many_()` in the background. Later ops that communicate run after it. On PyTorch's
memory it ends before it returns, since PyTorch could free that.
targets: The DistTensors to write. Other libraries must not use them until `wait()` has
  returned.
sources: A `DistTensor` for each target, in any layout and on any mesh.
Returns: A `CopyHandle` to wait for.
Aliases: It writes the targets in place.
Communicates: As `copy_many_()`. The ranks of all the meshes pass the same lists.
ValueError: The lists differ in length, or a pair does not fit.
>>> target = sm.zeros(4, mesh, 'R')
>>> sm.copy_many_async_([target], [sm.arange(4, mesh, 'S0')]).wait()
>>> target.local().tolist()
[0.0, 1.0, 2.0, 3.0])",
      [](const std::vector<DistTensor>& targets, const std::vector<DistTensor>& sources) {
        return ended_if_on_torch_memory(copy_many_async_(targets, sources));
      });
}

}  // namespace stridemesh::python
