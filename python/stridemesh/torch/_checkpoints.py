"""Saves and loads of a nested training state. See docs/checkpoints.md."""

import atexit
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _core
from .._block import Block
from .._core import SaveHandle, SkippedKeys, _bridge
from ._causes import Causes
from ._checkpoint_side import count_writes, side_of, under_saved_names
from ._dtensor import torch_dtype
from ._jobs import Job, job_or_alone
from ._meta import Materializer
from ._optimizer_state import Parameters, add_optimizer
from ._recorder import Loader, Model, record
from ._rename import Rename
from ._replicas import exchange
from ._restore import Restore
from ._shards import Reader, is_outside, memory_of
from ._state_tree import StateTree
from ._stored import Stored
from ._values import encode

T = TypeVar("T")
Path = str | os.PathLike[str]
Progress = Callable[[int, int], object]

# By GPU. A program with no process group keeps its context, which knows the save in flight.
_alone: dict[int | None, Job] = {}
atexit.register(_alone.clear)


def _job(op: str, process_group: dist.ProcessGroup | None) -> Job:
    if process_group is not None or dist.is_initialized():
        return job_or_alone(op, process_group)
    has_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    gpu = torch.cuda.current_device() if has_gpu else None
    if gpu not in _alone:
        while _alone:
            _core.finish_saves(_alone.popitem()[1].context)
        _alone[gpu] = job_or_alone(op, None)
    return _alone[gpu]


def _together(
    op: str, job: Job, work: Callable[[], T], asks: Callable[[T], object] = bool
) -> tuple[T, bool]:
    """The result of `work`, and whether `asks` holds on any rank. If it raises, all ranks do."""
    kinds = {b"T": TypeError, b"V": ValueError, b"E": RuntimeError}
    cause = None
    try:
        with torch.no_grad():
            result = work()
        own = b"1" if asks(result) else b"0"
    except Exception as error:
        cause, text = error, str(error)
        code = next((code for code, kind in kinds.items() if isinstance(error, kind)), None)
        text = text if code else f"{type(error).__name__}: {text}"
        text = text if text.startswith(f"[{op}") else f"[{op}] {text}"
        own = (code or b"E") + text.encode(errors="backslashreplace")
    answers = _bridge.all_gather(job.context, op, own)
    for rank, answer in enumerate(answers):
        if answer[:1] in kinds:
            raise kinds[answer[:1]](f"{answer[1:].decode()} (on rank {rank})") from cause
    return result, b"1" in answers


def _call(
    function: Callable[..., T], job: Job, path: Any, read: Callable[[], Any], *rest: Any
) -> T:
    causes = Causes()

    def reading() -> Iterator[Any]:
        with torch.no_grad():
            parts = read()
        yield from parts

    with causes.chained():
        return function(job.context, path, lambda: tuple(causes.noting(reading())), *rest)


def _as_folder(op: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"[{op}] path must be a string or a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if text.endswith((".pt", ".pth", ".bin")):
        raise ValueError(
            f"[{op}] '{text}' is named like a file of torch.save, but a checkpoint is safetensors; "
            "name a folder, or a file that ends in .safetensors"
        )
    return text if text.endswith(".safetensors") or os.path.isfile(text) else os.path.join(text, "")


def _save(op: str, path: Any, state: Any, rename: Any, group: Any, options: dict[str, Any]) -> Any:
    job = _job(op, group)

    def walk() -> tuple[str, StateTree, dict[str, Any]]:
        tree = StateTree(op, state)
        optimizers = tree.optimizers.values()
        parameters = Parameters(tree) if optimizers else None
        places = {x.name: parameters.places(x) for x in optimizers if parameters}
        return _as_folder(op, path), tree, places

    (target, tree, places), has_optimizers = _together(op, job, walk, lambda found: found[2])
    of_ranks = [found for found, _ in exchange(op, job.context, places)] if has_optimizers else []

    def read() -> tuple[list[Any], dict[str, str], list[str]]:
        for optimizer in list(tree.optimizers.values()):
            own = places[optimizer.name]
            every = [own] if optimizer.is_per_rank else [x.get(optimizer.name) for x in of_ranks]
            add_optimizer(tree, optimizer, own, [found for found in every if found is not None])
        reader = Reader(op, job)
        for name in tree.stale:
            tree.weights.pop(name, None)
        weights = under_saved_names(op, reader, rename, tree.weights)
        values = {name: encode(op, name, x) for name, x in (tree.values | tree.marks).items()}
        return side_of(op, reader, weights, tree.arrays), values, tree.per_rank

    return _call(_bridge.save, job, target, read, options, op == "save_async")


def save(
    path: Path,
    state: Any,
    *,
    keep_last: int | None = None,
    dtype: torch.dtype | str | None = None,
    rename: Rename | Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    max_file_bytes: int | str | None = None,
    progress: Progress | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Writes a checkpoint atomically: a folder, or one file if `path` ends in .safetensors.

    All ranks of the group call it, each with the entries that it has; with no process group the
    program is one rank. `state` is a module, or nested dicts, lists and tuples of tensors, values
    and objects with state_dict(). What differs by rank must be a stridemesh.PerRank.

    `keep_last` then removes all but so many of the series step-100, step-200, ... `dtype` casts the
    floats. `rename` gives the tensors the checkpoint's names, as for a Publisher, or is a dict.
    """
    options: dict[str, Any] = {"keep_last": keep_last, "dtype": dtype, "metadata": metadata}
    options |= {"max_file_bytes": max_file_bytes, "progress": progress}
    _save("save", path, state, rename, process_group, options)


def save_async(
    path: Path,
    state: Any,
    *,
    keep_last: int | None = None,
    dtype: torch.dtype | str | None = None,
    rename: Rename | Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    max_file_bytes: int | str | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> SaveHandle:
    """save() in the background. It returns once it has copied the shards, which may then change.

    A failed save raises on all ranks, in the handle's wait() or else in the next save or load.
    Those wait for a save in flight, and so does the program's exit.
    """
    options: dict[str, Any] = {"keep_last": keep_last, "dtype": dtype, "metadata": metadata}
    options["max_file_bytes"] = max_file_bytes
    handle: SaveHandle = _save("save_async", path, state, rename, process_group, options)
    return handle


def finish_saves(process_group: dist.ProcessGroup | None = None) -> None:
    """Waits for the save in flight, and frees the memory that save_async() keeps for the next."""
    _core.finish_saves(_job("finish_saves", process_group).context)


def latest_checkpoint(folder: Path, process_group: dist.ProcessGroup | None = None) -> str | None:
    """The newest complete checkpoint in `folder`, or None. All ranks call it, and they agree."""
    return _core.latest_checkpoint(folder, _job("latest_checkpoint", process_group).context)


def _engine_blocks(
    contents: Mapping[str, Any], loader: Loader, model: Any, keep: Sequence[str], strict: bool
) -> list[Block]:
    stored = Stored(contents).tensors
    tensors = {name: (x["shape"], torch_dtype(x["dtype"])) for name, x in stored.items()}
    recording = record("load_into", loader, tensors, model=model, keep=keep, strict=strict)
    return list(itertools.starmap(Block, recording.parts))


def _check_engine(op: str, state: Any, rename: Any, loader: Any, model: Any, keep: Any) -> None:
    if loader is None:
        if model is not None or keep:
            raise TypeError(f"[{op}] model= and keep= go with load_weights=")
    elif state is not None or rename is not None:
        raise TypeError(f"[{op}] load_weights= takes the place of state and rename=")
    elif not callable(loader):
        raise TypeError(f"[{op}] load_weights must be a function, not {type(loader).__name__}")
    elif not isinstance(model, nn.Module | Mapping | None):
        raise TypeError(f"[{op}] model must be a module or a dict, not {type(model).__name__}")
    elif isinstance(keep, str):
        raise TypeError(f"[{op}] keep must be a list of patterns, not the string '{keep}'")


class _Load:
    def __init__(
        self,
        job: Job,
        state: Any,
        tree: StateTree,
        contents: Mapping[str, Any],
        rename: Any,
        device: Any,
        strict: bool,
    ) -> None:
        self._job, self._state, self._tree, self._contents = job, state, tree, contents
        self._rename, self._device, self._strict = rename, device, strict
        self.written: list[Any] = []

    def read(self) -> tuple[list[Any], dict[str, str], list[str]]:
        op, ctx, rename = "load_into", self._job.context, self._rename
        device = None if self._device is None else torch.device(self._device)
        # rename may leave padding out.
        meta = self._meta = Materializer(device, ctx.device, clears=rename is not None)
        ranks = ctx.rank, ctx.world_size
        restore = Restore(self._state, self._tree, self._contents, ranks, meta, self._strict)
        self._restore = restore
        reader = Reader(op, self._job, for_targets=True)
        real = {name: meta.real(x) for name, x in restore.weights.items()}
        arrays = {n: meta.real(x) if torch.is_tensor(x) else x for n, x in restore.arrays.items()}
        weights = under_saved_names(op, reader, rename, real)
        self._origins = weights.origins
        side = side_of(op, reader, weights, arrays)
        self.written = [*real.values(), *arrays.values()]
        return side, restore.values, restore.per_rank

    def _unfilled(self, missing: set[str]) -> tuple[set[str], list[str]]:
        """The names in the state that were not filled, and those that rename has dropped."""
        if self._rename is None:
            return missing, []
        weights = self._restore.weights
        used = {memory_of(weights[old]) for olds in self._origins.values() for old in olds}
        dropped = [n for n, x in weights.items() if not is_outside(x) and memory_of(x) not in used]
        lacking = (old for name in missing for old in self._origins.get(name, (name,)))
        return {*lacking, *dropped}, dropped

    def commit(self, path: Path, skipped: SkippedKeys, values: dict[str, str]) -> SkippedKeys:
        op, restore = "load_into", self._restore
        missing = set(skipped.missing_keys)
        unfilled, dropped = self._unfilled(missing)

        def load_objects() -> None:
            if values != restore.values:
                raise ValueError(f"[{op}] {os.fspath(path)} was replaced during the load")
            tensors = (restore.weights | restore.arrays).items()
            self._meta.commit(x for n, x in tensors if n not in unfilled and torch.is_tensor(x))
            restore.load_objects()

        try:
            _together(op, self._job, load_objects)
        except Exception:
            restore.undo()
            raise
        restore.assign()
        if not restore.left and not dropped:
            return skipped
        return SkippedKeys(sorted({*missing, *restore.left, *dropped}), skipped.unexpected_keys)


def load_into(
    path: Path,
    state: Any = None,
    *,
    strict: bool = True,
    skip_per_rank: bool = False,
    rename: Rename | Mapping[str, str] | None = None,
    device: torch.device | str | None = None,
    load_weights: Loader | None = None,
    model: Model | None = None,
    keep: Sequence[str] = (),
    verify: bool = True,
    progress: Progress | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> SkippedKeys:
    """Fills `state` from a checkpoint, a DCP folder or a Hugging Face model, in any layout.

    All ranks of the group call it. Tensors are written in place, values are replaced in their dicts
    and lists, and objects get load_state_dict(). If it fails, only tensors may have changed.

    With `strict`, an entry that the checkpoint lacks is an error; the result lists such entries,
    and the saved tensors that were not wanted. `skip_per_rank` leaves PerRank entries alone if
    another number of ranks saved them. `rename` is as for save(): it gives the checkpoint's names.
    Tensors on the meta device get memory on `device`, by default that of their mesh or the context.

    In place of `state`, `load_weights`, `model` and `keep` fill an engine as a Subscriber does.
    """
    op = "load_into"
    job = _job(op, process_group)
    ctx = job.context

    def walk() -> StateTree:
        _check_engine(op, state, rename, load_weights, model, keep)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"[{op}] path must be a string or a path, not {type(path).__name__}")
        return StateTree(op, state)

    # A load of a few tensors does not pay for a list of all the others.
    tree, must_inspect = _together(
        op, job, walk, lambda tree: load_weights is not None or not tree.has_only_weights()
    )
    contents = _bridge.inspect(op, ctx, path) if must_inspect else {}
    options = {"strict": strict, "verify": verify, "skip_per_rank": skip_per_rank}
    load = _Load(job, state, tree, contents, rename, device, strict)

    def read() -> tuple[list[Any], dict[str, str], list[str]]:
        side, values, per_rank = load.read()
        if load_weights is not None:
            side = _engine_blocks(contents, load_weights, model, keep, strict)
        return side, values, per_rank

    try:
        skipped, values = _call(
            _bridge.load_into, job, path, read, {**options, "progress": progress}
        )
    finally:
        count_writes(load.written)
    return load.commit(path, skipped, values)
