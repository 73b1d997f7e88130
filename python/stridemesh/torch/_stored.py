"""What a checkpoint holds, for the parts of a load that follow the file and not the target."""

import bisect
import functools
import re
from collections.abc import Container, Mapping
from typing import Any

from ._state_tree import KEY, TYPE, starts
from ._values import decode

_PER_RANK = re.compile(r"@rank\d+$")


class Stored:
    """Either the entries that all ranks share, or the PerRank ones of one rank."""

    def __init__(self, contents: Mapping[str, Any], rank: int | None = None) -> None:
        self.is_per_rank = rank is not None
        self._suffix = f"@rank{rank}"
        tensors = dict(contents.get("tensors", ()))
        tensors |= {name: x for x in tensors.values() for name in x.get("aliases", ())}
        # By name, a dict with "shape" and "dtype".
        self.tensors: dict[str, Any] = self._own(tensors)
        self.values: dict[str, str] = self._own(contents.get("values", {}))
        self.unreadable: dict[str, str] = self._own(contents.get("unreadable", {}))

    def _own(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        if not self.is_per_rank:
            return {n: x for n, x in entries.items() if "@" not in n or not _PER_RANK.search(n)}
        suffix = self._suffix
        return {n.removesuffix(suffix): x for n, x in entries.items() if n.endswith(suffix)}

    @functools.cached_property
    def _names(self) -> list[str]:
        values = {name.removesuffix(TYPE) for name in self.values if not name.endswith(KEY)}
        return sorted({*values, *self.tensors, *self.unreadable})

    def below(self, name: str) -> list[str]:
        """The rest of each name that starts with `name` and a dot."""
        first, last = (bisect.bisect_left(self._names, name + end) for end in "./")
        return [found[len(name) + 1 :] for found in self._names[first:last]]

    def is_leaf(self, name: str) -> bool:
        return name in self.values or name in self.tensors or name in self.unreadable

    def has(self, name: str) -> bool:
        return self.is_leaf(name) or name + TYPE in self.values or bool(self.below(name))

    def _mark(self, name: str, default: Any) -> Any:
        return decode(name, self.values[name]) if name in self.values else default

    def type_of(self, name: str) -> Any:
        """None in the files of other programs."""
        return self._mark(name + TYPE, None)

    def key_of(self, name: str, default: Any) -> Any:
        return self._mark(name + KEY, default)

    def keys(self, name: str, known: Container[str] = ()) -> list[str]:
        """Of the container `name`. Without marks, a dot ends a key unless it is a `known` one."""
        keys = []
        for rest in self.below(name):
            heads = [*starts(rest), rest]
            if name + TYPE not in self.values:
                keys.append(next((k for k in (rest, *heads) if k in known), heads[0]))
                continue
            key = next((k for k in heads if f"{name}.{k}{TYPE}" in self.values), rest)
            for head in heads:
                marked = self.key_of(f"{name}.{head}", None)
                if isinstance(marked, str) and len(marked) >= len(head):
                    key = marked  # If it is longer, it is a key of an outer dict.
                    break
            if key in heads:
                keys.append(key)
        return list(dict.fromkeys(keys))
