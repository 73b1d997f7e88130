"""Where one copy of a source stands for the others, they must all be equal."""

import hashlib
import json
from typing import Any

from torch.distributed.tensor import DTensor

from .._core import Context, _bridge
from ._checksum import checksum
from ._dtensor import local_of
from ._shards import Reader, StateDict


def exchange(op: str, ctx: Context, own: Any) -> list[tuple[Any, list[int]]]:
    """Each distinct value, which travels once, and the ranks that gave it."""
    text = json.dumps(own).encode()
    givers: dict[bytes, list[int]] = {}
    for rank, digest in enumerate(_bridge.all_gather(ctx, op, hashlib.sha256(text).digest())):
        givers.setdefault(digest, []).append(rank)
    return [(json.loads(_bridge.broadcast(ctx, op, r[0], text)), r) for r in givers.values()]


class Replicas:
    """All ranks make it together, from their tensors. `targets` is None if another job reads."""

    def __init__(
        self, op: str, ctx: Context, reader: Reader, targets: StateDict | None, sources: StateDict
    ) -> None:
        def mesh_of(name: str, tensor: Any) -> list[int]:
            is_plain = not isinstance(tensor, DTensor)
            return [] if is_plain else sorted(reader.layout(name, tensor)[1].mesh.ranks)

        # For each side and name, the ranks that hold it on each mesh. A plain tensor's mesh is ().
        holders: list[dict[str, dict[tuple[int, ...], set[int]]]] = [{}, {}]
        own = [{n: mesh_of(n, t) for n, t in side.items()} for side in (targets or {}, sources)]
        for sides, ranks in exchange(op, ctx, own):
            for found, side in zip(holders, sides, strict=True):
                for name, mesh in side.items():
                    found.setdefault(name, {}).setdefault(tuple(mesh), set()).update(ranks)

        doubts = set()
        for name, copies in holders[1].items():
            has_replicas = len(copies.get((), ())) > 1 or len(copies.keys() - {()}) > 1
            wanted = holders[0].get(name, {}).items()
            reads_own = all(ranks <= copies.get(mesh, set()) for mesh, ranks in wanted)
            if has_replicas and (targets is None or not reads_own):
                doubts.add(name)

        self._op, self._ctx, self._has_doubts = op, ctx, bool(doubts)
        # By name, what tells this rank's shard from the other shards of the tensor.
        self._shards: dict[str, str] = {}
        for name in sorted(doubts & sources.keys()):
            self._shards[name] = str(sources[name].dtype)
            if isinstance(sources[name], DTensor):
                layout, attr, _ = reader.layout(name, sources[name])
                self._shards[name] += f" {layout} {attr.mesh.shape} {attr.mesh.coordinate}"

    def check(self, sources: StateDict) -> None:
        if not self._has_doubts:
            return
        op = self._op
        own = [(n, s, checksum(local_of(op, sources[n]))) for n, s in self._shards.items()]
        firsts: dict[tuple[str, str], tuple[int, str]] = {}
        for sums, (rank, *_) in exchange(op, self._ctx, own):
            for name, shard, found in sums:
                first, expected = firsts.setdefault((name, shard), (rank, found))
                if found != expected:
                    raise ValueError(
                        f"[{op}] ranks {first} and {rank} pass different values for the source "
                        f"'{name}', which counts as replicated; make it one DTensor, or pass it on "
                        "only the ranks whose value you want"
                    )
