"""The tensors of a save or load, as the Blocks and shards that the library takes."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from .._block import Block, NamedShard
from .._core import DType
from ._rename import Rename, Renamed, renamed
from ._shards import Reader, entry, is_outside, unwrapped

_PLAIN = (torch.Tensor, nn.Parameter)
_DTYPES = {getattr(torch, name, None) for name in DType.__members__}


def _entries(reader: Reader, tensors: Mapping[str, Any]) -> list[Any]:
    """Host memory gets no watcher, which costs more than a small tensor's I/O: the call blocks."""
    found: list[Any] = []
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            found.append(Block(tensor, name, tensor.shape, (0,) * tensor.ndim))
            continue
        local, attr = tensor, None
        if isinstance(tensor, DTensor):
            if is_outside(tensor):
                continue
            layout, attr, _ = reader.layout(name, tensor)
            if "avg" in layout.partial:
                op = reader.op_for(name)
                raise ValueError(f'[{op}] cannot save Partial("avg"); redistribute() it')
            local = tensor._local_tensor
        if not _is_simple(local):
            found.append(entry(name, *reader.shard(name, unwrapped(tensor))))
            continue
        capsule: Any = torch.to_dlpack(local)  # type: ignore[attr-defined]
        if attr is None:
            found.append(Block(capsule, name, local.shape, (0,) * local.ndim))
        else:
            found.append(NamedShard(capsule, name, attr))
    return found


def _is_simple(x: torch.Tensor) -> bool:
    if type(x) not in _PLAIN or not x.is_cpu or x.layout is not torch.strided or x.is_nested:
        return False
    if x.dtype not in _DTYPES or x.is_conj() or x.is_neg() or not x.is_contiguous():
        return False
    return 0 < x.nbytes <= x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize


def under_saved_names(
    op: str, reader: Reader, rename: Rename | Mapping[str, str] | None, weights: dict[str, Any]
) -> Renamed:
    if rename is None:
        return Renamed(weights, [], {})
    state = {name: unwrapped(x) for name, x in weights.items() if not is_outside(x)}
    if isinstance(rename, Mapping):
        names = rename
        return renamed(op, reader, lambda s: ((names.get(n, n), x) for n, x in s.items()), state)
    if not callable(rename):
        raise TypeError(f"[{op}] rename must be a function or a dict, not {type(rename).__name__}")
    return renamed(op, reader, rename, state) if state else Renamed({}, [], {})


def side_of(op: str, reader: Reader, weights: Renamed, arrays: Mapping[str, Any]) -> list[Any]:
    for name in weights.origins.keys() & arrays.keys():
        raise ValueError(f"[{op}] rename gives the name '{name}', which another entry has")
    blocks = itertools.starmap(Block, weights.parts)
    return [*_entries(reader, weights.tensors), *blocks, *_entries(reader, arrays)]


def count_writes(targets: Iterable[Any]) -> None:
    """Tells autograd of a load, as the watchers would have."""
    tensors = [x for x in targets if isinstance(x, torch.Tensor)]
    increment_version(tensors + [x._local_tensor for x in tensors if isinstance(x, DTensor)])
