"""Memory for a model that was made on the meta device."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ._shards import memory_of
from ._state_tree import joined


def _without_memory(module: nn.Module) -> nn.Module:
    """A copy that an initializer can run on without writing to the model."""

    def each(table: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
        return {key: None if value is None else function(value) for key, value in table.items()}

    def empty(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    copy = object.__new__(type(module))
    vars(copy).update(
        vars(module),
        _parameters=each(module._parameters, lambda x: nn.Parameter(empty(x), False)),
        _buffers=each(module._buffers, empty),
        _modules=each(module._modules, _without_memory),
    )
    return copy


def _computed(
    module: nn.Module, keys: list[str], initialize: Callable[[Any], object], device: torch.device
) -> dict[str, torch.Tensor]:
    """Those buffers that `initialize` sets entirely: it gives the same from zeros and from ones."""
    runs: list[dict[str, Any]] = []
    for fill in (torch.zeros_like, torch.ones_like):
        copy = _without_memory(module)
        copy._buffers.update({key: fill(getattr(module, key), device=device) for key in keys})
        initialize(copy)
        runs.append(copy._buffers)
    first, second = runs
    return {k: first[k] for k in keys if not first[k].is_meta and first[k].equal(second[k])}


class Materializer:
    """The model changes only in commit(), so after a failed load it is still on the meta device."""

    def __init__(self, device: torch.device | None, default: str, *, clears: bool) -> None:
        self._device, self._default = device, torch.device(default)
        self._allocate = torch.zeros_like if clears else torch.empty_like
        self._memory: dict[Hashable, torch.Tensor] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._buffers: list[tuple[nn.Module, str, torch.Tensor]] = []

    def _device_for(self, tensor: torch.Tensor) -> torch.device:
        if self._device is None and isinstance(tensor, DTensor):
            return torch.device(tensor.device_mesh.device_type)
        return self._device or self._default

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or the memory that it will get. Tied weights get the same."""
        if not tensor.is_meta:
            return tensor
        self._tensors[id(tensor)] = tensor
        if (key := memory_of(tensor)) not in self._memory:
            self._memory[key] = self._allocate(tensor, device=self._device_for(tensor))
        return self._memory[key]

    def add_module(self, name: str, module: nn.Module, initialize: Any = None) -> None:
        """Computes the buffers that no checkpoint has, such as a rotary embedding's inv_freq."""
        initialize = getattr(module, "_init_weights", initialize)  # As transformers names it.
        tensors = module._parameters | module._buffers
        on_meta = {key: x for key, x in tensors.items() if x is not None and x.is_meta}
        self._tensors.update((id(x), x) for x in on_meta.values())
        if keys := [key for key in on_meta if key in module._non_persistent_buffers_set]:
            self._add_buffers(name, module, keys, initialize)
        for key, child in module._modules.items():
            if child is not None:
                self.add_module(joined(name, key), child, initialize)

    def _add_buffers(self, name: str, module: nn.Module, keys: list[str], initialize: Any) -> None:
        initializers = [] if initialize is None else [initialize]
        if hasattr(module, "reset_parameters"):
            initializers.append(lambda copy: copy.reset_parameters())
        cause = None
        for initializer in initializers:
            try:
                found = _computed(module, keys, initializer, self._device or self._default)
            except Exception as error:
                found, cause = {}, error
            self._buffers += [(module, key, buffer) for key, buffer in found.items()]
            if not (keys := [key for key in keys if key not in found]):
                return
        raise ValueError(
            f"[load_into] the buffer '{joined(name, keys[0])}' is on the meta device and not "
            "persistent, so no checkpoint has its values; compute it on a real device before the "
            f"load, or in {type(module).__name__}.reset_parameters()"
        ) from cause

    def commit(self, loaded: Iterable[torch.Tensor]) -> None:
        """Each stays the same object, since optimizers, FSDP and tied layers refer to it."""
        keys = {memory_of(tensor) for tensor in loaded if tensor.is_meta}
        for tensor in [x for x in self._tensors.values() if memory_of(x) in keys]:
            new = self._memory[memory_of(tensor)].detach()
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
            for attribute, value in vars(tensor).items():
                vars(new).setdefault(attribute, value)
            torch.utils.swap_tensors(tensor, new)  # type: ignore[no-untyped-call]
        for module, key, buffer in self._buffers:
            module._buffers[key] = buffer
