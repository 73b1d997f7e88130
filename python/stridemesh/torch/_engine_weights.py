"""Finds the tensors of an engine, and notices when PyTorch has moved or replaced one."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._core import _bridge

# How far to look from a loader: from a method to its object, to a runner, to a model.
_DEPTH = 4

# A container, a key, and what was there.
_Link = tuple[Any, Any, Any]


@dataclass(frozen=True)
class Weight:
    name: str
    owner: torch.Tensor
    is_buffer: bool
    # The way to it from the loader.
    path: tuple[_Link, ...]

    @property
    def tensor(self) -> torch.Tensor:
        """This rank's part."""
        return _local(self.owner)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_plain(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and tensor.layout == torch.strided


def _has_memory(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    local = _local(value)
    return is_plain(local) and not local.is_meta


def _items(table: Any) -> list[tuple[Any, Any]]:
    return list(table.items() if isinstance(table, Mapping) else enumerate(table))


def weights_of(holder: Any, path: tuple[_Link, ...] = (), prefix: str = "") -> Iterator[Weight]:
    """Of a module, or of a dict or list that holds tensors."""
    is_module = isinstance(holder, nn.Module)
    for table in [holder._parameters, holder._buffers] if is_module else [holder]:
        for key, value in _items(table):
            if _has_memory(value):
                is_buffer = is_module and table is holder._buffers
                link = (table, key, value)
                yield Weight(f"{prefix}{key}", value, is_buffer, (*path, link))
    for key, child in holder._modules.items() if is_module else ():
        if child is not None:
            yield from weights_of(child, (*path, (holder._modules, key, child)), f"{prefix}{key}.")


def _captured(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__]
    found = inspect.getclosurevars(function)
    return [*found.nonlocals.values(), *found.globals.values(), *(function.__defaults__ or ())]


def holders_near(loader: Any) -> list[list[Weight]]:
    """The weights of each module, dict, list or object that a loader refers to."""
    holders: list[list[Weight]] = []
    seen: set[int] = set()
    level: list[tuple[Any, tuple[_Link, ...]]] = [(loader, ())]
    for _ in range(_DEPTH + 1):
        below: list[tuple[Any, tuple[_Link, ...]]] = []
        for value, path in level:
            if id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
                continue
            seen.add(id(value))
            if isinstance(value, nn.Module):
                holders.append(list(weights_of(value, path)))
            elif isinstance(value, torch.Tensor):
                if not path and _has_memory(value):
                    name = f"a tensor of shape {tuple(value.shape)}"
                    holders.append([Weight(name, value, False, ())])
            elif (
                inspect.isfunction(value)
                or inspect.ismethod(value)
                or isinstance(value, functools.partial)
            ):
                below += [(inner, ()) for inner in _captured(value)]
            else:
                is_table = isinstance(value, dict | list | tuple)
                table = value if is_table else getattr(value, "__dict__", {})
                holders.append(list(weights_of(table, path)))
                below += [(v, (*path, (table, key, v))) for key, v in _items(table)]
        level = below
    return [weights for weights in holders if weights]


class Places:
    """Where some weights are now. The caller keeps that memory alive, so that none is reused."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        weights = list(weights)
        links = {(id(link[0]), link[1]): link for weight in weights for link in weight.path}
        self._tables, self._keys, self._values = ([x[k] for x in links.values()] for k in range(3))
        self._survey = _bridge.Survey([weight.owner for weight in weights], DTensor)

    def have_changed(self) -> bool:
        """It is asked before each transfer, so its loops run in C."""
        try:
            if not _bridge.holds_all(self._tables, self._keys, self._values):
                return True
        except LookupError:
            return True
        return not self._survey.is_current()
