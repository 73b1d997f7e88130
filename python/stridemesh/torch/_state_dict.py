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
from .._core import Context, DistTensor, DType, ProcessMesh, _bridge
from ._dtensor import from_contiguous_shards, local_of, on_torch_stream, own_dtype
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
    _core.from_dlpack(local)  # Refuses, while all ranks can still be told.
    if not isinstance(tensor, DTensor):
        return _Entry(dtype, local.device.type, (), (), Layout(tuple(tensor.shape), (), (None,)))
    if id(tensor.device_mesh) not in meshes:
        meshes[id(tensor.device_mesh)] = job.process_mesh(op, tensor.device_mesh)
    mesh, layout = meshes[id(tensor.device_mesh)], layout_of(op, tensor)
    expected = layout.on(mesh).local_shape(job.context.rank)
    if local.shape != expected:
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


def _check_fit(targets: _Catalog, sources: _Catalog, strict: bool) -> None:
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


class _Side:
    """Makes DistTensors of catalog entries, on this rank's tensors where it holds them."""

    def __init__(self, ctx: Context, tensors: dict[str, torch.Tensor]) -> None:
        self._ctx = ctx
        self._tensors = tensors
        self._meshes: dict[tuple[tuple[int, ...], tuple[int, ...]], ProcessMesh] = {}
        # Shards that are not contiguous, and the copies that stand in for them.
        self.stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []

    def tensor(self, name: str, entry: _Entry, holders: list[int]) -> DistTensor:
        key = (entry.mesh_shape or (len(holders),), entry.mesh_ranks or tuple(holders))
        if key not in self._meshes:
            self._meshes[key] = ProcessMesh(self._ctx, key[0], ranks=key[1])
        mesh, shard = self._meshes[key], None
        if mesh.coordinate is not None:
            local = local_of(_OP, self._tensors[name]).detach()
            shard = local.resolve_conj().resolve_neg().contiguous()
            if shard is not local:
                self.stand_ins.append((local, shard))
        attr = entry.layout.on(mesh)
        return from_contiguous_shards(shard, attr, DType[entry.dtype], entry.device)


def _agree_on_catalogs(
    job: Job, target: StateDict | None, source: StateDict | None, strict: bool
) -> tuple[list[dict[str, torch.Tensor]], _Catalog, _Catalog]:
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
    _check_fit(targets, sources, any(description["strict"] for description, _ in descriptions))
    return held, targets, sources


def copy_state_dict_(
    target: StateDict | None,
    source: StateDict | None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Writes each tensor of `source` into the one of its name in `target`, in shared rounds.

    Meshes, placements, dtypes and devices may differ; each rank receives only what it lacks. All
    ranks of the group call it, with None for a model that they have no part in. A plain tensor
    counts as replicated on the ranks that pass it. A name that several meshes hold is written on
    each, and read from one. With `strict`, both sides must have the same names.
    """
    job = job_of_group(_OP, process_group)
    ctx = job.context
    with on_torch_stream(torch.device(ctx.device)), torch.no_grad():
        held, targets, sources = _agree_on_catalogs(job, target, source, strict)
        writing, reading = _Side(ctx, held[0]), _Side(ctx, held[1])
        names = [name for name in targets if name in sources]
        pairs = []
        for name in names:
            givers = [reading.tensor(name, *version) for version in sources[name].items()]
            for turn, (entry, holders) in enumerate(targets[name].items()):
                # The source that shares the most ranks; among equals, they take turns.
                rotated = givers[turn % len(givers) :] + givers[: turn % len(givers)]
                giver = max(rotated, key=lambda x: len(set(holders).intersection(x.mesh.ranks)))
                pairs.append((writing.tensor(name, entry, holders), giver))
        _core.copy_many_([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        for shard, stand_in in writing.stand_ins:
            shard.copy_(stand_in)
        torch.autograd.graph.increment_version([held[0][name] for name in names if name in held[0]])
