"""A nested training state as flat entries, under the dotted names that DCP gives them.

Those names do not say what held the entries, which a load needs where its target has only a
placeholder. So `NAME@type` says that NAME is a dict, list, tuple or NumPy array, and `NAME@key` has
the key that NAME ends in if that is no string or is in doubt. Both are values.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._per_rank import PerRank
from ._shards import held, is_extra_state, is_outside
from ._values import SCALARS

TYPE, KEY = "@type", "@key"

_ACCESSORS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),  # PyTorch's generators, and NumPy's old ones.
    ("getstate", "setstate"),  # Python's.
)


class Scope(IntEnum):
    """Who decides which entries a part of the state has after a load."""

    TARGET = 0
    CHECKPOINT = 1


@dataclass(frozen=True)
class Stateful:
    """An object, and the state that it gave."""

    owner: Any
    state: Any
    load: Callable[[Any], object]
    scope: Scope
    # By key, the name without the prefixes of DDP and torch.compile, if they differ.
    names: dict[str, str]


@dataclass(frozen=True)
class Optimizer:
    """The result of an optimizer's state_dict(), and its parameters if the object is known."""

    name: str
    state: Mapping[str, Any]
    parameters: list[list[torch.Tensor]] | None
    is_per_rank: bool


def joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def starts(name: str) -> Iterator[str]:
    """Of "a.b.c", "a" and "a.b"."""
    return itertools.accumulate(name.split(".")[:-1], "{}.{}".format)


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_optimizer_state(value: object) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("state"), Mapping):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups
    )


def _accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if type(value) in SCALARS or type(value) in (dict, list, tuple) or isinstance(value, type):
        return None
    for get, put in _ACCESSORS:
        if callable(getattr(value, get, None)) and callable(getattr(value, put, None)):
            return getattr(value, get), getattr(value, put)
    if (bits := getattr(value, "bit_generator", None)) is not None:
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def is_plain(value: Any) -> bool:
    """Whether it holds no tensor, and nothing else that needs an entry of its own."""
    if isinstance(value, torch.Tensor | PerRank) or is_numpy(value) or _accessors(value):
        return False
    if not isinstance(value, Mapping | list | tuple):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    if SCALARS.issuperset(map(type, items)):
        return True
    return not is_optimizer_state(value) and all(map(is_plain, items))


def is_record(value: object) -> bool:
    """Whether each of its items is an entry, even if it holds no tensor."""
    if not isinstance(value, Mapping) or isinstance(value, Counter):
        return False
    return all(isinstance(key, str) for key in value)


def _module_state(module: nn.Module) -> Stateful:
    # Detaching a DTensor takes longer than all the rest of its save.
    is_usual = type(module).state_dict is nn.Module.state_dict and "state_dict" not in vars(module)
    state = module.state_dict(keep_vars=True) if is_usual else module.state_dict()
    inner = module._modules.get("_orig_mod", module)
    prefix = "module." if isinstance(inner, nn.parallel.DistributedDataParallel) else ""
    names = {
        key: name
        for key in state
        if (name := key.replace("_orig_mod.", "").removeprefix(prefix)) != key
    }
    return Stateful(module, state, module.load_state_dict, Scope.TARGET, names)


def _object_state(value: Any) -> Stateful | None:
    if isinstance(value, nn.Module):
        return _module_state(value)
    if (accessors := _accessors(value)) is None:
        return None
    state = accessors[0]()
    is_one_value = not isinstance(state, Mapping) or not hasattr(value, "state_dict")
    scope = Scope.CHECKPOINT if is_one_value or is_plain(state) else Scope.TARGET
    return Stateful(value, state, accessors[1], scope, {})


def _parameters_of(owner: Any, state: Mapping[str, Any]) -> list[list[torch.Tensor]] | None:
    groups = [group["params"] for group in getattr(owner, "param_groups", ())]
    fit = list(map(len, groups)) == [len(group["params"]) for group in state["param_groups"]]
    return groups if fit and owner is not None else None


class StateTree:
    """It calls each state_dict() once. The entries of `optimizers` are left to the caller."""

    def __init__(self, op: str, state: Any) -> None:
        self._op = op
        # The tensors that a load fills as they are, and by name their container's name and key.
        self.weights: dict[str, torch.Tensor] = {}
        self.places: dict[str, tuple[str, str]] = {}
        # The other tensors, and NumPy's arrays.
        self.arrays: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.marks: dict[str, Any] = {}
        self.per_rank: list[str] = []
        # The plain tensors of modules that this rank has no shard of.
        self.stale: set[str] = set()
        # Both by id(): of the object, and of the dict.
        self.objects: dict[int, Stateful] = {}
        self.optimizers: dict[int, Optimizer] = {}
        self.has_placeholders = False
        if _accessors(state) is not None or is_optimizer_state(state):
            self.add("", state, Scope.TARGET, False)
        elif isinstance(state, Mapping | list | tuple):
            self.add_items("", state, Scope.TARGET, False)
        elif state is not None:
            raise TypeError(
                f"[{op}] state must be a dict, a list, a module or another object with "
                f"state_dict(), not {type(state).__name__}"
            )

    def _put(self, table: dict[str, Any], name: str, value: Any, is_per_rank: bool) -> None:
        if name in self.weights or name in self.arrays or name in self.values:
            raise ValueError(f"[{self._op}] two entries of the state have the name '{name}'")
        table[name] = value
        if is_per_rank:
            self.per_rank.append(name)

    def mark(self, name: str, kind: str, is_per_rank: bool) -> None:
        if name:
            self._put(self.marks, name + TYPE, kind, is_per_rank)

    def add(self, name: str, value: Any, scope: Scope, is_per_rank: bool) -> None:
        if type(value) in SCALARS:
            self._put(self.values, name, value, is_per_rank)
        elif isinstance(value, torch.Tensor):
            self._put(self.arrays, name, value, is_per_rank)
        elif is_numpy(value):
            self._put(self.arrays, name, value, is_per_rank)
            self.mark(name, "numpy", is_per_rank)
        elif isinstance(value, PerRank):
            self.add(name, value.value, Scope.CHECKPOINT, True)
        elif (found := self.objects.get(id(value)) or _object_state(value)) is not None:
            self.objects[id(value)] = found
            self._add_object(name, found, is_per_rank)
        elif is_optimizer_state(value):
            self._add_optimizer(name, value, None, is_per_rank)
        elif (scope is Scope.CHECKPOINT or not is_record(value)) and is_plain(value):
            self._put(self.values, name, value, is_per_rank)
        else:
            self.add_items(name, value, scope, is_per_rank)

    def _add_optimizer(self, name: str, state: Any, owner: Any, is_per_rank: bool) -> None:
        if id(state) in self.optimizers:
            first = self.optimizers[id(state)].name
            raise ValueError(f"[{self._op}] '{first}' and '{name}' are the same optimizer")
        self.optimizers[id(state)] = Optimizer(
            name, state, _parameters_of(owner, state), is_per_rank
        )

    def _add_object(self, name: str, found: Stateful, is_per_rank: bool) -> None:
        state = found.state
        self.has_placeholders |= bool(found.names)
        if is_optimizer_state(state):
            self._add_optimizer(name, state, found.owner, is_per_rank)
        elif found.names:
            renamed = {found.names.get(key, key): value for key, value in state.items()}
            self.add_items(name, renamed, found.scope, is_per_rank, is_module=True)
        elif is_record(state):
            self.add_items(name, state, found.scope, is_per_rank)
        elif name:
            self.add(name, state, found.scope, is_per_rank)
        else:
            kind = type(found.owner).__name__
            raise TypeError(f"[{self._op}] a {kind} needs a name; put it into a dict")

    def add_items(
        self, name: str, items: Any, scope: Scope, is_per_rank: bool, *, is_module: bool = False
    ) -> None:
        is_mapping = isinstance(items, Mapping)
        kind = "dict" if is_mapping else "list" if isinstance(items, list) else "tuple"
        self.mark(name, kind, is_per_rank)
        self.has_placeholders |= bool(name) and not items
        prefix = f"{name}." if name else ""
        has_weights, mark_count = scope is Scope.TARGET and not is_per_rank, len(self.marks)
        for key, value in items_of(items):
            own = f"{prefix}{key}"
            if is_mapping and not isinstance(key, str):
                self._put(self.marks, own + KEY, key, is_per_rank)
            if is_extra_state(key):
                self.add(own, value, Scope.CHECKPOINT, is_per_rank)
            elif has_weights and isinstance(value, torch.Tensor):
                self._put(self.weights, own, value, False)
                self.places[own] = name, str(key)
            else:
                self.add(own, value, scope, is_per_rank)
        if name and is_mapping and len(self.marks) > mark_count:
            self._mark_doubtful_keys(prefix, items, is_per_rank)
        of_module = items.values() if is_module or hasattr(items, "_metadata") else ()
        if is_outside(next((x for x in of_module if isinstance(x, DTensor)), None)):
            self.stale.update(prefix + key for key in items.keys() - held(items).keys())

    def _mark_doubtful_keys(self, prefix: str, items: Mapping[Any, Any], is_per_rank: bool) -> None:
        """The key "a.b" beside a dict "a" would be taken for the key "b" in that dict."""
        for key in items:
            if isinstance(key, str) and any(prefix + k + TYPE in self.marks for k in starts(key)):
                self._put(self.marks, prefix + key + KEY, key, is_per_rank)

    def has_only_weights(self) -> bool:
        others = (self.arrays, self.values, self.per_rank, self.optimizers, self.has_placeholders)
        return not any(others)
