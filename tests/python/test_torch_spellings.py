"""PyTorch's own objects, and what it prints for them, as arguments."""

from datetime import timedelta

import pytest
import stridemesh as sm

from jobs import on_mesh

torch = pytest.importorskip("torch")
dtensor = pytest.importorskip("torch.distributed.tensor")


def test_every_name_of_a_dtype_means_what_it_does_in_pytorch() -> None:
    ours = {dtype.name for dtype in sm.DType}
    for name, dtype in list(vars(torch).items()):
        if isinstance(dtype, torch.dtype) and str(dtype).removeprefix("torch.") in ours:
            for typed in (dtype, f"torch.{name}"):
                assert f"torch.{sm.empty(1, dtype=typed).dtype}" == str(dtype)


@on_mesh(2, 2)
def test_dtensors_placements(mesh: sm.ProcessMesh) -> None:
    for theirs, ours in [
        ((dtensor.Shard(1), dtensor.Replicate()), [sm.Shard(1), sm.Replicate()]),
        ((dtensor.Partial("product"), dtensor.Shard(0)), [sm.Partial("prod"), sm.Shard(0)]),
    ]:
        for typed in (theirs, str(theirs), ",".join(map(str, theirs))):
            assert sm.DistAttr(mesh, str(torch.Size([4, 6])), typed).placements == ours
    strided = dtensor.placement_types._StridedShard(0, split_factor=2)
    with pytest.raises(ValueError, match="strided shard"):
        sm.DistAttr(mesh, (4, 6), [strided, dtensor.Shard(0)])


def test_a_groups_context_compares_values_and_not_spellings() -> None:
    import stridemesh.torch as smt

    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ctx = smt.context(comm="GLOO", timeout="2min", staging_bytes="1M")
        assert (ctx.timeout, ctx.staging_bytes) == (120, 1 << 20)
        assert smt.context(comm="gloo", timeout=timedelta(minutes=2), staging_bytes="1024K") == ctx
    finally:
        dist.destroy_process_group()
