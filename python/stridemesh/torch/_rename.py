"""A trainer's tensors under other names and views: the recorder, run backwards."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ._dtensor import local_of
from ._pieces import Box, Piece, TooScattered, limited, row_major
from ._recorder import Part
from ._shards import Reader
from ._stand_in import Source, StandIn, stand_in
from ._tracer import Tracer

Rename = Callable[
    [dict[str, torch.Tensor]], Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
]


def trace(op: str, rename: Rename, state: Mapping[str, torch.Tensor]) -> dict[str, StandIn]:
    """By new name, which elements of `state` each tensor has."""
    tracer = Tracer(op, "rename")
    stand_ins: dict[str, torch.Tensor] = {
        name: stand_in(Source(name, tuple(tensor.shape), tensor.dtype), tracer.handle)
        for name, tensor in state.items()
    }

    def call() -> list[tuple[Any, Any]]:
        result = rename(stand_ins)
        if not isinstance(result, Iterable):
            raise TypeError(f"[{op}] rename must give a dict or pairs, not {type(result).__name__}")
        return list(result.items() if isinstance(result, Mapping) else result)

    views: dict[str, StandIn] = {}
    for name, view in tracer.run(call):
        if not isinstance(name, str) or not isinstance(view, StandIn):
            raise TypeError(
                f"[{op}] rename must give names and views of its argument's tensors, but gives "
                f"{name!r} and a {type(view).__name__}"
            )
        if name in views:
            raise ValueError(f"[{op}] rename gives the name '{name}' twice")
        for piece in view.pieces:
            source = piece.source
            if source.constant is not None:
                raise ValueError(f"[{op}] rename joins other values to the weights in '{name}'")
            if source.dtype != view.dtype or source.rounded_to is not None:
                raise ValueError(
                    f"[{op}] rename casts '{source.name}' for '{name}'; use quantize= for that"
                )
        views[name] = view
    return views


def unchanged(view: StandIn) -> str | None:
    """The name of the tensor that `view` is, if only its name is new."""
    if len(view.pieces) != 1:
        return None
    (piece,) = view.pieces
    (original,) = Piece.all_of(piece.source, piece.source.shape)
    is_same = view.dims == piece.source.shape and sorted(piece.axes) == sorted(original.axes)
    return piece.source.name if is_same else None


def _boxes(view: StandIn, piece: Piece[Source], held: Part) -> Iterator[Box]:
    local = held.local
    parts = list(piece.inverted(held.shape, 0, row_major(view.dims)))
    for dim, (start, size) in enumerate(zip(held.offset, local.shape, strict=True)):
        parts = [inside for part in parts for inside in part.clipped(dim, start, start + size)]
    for part in parts:
        for inverse in part.inverted(view.dims, int(local.storage_offset()), local.stride()):
            yield from inverse.boxes()


def parts_of(op: str, name: str, view: StandIn, held: Callable[[str], list[Part]]) -> list[Part]:
    """The boxes of `view` that are in this rank's memory, given those of each original tensor."""
    try:
        return limited(
            Part(part.local.as_strided(b.sizes, b.strides, b.offset), name, view.dims, b.origin)
            for piece in view.pieces
            for part in held(piece.source.name)
            for b in _boxes(view, piece, part)
        )
    except TooScattered as error:
        raise ValueError(f"[{op}] cannot record rename for '{name}': {error}") from None


def _held_parts(reader: Reader, name: str, tensor: torch.Tensor) -> list[Part]:
    """This rank's shard, as boxes."""
    shape, local = tuple(tensor.shape), local_of(reader.op_for(name), tensor).detach()
    if not isinstance(tensor, DTensor):
        return [Part(local, name, shape, (0,) * len(shape))]
    _, attr, expected = reader.layout(name, tensor)
    if attr.pending is not None:
        raise ValueError(f"[{reader.op_for(name)}] rename cannot take views of a Partial tensor")
    if 0 in expected:
        return []
    if local.shape != expected:
        raise ValueError(
            f"[{reader.op_for(name)}] the shard has shape {tuple(local.shape)}, not {expected}"
        )
    runs = []
    for dim in range(len(shape)):
        spans = attr.held(attr.mesh.context.rank, dim)
        places = itertools.accumulate((stop - start for start, stop in spans), initial=0)
        runs.append([(a, slice(at, at + b - a)) for (a, b), at in zip(spans, places, strict=False)])
    return [
        Part(local[tuple(index for _, index in box)], name, shape, tuple(at for at, _ in box))
        for box in itertools.product(*runs)
    ]


class Renamed(NamedTuple):
    # Those of which only the name is new.
    tensors: dict[str, torch.Tensor]
    parts: list[Part]
    # By new name, the names of the tensors that it comes from.
    origins: dict[str, tuple[str, ...]]


def renamed(op: str, reader: Reader, rename: Rename, state: Mapping[str, torch.Tensor]) -> Renamed:
    parts = functools.cache(lambda name: _held_parts(reader, name, state[name]))
    found = Renamed({}, [], {})
    for name, view in trace(op, rename, state).items():
        found.origins[name] = view.weights
        if (original := unchanged(view)) is not None:
            found.tensors[name] = state[original]
        else:
            found.parts.extend(parts_of(op, name, view, parts))
    return found
