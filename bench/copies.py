"""Strided copies beside the fastest plain copy of the same traffic."""

import functools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import stridemesh as sm
from numpy.lib.stride_tricks import sliding_window_view

import jax_peer
from memory import (
    Buffer,
    Layout,
    TorchTensor,
    compiled,
    device_timer,
    fastest_copy,
    numpy_dtype,
    set_threads,
    torch,
)
from timing import BASELINE, MIB, OURS, PEERS, Settings, Table, Work, check, scores

TWO_THREADS = "2 threads"


@dataclass(frozen=True)
class Case:
    name: str
    view: Layout
    writes_view: bool = False
    recipe: tuple[Sequence[int], Callable[[Any], Any]] | None = None
    """The base's shape and the function that takes the view, for JAX, which has no strides."""


def permuted(*order: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: x.transpose(order)


def windows(x: np.ndarray) -> np.ndarray:
    return sliding_window_view(x, 512, axis=1)[:, ::128]


# Name, dtype, the base's shape on a GPU and on the CPU, and the view.
NAMED = [
    ("transpose, float32", "float32", (16384, 8192), (8192, 4096), np.transpose),
    ("transpose, bfloat16", "bfloat16", (16384, 16384), (8192, 8192), np.transpose),
    ("transpose, uint8", "uint8", (16384, 32768), (8192, 16384), np.transpose),
    ("transpose, odd sizes", "float32", (11587, 11579), (5791, 5783), np.transpose),
    ("NCHW to NHWC", "image", (256, 256, 56, 56), (40, 256, 56, 56), permuted(0, 2, 3, 1)),
    ("NHWC to NCHW", "image", (256, 56, 56, 256), (40, 56, 56, 256), permuted(0, 3, 1, 2)),
    ("image planes", "uint8", (16, 2160, 3840, 3), (5, 2160, 3840, 3), permuted(0, 3, 1, 2)),
    ("attention heads", "bfloat16", (8, 8192, 32, 128), (2, 8192, 32, 128), permuted(0, 2, 1, 3)),
    ("QKV slice", "bfloat16", (65536, 12288), (5456, 12288), lambda x: x[:, 4096:8192]),
    ("unaligned slice", "bfloat16", (32768, 8200), (8176, 8200), lambda x: x[:, 3:8195]),
    (
        "six dims reversed",
        "float32",
        (24, 20, 24, 20, 24, 24),
        (24, 10, 24, 10, 24, 24),
        np.transpose,
    ),
    ("step 2", "float32", (16384, 16384), (2048, 16384), lambda x: x[:, ::2]),
    ("windows", "float32", (256, 131072), (64, 131072), windows),
    ("complex pairs", "float32", (8192, 8192, 2), (4096, 4096, 2), permuted(1, 0, 2)),
    ("flip", "float32", (16384, 16384), (2048, 16384), lambda x: x[:, ::-1]),
]

# What one of 8 peers gets from a shard, in the same form.
PIECES = [
    ("columns", "bfloat16", (32768, 32768), (8192, 16384), lambda x: x[:, : x.shape[1] // 8]),
    ("transposed rows", "bfloat16", (32768, 32768), (8192, 16384), lambda x: x[: len(x) // 8].T),
    ("heads", "bfloat16", (65536, 128, 128), (16384, 64, 128), lambda x: x[:, : x.shape[1] // 8]),
]


def listed_cases(settings: Settings, listed: list[Any], writes_view: bool) -> list[Case]:
    on_gpu = settings.device == "cuda"
    cases = []
    for name, dtype, gpu_shape, cpu_shape, view in listed:
        if dtype == "image":
            dtype = "bfloat16" if on_gpu else "float32"
        shape = list(gpu_shape if on_gpu else cpu_shape)
        longest = shape.index(max(shape[:-1]))
        shape[longest] = settings.shrunk(shape[longest])
        if not (writes_view and view is windows):
            recipe = None if writes_view or view is windows else (shape, view)
            cases.append(Case(name, Layout.of(dtype, shape, view), writes_view, recipe))
    return cases


def random_case(rng: random.Random, nbytes: int, writes_view: bool) -> Case:
    """A permutation of 2 to 6 dims of uneven sizes, some of them flipped, stepped or trimmed."""
    dtype = rng.choice(["uint8", "bfloat16", "float32", "float64"])
    left = nbytes // numpy_dtype(dtype).itemsize
    shape = []
    for remaining in range(rng.randint(2, 6), 1, -1):
        shape.append(max(round(left ** (rng.uniform(0.5, 1.5) / remaining)), 2))
        left //= shape[-1]
    shape.append(max(left, 2))
    slices = {"::-1": np.s_[::-1], "::2": np.s_[::2], "1:": np.s_[1:], ":": np.s_[:]}
    index = rng.choices(list(slices), weights=[1, 1, 1, 7], k=len(shape))
    order = rng.sample(range(len(shape)), len(shape))
    view = Layout.of(dtype, shape, lambda x: x[tuple(map(slices.get, index))].transpose(order))
    sizes, dims = "x".join(map(str, shape)), "".join(map(str, order))
    name = f"{dtype} {sizes} `[{','.join(index)}]` in order {dims}"
    return Case(f"{'to' if writes_view else 'from'} {name}", view, writes_view)


def torch_copy(target: TorchTensor, source: TorchTensor, flipped_dims: list[int]) -> None:
    target.copy_(source.flip(flipped_dims) if flipped_dims else source)


def on_two_threads(work: Work) -> None:
    set_threads(2)
    work()
    set_threads(1)


class Workbench:
    def __init__(self, settings: Settings, cases: list[Case]) -> None:
        nbytes = max(max(case.view.nbytes, case.view.end_bytes()) for case in cases)
        self.settings = settings
        self.input = Buffer(settings, nbytes, seed=settings.seed)
        self.output = Buffer(settings, nbytes)
        self.expected = Buffer(settings, nbytes)

    def measure(self, case: Case, in_full: bool, two_threads: bool) -> dict[str, float]:
        """`in_full` adds the peers that compile."""
        dense = Layout.of(case.view.dtype, case.view.shape)
        to, origin = (case.view, dense) if case.writes_view else (dense, case.view)
        flips = case.view.flipped_dims

        def with_numpy(target: Buffer) -> Work:
            return functools.partial(np.copyto, target.numpy(to), self.input.numpy(origin))

        def torch_arguments(target: Buffer) -> tuple[Any, Any, list[int]]:
            return target.torch(to.unflipped()), self.input.torch(origin.unflipped()), flips

        # A plain copy reads and writes each of its bytes.
        nbytes = (origin.line_bytes() + to.nbytes) // 2
        baseline = fastest_copy(self.settings, self.output, self.input, nbytes)
        ours = functools.partial(sm.copy_, self.output.ours(to), self.input.ours(origin))
        rivals: dict[str, Work] = {BASELINE: baseline, OURS: ours}
        if self.input.on_host:
            if two_threads and not self.settings.thread_time:
                rivals[TWO_THREADS] = functools.partial(on_two_threads, ours)
            rivals["NumPy"] = with_numpy(self.output)
            if in_full and case.recipe and jax_peer.is_wanted(self.settings):
                shape, view = case.recipe
                base = self.input.numpy(Layout.of(case.view.dtype, shape))
                rivals["JAX"] = jax_peer.copy_of_view(base, view)
        if torch and not flips:  # Without negative strides, it would copy twice.
            rivals["PyTorch"] = functools.partial(torch_copy, *torch_arguments(self.output))
        if torch and in_full and self.settings.compile:
            rivals["torch.compile"] = compiled(torch_copy, *torch_arguments(self.output))

        self.output.words[:] = 0
        self.expected.words[:] = 0
        if self.input.on_host:
            with_numpy(self.expected)()
        else:
            torch_copy(*torch_arguments(self.expected))
        timer = device_timer(self.settings, nbytes)
        timer.once(ours)
        check((self.output.words == self.expected.words).all(), case.name)
        return timer.medians(rivals)


def measure_all(
    settings: Settings, cases: list[Case], in_full: bool = False, two_threads: bool = False
) -> Table:
    bench = Workbench(settings, cases)
    table = Table()
    for case in cases:
        table.seconds[case.name] = bench.measure(case, in_full, two_threads)
        table.rows.append({"Case": case.name, **scores(table.seconds[case.name])})
    return table


def our_scores(table: Table) -> list[float]:
    return [seconds[BASELINE] / seconds[OURS] for seconds in table.seconds.values()]


def add_score_goals(settings: Settings, table: Table) -> None:
    mean, lowest = (0.70, 0.50) if settings.device == "cpu" else (0.92, 0.80)
    table.at_least(mean, "Geometric mean", statistics.geometric_mean(our_scores(table)))
    table.at_least(lowest, "Lowest score", min(our_scores(table)))


def add_median_goal(settings: Settings, table: Table) -> None:
    bound = 0.60 if settings.device == "cpu" else 0.80
    goal = f"Median score (the lowest is {min(our_scores(table)):.2f})"
    table.at_least(bound, goal, statistics.median(our_scores(table)))


def add_peer_goal(table: Table) -> None:
    shares = [
        (taken / seconds[OURS], case)
        for case, seconds in table.seconds.items()
        for name, taken in seconds.items()
        if name in PEERS
    ]
    share, case = min(shares)
    table.at_least(0.95, f"Lowest speed relative to the best peer ({case})", share)


def read(settings: Settings) -> Table:
    cases = listed_cases(settings, NAMED, False)
    table = measure_all(settings, cases, in_full=True, two_threads=True)
    add_score_goals(settings, table)
    add_peer_goal(table)
    if TWO_THREADS in table.rows[0]:
        speedup = min(seconds[OURS] / seconds[TWO_THREADS] for seconds in table.seconds.values())
        table.at_least(1, "Lowest speedup of two threads", speedup)
    return table


def write(settings: Settings) -> Table:
    table = measure_all(settings, listed_cases(settings, NAMED, True))
    add_median_goal(settings, table)
    return table


def random_layouts(settings: Settings) -> Table:
    rng = random.Random(settings.seed)
    nbytes = settings.shrunk(128 if settings.device == "cpu" else 512) * MIB
    cases = [random_case(rng, nbytes, k % 2 == 1) for k in range(settings.layouts)]
    table = measure_all(settings, cases)
    add_median_goal(settings, table)
    return table


def pack(settings: Settings) -> Table:
    cases = [
        Case(f"{verb} {case.name}", case.view, case.writes_view)
        for verb in ("pack", "unpack")
        for case in listed_cases(settings, PIECES, verb == "unpack")
    ]
    table = measure_all(settings, cases)
    add_score_goals(settings, table)
    return table
