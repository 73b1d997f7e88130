"""Indexing, a mixed-layout add and the gradient of unfold, beside a plain copy."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import stridemesh as sm
from numpy.lib.stride_tricks import sliding_window_view

from memory import Buffer, Layout, TorchTensor, compiled, device_timer, fastest_copy, torch
from timing import BASELINE, OURS, Settings, Table, Work, check, scores

SOME = slice(None, None, 255)
# Name, dtype and shape on the CPU, and unfold's dim, size and step.
UNFOLDS = [
    ("gradient of the windows", "float32", (64, 131072), 1, 512, 128),
    ("gradient of the windows, bfloat16", "bfloat16", (64, 131072), 1, 512, 128),
    ("gradient of short windows", "float32", (64, 131072), 1, 3, 1),
    ("gradient of windows over rows", "float32", (128, 256, 256), 1, 3, 1),
]


class Operand:
    """One contiguous array, as each library sees it. A library that cannot see it gets None."""

    def __init__(self, settings: Settings, dtype: str, values: sm.DenseTensor) -> None:
        layout = Layout.of(dtype, values.shape)
        buffer = Buffer(settings, layout.nbytes)
        self.nbytes = layout.nbytes
        self.ours = sm.copy_(buffer.ours(layout), values)
        self.numpy = buffer.numpy(layout) if buffer.on_host else None
        self.torch = buffer.torch(layout) if torch else None


def small_integers(settings: Settings, dtype: str, shape: Sequence[int], seed: int) -> Operand:
    """Random values whose sums are exact in float32."""
    layout = Layout.of("int8", shape)
    bits = Buffer(settings, layout.nbytes, seed=settings.seed + seed)
    bits.words &= 0x0707070707070707
    return Operand(settings, dtype, bits.ours(layout))


def random_ids(settings: Settings, size: int, skew: int = 1) -> Operand:
    uniform = np.random.default_rng(settings.seed).random(size // 2)
    return Operand(settings, "int64", sm.from_dlpack((size * uniform**skew).astype(np.int64)))


def on_host(x: sm.DenseTensor, dtype: sm.DType = sm.float32) -> np.ndarray:
    return sm.clone(x).to(dtype).to("cpu").numpy()


@dataclass(frozen=True)
class Case:
    name: str
    gpu_goal: float
    baseline_bytes: int
    ours: Work
    numpy: Work | None
    torch: Work
    compiled: Work | None = None


def row_cases(settings: Settings) -> Iterator[Case]:
    rows = settings.shrunk(16384 if settings.device == "cpu" else 131072)
    w = small_integers(settings, "bfloat16", (rows, 4096), 1)
    g = small_integers(settings, "bfloat16", (rows // 2, 4096), 2)
    i = random_ids(settings, rows)

    expected = on_host(w.ours[:, SOME])
    check(
        np.array_equal(on_host(w.ours[i.ours][:, SOME]), expected[on_host(i.ours, sm.int64)]), "get"
    )
    yield Case(
        "`W[i]`",
        0.95,
        g.nbytes,
        lambda: w.ours[i.ours],
        lambda: w.numpy[i.numpy],
        lambda: torch.index_select(w.torch, 0, i.torch, out=g.torch),
    )

    def write_case(name: str, goal: float, ids: Operand, adds: bool) -> Case:
        table, terms = on_host(w.ours[:, SOME]), on_host(g.ours[:, SOME])
        for row, term in zip(on_host(ids.ours, sm.int64), terms, strict=True):
            table[row] = table[row] + term if adds else term
        ours = functools.partial(sm.index_put_, w.ours, (ids.ours,), g.ours, accumulate=adds)
        ours()
        # A bfloat16 has 8 significant bits.
        check(np.allclose(on_host(w.ours[:, SOME]), table, rtol=2**-8, atol=0), name)
        if adds:
            return Case(
                name, goal, g.nbytes, ours, None, lambda: w.torch.index_add_(0, ids.torch, g.torch)
            )
        return Case(
            name,
            goal,
            g.nbytes,
            ours,
            lambda: w.numpy.__setitem__(ids.numpy, g.numpy),
            lambda: w.torch.index_copy_(0, ids.torch, g.torch),
        )

    for name, goal, ids, adds in [
        ("`W[i] = G`", 0.85, i, False),
        ("`W[i] += G`", 0.55, i, True),
        ("`W[i] += G`, skewed ids", 0.50, random_ids(settings, rows, skew=6), True),
    ]:
        sm.copy_(w.ours, small_integers(settings, "int8", (rows, 4096), 3).ours)
        yield write_case(name, goal, ids, adds)


def add_transposed(out: TorchTensor, x: TorchTensor, y: TorchTensor) -> None:
    torch.add(x, y.T, out=out)


def matrix_cases(settings: Settings) -> Iterator[Case]:
    side = settings.shrunk(5792 if settings.device == "cpu" else 16384)
    x, y, out = (small_integers(settings, "float32", (side, side), seed) for seed in (4, 5, 6))
    picked = small_integers(settings, "float32", (side, side // 2), 7)
    j = random_ids(settings, side)

    some_rows = on_host(x.ours[SOME])
    expected = some_rows[:, on_host(j.ours, sm.int64)]
    check(np.array_equal(on_host(x.ours[:, j.ours][SOME]), expected), "X[:, j]")
    yield Case(
        "`X[:, j]`",
        0.50,
        picked.nbytes,
        lambda: x.ours[:, j.ours],
        lambda: np.take(x.numpy, j.numpy, axis=1, out=picked.numpy, mode="clip"),
        lambda: torch.index_select(x.torch, 1, j.torch, out=picked.torch),
    )

    expected = some_rows + on_host(y.ours[:, SOME]).T
    check(np.array_equal(on_host((x.ours + y.ours.T)[SOME]), expected), "X + Y.T")
    tensors = out.torch, x.torch, y.torch
    yield Case(
        "`X + Y.T`",
        0.85,
        3 * x.nbytes // 2,
        lambda: x.ours + y.ours.T,
        lambda: np.add(x.numpy, y.numpy.T, out=out.numpy),
        lambda: add_transposed(*tensors),
        compiled(add_transposed, *tensors) if torch and settings.compile else None,
    )


def numpy_unfold_grad(grad: np.ndarray, dout: np.ndarray, dim: int, step: int) -> np.ndarray:
    """Adds as many terms of each window at a time as cannot overlap."""
    grad[...] = 0
    size = dout.shape[-1]
    windows = sliding_window_view(grad, size, dim, writeable=True)
    windows = windows[(slice(None),) * dim + (slice(None, None, step),)]
    for k in range(0, size, step):
        windows[..., k : k + step] += dout[..., k : k + step]
    return grad


def unfold_case(
    settings: Settings, name: str, dtype: str, shape: Sequence[int], dim: int, size: int, step: int
) -> Case:
    shape = (settings.shrunk(shape[0] * (1 if settings.device == "cpu" else 4)), *shape[1:])
    x = small_integers(settings, dtype, shape, 8)
    dout = small_integers(settings, dtype, x.ours.unfold(dim, size, step).shape, 9)
    ours = functools.partial(sm.unfold_grad, x.ours, dout.ours, dim, size, step)
    last = on_host(dout.ours[-2:])
    expected = numpy_unfold_grad(np.empty((len(last), *shape[1:]), np.float32), last, dim, step)
    check(np.array_equal(on_host(ours()[-2:]), expected), name)
    with_numpy = functools.partial(numpy_unfold_grad, x.numpy, dout.numpy, dim, step)
    return Case(
        name,
        0.85,
        (x.nbytes + dout.nbytes) // 2,
        ours,
        with_numpy if dtype == "float32" else None,
        lambda: torch.ops.aten.unfold_backward(dout.torch, shape, dim, size, step),
    )


def unfold_cases(settings: Settings) -> Iterator[Case]:
    for case in UNFOLDS:
        yield unfold_case(settings, *case)


def run(settings: Settings) -> Table:
    table = Table()
    for cases in (row_cases, matrix_cases, unfold_cases):
        for case in cases(settings):
            source = Buffer(settings, case.baseline_bytes, seed=settings.seed)
            rivals = {
                BASELINE: fastest_copy(
                    settings, Buffer(settings, case.baseline_bytes), source, case.baseline_bytes
                ),
                OURS: case.ours,
                "NumPy": case.numpy if source.on_host else None,
                "PyTorch": case.torch if torch else None,
                "torch.compile": case.compiled,
            }
            seconds = device_timer(settings).medians(
                {n: work for n, work in rivals.items() if work}
            )
            table.seconds[case.name] = seconds
            table.rows.append({"Case": case.name, **scores(seconds)})
            peers = [seconds[name] for name in ("NumPy", "PyTorch") if name in seconds]
            if not source.on_host:
                table.at_least(case.gpu_goal, case.name, seconds[BASELINE] / seconds[OURS])
            elif peers:
                table.at_least(
                    1, f"{case.name}, relative to the best peer", min(peers) / seconds[OURS]
                )
    return table
