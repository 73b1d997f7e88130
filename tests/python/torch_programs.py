"""Random programs, each step of which is written once for stridemesh and once for PyTorch."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import stridemesh as sm
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from torch_ranks import MESHES


@dataclass(frozen=True)
class Input:
    """Stands for another argument of the program."""

    place: int


@dataclass
class Program:
    mesh: str
    inputs: list[tuple[tuple[int, ...], str, bool]] = field(default_factory=list)
    steps: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    seed_placements: str = ""

    def values(self) -> list[torch.Tensor]:
        random = torch.Generator().manual_seed(len(self.steps))
        return [
            torch.randn(shape, dtype=torch.float64, generator=random).requires_grad_(needs_grad)
            for shape, _, needs_grad in self.inputs
        ]

    def run(self, side: int, *inputs: Any) -> Any:
        x = inputs[0]
        for name, args in self.steps:
            x = STEPS[name][side](
                x, *(inputs[a.place] if isinstance(a, Input) else a for a in args)
            )
        return x


OWN, TORCH = 0, 1


def _places(x: torch.Tensor, index: Any) -> torch.Tensor:
    """NumPy decides what an index means."""
    return torch.from_numpy(np.array(np.arange(x.numel()).reshape(x.shape)[index]))


def _own_put(x: Any, index: Any, value: Any) -> Any:
    y = x.clone()
    y[index] = value
    return y


def _torch_put(x: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    places = _places(x, index)
    values = torch.as_tensor(value, dtype=x.dtype).expand(places.shape).flatten()
    sources = np.arange(x.numel())
    sources[places.flatten().numpy()] = x.numel() + np.arange(places.numel())  # The last wins.
    return torch.cat([x.flatten(), values])[torch.from_numpy(sources)].reshape(x.shape)


def _torch_add_at(x: torch.Tensor, index: Any, value: torch.Tensor) -> torch.Tensor:
    places = _places(x, index)
    return (
        x.flatten().index_add(0, places.flatten(), value.expand(places.shape).flatten()).view_as(x)
    )


def _alike(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return function, function


def _method(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _alike(lambda x, *args: getattr(x, name)(*args))


_METHODS = "narrow select flip permute transpose diagonal unfold expand squeeze unsqueeze reshape"
_CURVES = ["gelu", "relu", "silu", "tanh", "sigmoid", "neg"]

STEPS = {
    **{name: _method(name) for name in [*_METHODS.split(), "flatten", "clone", "contiguous"]},
    **{name: _method(name) for name in ("sum", "mean", "softmax", "log_softmax")},
    **{name: (getattr(sm, name), getattr(F, name, torch.neg)) for name in _CURVES},
    "exp": _alike(lambda x: x.tanh().exp()),
    "log": _alike(lambda x: (x * x + 1).log()),
    "sqrt": _alike(lambda x: (2 + x * x).sqrt()),
    "operator": _alike(lambda x, name, y: getattr(operator, name)(x, y)),
    "reflected": _alike(lambda x, name, y: getattr(operator, name)(y, x)),
    "divide": _alike(lambda x, y: y / (x * x + 1) - x / (y * y + 1)),
    "piece": _alike(lambda x, dim, size, which: x.split(size, dim)[which]),
    "unbind": _alike(lambda x, dim: x.unbind(dim)[0] * x.unbind(dim)[-1]),
    "cat": (lambda x, y, d: sm.cat([x, y, x], d), lambda x, y, d: torch.cat([x, y, x], d)),
    "stack": (lambda x, y, d: sm.stack([y, x], d), lambda x, y, d: torch.stack([y, x], d)),
    "get": (operator.getitem, lambda x, index: x.flatten()[_places(x, index)]),
    "put": (_own_put, _torch_put),
    "add_at": (lambda x, i, y: x.clone().index_put_(i, y, accumulate=True), _torch_add_at),
    "index_select": (sm.index_select, lambda x, d, ids: x.index_select(d, torch.tensor(ids))),
    "index_add": (
        lambda x, d, ids, y: x.clone().index_add_(d, ids, y, 2),
        lambda x, d, ids, y: x.index_add(d, torch.tensor(ids), y, alpha=2),
    ),
    "embedding": (sm.embedding, lambda x, ids: x[torch.tensor(ids)]),
    "layer_norm": (sm.layer_norm, F.layer_norm),
    "cross_entropy": (
        lambda x, ids, how: sm.cross_entropy(x, ids, reduction=how),
        lambda x, ids, how: F.cross_entropy(x, torch.tensor(ids), reduction=how),
    ),
    "reshard": (sm.reshard, lambda x, _: x),
}


class _Writer:
    """Draws the next step for a tensor of a given shape."""

    def __init__(self, draw: st.DrawFn, program: Program) -> None:
        self.draw = draw
        self.program = program

    def pick(self, options: Any) -> Any:
        return self.draw(st.sampled_from(options))

    def placements(self, ndim: int) -> str:
        words = [f"S{dim}" for dim in range(ndim)] * 2 + ["R", "P"]
        return ",".join(self.pick(words) for _ in range(np.ndim(MESHES[self.program.mesh])))

    def input(self, shape: Any, broadcasts: bool = False) -> Input:
        if broadcasts:
            shape = [self.pick([n, n, 1]) for n in shape][self.pick([0, 0, 1]) :]
        needs_grad = not self.program.inputs or self.pick([True, True, False])
        self.program.inputs.append((tuple(shape), self.placements(len(shape)), needs_grad))
        return Input(len(self.program.inputs) - 1)

    def ids(self, size: int, count: int) -> list[int]:
        return [self.pick(range(size)) for _ in range(count)]

    def index(self, shape: tuple[int, ...], advanced: bool) -> tuple[Any, ...]:
        def entry(n: int) -> Any:
            ends = [None, None, *range(-n, n)]
            span = slice(self.pick(ends), self.pick([None, n - 1]), self.pick([1, 2, -1, -2]))
            return self.pick([span, span, slice(None), self.pick(range(-n, n))])

        entries = [entry(n) for n in shape]
        if advanced:
            dim = self.pick(range(len(shape)))
            mask = np.array([self.pick([True, False]) for _ in range(shape[dim])])
            entries[dim] = self.pick([np.array(self.ids(shape[dim], 4)), mask])
        return tuple(entries)

    def arguments(self, name: str, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
        """None if the step does not fit."""
        if name in (*_CURVES, "exp", "log", "sqrt", "clone", "contiguous", "flatten"):
            return ()
        if name in ("operator", "reflected"):
            how = self.pick(["add", "sub", "mul", "matmul"] if shape else ["add", "sub", "mul"])
            if how != "matmul":
                return how, self.input(shape, True) if self.pick([1, 1, 0]) else self.pick([2, 0.5])
            if name == "operator":
                return how, self.input(self.pick([(shape[-1], 3), (shape[-1],)]))
            return how, self.input((5, shape[-2:][0]))
        simple = {
            "divide": lambda: (self.input(shape, True),),
            "stack": lambda: (self.input(shape), self.pick(range(len(shape) + 1))),
            "unsqueeze": lambda: (self.pick(range(len(shape) + 1)),),
            "expand": lambda: ((2, *(3 if n == 1 else n for n in shape)),),
            "reshard": lambda: (self.placements(len(shape)),),
        }
        if name in simple:
            return simple[name]()
        return self.arguments_along(name, shape) if shape and 0 not in shape else None

    def arguments_along(self, name: str, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
        dim, other = (self.pick(range(len(shape))) for _ in range(2))
        n, count = shape[dim], math.prod(shape)
        some = self.pick(range(1, n + 1))
        if name in ("get", "put", "add_at"):
            index = self.index(shape, name == "add_at" or self.pick([False, True]))
            if name == "get":
                return (index,)
            is_number = name == "put" and self.pick([False, False, True])
            return index, 1.5 if is_number else self.input(np.empty(shape)[index].shape, True)
        thinner = (*shape[:dim], 3, *shape[dim + 1 :])
        return {
            "narrow": lambda: (dim, n - some, self.pick(range(some + 1))),
            "select": lambda: (dim, some - 1),
            "flip": lambda: ((dim,),),
            "permute": lambda: (tuple(self.draw(st.permutations(range(len(shape))))),),
            "transpose": lambda: (dim, other),
            "diagonal": lambda: (self.pick([0, 1, -1]), dim, other) if dim != other else None,
            "unfold": lambda: (dim, some, self.pick([1, 2])),
            "reshape": lambda: ((self.pick([k for k in range(1, 7) if count % k == 0]), -1),),
            "sum": lambda: (dim, self.pick([False, True])),
            "mean": lambda: (tuple({dim, other}), self.pick([False, True])),
            "piece": lambda: (dim, some, self.pick([0, -1])),
            "cat": lambda: (self.input(thinner), dim),
            "index_select": lambda: (dim, self.ids(n, 5)),
            "index_add": lambda: (dim, self.ids(n, 3), self.input(thinner)),
            "embedding": lambda: ([self.ids(shape[0], 3), self.ids(shape[0], 3)],),
            "layer_norm": lambda: (shape[dim:], self.input(shape[dim:]), self.input(shape[dim:])),
            "cross_entropy": lambda: (
                (self.ids(shape[1], shape[0]), self.pick(["mean", "sum", "none"]))
                if len(shape) == 2
                else None
            ),
        }.get(name, lambda: (dim,))()


@st.composite
def programs(draw: st.DrawFn, including: str) -> Program:
    program = Program(draw(st.sampled_from(["square", "line", "three", "turned", "flat"])))
    writer = _Writer(draw, program)
    ndim = 2 if including in ("cross_entropy", "diagonal") else writer.pick([2, 1, 3])
    shape = tuple(writer.pick([5, 4, 6, 1, 2, 7]) for _ in range(ndim))
    writer.input(shape)
    for name in [including, *draw(st.lists(st.sampled_from(list(STEPS)), max_size=3))]:
        if math.prod(shape) < 1000 and (args := writer.arguments(name, shape)) is not None:
            program.steps.append((name, args))
            shape = tuple(program.run(TORCH, *program.values()).shape)
    program.seed_placements = writer.placements(len(shape))
    return program
