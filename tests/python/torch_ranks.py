"""One torchrun job for all tests, since each of its processes takes seconds to import PyTorch.

`job().run(function, *args)` calls a test module's function on every rank. Run as a program, this
file is one such rank. It also has what those functions share.
"""

import atexit
import faulthandler
import functools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from pathlib import Path
from socket import AF_UNIX, socket
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._pytree import tree_map_only

RANKS = 4
SECONDS = 120
MESHES = {
    "line": [0, 1, 2, 3],
    "square": [[0, 1], [2, 3]],
    "turned": [[0, 2], [1, 3]],
    "flat": [[0, 1, 2, 3]],
    "three": [1, 2, 3],
    "left": [0, 1],
    "right": [2, 3],
}


def torchrun(ranks: int, *program: str | Path) -> "subprocess.Popen[bytes]":
    """Starts a job that uses only the loopback interface."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *rendezvous,
    ]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*command, *program], env=os.environ | settings)


def finish(process: "subprocess.Popen[bytes]") -> int:
    try:
        return process.wait(SECONDS)
    finally:
        process.terminate()


class Job:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder, socket(AF_UNIX) as listener:
            listener.bind(f"{folder}/ranks")
            listener.listen(RANKS)
            listener.settimeout(SECONDS)
            self._process = torchrun(RANKS, __file__, f"{folder}/ranks")
            atexit.register(self._process.terminate)
            ranks = [Connection(listener.accept()[0].detach()) for _ in range(RANKS)]
        self._ranks = sorted(ranks, key=Connection.recv)
        atexit.register(self.close)

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        for rank in self._ranks:
            rank.send((function, args))
        answers = self._answers()
        failures = [f"rank {rank}: {text}" for rank, (_, text) in enumerate(answers) if text]
        if failures:
            for rank in self._ranks:
                rank.send((_recover, ()))
            if any(text for _, text in self._answers()):
                self._process.terminate()
                job.cache_clear()
            raise AssertionError("\n".join(failures))
        return [result for result, _ in answers]

    def _answers(self) -> list[tuple[Any, str | None]]:
        deadline = time.monotonic() + SECONDS
        return [
            rank.recv() if rank.poll(max(deadline - time.monotonic(), 0)) else (None, "hangs")
            for rank in self._ranks
        ]

    def close(self) -> int:
        for rank in self._ranks:
            rank.close()
        return finish(self._process)


job = functools.cache(Job)


def _recover() -> None:
    import stridemesh.torch as smt

    smt.context(timeout=SECONDS / 6, renew=True)


@functools.cache
def _meshes() -> dict[str, DeviceMesh]:
    return {
        name: DeviceMesh("cpu", ranks, mesh_dim_names=("dp", "tp")[-torch.tensor(ranks).ndim :])
        for name, ranks in MESHES.items()
    }


def mesh_of(name: str) -> DeviceMesh:
    return _meshes()[name]


def placements_of(text: str) -> list[Placement]:
    """From "S0,R,P"."""
    kinds = {"R": Replicate(), "P": Partial()}
    return [kinds.get(word) or Shard(int(word[1:])) for word in text.split(",")]


def spread(unsharded: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """PyTorch's own shards, with no message. Along a Partial axis every rank has a share."""
    plain = [Replicate() if p.is_partial() else p for p in placements]
    local = (
        distribute_tensor(unsharded.detach(), mesh, plain, src_data_rank=None).to_local().clone()
    )
    for axis, place in enumerate(mesh.get_coordinate() or []):
        if placements[axis].is_partial():
            local = local + (mesh.size(axis) - 1) if place == 0 else torch.full_like(local, -1)
    meta = TensorMeta(unsharded.shape, torch.empty(unsharded.shape).stride(), unsharded.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def assert_holds(tensor: DTensor, unsharded: torch.Tensor) -> None:
    """Compares shard by shard, since DTensor's own gather has faults."""
    assert (tensor.shape, tensor.dtype) == (unsharded.shape, unsharded.dtype)
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        return
    local = tensor.detach().to_local().clone(memory_format=torch.contiguous_format)
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            assert placement == Partial()
            dist.all_reduce(local, group=mesh.get_group(axis))
    plain = [Replicate() if p.is_partial() else p for p in tensor.placements]
    torch.testing.assert_close(local, spread(unsharded, mesh, plain).to_local())


class Wrapped(torch.Tensor):
    """As the weights of float8 training are."""

    inner: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner: torch.Tensor) -> "Wrapped":
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls(op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {}))


def _serve(address: str) -> None:
    import torch_ranks  # The copy of this module that the tests' functions see.

    dist.init_process_group("gloo", timeout=timedelta(seconds=SECONDS / 4))
    torch_ranks._meshes()
    _recover()
    with Client(address) as tests:
        tests.send(dist.get_rank())
        while True:
            try:
                function, args = tests.recv()
            except EOFError:
                break
            faulthandler.dump_traceback_later(SECONDS / 2)  # Shows where a rank hangs.
            try:
                tests.send((function(*args), None))
            except BaseException:
                tests.send((None, traceback.format_exc()))
            faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(sys.argv[1])
