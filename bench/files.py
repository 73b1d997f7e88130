"""Loads of a checkpoint from the page cache, beside a plain read of the same file."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import stridemesh as sm

from pair import Matrix, Pair
from timing import BASELINE, MIB, OURS, Settings, Table, check

COLUMNS = 4096


def read_plainly(path: Path, rank: int, memory: Callable[[], list[Any]]) -> None:
    """Each rank takes one piece of the file, as large as its shards."""
    arrays = memory()
    with path.open("rb", buffering=0) as file:
        os.preadv(file.fileno(), arrays, rank * sum(array.nbytes for array in arrays))


def measure(settings: Settings, pair: Pair, table: Table, dim: int) -> None:
    path = pair.folder / "checkpoint.safetensors"
    placements = [sm.Shard(dim)]
    matrices = {
        str(k): Matrix(settings.shrunk(8192), COLUMNS, k) for k in range(settings.shrunk(16))
    }
    shards = {name: matrix.part(pair.rank, dim) for name, matrix in matrices.items()}
    tensors = {name: sm.from_local(shard, pair.mesh, placements) for name, shard in shards.items()}
    sm.save(path, tensors)

    def load() -> dict[str, sm.DistTensor]:
        sm.release_cached_memory()
        return sm.load(path, pair.mesh, lambda name, shape: placements)

    def load_into() -> dict[str, sm.DistTensor]:
        sm.load_into(path, tensors)
        return tensors

    def new_arrays() -> list[Any]:
        return [np.empty_like(shard) for shard in shards.values()]

    for op, memory, made in (
        (load, new_arrays, sum(shard.nbytes for shard in shards.values())),
        (load_into, lambda: list(shards.values()), 0),
    ):
        name = f"`{op.__name__}`, sharded by {'columns' if dim else 'rows'}"
        baseline = functools.partial(read_plainly, path, pair.rank, memory)
        seconds = pair.timer(3 if settings.quick else 5).medians({OURS: op, BASELINE: baseline})
        for shard in shards.values():
            shard.fill(-1)
        extra = pair.peak_mib(op) - made / MIB
        is_right = all(
            np.array_equal(x.local().numpy(), matrices[key].part(pair.rank, dim))
            for key, x in op().items()
        )
        check(pair.largest(not is_right) == 0, name)
        table.seconds[name] = seconds
        times = {f"{who}, ms": 1e3 * seconds[who] for who in (BASELINE, OURS)}
        table.rows.append({"Op": name, **times, "Extra, MiB": max(extra, 0.0)})


def run(settings: Settings, pair: Pair) -> Table:
    table = Table()
    for dim in (0, 1):
        measure(settings, pair, table, dim)
    slowest = max(seconds[OURS] / seconds[BASELINE] for seconds in table.seconds.values())
    table.at_most(1.5, "Slowest load, over the baseline", slowest)
    return table
