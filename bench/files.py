"""Saves and loads on two ranks, as times over the limit's, beside DCP and safetensors.

A model is saved from row shards, and loaded into a tensor-parallel layout.
"""

import functools
import importlib
import itertools
import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import stridemesh as sm

from limit import Limit, over_limit
from memory import torch
from pair import Pair
from timing import MIB, Row, Settings, Table, Timer, Work, check
from transfer_models import Model, Shapes, bits, half, shapes_of

OURS, UNCHECKED, BRIDGE = "stridemesh", "without checksums", "stridemesh.torch"
GOALS = {
    "GPT-2": {
        "save": {OURS: 1.1},
        "stall": {OURS: 1.3},
        "warm load": {OURS: 1.6, UNCHECKED: 1.3},
        "cold load": {OURS: 1.6, UNCHECKED: 1.3},
    },
    "small experts": {"save": {OURS: 1.5}, "warm load": {OURS: 3}},
}


def gpt2(settings: Settings) -> Shapes:
    """The bytes of its float32 weights, as twice as many columns of bfloat16."""
    shapes: Shapes = {"wte": ((settings.shrunk(50304), 1536), 0), "wpe": ((1024, 1536), None)}
    for layer in range(1 if settings.quick else 12):
        own: Shapes = {f"ln_{k}.{n}": ((1536,), None) for k in (1, 2) for n in ("weight", "bias")}
        for name, rows, columns, dim in [
            ("attn.c_attn", 768, 2304, 1),
            ("attn.c_proj", 768, 768, 0),
            ("mlp.c_fc", 768, 3072, 1),
            ("mlp.c_proj", 3072, 768, 0),
        ]:
            own[f"{name}.weight"] = ((rows, 2 * columns), dim)
            own[f"{name}.bias"] = ((2 * columns,), 0 if dim else None)
        shapes |= {f"h.{layer}.{name}": value for name, value in own.items()}
    return shapes


class Case:
    def __init__(self, settings: Settings, pair: Pair, shapes: Shapes) -> None:
        self.settings, self.pair, self.limit = settings, pair, Limit(settings, pair)
        self.model = Model(settings, pair, shapes)
        self.targets, self.sources = self.model.dist_tensors()
        self.torch_targets, self.torch_sources = self.model.dtensors()
        self.smt: Any = importlib.import_module("stridemesh.torch")
        self.dcp: Any = importlib.import_module("torch.distributed.checkpoint")
        self.safetensors: Any = importlib.import_module("safetensors.torch")
        self.path = pair.folder / "model.safetensors"
        self.dcp_path = pair.folder / f"dcp-{len(shapes)}"
        self.scratch = pair.folder / "scratch"
        self.names = (self.scratch / f"step-{k}" for k in itertools.count())
        self.in_flight: Work = lambda: None

    def timer(self, prepare: Work) -> Timer:
        """`prepare` is not timed."""
        plain = self.limit.timer(2 if self.settings.quick else 7)
        return Timer(plain.samples, before=lambda: (prepare(), plain.before()), agree=plain.agree)

    def with_peers(self, own: dict[str, Work], peers: dict[str, Work]) -> dict[str, Work]:
        return own | peers if self.settings.peers else own

    def clear_scratch(self) -> None:
        self.in_flight()
        self.pair.largest(0)
        if self.pair.rank == 0:
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            os.sync()
        self.pair.largest(0)

    def saves(self) -> dict[str, float]:
        """The limit writes one block of a rank's bytes to a file of its own, and syncs it."""
        block = np.concatenate([bits(shard).ravel() for shard in self.model.sources.values()])

        def write() -> None:
            with open(f"{next(self.names)}.{self.pair.rank}", "wb", buffering=0) as file:
                file.write(block.data)
                os.fsync(file.fileno())

        def gather_and_save() -> None:
            whole, path = (
                {n: t.full_tensor() for n, t in self.torch_sources.items()},
                next(self.names),
            )
            if self.pair.rank == 0:
                self.safetensors.save_file(whole, path)
                with path.open("rb") as file:
                    os.fsync(file.fileno())

        self.clear_scratch()
        own: dict[str, Work] = {
            "limit": write,
            OURS: lambda: sm.save(next(self.names), self.sources),
            BRIDGE: lambda: self.smt.save(next(self.names), self.torch_sources),
        }
        peers: dict[str, Work] = {
            "DCP": lambda: self.dcp.save(self.torch_sources, checkpoint_id=next(self.names)),
            "safetensors": gather_and_save,
        }
        return self.timer(self.clear_scratch).medians(self.with_peers(own, peers))

    def stalls(self) -> dict[str, float]:
        """The limit is one copy of the shards, into memory that has been touched."""
        shards = [bits(shard) for shard in self.model.sources.values()]
        copies = [np.ones_like(shard) for shard in shards]

        def stall(start: Callable[[Path], Any], wait: str) -> Work:
            def run() -> None:
                self.in_flight()  # Only in the warm-up is there one.
                self.in_flight = getattr(start(next(self.names)), wait)

            return run

        own = self.limit.copies(zip(copies, shards, strict=True)) | {
            OURS: stall(lambda path: sm.save_async(path, self.sources), "wait"),
            BRIDGE: stall(lambda path: self.smt.save_async(path, self.torch_sources), "wait"),
        }
        # DCP's thread communicates while the timer does.
        group = torch.distributed.new_group()
        start = functools.partial(self.dcp.async_save, self.torch_sources, process_group=group)
        peers = {"DCP": stall(lambda path: start(checkpoint_id=path), "result")}
        timer = self.timer(self.clear_scratch)
        rivals = self.with_peers(own, peers)
        seconds = timer.medians(rivals)
        self.clear_scratch()
        limit, ratios = over_limit(seconds)
        return {"limit": limit} | {who: seconds[who] for who in ratios}

    def plain_loads(self) -> Iterator[tuple[str, Work]]:
        """Each rank takes one stretch of the file, as long as its shards, into one block."""
        size = min(sum(t.nbytes for t in self.model.targets.values()), self.path.stat().st_size)
        start = (self.path.stat().st_size - size) * self.pair.rank // mmap.PAGESIZE * mmap.PAGESIZE
        block = np.ones(size, np.uint8)

        def read() -> None:
            with self.path.open("rb", buffering=0) as file:
                os.preadv(file.fileno(), [block], start)

        def copy_mapped(kind: str) -> None:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            with self.path.open("rb", buffering=0) as file:
                mapping = mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ, offset=start)
            self.limit.copies([(block, np.frombuffer(mapping, np.uint8))])[kind]()

        yield "read", read
        for kind in ("memcpy", "streaming stores"):
            yield kind, functools.partial(copy_mapped, kind)

    def loads(self, *, is_cold: bool) -> dict[str, float]:
        def load_slices() -> None:
            with self.safetensors.safe_open(self.path, "pt") as file:
                for name, (shape, dim) in self.model.shapes.items():
                    index = [slice(None)] * len(shape)
                    if dim is not None:
                        indices = half(np.arange(shape[dim]), self.pair.rank, 0)
                        index[dim] = slice(int(indices[0]), int(indices[-1]) + 1)
                    self.model.targets[name].copy_(file.get_slice(name)[tuple(index)])

        def drop_from_cache() -> None:
            self.pair.largest(0)
            for path in [self.path, *self.dcp_path.glob("*")] * (is_cold and self.pair.rank == 0):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        own: dict[str, Work] = {
            OURS: lambda: sm.load_into(self.path, self.targets),
            UNCHECKED: lambda: sm.load_into(self.path, self.targets, verify=False),
            BRIDGE: lambda: self.smt.load_into(self.path, self.torch_targets),
        }
        peers: dict[str, Work] = {
            "DCP": lambda: self.dcp.load(self.torch_targets, checkpoint_id=self.dcp_path),
            "safetensors": load_slices,
        }
        rivals = self.with_peers(own, peers)
        for who, work in rivals.items():
            check(self.pair.largest(not self.model.is_copied_by(work)) == 0, f"a load by {who}")
        plain = dict(self.plain_loads())
        seconds = self.timer(drop_from_cache).medians(plain | rivals)
        return {"limit": min(seconds.pop(kind) for kind in plain)} | seconds

    def measure(self) -> Iterator[tuple[str, dict[str, float]]]:
        yield "save", self.saves()
        yield "stall", self.stalls()
        sm.save_async(self.path, self.sources).wait()
        sm.finish_saves(self.pair.context)
        if self.settings.peers:
            self.dcp.save(self.torch_sources, checkpoint_id=self.dcp_path)
        yield "warm load", self.loads(is_cold=False)
        yield "cold load", self.loads(is_cold=True)


def run(settings: Settings, pair: Pair) -> Table:
    table = Table()
    models = {"GPT-2": gpt2(settings), "small experts": shapes_of(settings, 31, 64)}
    for model, shapes in models.items():
        size = sum(2 * math.prod(shape) for shape, _ in shapes.values()) / MIB
        for work, seconds in Case(settings, pair, shapes).measure():
            table.seconds[f"{model}, {work}"] = seconds
            ratios = {who: taken / seconds["limit"] for who, taken in seconds.items()}
            del ratios["limit"]
            row: Row = {"Model": f"{model}, {size:.0f} MiB in {len(shapes)} tensors", "Work": work}
            table.rows.append(row | {"Limit, ms": 1e3 * seconds["limit"]} | ratios)
            for who, goal in GOALS[model].get(work, {}).items():
                table.at_most(goal, f"{model}, {work}, {who}, over the limit", ratios[who])
            if work == "stall" and settings.peers:
                table.at_most(1, f"{model}, stall, over DCP's", seconds[BRIDGE] / seconds["DCP"])
    return table
