"""An optimizer's state by parameter name, as DCP's get_state_dict() has it.

Pipeline stages number their parameters and groups alike. So a save numbers the groups of all ranks
together, and a load finds each parameter's group by its name.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ._shards import memory_of
from ._state_tree import Optimizer, Scope, StateTree, joined
from ._stored import Stored
from ._values import decode

# For each parameter of each group: the name of the module that has it, and its name in that.
Places = list[list[tuple[str, str]]]
_MEMBERS = ("params", "param_names")


class Parameters:
    """Finds an optimizer's parameters among the other tensors of a state."""

    def __init__(self, tree: StateTree) -> None:
        self._tree = tree
        # Of tied weights the first name counts, as in named_parameters().
        self._by_id = {id(x): name for name, x in reversed(tree.weights.items())}

    @functools.cached_property
    def _by_memory(self) -> dict[Hashable, str]:
        return {memory_of(x): name for name, x in reversed(self._tree.weights.items())}

    @functools.cached_property
    def by_name(self) -> dict[str, torch.Tensor]:
        """Under its name in its module, and under its name in the state."""
        weights = self._tree.weights
        return {self._tree.places[name][1]: x for name, x in reversed(weights.items())} | weights

    def places(self, optimizer: Optimizer) -> Places | None:
        groups = optimizer.state["param_groups"]
        if optimizer.parameters is not None:
            names = [
                [self._by_id.get(id(x)) or self._by_memory.get(memory_of(x), "") for x in group]
                for group in optimizer.parameters
            ]
            if all(map(all, names)):
                return [[self._tree.places[name] for name in group] for group in names]
        for member in _MEMBERS:
            if all(isinstance(name, str) for group in groups for name in group.get(member, [0])):
                return [[("", name) for name in group[member]] for group in groups]
        return None

    def of_shapes(self, shapes: list[tuple[int, ...] | None]) -> Iterator[torch.Tensor | None]:
        """For a group with no names, in which parameters usually keep the model's order.

        It only chooses layouts, so a wrong guess changes no value.
        """
        weights = self._tree.weights
        candidates: dict[Any, list[torch.Tensor]] = {}
        for name in reversed(self._by_memory.values()):
            candidates.setdefault(tuple(weights[name].shape), []).append(weights[name])
        turns = {}
        for shape in candidates.keys() & shapes:
            found = [x for x in candidates[shape] if x.requires_grad] or candidates[shape]
            # A state dict does not say which tensors are buffers, but FSDP shards none of those.
            sharded: list[torch.Tensor] = [x for x in found if isinstance(x, DTensor)]
            turns[shape] = itertools.cycle(
                sharded if len(sharded) >= shapes.count(shape) else found
            )
        return (next(turns[shape]) if shape in turns else None for shape in shapes)


def add_optimizer(
    tree: StateTree, optimizer: Optimizer, own: Places | None, of_ranks: list[Places]
) -> None:
    """For a save. `of_ranks` has each distinct list of groups that a rank gives this name."""
    name, state, is_per_rank = optimizer.name, optimizer.state, optimizer.is_per_rank
    groups = state["param_groups"]
    numbers, members = list(range(len(groups))), [group["params"] for group in groups]
    if own is not None:
        every = [(k, tuple(map(tuple, g))) for found in of_ranks for k, g in enumerate(found)]
        number_of = {group: number for number, group in enumerate(dict.fromkeys(every))}
        numbers = [number_of[k, tuple(group)] for k, group in enumerate(own)]
        is_one_module = len({module for _, group in every for module, _ in group}) == 1
        members = [[key if is_one_module else joined(at, key) for at, key in g] for g in own]
    keys = {
        old: new
        for group, names in zip(groups, members, strict=True)
        for old, new in zip(group["params"], names, strict=True)
    }

    def add(prefix: str, items: Any) -> None:
        tree.add_items(prefix, items, Scope.CHECKPOINT, is_per_rank)

    add(name, {key: x for key, x in state.items() if key not in ("state", "param_groups")})
    add(joined(name, "state"), {keys.get(key, key): x for key, x in state["state"].items()})
    tree.mark(joined(name, "param_groups"), "list", is_per_rank)
    for number, group, names in zip(numbers, groups, members, strict=True):
        add(joined(name, f"param_groups.{number}"), {**group, "params": names})


def check_same_kind(name: str, group: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """A checkpoint names no class, and most options come and go with PyTorch's versions."""
    defining = ("betas", "momentum", "alpha", "rho", "etas", "lr_decay", "beta2_decay", "ns_steps")
    for option in defining:
        if saved and option in group and option not in saved:
            raise ValueError(
                f"[load_into] the optimizer '{name}' has the option '{option}', but the saved one "
                f"has only {sorted(saved)}, so it is of another kind; to start a new optimizer, "
                "leave it out of the state"
            )


class SavedGroups:
    """Pairs the parameters and groups of an optimizer with those in a checkpoint."""

    def __init__(self, optimizer: Optimizer, parameters: Parameters, stored: Stored) -> None:
        self._optimizer, self._stored = optimizer, stored
        self._op = f"load_into, '{optimizer.name}'" if optimizer.name else "load_into"
        self._prefix = joined(optimizer.name, "param_groups")
        # By the name of each saved group, its parameters.
        self._saved: dict[str, list[Any]] = {}
        for number in itertools.count():
            if (name := f"{self._prefix}.{number}.params") not in stored.values:
                break
            self._saved[name.removesuffix(".params")] = decode(name, stored.values[name])
        if not self._saved:  # DCP's flatten_optimizer_state_dict has a group for each parameter.
            keys = (rest.rpartition(".")[0] for rest in stored.below(self._prefix))
            self._saved = {f"{self._prefix}.{key}": [key] for key in keys}
        self._group_of = {key: name for name, keys in reversed(self._saved.items()) for key in keys}

        # For each parameter of each group, its key in the checkpoint.
        self.keys: list[list[Any]]
        places = parameters.places(optimizer)
        if places is not None and all(isinstance(key, str) for key in self._group_of):
            self.keys = self._by_name(places)
        else:
            self.keys = self._by_position(parameters)

    def __contains__(self, key: object) -> bool:
        return key in self._group_of

    def _by_name(self, places: Places) -> list[list[Any]]:
        long = [[joined(*place) for place in group] for group in places]
        short = [[key for _, key in group] for group in places]

        def found(names: list[list[str]]) -> int:
            return len(self._group_of.keys() & itertools.chain(*names))

        is_distinct = len(set(itertools.chain(*short))) == len(set(itertools.chain(*long)))
        return short if is_distinct and found(short) >= found(long) else long

    def _by_position(self, parameters: Parameters) -> list[list[Any]]:
        sizes = [len(group["params"]) for group in self._optimizer.state["param_groups"]]
        every = list(self._saved.values())
        of_this_stage = [keys for keys in every if all(key in parameters.by_name for key in keys)]
        for saved in (every, of_this_stage):
            if list(map(len, saved)) == sizes:
                return saved
        raise ValueError(
            f"[{self._op}] the optimizer's groups have {sizes} parameters, but the saved ones have "
            f"{list(map(len, every))}; to pair them by name, save and load the optimizer itself "
            "together with its modules"
        )

    def options(self, number: int) -> dict[str, str]:
        """For each option that is saved for a group, such as lr, the name of its entry."""
        keys, usual = self.keys[number], f"{self._prefix}.{number}"
        names = [name for name in (usual, *self._saved) if self._saved.get(name) == keys][:1]
        names = names or list(dict.fromkeys(self._group_of[key] for key in keys if key in self))
        found: dict[str, str] = {}
        for name in names:
            for option in self._stored.keys(name):
                if option in _MEMBERS:
                    continue
                entry = f"{name}.{option}"
                first, own = map(self._stored.values.get, (found.setdefault(option, entry), entry))
                if first != own:
                    raise ValueError(
                        f"[{self._op}] group {number} has parameters that were saved in different "
                        f"groups: '{found[option]}' is {first}, but '{entry}' is {own}"
                    )
        return found
