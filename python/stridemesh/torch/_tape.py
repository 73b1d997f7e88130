"""Turns the ops that run inside apply() into nodes of PyTorch's graph.

The ops run as always, on real DistTensors, and a Tape watches them. For each tensor that needs a
gradient it keeps a Carrier, which stands for it in the graph. Gradients travel in Carriers too, so
they keep whatever layout their op gave them. Carriers have the global shape, so every rank builds
the same graph and runs it in the same order.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from .. import _core
from .._core import DenseTensor, DistTensor, _bridge
from ._dtensor import torch_dtype
from ._rules import RULES, Rule

_aten = torch.ops.aten


class Carrier(torch.Tensor):
    """A DistTensor in the guise of a torch tensor, with only the ops that autograd itself calls."""

    value: DistTensor
    # That of the value's storage, if a gradient needs the elements as they are now.
    version: int | None

    @staticmethod
    def __new__(cls: type["Carrier"], value: DistTensor, version: int | None = None) -> "Carrier":
        self = torch.Tensor._make_wrapper_subclass(
            cls, value.shape, dtype=torch_dtype(value.dtype), device=torch.device(value.device)
        )
        self.value, self.version = value, version
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _aten.add.Tensor:
            return Carrier(args[0].value + args[1].value)
        if op in (_aten.detach.default, _aten.alias.default):
            return Carrier(args[0].value, args[0].version)
        return NotImplemented

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Carrier({self.value})"


@dataclass
class Memory:
    """What a tensor and its views share."""

    # The DTensors on it, whose counters tell of writes from outside.
    dtensors: list[torch.Tensor] = field(default_factory=list)
    writes: int = 0
    is_input: bool = False
    has_gradient: bool = False

    def version(self) -> int:
        return self.writes + sum(t._version for t in self.dtensors if not t.is_inference())


def refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("[apply] there are no second derivatives; drop create_graph=True")


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found


def _hides_items(value: Any) -> bool:
    """Whether it is a generator or another container that _leaves() does not look into."""
    is_plain = isinstance(value, list | tuple | range | str | bytes | Mapping)
    is_whole = hasattr(type(value), "shape") or type(value).__module__ == _core.__name__
    return isinstance(value, Iterable) and not is_plain and not is_whole


def _is_inexact(x: DistTensor | DenseTensor) -> bool:
    return x.dtype.is_floating_point or x.dtype.is_complex


def _operands_of(rule: Rule, args: list[Any]) -> list[Any]:
    if rule in (RULES["cat"], RULES["stack"]):
        return list(args[0])
    return [args[place] for place in rule.operands]


@dataclass
class _Call:
    name: str
    rule: Rule
    args: list[Any]
    results: list[DistTensor]
    has_many_results: bool
    versions: list[tuple[Memory, int]]
    # The arguments whose elements the gradient depends on.
    read: list[DistTensor]


def _check_unwritten(name: str, is_unwritten: bool) -> None:
    if not is_unwritten:
        raise RuntimeError(
            f"[apply] the gradient of {name} needs a tensor that has been written since; "
            "write to a clone()"
        )


class _Op(torch.autograd.Function):
    """One op, which has already run."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Carrier | None) -> tuple[Carrier, ...]:
        saved: list[Carrier] = []

        def keep(value: Any) -> Any:
            if isinstance(value, DistTensor):
                is_read = any(value is x for x in call.read)
                saved.append(Carrier(value, _bridge.version_of(value) if is_read else None))
                return Carrier  # Marks the place.
            if isinstance(value, torch.Tensor | DenseTensor):
                return value.clone()
            return value.copy() if isinstance(value, numpy.ndarray) else value

        ctx.args = _mapped(keep, call.args)
        ctx.name, ctx.rule, ctx.versions = call.name, call.rule, call.versions
        ctx.has_many_results = call.has_many_results
        # Autograd frees these after the backward pass, and lets checkpointing drop them before.
        ctx.save_for_backward(*saved, *map(Carrier, call.results if call.has_many_results else []))
        ctx.set_materialize_grads(False)
        return tuple(map(Carrier, call.results))

    @staticmethod
    def backward(ctx: Any, *douts: Carrier | None) -> tuple[Carrier | None, ...]:
        refuse_second_order()
        needed = ctx.needs_input_grad[1:]
        given = [dout for dout in douts if dout is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        _check_unwritten(ctx.name, all(memory.version() == seen for memory, seen in ctx.versions))
        carriers = ctx.saved_tensors
        # These also count the writes to a shard, and those of stridemesh outside apply().
        _check_unwritten(
            ctx.name,
            all(c.version is None or c.version == _bridge.version_of(c.value) for c in carriers),
        )
        saved = (carrier.value for carrier in carriers)
        args = _mapped(lambda value: next(saved) if value is Carrier else value, ctx.args)
        dout: Any = given[0].value
        if ctx.has_many_results:
            dout = [
                result.clone().zero_() if carrier is None else carrier.value
                for carrier, result in zip(douts, saved, strict=True)
            ]
        grads = ctx.rule.grads(needed, dout, *args)
        return None, *(Carrier(g) if need else None for g, need in zip(grads, needed, strict=True))


_IN_PLACE = "add sub mul truediv floordiv mod pow matmul and or xor"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _IN_PLACE.split()} | {"__setitem__"}
# They would cut the graph, on the ranks that get a result.
_EXITS = {"local", "gather", "numpy", "reshard_async"}


def _writes(name: str) -> bool:
    if name.startswith("__"):
        return name in _IN_PLACE_OPERATORS
    return name.endswith(("_", "_out", "_into")) or name == "write_back"


def _has_no_rule(name: str, detail: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"[apply] {name} has no gradient{detail}; if none is needed, call it under torch.no_grad()"
    )


class Tape:
    """The observer of one call of apply(). See Note [Observing calls] in python/observer.h."""

    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}
        # By id(). The tensor is kept so that no other gets its id.
        self._carriers: dict[int, tuple[DistTensor, Carrier | None]] = {}

    def memory_of(self, x: DistTensor) -> Memory:
        return self._memories.setdefault(_bridge.base_of(x), Memory())

    def watch(self, x: DistTensor, carrier: Carrier | None) -> None:
        self._carriers[id(x)] = (x, carrier)
        self.memory_of(x).has_gradient |= carrier is not None

    def carrier_of(self, name: str, x: DistTensor) -> Carrier | None:
        if id(x) in self._carriers:
            return self._carriers[id(x)][1]
        if self.memory_of(x).has_gradient:
            raise NotImplementedError(
                f"[apply] {name} got a tensor that was written through another view of its memory, "
                "which has no gradient; write as x[index] = value, and take views after that"
            )
        return None

    def __call__(self, name: str, args: list[Any], ends_with_out: bool) -> Callable[[Any], Any]:
        args[:] = [self._drawn(arg) if _hides_items(arg) else arg for arg in args]
        if ends_with_out:
            *args, out = args
            if out is not None:
                name, args = f"{name}_out", [out, *args]
        leaves = _leaves(args)
        tensors = [x for x in leaves if isinstance(x, DistTensor)]
        if torch.is_grad_enabled() and tensors:
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves):
                raise TypeError(
                    f"[apply] {name} got a torch tensor that needs a gradient; pass it to apply() "
                    "as a DTensor, or detach() it"
                )
            if any(self._may_need_gradient(x) for x in tensors):
                return self._differentiate(name, args, tensors)
        return functools.partial(self._pass_over, name, args)

    def _drawn(self, items: Iterable[Any]) -> list[Any]:
        """A generator may run ops of its own, which must be watched."""
        paused = _bridge.exchange_observer(self)
        try:
            return list(items)
        finally:
            _bridge.exchange_observer(paused)

    def _may_need_gradient(self, x: DistTensor) -> bool:
        known = self._carriers.get(id(x))
        return self.memory_of(x).has_gradient if known is None else known[1] is not None

    def _targets(self, name: str, args: list[Any]) -> list[DistTensor]:
        if not _writes(name):
            return []
        written = args[1 if name.startswith("load") else 0]
        return [x for x in _leaves(written) if isinstance(x, DistTensor)]

    def _pass_over(self, name: str, args: list[Any], result: Any) -> Any:
        for target in self._targets(name, args):
            self.memory_of(target).writes += 1
        if name == "__iter__":
            result = list(result)
        for x in _leaves(result):
            is_new = isinstance(x, DistTensor) and not any(x is arg for arg in args)
            if is_new and self.memory_of(x).has_gradient:
                self.watch(x, None)
        return iter(result) if name == "__iter__" else result

    def _differentiate(
        self, name: str, args: list[Any], tensors: list[DistTensor]
    ) -> Callable[[Any], Any]:
        rule = RULES.get(name)
        if rule is None:
            if name in _EXITS or _writes(name):
                raise _has_no_rule(name)
            return functools.partial(self._check_no_gradient, name, args)
        if not rule.takes_complex and any(x.dtype.is_complex for x in tensors):
            raise _has_no_rule(name, " for complex numbers")
        if any(self.memory_of(x).is_input for x in self._targets(name, args)):
            raise ValueError(
                f"[apply] {name} would change an input in a way that autograd cannot follow; "
                "write to a clone()"
            )
        operands = _operands_of(rule, args)
        carriers = [
            self.carrier_of(name, x) if isinstance(x, DistTensor) else None for x in operands
        ]
        return functools.partial(self._record, name, rule, args, tensors, carriers)

    def _check_no_gradient(self, name: str, args: list[Any], result: Any) -> Any:
        for x in _leaves(result):
            is_tensor = isinstance(x, DistTensor | DenseTensor)
            if _is_inexact(x) if is_tensor else isinstance(x, _core.SelectedRows):
                raise _has_no_rule(name)
        return self._pass_over(name, args, result)

    def _record(
        self,
        name: str,
        rule: Rule,
        args: list[Any],
        tensors: list[DistTensor],
        carriers: list[Carrier | None],
        result: Any,
    ) -> Any:
        if result is NotImplemented:
            return result
        if name == "__iter__":
            result = list(result)
        targets = self._targets(name, args)
        results: list[DistTensor] = targets or _leaves(result)
        if not results or not _is_inexact(results[0]):
            return self._pass_over(name, args, result)
        if name == "view" and results[0].dtype != args[0].dtype:
            raise _has_no_rule("a view as another dtype")
        if results[0].dtype.is_complex and not rule.takes_complex:
            raise _has_no_rule(name, " for complex numbers")

        read = [x for x in tensors if not (rule.is_linear and _is_inexact(x))]
        versions = [(memory, memory.version()) for memory in map(self.memory_of, read)]
        for memory in map(self.memory_of, targets):
            memory.writes += 1
            for x, _ in list(self._carriers.values()):
                if self.memory_of(x) is memory:
                    del self._carriers[id(x)]
        call = _Call(name, rule, args, results, isinstance(result, list | tuple), versions, read)
        for x, carrier in zip(results, _Op.apply(call, *carriers), strict=True):
            self.watch(x, carrier if carrier.requires_grad else None)
        return iter(result) if name == "__iter__" else result
