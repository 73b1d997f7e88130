"""The jobs that check.py starts: python jobs.py JOB [ARGUMENT]..."""

import importlib
import re
import sys
import time
from pathlib import Path

import numpy as np

MATRIX = np.random.default_rng(0).integers(-9, 9, (301, 203)).astype(np.float32)


def compute(ctx):
    import stridemesh as sm

    mesh = sm.ProcessMesh(ctx, ctx.world_size)
    x = sm.distribute(MATRIX, mesh, [sm.Shard(0)])
    x[::-1, 3::2] *= 2
    expected = MATRIX.copy()
    expected[::-1, 3::2] *= 2
    assert x.reshard([sm.Shard(1)]).tolist() == expected.tolist()
    assert (x.T @ x).tolist() == (expected.T @ expected).tolist()
    sm.save_npy("x.npy", x)
    np.testing.assert_array_equal(np.load("x.npy"), expected)


def threads():
    import stridemesh as sm

    sm.run_threads(4, compute)


def mpi():
    import stridemesh as sm

    ctx = sm.init(device="cpu")
    assert (ctx.world_size, ctx.comm_name) == (3, "mpi")
    compute(ctx)
    if ctx.rank == 0:
        print(*set(re.findall(r"/\S*libmpi(?:ch)?\.so\S*", Path("/proc/self/maps").read_text())))


def beside_torch(first):
    """Each has its own OpenMP and BLAS, and they take turns."""
    importlib.import_module(first)
    import stridemesh as sm
    import torch

    mesh = sm.ProcessMesh(sm.init(device="cpu"), 1)
    a = torch.randint(-9, 9, (1024, 1024), generator=torch.manual_seed(0)).float()
    x = sm.distribute(a, mesh, [sm.Replicate()])
    for _ in range(2):
        assert torch.from_dlpack((x.T @ (x + x)).local()).equal(a.T @ (a + a))


def make_model(seed, is_sharded=True):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(7, 13), torch.nn.Linear(13, 5))
    if is_sharded:
        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def assert_has_seed_0(model):
    pairs = zip(model.parameters(), make_model(0, is_sharded=False).parameters(), strict=True)
    assert all(own.full_tensor().equal(expected) for own, expected in pairs)


def save():
    import stridemesh.torch as smt

    model = make_model(0)
    smt.save("checkpoint", {"model": model, "step": 7})
    compute(smt.context())


def load():
    import stridemesh.torch as smt

    state = {"model": make_model(1), "step": 0}
    smt.load_into("checkpoint", state)
    assert state["step"] == 7
    assert_has_seed_0(state["model"])


def publish():
    import stridemesh.torch as smt

    with smt.Publisher(make_model(0), ticket="ticket") as publisher:
        publisher.publish(version=7)
        while not Path("pulled").exists():
            time.sleep(0.1)


def subscribe():
    import stridemesh.torch as smt

    model = make_model(1)
    assert smt.Subscriber("ticket", targets=model).pull() == 7
    assert_has_seed_0(model)
    Path("pulled").touch()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
