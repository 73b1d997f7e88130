"""Transfer, on DTensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import _core
from .._block import Block
from .._core import _bridge
from ._causes import Causes
from ._dtensor import local_of
from ._followed_state import FollowedState, State, is_state
from ._jobs import Job, job_of_group
from ._shards import Reader, StateDict, entry, flattened, held

_OP = "Transfer"

Side = State | Iterable[Block] | None


def entries(caller: str, job: Job, state: StateDict, for_targets: bool) -> Iterator[Any]:
    """A generator, so that it raises inside the constructor, which tells all ranks."""
    reader = Reader(caller, job, for_targets=for_targets)
    for name, tensor in held(flattened(caller, state, for_targets=for_targets)).items():
        op = reader.op_for(name)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"[{op}] a state dict holds tensors, not {type(tensor).__name__}")
        local = local_of(op, tensor)
        if local.is_conj() or local.is_neg():
            raise ValueError(
                f"[{op}] the tensor has the conjugate or negation bit, so its memory cannot be "
                "shared; call resolve_conj() and resolve_neg()"
            )
        if isinstance(tensor, DTensor) and reader.replicas_averaged(name, tensor) > 1:
            raise ValueError(f'[{op}] a source cannot be Partial("avg"); redistribute() it')
        yield entry(name, *reader.shard(name, tensor))


class _Side:
    def __init__(self, job: Job, side: Any, *, for_targets: bool) -> None:
        self._job, self._side, self._for_targets = job, side, for_targets
        self.state = None
        if is_state(side) and not isinstance(side, Mapping):
            self.state = FollowedState(_OP, side, for_targets=for_targets)

    def has_changed(self) -> bool:
        return self.state is not None and self.state.has_changed()

    def for_plan(self, causes: Causes) -> Any:
        is_read_here = self.state is not None or isinstance(self._side, Mapping | Iterator)
        return causes.noting(self._entries()) if is_read_here else self._side

    def _entries(self) -> Iterator[Any]:
        if self.state is not None:
            yield from entries(_OP, self._job, self.state.current(), self._for_targets)
        elif isinstance(self._side, Mapping):
            yield from entries(_OP, self._job, self._side, self._for_targets)
        else:
            self._side = list(self._side)  # A later plan needs the Blocks again.
            yield from self._side


class Transfer:
    """A `stridemesh.Transfer` between modules or state dicts, planned once and run many times.

    If PyTorch replaces a tensor of a module or function, all ranks plan again at the next run. A
    dict cannot know its module, so the transfer stays with the tensors in it.

    Args:
        targets: A module, its `state_dict` method or any other function that gives a state dict, a
            dict of DTensors and plain tensors, a list of `Block`, or None.
        sources: What this rank has, in the same forms. A plain tensor is a replica of the whole
            tensor, and each rank reads the nearest one.
        strict: Whether a wanted element that no rank has is an error.
        process_group: The group whose context is used, by default the whole job.

    Aliases:
        It uses the memory of the tensors, and keeps them alive.

    Communicates:
        All ranks of the group make it together, and run it together.

    Raises:
        ValueError: The sides do not fit. All ranks raise it.

    Example:
        >>> trainer, server = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        >>> transfer = smt.Transfer(server, trainer)
        >>> transfer.run()
        >>> torch.equal(server.weight, trainer.weight)
        True
    """

    def __init__(
        self,
        targets: Side,
        sources: Side,
        *,
        strict: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        job = job_of_group(_OP, process_group)
        self._context, self._strict = job.context, strict
        self._sides = [
            _Side(job, targets, for_targets=True),
            _Side(job, sources, for_targets=False),
        ]
        self._make_plan()
        if not self._on_any_rank(any(side.state is not None for side in self._sides)):
            self._sides = []

    def _on_any_rank(self, holds: bool) -> bool:
        return b"1" in _bridge.all_gather(self._context, _OP, b"1" if holds else b"0")

    def _make_plan(self) -> None:
        self._must_plan, causes = True, Causes()
        targets, sources = (side.for_plan(causes) for side in self._sides)
        with causes.chained():
            self._plan = _core.Transfer(self._context, targets, sources, strict=self._strict)
        self._must_plan = False

    def _current_plan(self) -> _core.Transfer:
        if self._sides:
            _bridge.finish_flight(self._plan)
            self._must_plan |= any([side.has_changed() for side in self._sides])
            if self._on_any_rank(self._must_plan):
                self._make_plan()
        return self._plan

    def run(self) -> None:
        """Copies the current values of the sources into the targets.

        Communicates:
            All ranks of the group call it. Each receives what its targets lack.

        Raises:
            ValueError: PyTorch has freed or replaced the memory of a tensor in a dict. All ranks
                raise it before any write.

        Example:
            >>> whole = torch.zeros(4)
            >>> sharded = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
            >>> smt.Transfer({"w": whole}, {"w": sharded}).run()
            >>> whole
            tensor([0., 1., 2., 3.])
        """
        self._current_plan().run()

    def start(self) -> _core.CopyHandle:
        """Starts `run()` in the background.

        PyTorch must neither write the sources nor use the targets until `wait()` has returned.

        Returns:
            A `CopyHandle`, whose `wait()` raises what the run raised.

        Communicates:
            All ranks of the group call it. If any has passed a module or function, it returns only
            once all have called.

        Example:
            >>> whole = torch.zeros(4)
            >>> sharded = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
            >>> handle = smt.Transfer({"w": whole}, {"w": sharded}).start()
            >>> handle.wait()
            >>> whole
            tensor([0., 1., 2., 3.])
        """
        return self._current_plan().start()

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank sends to others in each run."""
        return self._plan.bytes_sent

    @property
    def bytes_received(self) -> int:
        """The bytes that this rank receives from others in each run."""
        return self._plan.bytes_received

    @property
    def bytes_copied(self) -> int:
        """The bytes that this rank copies within itself in each run."""
        return self._plan.bytes_copied

    @property
    def unwritten(self) -> dict[str, int]:
        """By name, how many target elements nothing writes, summed over all ranks."""
        return self._plan.unwritten

    @property
    def unread(self) -> list[str]:
        """The names of sources that no rank wants, sorted."""
        return self._plan.unread

    def __repr__(self) -> str:
        return repr(self._plan)
