"""Whole state dicts: as DistTensors, and from one model to another.

For the plans that a job keeps, see Note [Reusing a plan] in python/torch_survey.h.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import _core
from .._core import DistTensor, SkippedKeys, _bridge
from .._torch_memory import share
from ._dtensor import local_of, own_dtype
from ._jobs import Job, job_of_group
from ._replicas import Replicas
from ._shards import Reader, StateDict, checked, entry, flattened, held, is_outside

_OP = "copy_state_dict_"
_KEPT_PLANS = 4


def from_state_dict(
    state: StateDict | None, *, process_group: dist.ProcessGroup | None = None
) -> dict[str, DistTensor]:
    """Returns `from_dtensor()` of every tensor of a state dict, with one exchange for all.

    Args:
        state: The tensors that this rank knows, or None. A plain tensor becomes replicated on the
            ranks that pass it, and its copies are not compared.
        process_group: The group whose context is used, by default the whole job.

    Returns:
        A dict of `DistTensor` by name.

    Aliases:
        The results are on the memory of the state's tensors.

    Communicates:
        No tensor data. All ranks of the group call it.

    Raises:
        ValueError: A shard does not fit. All ranks raise it.

    Example:
        >>> state = {"w": distribute_tensor(torch.arange(8), mesh, [Shard(0)])}
        >>> smt.from_state_dict(state)["w"].local().tolist()
        [0, 1]
    """
    op = "from_state_dict"
    job = job_of_group(op, process_group)
    reader = Reader(op, job)
    known: dict[str, Any] = {}

    def shards() -> Iterator[tuple[str, _core.DenseTensor, _core.DistAttr | None]]:
        given = checked(op, "state", {} if state is None else state)
        own = held(given)
        known.update((n, t) for n, t in given.items() if n in own or is_outside(t))
        for name, tensor in known.items():
            if name in own:
                yield name, *reader.shard(name, tensor)
            else:
                dtype, device = own_dtype(op, tensor.dtype), tensor.device_mesh.device_type
                yield (
                    name,
                    _core.empty(0, dtype=dtype, device=device),
                    reader.layout(name, tensor)[1],
                )

    tensors = _bridge.from_named_shards(op, job.context, shards())
    return {
        name: reader.layout(name, t)[0].averaged(op, x) if isinstance(t, DTensor) else x
        for (name, t), x in zip(known.items(), tensors, strict=True)
    }


class _Call:
    """The arguments of one copy_state_dict_(). A wrong one raises only once all ranks plan."""

    def __init__(self, target: Any, source: Any) -> None:
        self._look_at([{} if side is None else side for side in (target, source)])
        self.error: ValueError | None = None
        if not self.survey.is_plain():  # Most calls are spared this loop.
            try:
                self._look_at(
                    [
                        flattened(_OP, side, for_targets=k == 0)
                        if isinstance(side, Mapping)
                        else side
                        for k, side in enumerate(self.sides)
                    ]
                )
            except ValueError as error:
                self.error = error
        # Until the call ends, the plan uses their memory.
        self.shards: list[_core.DenseTensor] = []
        # By name, the targets that cannot be written directly, and what is written in their place.
        self.stand_ins: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def _look_at(self, sides: list[Any]) -> None:
        self.sides = sides
        self.names = [list(side) if isinstance(side, Mapping) else None for side in sides]
        tensors: list[Any] = []
        for side in sides:
            tensors += side.values() if isinstance(side, Mapping) else ()
        self.survey = _bridge.Survey(tensors, DTensor)


class _Plan:
    """It holds no tensor. All ranks make it together."""

    def __init__(self, job: Job, call: _Call) -> None:
        self._names = call.names
        self._binding = _bridge.Binding(call.survey)
        writing, reading = Reader(_OP, job, for_targets=True), Reader(_OP, job)
        sides = self._entries(call, writing, 0), self._entries(call, reading, 1)
        self._transfer = _bridge.plan(_OP, job.context, *sides, False)
        self.missing, self.unused = list(self._transfer.unwritten), self._transfer.unread
        targets, sources = map(held, call.sides)
        self._replicas = Replicas(_OP, job.context, reading, targets, sources)
        written = targets.keys() - self.missing
        self._binding.set_written([i for i, name in enumerate(call.sides[0]) if name in written])
        call.stand_ins = {name: pair for name, pair in call.stand_ins.items() if name in written}

    def _entries(self, call: _Call, reader: Reader, side: int) -> Iterator[Any]:
        """A generator, so that it raises inside the planning, which tells all ranks."""
        if call.error is not None:
            raise call.error
        state = checked(_OP, ("target", "source")[side], call.sides[side])
        own = held(state)
        # Stand-ins are written last, so a tied target that comes after one needs one too.
        replaced: set[torch.UntypedStorage] = set()
        for index, (name, tensor) in enumerate(state.items(), side * len(call.sides[0])):
            if name not in own:
                continue
            shard, attr = reader.shard(name, tensor)
            local, count = local_of(_OP, tensor), reader.replicas_averaged(name, tensor)
            if side == 0 and (shard.is_read_only or local.untyped_storage() in replaced):
                replaced.add(local.untyped_storage())
                stand_in = torch.empty(shard.shape, dtype=local.dtype, device=local.device)
                call.stand_ins[name] = local, stand_in
                shard = share(_OP, stand_in)
            elif count > 1:
                if not (local.is_floating_point() or local.is_complex()) or local.itemsize < 2:
                    raise TypeError(
                        f'[{reader.op_for(name)}] Partial("avg") needs floats of 16 bits or more, '
                        f"not {local.dtype}"
                    )
                shard = shard / count
            call.shards.append(shard)
            yield entry(name, self._binding.add(call.survey, index, shard), attr)

    def fits(self, call: _Call) -> bool:
        return self._names == call.names and self._binding.fits(call.survey)

    def bind(self, call: _Call) -> None:
        self._binding.bind(call.survey)

    def run(self, call: _Call) -> None:
        self._replicas.check(call.sides[1])
        self._transfer.run()
        for local, stand_in in call.stand_ins.values():
            local.detach().copy_(stand_in.view(local.shape))
        self._binding.count_writes(call.survey)


def _agree_on_plan(job: Job, call: _Call, strict: bool) -> tuple[_Plan, bool]:
    """A plan that fits on every rank, and whether any is strict. All keep the same list of them."""
    plans: list[_Plan] = job.plans
    own = bytes([bool(strict), *(plan.fits(call) for plan in plans)])
    is_strict, *fits = zip(*_bridge.all_gather(job.context, _OP, own), strict=True)
    usable = [place for place, answers in enumerate(fits) if all(answers)]
    if usable:
        plan = plans.pop(usable[0])
        plan.bind(call)
    else:
        plan = _Plan(job, call)
    plans[:] = [plan, *plans][:_KEPT_PLANS]
    return plan, any(is_strict)


def copy_state_dict_(
    target: StateDict | None,
    source: StateDict | None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> SkippedKeys:
    """Writes each tensor of a state dict into the one of the same name in another.

    Meshes, placements, dtypes and devices may differ. A plain tensor counts as replicated on the
    ranks that pass it. A name that several meshes hold is written on each and read from one. A
    later call on tensors of the same names and layouts reuses the plan, which keeps none of them
    alive.

    Args:
        target: The state dict to write, or None on a rank that has no part in it.
        source: The state dict to read, or None likewise.
        strict: Whether both sides must have the same names.
        process_group: The group whose context is used, by default the whole job.

    Returns:
        A `SkippedKeys` with the names that the source lacks, and those that the target lacks.

    Aliases:
        It writes the tensors of `target` in place.

    Communicates:
        All ranks of the group call it, and each receives only what it lacks. Copies of one source
        are compared by checksum.

    Raises:
        ValueError: Names or shapes differ, or copies of a source do. All ranks raise it before any
            write.

    Example:
        >>> source = {"w": distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])}
        >>> target = {"w": torch.zeros(4, dtype=torch.bfloat16)}
        >>> skipped = smt.copy_state_dict_(target, source)
        >>> target["w"].tolist()
        [0.0, 1.0, 2.0, 3.0]
    """
    job = job_of_group(_OP, process_group)
    call = _Call(target, source)
    plan, strict = _agree_on_plan(job, call, strict)
    if strict and (plan.missing or plan.unused):
        raise ValueError(
            f"[{_OP}] the source lacks {plan.missing} and the target lacks {plan.unused}; "
            "strict=False copies the rest"
        )
    plan.run(call)
    return SkippedKeys(plan.missing, plan.unused)
