"""Copies one model's state into another's, on other meshes and perhaps other ranks.

Each rank says what it holds. From that all ranks build the same list of copies, so none needs to
know a model that it has no part in.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import _core
from .._core import Context, DenseTensor, DistTensor, DType, ProcessMesh, SkippedKeys, _bridge
from ._checksum import checksum
from ._dtensor import from_contiguous_shards, local_of, own_dtype, shard_of
from ._jobs import Job, job_of_group
from ._layouts import Layout, layout_of

_OP = "copy_state_dict_"
_ERRORS = {"TypeError": TypeError, "ValueError": ValueError}

StateDict = Mapping[str, Any]


@dataclass(frozen=True)
class _Entry:
    """One tensor of a state dict. A plain tensor has no mesh: its holders are its replicas."""

    dtype: str
    device: str
    mesh_shape: tuple[int, ...]
    mesh_ranks: tuple[int, ...]
    layout: Layout

    @staticmethod
    def parse(fields: list[Any]) -> "_Entry":
        dtype, device, mesh_shape, mesh_ranks, (shape, splits, partial) = fields
        layout = Layout(tuple(shape), tuple(map(tuple, splits)), tuple(partial))
        return _Entry(dtype, device, tuple(mesh_shape), tuple(mesh_ranks), layout)


# By name, each version of a tensor and the ranks that hold it.
_Catalog = dict[str, dict[_Entry, list[int]]]


def _describe(job: Job, name: str, tensor: torch.Tensor, meshes: dict[int, ProcessMesh]) -> _Entry:
    op = f"{_OP}, '{name}'"
    dtype, local = own_dtype(op, tensor.dtype).name, local_of(op, tensor)
    if not isinstance(tensor, DTensor):
        shard_of(op, tensor, tensor.shape)  # Refuses, while all ranks can still be told.
        return _Entry(dtype, local.device.type, (), (), Layout(tuple(tensor.shape), (), (None,)))
    if id(tensor.device_mesh) not in meshes:
        meshes[id(tensor.device_mesh)] = job.process_mesh(op, tensor.device_mesh)
    mesh, layout = meshes[id(tensor.device_mesh)], layout_of(op, tensor)
    expected = layout.on(mesh).local_shape(job.context.rank)
    if shard_of(op, tensor, expected).shape != expected:
        raise ValueError(
            f"[{op}] the shard has shape {tuple(local.shape)}, but {tensor.placements} of shape "
            f"{layout.shape} give {expected}"
        )
    return _Entry(dtype, local.device.type, mesh.shape, mesh.ranks, layout)


def _held(side: str, state: StateDict | None) -> dict[str, torch.Tensor]:
    """The tensors that this rank has a part of."""
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise TypeError(f"[{_OP}] {side} must be a state dict or None, not {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            kind = type(value).__name__
            raise TypeError(f"[{_OP}] {side} must map names to tensors, but {name!r} is a {kind}")
    outside = {
        name: tensor.device_mesh.get_coordinate() is None
        for name, tensor in state.items()
        if isinstance(tensor, DTensor)
    }
    # A rank that only mirrors a model may have stale values in its plain tensors.
    if outside and all(outside.values()):
        return {}
    return {name: tensor for name, tensor in state.items() if not outside.get(name)}


def _exchange(ctx: Context, own: Any) -> list[tuple[Any, list[int]]]:
    """Each distinct description, which travels once, and the ranks that gave it."""
    text = json.dumps(own).encode()
    givers: dict[bytes, list[int]] = {}
    for rank, digest in enumerate(_bridge.all_gather(ctx, _OP, hashlib.sha256(text).digest())):
        givers.setdefault(digest, []).append(rank)
    return [
        (json.loads(_bridge.broadcast(ctx, _OP, ranks[0], text)), ranks)
        for ranks in givers.values()
    ]


def _catalog(descriptions: list[tuple[Any, list[int]]], side: int) -> _Catalog:
    catalog: _Catalog = {}
    for description, ranks in descriptions:
        for name, fields in description["sides"][side].items():
            catalog.setdefault(name, {}).setdefault(_Entry.parse(fields), []).extend(ranks)
    for name, versions in catalog.items():
        for entry, ranks in versions.items():
            ranks.sort()
            if absent := sorted(set(entry.mesh_ranks) - set(ranks)):
                raise ValueError(
                    f"[{_OP}] rank {ranks[0]} has '{name}' of shape {entry.layout.shape} on the "
                    f"ranks {list(entry.mesh_ranks)}, but rank {absent[0]} passed no such tensor"
                )
    return catalog


def _check_fit(targets: _Catalog, sources: _Catalog, strict: bool) -> SkippedKeys:
    missing, unused = sorted(targets.keys() - sources), sorted(sources.keys() - targets)
    if strict and (missing or unused):
        raise ValueError(
            f"[{_OP}] the source lacks {missing} and the target lacks {unused}; "
            "strict=False copies the rest"
        )
    for name in sorted(targets.keys() & sources):
        wanted, given = ({entry.layout.shape for entry in c[name]} for c in (targets, sources))
        if len(wanted | given) > 1:
            raise ValueError(
                f"[{_OP}] '{name}' has shape {' and '.join(map(str, sorted(wanted)))} in the "
                f"target, but {' and '.join(map(str, sorted(given)))} in the source"
            )
    return SkippedKeys(missing, unused)


def _reads_own_copy(target: _Entry, holders: list[int], sources: dict[_Entry, list[int]]) -> bool:
    if target.mesh_ranks:
        return any(set(target.mesh_ranks) == set(source.mesh_ranks) for source in sources)
    return any(not s.mesh_ranks and set(holders) <= set(ranks) for s, ranks in sources.items())


def _check_replicas(
    ctx: Context, held: dict[str, torch.Tensor], targets: _Catalog, sources: _Catalog
) -> None:
    """Where one copy of a source will stand for the others, they must all be equal."""
    # For each shard of a tensor, the ranks that should have the same one.
    replicas: dict[tuple[object, ...], list[int]] = {}
    for name in sorted(targets.keys() & sources):
        if all(_reads_own_copy(*target, sources[name]) for target in targets[name].items()):
            continue
        for entry, holders in sources[name].items():
            for place, rank in enumerate(entry.mesh_ranks or holders):
                shard = (entry.mesh_shape, entry.layout, place if entry.mesh_ranks else 0)
                replicas.setdefault((name, entry.dtype, *shard), []).append(rank)
    doubts = [(str(key[0]), ranks) for key, ranks in replicas.items() if len(ranks) > 1]
    if not doubts:
        return
    own = {name: checksum(local_of(_OP, held[name])) for name, ranks in doubts if ctx.rank in ranks}
    sums = {rank: found for found, ranks in _exchange(ctx, own) for rank in ranks}
    for name, (first, *others) in doubts:
        for rank in others:
            if sums[rank][name] != sums[first][name]:
                raise ValueError(
                    f"[{_OP}] ranks {first} and {rank} pass different values for the source "
                    f"'{name}', which counts as replicated; make it one DTensor, or pass it on "
                    "only the ranks whose value you want"
                )


class _Side:
    """Makes DistTensors of catalog entries, on this rank's tensors where it holds them."""

    def __init__(self, ctx: Context, tensors: dict[str, torch.Tensor]) -> None:
        self._ctx = ctx
        self._tensors = tensors
        self._meshes: dict[tuple[tuple[int, ...], tuple[int, ...]], ProcessMesh] = {}
        # Shards that are not contiguous, and the copies that stand in for them.
        self.stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._storages_with_stand_ins: set[torch.UntypedStorage] = set()

    def _shard(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> DenseTensor:
        local = local_of(_OP, tensor)
        is_plain = local.is_contiguous() and not local.is_conj() and not local.is_neg()
        # Stand-ins are written last, so a tied tensor that comes after one needs one too.
        if is_plain and local.untyped_storage() not in self._storages_with_stand_ins:
            return shard_of(_OP, tensor, shape)
        self._storages_with_stand_ins.add(local.untyped_storage())
        stand_in = torch.empty(local.shape, dtype=local.dtype, device=local.device).copy_(local)
        self.stand_ins.append((local, stand_in))
        return shard_of(_OP, stand_in, shape)

    def tensor(self, name: str, entry: _Entry, holders: list[int], layout: Layout) -> DistTensor:
        key = (entry.mesh_shape or (len(holders),), entry.mesh_ranks or tuple(holders))
        if key not in self._meshes:
            self._meshes[key] = ProcessMesh(self._ctx, key[0], ranks=key[1])
        mesh, shard = self._meshes[key], None
        attr = layout.on(mesh)
        if mesh.coordinate is not None:
            shard = self._shard(self._tensors[name], attr.local_shape(self._ctx.rank))
        x = from_contiguous_shards(shard, attr, DType[entry.dtype], entry.device)
        return layout.averaged(_OP, x)


def _agree_on_catalogs(
    job: Job, target: StateDict | None, source: StateDict | None, strict: bool
) -> tuple[list[dict[str, torch.Tensor]], _Catalog, _Catalog, SkippedKeys]:
    held: list[dict[str, torch.Tensor]] = []
    meshes: dict[int, ProcessMesh] = {}
    try:
        held = [_held("target", target), _held("source", source)]
        sides = [{n: astuple(_describe(job, n, t, meshes)) for n, t in s.items()} for s in held]
        own: dict[str, Any] = {"sides": sides, "strict": bool(strict)}
    except (TypeError, ValueError, _core.DeviceError) as error:
        own = {"error": type(error).__name__, "text": str(error)}
    descriptions = _exchange(job.context, own)
    for description, ranks in descriptions:
        if "error" in description:
            kind = _ERRORS.get(description["error"], _core.DeviceError)
            raise kind(f"{description['text']} (on rank {ranks[0]})")
    targets, sources = _catalog(descriptions, 0), _catalog(descriptions, 1)
    skipped = _check_fit(targets, sources, any(each["strict"] for each, _ in descriptions))
    _check_replicas(job.context, held[1], targets, sources)
    return held, targets, sources, skipped


def copy_state_dict_(
    target: StateDict | None,
    source: StateDict | None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> SkippedKeys:
    """Writes each tensor of `source` into the one of its name in `target`, in shared rounds.

    Meshes, placements, dtypes and devices may differ; each rank receives only what it lacks. All
    ranks of the group call it, with None for a model that they have no part in. A plain tensor
    counts as replicated on the ranks that pass it. A name that several meshes hold is written on
    each, and read from one; such copies must be equal. With `strict`, both sides must have the same
    names. Otherwise the result lists those that the source lacks, and those that the target lacks.
    """
    job = job_of_group(_OP, process_group)
    ctx = job.context
    with torch.no_grad():
        held, targets, sources, skipped = _agree_on_catalogs(job, target, source, strict)
        writing, reading = _Side(ctx, held[0]), _Side(ctx, held[1])
        names = [name for name in targets if name in sources]
        pairs = []
        for name in names:
            givers = [
                reading.tensor(name, e, ranks, e.layout) for e, ranks in sources[name].items()
            ]
            for turn, (entry, holders) in enumerate(targets[name].items()):
                # The source that shares the most ranks; among equals, they take turns.
                rotated = givers[turn % len(givers) :] + givers[: turn % len(givers)]
                giver = max(rotated, key=lambda x: len(set(holders).intersection(x.mesh.ranks)))
                pairs.append(
                    (writing.tensor(name, entry, holders, entry.layout.as_target()), giver)
                )
        _core.copy_many_([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        for shard, stand_in in writing.stand_ins:
            shard.copy_(stand_in)
        torch.autograd.graph.increment_version([held[0][name] for name in names if name in held[0]])
    return skipped
