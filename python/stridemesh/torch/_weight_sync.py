"""Publisher and Subscriber, on state dicts and on an engine's own loader."""

import fnmatch
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist
from torch import nn

from .. import _core
from .._block import Block
from ._causes import Causes, raising
from ._dtensor import torch_dtype
from ._followed_state import FollowedState, State, check_can_follow, is_state
from ._jobs import Job, job_or_alone
from ._recorder import Loader, Model, Recording, record
from ._rename import Rename, renamed
from ._replicas import Replicas
from ._shards import Reader, held
from ._transfer import entries

Published = dict[str, _core.PublishedTensor]


class _Sources:
    def __init__(self, job: Job, state: object, rename: Rename | None, causes: Causes) -> None:
        self._job, self._rename, self._causes = job, rename, causes
        self.state = FollowedState("Publisher", state, for_targets=False)
        # By published name, a tensor that it comes from.
        self.origins: dict[str, torch.Tensor] = {}

    def if_changed(self, op: str) -> Iterator[Any] | None:
        try:
            is_same = self.state.is_current() or not self.state.refresh()
        except Exception as error:
            return self._causes.noting(raising(error))
        return None if is_same else self._causes.noting(self._entries(op))

    def _entries(self, op: str) -> Iterator[Any]:
        state = self.origins = held(self.state.tensors)
        if self._rename is None or not state:
            yield from entries(op, self._job, state, False)
            return
        found = renamed(op, Reader(op, self._job), self._rename, state)
        self.origins = {name: state[olds[0]] for name, olds in found.origins.items()}
        yield from itertools.starmap(Block, found.parts)
        yield from entries(op, self._job, found.tensors, False)


class Publisher(_core.Publisher):
    """Offers versions of a model's weights to the `Subscriber` of each engine in other jobs.

    It is a `stridemesh.Publisher`, with the same methods. A `with` block closes it. Peers must know
    the ticket's secret, but the bytes are not encrypted.

    Args:
        sources: A module, its `state_dict` method or any other function that gives a state dict, a
            dict of tensors, or a list of `Block`. The first three follow tensors that PyTorch
            replaces. The result of a `state_dict()` call cannot, and is refused.
        ticket: The path at which rank 0 writes the ticket, a file with the address and the secret.
        rename: A function from that state dict to the one to publish. It gets stand-ins with the
            global shapes, and may take views of them and join them.
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.
        **options: The options of `stridemesh.Publisher`, such as `address`, `live` and `quantize`.

    Communicates:
        All ranks of the group make it, and call its methods together.

    Raises:
        ValueError: The copies of a plain tensor differ between ranks, or a running Publisher owns
            the ticket's path.

    Example:
        >>> generator = torch.manual_seed(0)
        >>> trainer, engine = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        >>> with smt.Publisher(trainer, "weights.ticket") as out:
        ...     missed = out.publish(version=7)
        ...     print(smt.Subscriber("weights.ticket", engine).pull())  # usually in another job
        7
        >>> torch.equal(engine.weight, trainer.weight)
        True
    """

    def __init__(
        self,
        sources: State | Iterable[Block] | None,
        ticket: str | PathLike[str] | None = None,
        *,
        rename: Rename | None = None,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        op = "Publisher"
        self._job, self._rename = job_or_alone(op, process_group), rename
        self._sources: _Sources | None = None
        self._causes = Causes()
        with self._causes.chained():
            super().__init__(self._job.context, self._side(op, sources), ticket, **options)
        origins: dict[str, Any] = {} if self._sources is None else self._sources.origins
        try:
            Replicas(op, self._job.context, Reader(op, self._job), None, origins).check(origins)
        except BaseException:
            self.close()
            raise

    def _side(self, op: str, sources: Any) -> Any:
        if is_state(sources):
            self._sources = _Sources(self._job, sources, self._rename, self._causes)
            return self._sources.if_changed(op)
        if self._rename is not None and sources is not None:
            return raising(TypeError("rename needs a state dict; Blocks have their names"))
        self._sources = None
        return sources

    def publish(self, version: SupportsIndex | None = None, sources: Any = None) -> int:
        """Offers the current values as a new version, and returns once they may change again.

        Args:
            version: A number above the last version, by default the next one.
            sources: New sources, in the forms that the constructor takes.

        Returns:
            The number of engines that missed the deadline of a `live` Publisher.

        Communicates:
            All ranks of the group call it.

        Raises:
            ValueError: The version is not above the last.

        Example:
            >>> with smt.Publisher({"w": torch.ones(2)}) as out:
            ...     print(out.publish(version=7), out.version)
            0 7
        """
        if sources is not None:
            sources = self._side("publish", sources)
        elif self._sources is not None:
            sources = self._sources.if_changed("publish")
        try:
            with self._causes.chained():
                return super().publish(version, sources)
        except BaseException:
            if sources is not None and self._sources is not None:  # They may not have been taken.
                self._sources.state.forget()
            raise


class _Targets:
    """What the library calls for the targets. It must not refer to its owner, the Subscriber."""

    def __init__(
        self, job: Job, targets: Any, loader: Any, model: Any, keep: Sequence[str], strict: bool
    ) -> None:
        self._job, self._targets, self._loader = job, targets, loader
        self._model, self._keep, self._strict = model, keep, strict
        self._state = None
        if is_state(targets):
            self._state = FollowedState("Subscriber", targets, for_targets=True)
        elif isinstance(targets, Iterator):
            self._targets = list(targets)
        self.recording: Recording | None = None
        self.causes = Causes()

    def _check(self) -> None:
        if self._loader is not None and self._targets is not None:
            raise TypeError("pass load_weights= or targets=, not both")
        if self._loader is not None and not callable(self._loader):
            raise TypeError(f"load_weights must be a function, not {type(self._loader).__name__}")
        if not isinstance(self._model, nn.Module | Mapping | None):
            raise TypeError(f"model must be a module or a dict, not {type(self._model).__name__}")
        check_can_follow("Subscriber", "model", self._model)
        if isinstance(self._keep, str):
            raise TypeError(f"keep must be a list of patterns, not the string '{self._keep}'")
        if self._loader is None and self._targets is None:
            raise TypeError("pass load_weights= or targets=, which is [] on a rank with no weights")

    def __call__(self, published: Published) -> Iterator[Any]:
        return self.causes.noting(self._entries(published))

    def _entries(self, published: Published) -> Iterator[Any]:
        """A generator, so that it raises where all ranks hear of it."""
        op = "Subscriber"
        self._check()
        if self._loader is not None:
            tensors = {name: (x.shape, torch_dtype(x.dtype)) for name, x in published.items()}
            self.recording = record(
                op, self._loader, tensors, model=self._model, keep=self._keep, strict=self._strict
            )
            yield from itertools.starmap(Block, self.recording.parts)
        elif self._state is not None:
            wanted = {
                name: tensor
                for name, tensor in self._state.current().items()
                if not any(fnmatch.fnmatchcase(name, pattern) for pattern in self._keep)
            }
            yield from entries(op, self._job, wanted, True)
        else:
            side = self._targets(published) if callable(self._targets) else self._targets
            check_can_follow(op, "targets", side)
            yield from entries(op, self._job, side, True) if isinstance(side, Mapping) else side

    def have_changed(self) -> bool:
        if self.recording is not None:
            return self.recording.places.have_changed()
        return self._state is not None and self._state.has_changed()


class Subscriber(_core.Subscriber):
    """Copies the weights of another job's `Publisher` into an inference engine.

    It is a `stridemesh.Subscriber`, with the same properties. The constructor waits for the
    trainer, connects and plans. Give it either `targets` or `load_weights`.

    Args:
        ticket: The path of the Publisher's ticket, or its text.
        targets: Tensors under the published names: a module, a function that gives a state dict, or
            anything that `stridemesh.Subscriber` takes. The result of a `state_dict()` call could
            go stale, and is refused.
        load_weights: The engine's own loader. It is called with a list of (name, stand-in) pairs,
            and the copies that it would make are recorded.
        model: The module or dict whose weights the loader should write. By default they are found
            through the loader.
        keep: Glob patterns of the weights that may stay unwritten.
        strict: Whether any other weight that nothing writes is an error.
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.
        **options: The options of `stridemesh.Subscriber`, such as `timeout` and `checksums`.

    Aliases:
        Each pull writes the engine's weights in place.

    Communicates:
        All ranks of the group make it and pull together, and all get the same result or error.

    Raises:
        PullError: No trainer answers within the timeout.
        ValueError: The loader does something that cannot be recorded, or leaves a weight unwritten.

    Example:
        >>> fused = torch.zeros(4)
        >>> def load_weights(weights):
        ...     for name, weight in weights:
        ...         fused.chunk(2)["qk".index(name)].copy_(weight)
        >>> with smt.Publisher({"q": torch.ones(2), "k": torch.full((2,), 2.0)}) as out:
        ...     missed = out.publish(version=7)
        ...     engine = smt.Subscriber(out.ticket, load_weights=load_weights, model={"qk": fused})
        ...     print(engine.pull(), fused)
        7 tensor([1., 1., 2., 2.])
    """

    def __init__(
        self,
        ticket: str | PathLike[str],
        targets: State | Iterable[Block] | Callable[[Published], Any] | None = None,
        *,
        load_weights: Loader | None = None,
        model: Model | None = None,
        keep: Sequence[str] = (),
        strict: bool = True,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        self._job = job_or_alone("Subscriber", process_group)
        self._keep, self._strict = keep, strict
        self._targets = _Targets(self._job, targets, load_weights, model, keep, strict)
        self._must_plan = False
        with self._targets.causes.chained():
            super().__init__(self._job.context, ticket, self._targets, strict=strict, **options)

    def pull(
        self,
        version: SupportsIndex | None = None,
        timeout: float | str | timedelta | None = None,
        targets: Any = None,
        *,
        again: bool = False,
    ) -> int:
        """Brings the weights to the version that was published last.

        Call it while nothing reads them. If PyTorch has moved or replaced a weight, it plans again
        and copies everything.

        Args:
            version: The lowest version that will do. It waits until there is one.
            timeout: The most seconds to wait, by default the Subscriber's.
            targets: New targets, in place of the earlier ones or of the loader.
            again: Whether to copy even the version of the last pull, for weights that have been
                overwritten since.

        Returns:
            The number of the version that the weights now hold on all ranks.

        Communicates:
            All ranks of the group call it. Each receives only the bytes that it keeps.

        Raises:
            PullError: The trainer is gone or late. The error's `is_whole` says whether the weights
                can be used.

        Example:
            >>> w = torch.zeros(2)
            >>> with smt.Publisher({"w": torch.ones(2)}) as out:
            ...     missed = out.publish(version=7)
            ...     print(smt.Subscriber(out.ticket, {"w": w}).pull(timeout=30), w)
            7 tensor([1., 1.])
        """
        if targets is not None:
            self._targets = _Targets(self._job, targets, None, None, self._keep, self._strict)
        # It stays set if this pull is refused before it takes the targets.
        self._must_plan |= again or targets is not None or self._targets.have_changed()
        with self._targets.causes.chained():
            result = super().pull(version, timeout, self._targets if self._must_plan else None)
        self._must_plan = False
        return result

    @property
    def unwritten(self) -> dict[str, int]:
        """By name, how many elements nothing writes: with `load_weights`, on this rank."""
        recording = self._targets.recording
        return super().unwritten if recording is None else dict(recording.unwritten)
