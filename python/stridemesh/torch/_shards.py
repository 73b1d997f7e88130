"""Reads the tensors of a state dict, with no message."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._block import Block, NamedShard
from .._core import DenseTensor, DistAttr
from ._dtensor import local_of, own_dtype, shard_of
from ._jobs import Job
from ._layouts import Layout, layout_of

StateDict = Mapping[str, Any]


def is_outside(tensor: object) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None


def is_mirror(state: StateDict) -> bool:
    """Whether this rank has no part in the model. Its plain tensors may then be stale."""
    outside = [is_outside(tensor) for tensor in state.values() if isinstance(tensor, DTensor)]
    return bool(outside) and all(outside)


def held(state: StateDict) -> dict[str, Any]:
    """The entries that this rank has a part of."""
    return {} if is_mirror(state) else {n: t for n, t in state.items() if not is_outside(t)}


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Without subclasses that only change how ops treat a tensor, as in float8 training."""
    if isinstance(tensor, DTensor):
        local = unwrapped(tensor._local_tensor)
        is_same = local is tensor._local_tensor
        return tensor if is_same else DTensor(local.detach(), tensor._spec, requires_grad=False)
    # share() waits for the result of a functional collective.
    if not hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "trigger_wait"):
        return tensor
    # Any other second tensor may be part of the value, as the scale of a quantized weight is.
    names = [name for name in tensor.__tensor_flatten__()[0] if name != "_precomputed_scale"]
    inner: torch.Tensor = getattr(tensor, names[0]) if len(names) == 1 else tensor
    is_same = inner is tensor or (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype)
    return tensor if is_same else unwrapped(inner)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for a tensor and its detach(), also on the meta device."""
    tensor = unwrapped(tensor)
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()


def is_extra_state(name: object) -> bool:
    return isinstance(name, str) and name.endswith("_extra_state")


def flattened(op: str, state: StateDict, *, for_targets: bool) -> dict[str, Any]:
    """Its tensors under dotted names. Entries of the wrong type stay, for checked() to refuse."""
    found: dict[str, Any] = {}

    def add(prefix: str, entries: StateDict) -> None:
        for key, value in entries.items():
            name = f"{prefix}{key}" if prefix else key
            if isinstance(value, torch.Tensor):
                if value.is_meta and not for_targets:  # Another rank has the values.
                    continue
                value = unwrapped(value)
            elif is_extra_state(name):
                continue
            elif isinstance(value, Mapping):
                add(f"{name}.", value)
                continue
            if name in found:
                raise ValueError(f"[{op}] two entries of the state dict have the name '{name}'")
            found[name] = value

    add("", state)
    return found


def checked(op: str, side: str, state: object) -> StateDict:
    if not isinstance(state, Mapping):
        raise TypeError(f"[{op}] {side} must be a state dict, not {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            kind = type(value).__name__
            raise TypeError(f"[{op}] {side} must map names to tensors, but {name!r} is a {kind}")
    return state


class Reader:
    """It works out each distinct layout once."""

    def __init__(self, op: str, job: Job, *, for_targets: bool = False) -> None:
        self._op = op
        self._job = job
        self._for_targets = for_targets
        self._known: dict[object, tuple[Layout, DistAttr, tuple[int, ...]]] = {}

    def op_for(self, name: str) -> str:
        return f"{self._op}, '{name}'"

    def layout(self, name: str, tensor: DTensor) -> tuple[Layout, DistAttr, tuple[int, ...]]:
        """Both of its forms, and the shape of this rank's shard."""
        found = self._known.get(tensor._spec)
        if found is None:
            layout = layout_of(self.op_for(name), tensor)
            layout = layout.as_target() if self._for_targets else layout
            attr = layout.on(self._job.process_mesh(self.op_for(name), tensor.device_mesh))
            shape = (0,) if is_outside(tensor) else attr.local_shape(self._job.context.rank)
            found = self._known[tensor._spec] = layout, attr, shape
        return found

    def shard(self, name: str, tensor: torch.Tensor) -> tuple[DenseTensor, DistAttr | None]:
        """A plain tensor is its own shard, and has no layout."""
        op = self.op_for(name)
        if not isinstance(tensor, DTensor):
            own_dtype(op, tensor.dtype)
            return shard_of(op, tensor, tensor.shape), None
        own_dtype(op, local_of(op, tensor).dtype)
        _, attr, shape = self.layout(name, tensor)
        return shard_of(op, tensor, shape), attr

    def replicas_averaged(self, name: str, tensor: torch.Tensor) -> int:
        """By how much its shards must be divided before they are summed."""
        if not isinstance(tensor, DTensor):
            return 1
        return self.layout(name, tensor)[0].averaged_count(tensor.device_mesh.shape)


def entry(name: str, shard: DenseTensor, attr: DistAttr | None) -> Any:
    """An item of a Transfer's side."""
    if attr is None:
        return Block(shard, name, shard.shape, (0,) * shard.ndim)
    return NamedShard(shard, name, attr)
