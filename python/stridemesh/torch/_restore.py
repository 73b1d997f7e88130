"""What a load reads for a nested state, and what it then does to the state's objects."""

import contextlib
import copy
import math
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._per_rank import PerRank
from ._dtensor import torch_dtype
from ._meta import Materializer
from ._optimizer_state import Parameters, SavedGroups, check_same_kind
from ._shards import is_extra_state
from ._state_tree import (
    Optimizer,
    Scope,
    Stateful,
    StateTree,
    is_numpy,
    is_plain,
    is_record,
    items_of,
    joined,
)
from ._stored import Stored
from ._values import decode

_OP = "load_into"


class _At(NamedTuple):
    """Where in the state an entry is."""

    stored: Stored
    scope: Scope = Scope.TARGET
    # An object gets a new state. The caller's own dicts and lists change in place.
    is_in_object: bool = False
    # The parameter that it is optimizer state of.
    parameter: torch.Tensor | None = None

    def following_checkpoint(self) -> "_At":
        return self._replace(scope=Scope.CHECKPOINT)


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _assign(container: Any, content: Any) -> None:
    if isinstance(container, PerRank):
        container.value = content
    elif isinstance(container, list):
        container[:] = content
    else:
        container.clear()
        for key, value in content.items():
            container[key] = value


class Restore:
    """Making it allocates what the state lacks, and changes nothing. Then the tensors are read."""

    def __init__(
        self,
        state: Any,
        tree: StateTree,
        contents: Mapping[str, Any],
        ranks: tuple[int, int],
        meta: Materializer,
        strict: bool,
    ) -> None:
        self._tree, self._meta, self._strict = tree, meta, strict
        rank, count = ranks
        saved_count = contents.get("values", {}).get("@ranks")
        self._has_same_ranks = saved_count == str(count)
        self._own = Stored(contents if saved_count else {}, rank if self._has_same_ranks else 0)
        self._parameters = Parameters(tree) if tree.optimizers else None
        # The targets, as in StateTree. Each value is the JSON that it is expected to have.
        self.weights: dict[str, torch.Tensor] = {}
        self.arrays: dict[str, Any] = {}
        self.values: dict[str, str] = {}
        self.per_rank: list[str] = []
        # What is left as it is, even by a strict load.
        self.left: list[str] = []
        self._objects: list[tuple[str, Stateful, Any]] = []
        self._loaded: list[Stateful] = []
        self._assignments: list[tuple[Any, Any]] = []

        at = _At(Stored(contents))
        if id(state) in tree.objects or id(state) in tree.optimizers:
            self._new("", state, at)
        elif state is not None and self._new_items("", state, at, {}) is not state:
            raise TypeError(f"[{_OP}] a {type(state).__name__} cannot take values; pass a dict")

    def _want(self, table: dict[str, Any], name: str, target: Any, at: _At) -> None:
        table[name] = target
        if at.stored.is_per_rank:
            self.per_rank.append(name)

    def _missing(self, name: str, old: Any, at: _At) -> Any:
        """The library refuses or lists it."""
        if isinstance(old, torch.Tensor) or is_numpy(old):
            self._want(self.arrays, name, old, at)
        else:
            self._want(self.values, name, "null", at)
        return old

    def _new(self, name: str, old: Any, at: _At) -> Any:
        """What takes the place of `old`."""
        if isinstance(old, PerRank):
            return self._new_per_rank(name, old, at)
        if (found := self._tree.objects.get(id(old))) is not None:
            self._add_object(name, found, at)
            return old
        if (optimizer := self._tree.optimizers.get(id(old))) is not None:
            return self._new_optimizer(optimizer, at)
        if at.scope is Scope.TARGET:
            if isinstance(old, torch.Tensor) or is_numpy(old):
                self._want(self.arrays, name, old, at)
                return old
            has_names = is_record(old) and (bool(old) or hasattr(old, "_metadata"))
            if (has_names and name not in at.stored.values) or not is_plain(old):
                return self._new_items(name, old, at, {})
        return self._saved(name, old, at.following_checkpoint())

    def _new_items(self, name: str, old: Any, at: _At, names: Mapping[str, str]) -> Any:
        prefix = f"{name}." if name else ""
        has_weights = not at.stored.is_per_rank
        changes = {}
        for key, value in items_of(old):
            own = f"{prefix}{names.get(key, key)}"
            if is_extra_state(key):
                new = self._new(own, value, at.following_checkpoint())
            elif has_weights and isinstance(value, torch.Tensor):
                self.weights[own] = value
                continue
            else:
                new = self._new(own, value, at)
            if new is not value:
                changes[key] = new
        if not changes:
            return old
        content = dict(items_of(old)) | changes
        if isinstance(old, Mapping):
            return self._with_content(old, content, at)
        kind = list if isinstance(old, list) else tuple
        return self._with_content(old, kind(content.values()), at)

    def _with_content(self, old: Any, content: Any, at: _At) -> Any:
        """`content`, in the container of the target if that can hold it."""
        if isinstance(content, tuple):
            fits = isinstance(old, tuple) and hasattr(old, "_make") and len(old) == len(content)
            return old._make(content) if fits else content
        if not isinstance(old, MutableMapping if isinstance(content, dict) else list):
            return content
        if not at.is_in_object:
            self._assignments.append((old, content))
            return old
        if not isinstance(old, dict):
            return content
        _assign(new := copy.copy(old), content)
        return new

    def _new_per_rank(self, name: str, old: PerRank, at: _At) -> Any:
        at = at._replace(stored=self._own, scope=Scope.CHECKPOINT)
        if not self._has_same_ranks:
            return self._missing(name, old, at)
        new = self._new(name, old.value, at)
        if at.is_in_object:
            return PerRank(new)
        self._assignments.append((old, new))
        return old

    def _add_object(self, name: str, found: Stateful, at: _At) -> None:
        at = _At(at.stored, found.scope, True)
        if isinstance(found.owner, nn.Module):
            self._meta.add_module(name, found.owner)
            # DCP keeps the prefixes of a module that it is given itself.
            has_prefixes = any(at.stored.has(joined(name, key)) for key in found.names)
            new = self._new_items(name, found.state, at, {} if has_prefixes else found.names)
        elif not name and id(found.state) not in self._tree.optimizers:
            new = self._new_items(name, found.state, at, {})
        else:
            new = self._new(name, found.state, at)
            if new is found.state and found.scope is Scope.CHECKPOINT and not at.stored.has(name):
                return
        self._objects.append((name, found, new))

    def _saved(self, name: str, old: Any, at: _At) -> Any:
        """What the checkpoint has under the name, in the tensors of `old` where they fit."""
        stored = at.stored
        if name in stored.values:
            self._want(self.values, name, stored.values[name], at)
            new = decode(name, stored.values[name])
            return self._with_content(old, new, at) if type(new) in (dict, tuple) else new
        if name in stored.tensors:
            new = self._tensor_for(name, old, at)
            self._want(self.arrays, name, new, at)
            return new
        if name in stored.unreadable:
            raise ValueError(f"[{_OP}, '{name}'] {stored.unreadable[name]}")
        if stored.has(name):
            return self._saved_items(name, old, at)
        if isinstance(old, Mapping) and not old and not self._own.has(name):
            return old  # DCP saves nothing for it.
        return self._missing(name, old, at)

    def _saved_items(self, name: str, old: Any, at: _At) -> Any:
        stored, kind = at.stored, at.stored.type_of(name)
        known = {str(k): (k, x) for k, x in items_of(old)} if _is_container(old) else {}
        saved = dict.fromkeys(stored.keys(name, known))
        own = (key for key in known if key in saved or not kind or self._own.has(f"{name}.{key}"))
        keys = list(dict.fromkeys(own) | saved)
        if kind is None and _is_container(old):
            kind = "dict" if isinstance(old, Mapping) else "list"
            kind = "tuple" if isinstance(old, tuple) else kind
        is_numbered = set(keys) == set(map(str, range(len(keys))))
        is_sequence = is_numbered and kind != "dict"
        content = {}
        for text in sorted(keys, key=int) if is_sequence else keys:
            key, value = known.get(text, (text, None))
            key = stored.key_of(f"{name}.{text}", key if isinstance(old, Mapping) else text)
            content[key] = self._new(f"{name}.{text}", value, at)
        if not is_sequence:
            return self._with_content(old, content, at)
        return self._with_content(old, (tuple if kind == "tuple" else list)(content.values()), at)

    def _tensor_for(self, name: str, old: Any, at: _At) -> Any:
        info = at.stored.tensors[name]
        shape, dtype = tuple(info["shape"]), torch_dtype(info["dtype"])
        if isinstance(old, DTensor) and not old.is_meta:
            return old
        if isinstance(old, torch.Tensor) and not old.is_meta:
            is_same = (old.shape, old.dtype) == (shape, dtype)
            return old if is_same else torch.empty(shape, dtype=dtype, device=old.device)
        if is_numpy(old) or at.stored.type_of(name) == "numpy":
            is_same = is_numpy(old) and (old.shape, old.dtype.name) == (shape, info["dtype"].name)
            if is_same and old.flags.writeable:
                return old
            return torch.empty(shape, dtype=dtype, device="cpu").numpy()
        if at.parameter is not None and not name.endswith(".step"):
            parameter = self._meta.real(at.parameter)
            if parameter.shape == shape:
                return torch.empty_like(parameter, dtype=dtype)
            if shape:
                return parameter.new_empty(shape, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _new_optimizer(self, optimizer: Optimizer, at: _At) -> Any:
        assert self._parameters is not None
        name, old = optimizer.name, optimizer.state
        at = at.following_checkpoint()
        if not at.stored.below(joined(name, "param_groups")):
            self._missing(joined(name, "param_groups"), None, at)
            return old
        saved = SavedGroups(optimizer, self._parameters, at.stored)
        # Its dicts may be those that the optimizer itself uses.
        inside = at._replace(is_in_object=True)
        groups = []
        for number, group in enumerate(old["param_groups"]):
            options = saved.options(number).items()
            check_same_kind(name, group, dict(options))
            new = {key: self._saved(entry, group.get(key), inside) for key, entry in options}
            groups.append({**group, **new})
        content = {"state": self._new_states(optimizer, saved, inside), "param_groups": groups}
        for key in [key for key in old if key not in content]:
            content[key] = self._new(joined(name, key), old[key], inside)
        return self._with_content(old, content, at)

    def _new_states(self, optimizer: Optimizer, saved: SavedGroups, at: _At) -> dict[Any, Any]:
        prefix, old = joined(optimizer.name, "state"), optimizer.state["state"]
        new = dict(old)
        for number, group in enumerate(optimizer.state["param_groups"]):
            keys = saved.keys[number]
            parameters = self._parameters_for(optimizer, number, keys, at.stored)
            for own, key, parameter in zip(group["params"], keys, parameters, strict=True):
                name = f"{prefix}.{key}"
                if at.stored.has(name):
                    new[own] = self._saved(name, old.get(own, {}), at._replace(parameter=parameter))
                elif key not in saved and self._strict:
                    raise ValueError(
                        f"[{_OP}, '{name}'] the saved optimizer does not have this parameter; "
                        "strict=False leaves its state as it is"
                    )
                elif key not in saved or (own in old and isinstance(own, str)):
                    self.left.append(name)  # DCP's set_state_dict() insists on every entry.
                else:  # It had not had a gradient.
                    new.pop(own, None)
        for key in at.stored.below(prefix):  # Some optimizers keep counters beside the parameters.
            name = f"{prefix}.{key}"
            is_entry = "." not in key and at.stored.is_leaf(name)
            if is_entry and at.stored.key_of(name, key) not in saved:
                new[key] = self._saved(name, old.get(key), at)
        return new

    def _parameters_for(
        self, optimizer: Optimizer, number: int, keys: list[Any], stored: Stored
    ) -> list[Any]:
        """The tensors whose layouts the new state of a group gets."""
        assert self._parameters is not None
        if optimizer.parameters is not None:
            return optimizer.parameters[number]
        by_name = self._parameters.by_name
        if all(key in by_name for key in keys):
            return [by_name[key] for key in keys]

        def largest(name: str) -> tuple[int, ...] | None:
            found = (stored.tensors.get(f"{name}.{rest}") for rest in stored.below(name))
            shapes = [tuple(info["shape"]) for info in found if info is not None]
            return max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=None)

        shapes = [largest(joined(optimizer.name, f"state.{key}")) for key in keys]
        return list(self._parameters.of_shapes(shapes))

    def load_objects(self) -> None:
        for name, found, new in self._objects:
            self._loaded.append(found)
            try:
                found.load(new)
            except Exception as error:
                kind = type(found.owner).__name__
                raise ValueError(
                    f"[{_OP}, '{name or kind}'] the {kind} refuses the saved state: "
                    f"{type(error).__name__}: {error}"
                ) from error

    def undo(self) -> None:
        """After load_objects() has failed on any rank."""
        for found in reversed(self._loaded):
            with contextlib.suppress(Exception):  # The first error is the one to report.
                found.load(found.state)

    def assign(self) -> None:
        for container, content in self._assignments:
            _assign(container, content)
