"""The entries of a checkpoint that are not tensors, as JSON. No pickle is written or read."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

SCALARS = frozenset({type(None), bool, int, float, str})

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _pairs(entries: Mapping[Any, Any]) -> list[list[Any]]:
    return [[_tagged(key), _tagged(value)] for key, value in entries.items()]


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = value if SCALARS.issuperset(map(type, value)) else list(map(_tagged, value))
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Counter):
        return {"$counter": _pairs(value)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$dict": _pairs(value)}
    if isinstance(value, set | frozenset):  # Sorted, since the ranks compare the text.
        return {"$set": sorted(map(_tagged, value), key=_dumps)}
    if isinstance(value, bytes | bytearray):
        return {"$bytes": value.hex()}
    if isinstance(value, complex):
        return {"$complex": [value.real, value.imag]}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    if is_scalar and type(item := value.item()) is not type(value):
        return _tagged(item)
    raise TypeError(
        f"cannot save a {type(value).__name__}, since no pickle is written; turn it into tensors, "
        "numbers, strings, lists and dicts, or give it state_dict() and load_state_dict()"
    )


def encode(op: str, name: str, value: Any) -> str:
    try:
        return _dumps(_tagged(value))
    except TypeError as error:
        raise TypeError(f"[{op}, '{name}'] {error}") from None


def _dtype(name: str) -> torch.dtype:
    # getattr() would import the submodule that a file names.
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"PyTorch has no dtype '{name}'")
    return dtype


def _unreadable(kind: str) -> None:
    raise ValueError(f"it is a pickled {kind}, and no code of a pickle is run; leave the entry out")


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$dict": dict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$set": set,
    "$bytes": bytes.fromhex,
    "$complex": lambda parts: complex(*parts),
    "$dtype": _dtype,
    "$device": torch.device,
    "$unreadable": _unreadable,
}


def _untagged(entries: dict[str, Any]) -> Any:
    if len(entries) != 1:
        return entries
    ((key, value),) = entries.items()
    return _TAGS[key](value) if key in _TAGS else entries


_loads = json.JSONDecoder(object_hook=_untagged).decode


def decode(name: str, text: str) -> Any:
    try:
        return _loads(text)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"[load_into, '{name}'] cannot read the saved value: {error}") from None
