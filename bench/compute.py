"""The fused layers and their gradients on one thread, beside eager PyTorch and torch.compile."""

import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import stridemesh as sm

from memory import TorchTensor, set_threads, torch
from timing import OURS, Settings, Table, Timer, Work, check

SHAPES = [(96, 768), (2048, 3072)]
HEAD_DIM = 64
# PyTorch's best: huge pages, and a heap that keeps freed memory, as stridemesh's pool does.
PEER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
OWN_GOALS = {"layer_norm": 1.1, "softmax": 1.1, "gelu": 1.0}

Rivals = dict[str, Work]


@dataclass(frozen=True)
class Layer:
    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    inputs: list[Any]
    """The tensors that get gradients."""
    given: tuple[Any, ...] = ()
    """Further arguments of both."""
    tables: tuple[Any, ...] = ()
    """Further arguments of PyTorch's."""


def torch_rope(x: TorchTensor, cos: TorchTensor, sin: TorchTensor) -> TorchTensor:
    heads = x.transpose(1, 2)
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def layers(rows: int, width: int, dtype: object) -> Iterator[Layer]:
    functional = torch.nn.functional
    x, up = (torch.randn(rows, width, dtype=dtype) for _ in range(2))
    weight, bias = (torch.randn(width, dtype=dtype) for _ in range(2))
    yield Layer("softmax", lambda a: a.softmax(-1), lambda a: a.softmax(-1), [x])
    yield Layer("log_softmax", lambda a: a.log_softmax(-1), lambda a: a.log_softmax(-1), [x])
    yield Layer(
        "layer_norm",
        lambda a, w, b: sm.layer_norm(a, width, w, b),
        lambda a, w, b: functional.layer_norm(a, (width,), w, b),
        [x, weight, bias],
    )
    yield Layer(
        "rms_norm",
        lambda a, w: sm.rms_norm(a, width, w, 1e-5),
        lambda a, w: functional.rms_norm(a, (width,), w, 1e-5),
        [x, weight],
    )
    yield Layer("gelu", sm.gelu, lambda a: functional.gelu(a), [x])
    yield Layer("swiglu", sm.swiglu, lambda a, b: functional.silu(a) * b, [x, up])
    targets = torch.randint(width, (rows,))
    yield Layer("cross_entropy", sm.cross_entropy, functional.cross_entropy, [x], (targets,))
    frequencies = 1 / 10000 ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = torch.outer(torch.arange(rows), frequencies).repeat(1, 2)
    yield Layer(
        "rope",
        lambda a: sm.rope(a.transpose(1, 2)),
        torch_rope,
        [x.view(1, rows, -1, HEAD_DIM)],
        tables=(angles.cos().to(dtype), angles.sin().to(dtype)),
    )


def own_copy(x: TorchTensor) -> sm.DenseTensor:
    """Each library works on its own memory. An op must ask PyTorch about a tensor that it owns."""
    return sm.from_dlpack(x).clone()


def check_close(found: Sequence[Any], expected: Sequence[TorchTensor], case: str) -> None:
    """`expected` is in float32, from the same inputs."""
    for own, wanted in zip(found, expected, strict=True):
        values = torch.from_dlpack(own.detach())
        error = (values.float() - wanted).abs().max() / wanted.abs().max()
        check(error < (1e-4 if values.dtype == torch.float32 else 2e-2), case)


def peers(function: Callable[..., Any], compiles: bool) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()
    compiled = {"torch.compile": torch.compile(function, dynamic=False)} if compiles else {}
    return {"PyTorch": function, **compiled}


def passes(layer: Layer, compiles: bool) -> Iterator[tuple[str, Rivals]]:
    """The forward pass without a graph, and the backward pass alone."""
    rest = (*layer.given, *layer.tables)
    wide = [x.detach().float().requires_grad_() for x in layer.inputs]
    expected = layer.theirs(*wide, *rest)
    dout = torch.randn(expected.shape, dtype=layer.inputs[0].dtype)
    forms = peers(layer.theirs, compiles)
    own_given = [own_copy(x) for x in layer.given]

    ours: Work = partial(layer.ours, *map(own_copy, layer.inputs), *own_given)
    check_close([ours()], [expected], layer.name)
    yield layer.name, {OURS: ours} | {k: partial(f, *layer.inputs, *rest) for k, f in forms.items()}

    own = [own_copy(x).requires_grad_() for x in layer.inputs]
    ours = partial(sm.grad, [layer.ours(*own, *own_given)], own, [own_copy(dout)], True)
    check_close(ours(), torch.autograd.grad(expected, wide, dout.float()), f"{layer.name} backward")
    leaves = [x.detach().requires_grad_() for x in layer.inputs]
    backward = {
        who: partial(torch.autograd.grad, form(*leaves, *rest), leaves, dout, retain_graph=True)
        for who, form in forms.items()
    }
    yield f"{layer.name} backward", {OURS: ours, **backward}


def torch_adamw(*lists: list[Any]) -> None:
    """The first step, with the default options."""
    for x, grad, mean, square in zip(*lists, strict=True):
        mean.lerp_(grad, 0.1)
        square.mul_(0.999).addcmul_(grad, grad, value=0.001)
        x.mul_(1 - 1e-5).addcdiv_(mean, square.sqrt() / 0.001**0.5 + 1e-8, value=-1e-2)


def adamw(rows: int, width: int, dtype: object, compiles: bool) -> Rivals:
    """The elements are those of eight parameters. Eager PyTorch runs its fused kernel."""
    start = [[torch.rand(rows, width // 8, dtype=dtype) for _ in range(8)] for _ in range(4)]

    def state(make: Callable[[Any], Any] = lambda x: x) -> list[list[Any]]:
        return [[make(x.clone()) for x in tensors] for tensors in start]

    own, expected = state(own_copy), state(torch.Tensor.float)
    rivals: Rivals = {OURS: partial(sm.adamw_, *own, 1)}
    rivals[OURS]()
    torch_adamw(*expected)
    for found, wanted in zip(own, expected, strict=True):
        check_close(found, wanted, "adamw")
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 1e-2, "eps": 1e-8}
    fused = partial(torch._fused_adamw_, amsgrad=False, maximize=False, **options)
    rivals["PyTorch"] = partial(fused, *state(), [], [torch.ones(())] * 8)
    if compiles:
        rivals["torch.compile"] = partial(peers(torch_adamw, True)["torch.compile"], *state())
    return rivals


def cases(settings: Settings) -> Iterator[tuple[str, str, str, Rivals]]:
    compiles = settings.compile
    for rows, width in [(3, 2 * HEAD_DIM)] if settings.quick else SHAPES:
        for dtype in ("float32", "bfloat16"):
            sizes = (rows, width, getattr(torch, dtype))
            for layer in layers(*sizes):
                for name, rivals in passes(layer, compiles):
                    yield name, f"{rows} x {width}", dtype, rivals
            yield "adamw", f"{rows} x {width}", dtype, adamw(*sizes, compiles)


def measure(settings: Settings) -> Table:
    set_threads(1)
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    table = Table()
    speedups: dict[str, list[float]] = {}
    clock = time.thread_time if settings.thread_time else time.perf_counter
    # A backward pass runs many times, so it must leave its saved tensors alone.
    with importlib.import_module("torch._functorch.config").patch(donated_buffer=False):
        for name, shape, dtype, rivals in cases(settings):
            calls = 10 if shape.startswith(f"{SHAPES[0][0]} ") else 1
            seconds = Timer(2 if settings.quick else 21, calls, clock=clock).medians(rivals)
            table.seconds[f"{name}, {shape}, {dtype}"] = seconds
            speedup = min(t for who, t in seconds.items() if who != OURS) / seconds[OURS]
            speedups.setdefault(name, []).append(speedup)
            times = {f"{who}, µs": 1e6 * t for who, t in seconds.items()}
            table.rows.append(
                {"Layer": name, "Shape": shape, "Dtype": dtype, **times, "Speedup": speedup}
            )
    table.rows.sort(key=lambda row: list(speedups).index(str(row["Layer"])))
    for name, bound in OWN_GOALS.items():
        table.at_least(bound, f"{name}, lowest speedup", min(speedups.pop(name)))
    others = [speedup for found in speedups.values() for speedup in found]
    table.at_least(1.1, "The rest, geometric mean", statistics.geometric_mean(others))
    table.at_least(0.9, "The rest, lowest speedup", min(others))
    return table


def run(settings: Settings) -> Table:
    """In a process of its own, since the allocators read their settings at its start."""
    if not torch:
        return Table()
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, PEER_ENVIRONMENT), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(measure, settings).result()
