"""apply(), and the nodes where PyTorch's graph enters and leaves it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core import DistTensor, _bridge
from ._dtensor import leaves_ranks_out, share_dtensor, to_dtensor, wrap
from ._jobs import Job, job_of_context, job_of_group
from ._layouts import is_known_partial, layout_of
from ._tape import Carrier, Tape, refuse_second_order

_OP = "apply"


def _without_foreign_partials(tensor: DTensor) -> DTensor:
    """Reduces what stridemesh has no Partial for, such as the result of DTensor's norm()."""
    kept = [
        Replicate() if p.is_partial() and not is_known_partial(p) else p for p in tensor.placements
    ]
    return tensor if tuple(kept) == tensor.placements else tensor.redistribute(placements=kept)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, x: DistTensor) -> Carrier:
        # As in DTensor, the gradient of a Partial tensor is replicated.
        ctx.placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
        ctx.attr = layout_of(_OP, tensor).reduced().on(x.mesh)
        ctx.device_mesh = tensor.device_mesh
        ctx.set_materialize_grads(False)
        return Carrier(x)

    @staticmethod
    def backward(ctx: Any, grad: Carrier | None) -> tuple[DTensor | None, None]:
        refuse_second_order()
        if grad is None:
            return None, None
        # Always a copy, since autograd may keep it as `.grad` and add to it.
        moved = _bridge.moved_to(_OP, grad.value, ctx.attr)
        return wrap(moved, ctx.device_mesh, ctx.placements), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Carrier, copies: bool) -> DTensor:
        ctx.job = job_of_context(_OP, carrier.value.context)
        ctx.set_materialize_grads(False)
        return to_dtensor(carrier.value.as_read_only() if copies else carrier.value)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Carrier | None, None]:
        refuse_second_order()
        if grad is None:
            return None, None
        if not isinstance(grad, DTensor):
            raise TypeError(f"[{_OP}] a result's gradient must be a DTensor, not a plain tensor")
        grad = _without_foreign_partials(grad)
        if leaves_ranks_out(ctx.job, grad.device_mesh):
            grad = grad.clone(memory_format=torch.contiguous_format)  # type: ignore[assignment]
        return Carrier(share_dtensor(_OP, ctx.job, grad)), None


def _enter(tape: Tape, job: Job, original: DTensor) -> DistTensor:
    tensor = _without_foreign_partials(original)
    x = share_dtensor(_OP, job, tensor)
    if tensor is not original:
        x = x.as_read_only()
    memory = tape.memory_of(x)
    memory.is_input = True
    memory.dtensors.append(tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        tape.watch(x, _Enter.apply(tensor, x))
    return x


def _leave(tape: Tape, x: DistTensor) -> DTensor:
    carrier = tape.carrier_of("the result", x) if torch.is_grad_enabled() else None
    memory = tape.memory_of(x)
    # Autograd would not know that two of its tensors share memory, and miss a write to one.
    copies = carrier is not None and bool(memory.dtensors)
    tensor: DTensor = to_dtensor(x) if carrier is None else _Leave.apply(carrier, copies)
    if not copies:
        memory.dtensors.append(tensor.detach())
    return tensor


def apply(
    fn: Callable[..., Any], *args: Any, process_group: dist.ProcessGroup | None = None
) -> Any:
    """Calls fn with a DistTensor for each DTensor in `args`, and turns its results back.

    Both may lie in lists, tuples and dicts; anything else is passed as it is. Autograd flows
    through, and gradients come back in the inputs' placements. An op that has no gradient raises
    NotImplementedError if one is needed.
    """
    if not callable(fn):
        raise TypeError(f"[{_OP}] fn must be a function, not {type(fn).__name__}")
    job, tape = job_of_group(_OP, process_group), Tape()
    inputs = tree_map_only(DTensor, lambda tensor: _enter(tape, job, tensor), args)
    outer = _bridge.exchange_observer(tape)
    try:
        results = fn(*inputs)
    finally:
        _bridge.exchange_observer(outer)
        for x in tree_leaves(inputs):
            if isinstance(x, DistTensor) and tape.memory_of(x).writes > 0:
                torch.autograd.graph.increment_version(tape.memory_of(x).dtensors)
    return tree_map_only(DistTensor, lambda x: _leave(tape, x), results)
