"""Two CPU ranks, as stridemesh, MPI and DTensor each see them."""

import importlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import stridemesh as sm
from mpi4py import MPI

from memory import TorchTensor, torch
from timing import MIB, Timer, Work


def _status_bytes(key: str) -> int:
    (kib,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


class Pair:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mpi = MPI.COMM_WORLD
        self.rank = self.mpi.rank
        self.context = sm.init(device="cpu")
        self.mesh = sm.ProcessMesh(self.context, (2,))
        self.dtensor: Any = None
        if torch:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            self.dtensor = importlib.import_module("torch.distributed.tensor")
            store = torch.distributed.FileStore(str(folder / "gloo"), 2)
            torch.distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
            self.torch_mesh = torch.distributed.init_device_mesh("cpu", (2,))

    def close(self) -> None:
        if torch:
            torch.distributed.destroy_process_group()

    def largest(self, figure: float) -> float:
        return float(self.mpi.allreduce(figure, MPI.MAX))

    def timer(self, samples: int, calls: int = 1) -> Timer:
        """It counts the slower rank."""
        return Timer(samples, calls, before=self.mpi.Barrier, agree=self.largest)

    def as_dtensor(self, shard: np.ndarray, dim: int | None) -> TorchTensor:
        """`dim` is the one that is sharded, or None for Partial."""
        placement = self.dtensor.Partial() if dim is None else self.dtensor.Shard(dim)
        return self.dtensor.DTensor.from_local(
            torch.from_numpy(shard), self.torch_mesh, [placement]
        )

    def peak_mib(self, work: Work) -> float:
        """The most that `work` adds to a rank's resident memory."""
        sm.release_cached_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _status_bytes("VmRSS")
        work()
        return self.largest((_status_bytes("VmHWM") - before) / MIB)


class Matrix:
    """Random integers in float32. Any rank can work out any part."""

    def __init__(self, rows: int, columns: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.keys = [rng.integers(1 << 20, size=n, dtype=np.int32) for n in (rows, columns)]

    def part(self, rank: int, dim: int | None) -> np.ndarray:
        """A rank's half of `dim`, or all of it for None."""
        rows, columns = (np.split(k, 2)[rank] if d == dim else k for d, k in enumerate(self.keys))
        return (rows[:, None] ^ columns).astype(np.float32)
