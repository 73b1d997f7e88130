"""mypy checks this against the generated stub, and test_stub.py runs it."""

import numpy as np
import stridemesh as sm
from typing_extensions import assert_type


def use(ctx: sm.Context) -> int:
    mesh = sm.ProcessMesh(ctx, (2,), names=["tp"])
    array = np.ones((4, 4), "f4")
    x = assert_type(sm.distribute(array, mesh, [sm.Shard(0)]), sm.DistTensor)
    dense = assert_type(sm.from_dlpack(array), sm.DenseTensor)

    for sharded in (
        assert_type(sm.zeros((4, 4), mesh, [sm.Replicate()], dtype=np.float32), sm.DistTensor),
        assert_type(sm.arange(4, mesh, [sm.Shard(0)]), sm.DistTensor),
        assert_type(x[::-1, None][[0, 1]].T.reshape(2, -1).sum(0), sm.DistTensor),
        assert_type(sm.empty(sm.LayoutSpec(x.dist_attr).bind(mesh), "int8"), sm.DistTensor),
        assert_type(sm.empty((4, 4), mesh), sm.DistTensor),
        assert_type(sm.from_local(x.local(), x.dist_attr), sm.DistTensor),
        assert_type(dense + x, sm.DistTensor),
        assert_type(sm.where(x > 0, array, 0), sm.DistTensor),
        assert_type(x.topk(2).indices, sm.DistTensor),
        assert_type(x.add(dense, alpha=2).sum(0, dtype="float64"), sm.DistTensor),
        assert_type(sm.einsum("ij,jk", x, array), sm.DistTensor),
        assert_type(sm.cat([x, x]), sm.DistTensor),
        assert_type(sm.mul_grad(x, array, dense)[1], sm.DistTensor),
    ):
        assert isinstance(sharded, sm.DistTensor)
    for local in (
        assert_type(sm.zeros(3), sm.DenseTensor),
        assert_type(sm.empty(3), sm.DenseTensor),
        assert_type(2 * dense @ array, sm.DenseTensor),
        assert_type(sm.flip(dense, 0), sm.DenseTensor),
        assert_type(sm.exp(array), sm.DenseTensor),
    ):
        assert isinstance(local, sm.DenseTensor)
    transfer = sm.Transfer(ctx, [sm.Block(array, "w", (4, 4), (0, 0))], {"w": x})
    assert_type(transfer.start(), sm.CopyHandle).wait()
    assert_type(transfer.unwritten, dict[str, int])
    x[0] += 1
    assert_type(x.local(), sm.DenseTensor | None)
    return ctx.stats().messages


assert_type(sm.run_threads(2, use), list[int])
