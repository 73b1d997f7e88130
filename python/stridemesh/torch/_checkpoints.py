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
    """Saves a training state atomically, as safetensors that load into any layout.

    Args:
        path: A folder, or one file if it ends in .safetensors. All ranks must share its file
            system.
        state: A module, or nested dicts, lists and tuples of tensors, values and objects with
            `state_dict()`. Ranks may have different entries. An entry that differs by rank must be
            a `stridemesh.PerRank`.
        keep_last: How many checkpoints of a series, such as step-100 and step-200, to keep. Older
            ones are removed.
        dtype: The dtype in which floats of 16 bits or more are stored, an optimizer's too.
        rename: A dict from the state's names to the checkpoint's, or a function as for a
            `Publisher`.
        metadata: A dict of strings to store in the header.
        max_file_bytes: The size at which the files are divided, by default 5 GB.
        progress: A function that is called with the bytes that are done, and their total.
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.

    Communicates:
        All ranks of the group call it. Each writes a part, and nothing is gathered.

    Raises:
        OSError: A file cannot be written. All ranks raise it, and an earlier checkpoint stays as it
            was.
        ValueError: A plain tensor or a value differs between ranks.

    Example:
        >>> w = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        >>> smt.save("run/step-100", {"w": w, "step": 100})
        >>> sm.load("run/step-100")["w"].tolist()
        [0.0, 1.0, 2.0, 3.0]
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
    """Starts `save()` in the background, and returns once it has copied the shards.

    The tensors may then change. If the save fails, all ranks raise in `wait()`, or else in the next
    save or load. Those wait for a save in flight, and so does the program's exit.

    Args:
        path: A folder or a file, as for `save()`.
        state: What to save, as for `save()`.
        keep_last: How many checkpoints of a series to keep. Older ones are removed.
        dtype: The dtype in which floats of 16 bits or more are stored.
        rename: A dict or function that gives the checkpoint's names, as for `save()`.
        metadata: A dict of strings to store in the header.
        max_file_bytes: The size at which the files are divided, by default 5 GB.
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.

    Returns:
        A `SaveHandle` to wait for.

    Communicates:
        All ranks of the group call it. The background threads send no messages.

    Raises:
        ValueError: A plain tensor or a value differs between ranks.

    Example:
        >>> w = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
        >>> handle = smt.save_async("run/step-100", {"w": w})
        >>> w += 1
        >>> handle.wait()
        >>> sm.load("run/step-100")["w"].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    options: dict[str, Any] = {"keep_last": keep_last, "dtype": dtype, "metadata": metadata}
    options["max_file_bytes"] = max_file_bytes
    handle: SaveHandle = _save("save_async", path, state, rename, process_group, options)
    return handle


def finish_saves(process_group: dist.ProcessGroup | None = None) -> None:
    """Waits for the save in flight, and frees the memory that `save_async()` keeps.

    Args:
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.

    Communicates:
        All ranks of the group call it.

    Raises:
        OSError: The save has failed, and nobody has waited for it yet.

    Example:
        >>> handle = smt.save_async("run/step-100", {"w": torch.ones(4)})
        >>> smt.finish_saves()
    """
    _core.finish_saves(_job("finish_saves", process_group).context)


def latest_checkpoint(folder: Path, process_group: dist.ProcessGroup | None = None) -> str | None:
    """Finds the newest complete checkpoint of a run, once a save in flight has ended.

    Args:
        folder: The folder that holds the checkpoints. Of names that differ only in their numbers,
            the highest counts.
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.

    Returns:
        The path of the checkpoint, or None if there is none.

    Communicates:
        All ranks of the group call it, and get the same answer.

    Example:
        >>> for step in 90, 100:
        ...     smt.save(f"run/step-{step}", {"w": torch.ones(4)})
        >>> smt.latest_checkpoint("run")
        'run/step-100'
    """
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
    """Fills a training state from a checkpoint, whatever layout that was saved from.

    Tensors are written in place, values are replaced in their dicts and lists, and objects get
    `load_state_dict()`. If the load fails, only tensors may have changed.

    Args:
        path: A checkpoint of `save()`, a Hugging Face model, a folder of
            `torch.distributed.checkpoint`, or a file of `torch.save`.
        state: What to fill, in the forms that `save()` takes. It may ask for only some entries.
        strict: Whether an entry that the checkpoint lacks is an error.
        skip_per_rank: Whether `PerRank` entries stay as they are if another number of ranks saved
            them, which is otherwise an error.
        rename: A dict or function that gives the checkpoint's names, as for `save()`.
        device: Where tensors on the meta device get memory, by default on the device of their mesh
            or of the context.
        load_weights: In place of `state`, an engine's own loader, as for a `Subscriber`.
        model: With `load_weights`, the module or dict whose weights it should write.
        keep: With `load_weights`, glob patterns of the weights that may stay unwritten.
        verify: Whether to check the checksums that `save()` has stored.
        progress: A function that is called with the bytes that are done, and their total.
        process_group: The group that takes part, by default the whole job. A program without one is
            one rank.

    Returns:
        A `SkippedKeys` with the entries that were not filled, and the saved tensors that no rank
        wanted.

    Communicates:
        All ranks of the group call it. Each reads its own shards, so no tensor data travels.

    Raises:
        OSError: The checkpoint is missing or damaged.
        ValueError: An entry is not in the checkpoint, or has another shape.

    Example:
        >>> smt.save("run/step-100", {"w": torch.arange(8.0), "step": 100})
        >>> state = {"w": distribute_tensor(torch.zeros(8), mesh, [Shard(0)]), "step": 0}
        >>> skipped = smt.load_into("run/step-100", state)
        >>> state["w"].to_local(), state["step"]
        (tensor([0., 1.]), 100)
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
