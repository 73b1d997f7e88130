"""Arithmetic, reductions, products and layers against NumPy, with PyTorch's dtypes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import stridemesh as sm
from hypothesis import assume, given
from hypothesis import strategies as st

from jobs import on_ranks
from layouts import Array, Mesh, Shape, Sharded, arrays, check, meshes, shapes, sharded, worlds

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS, FLOATS = ["i4", "u1", "i8", "i2"], ["f4", "f8", "f2"]
REALS = FLOATS + INTEGERS
TOLERANCES = {"e": 2e-3, "f": 1e-5, "d": 1e-12, "F": 1e-5}


def tolerance(array: Any) -> float:
    return TOLERANCES.get(np.asarray(array).dtype.char, 0)


def sigmoid(a: Array) -> Array:
    return 1 / (1 + np.exp(-a))


OPERATORS = {
    "add": [*REALS, "c8", "?"],
    "sub": [*REALS, "c8"],
    "mul": [*REALS, "c8", "?"],
    "truediv": FLOATS,
    "floordiv": REALS,
    "mod": REALS,
    "and_": [*INTEGERS, "?"],
    "or_": [*INTEGERS, "?"],
    "xor": [*INTEGERS, "?"],
} | {name: [*REALS, "?"] for name in ("eq", "ne", "lt", "le", "gt", "ge")}

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda a: np.maximum(a, 0),
    "silu": lambda a: a * sigmoid(a),
    "gelu": lambda a: a * np.vectorize(math.erfc, "d")(-a / math.sqrt(2)) / 2,
}


@st.composite
def operands(draw: st.DrawFn, mesh: Mesh, shape: Shape, dtype: str) -> Sharded:
    """One that broadcasts to `shape`."""
    own = [draw(st.sampled_from([size, size, 1])) for size in shape]
    dropped = draw(st.sampled_from([0, 0, 1, 2]))
    return draw(sharded(mesh, draw(arrays(tuple(own[dropped:]), dtype, special=True))))


@given(st.data(), worlds, shapes(), st.sampled_from(list(OPERATORS)))
def test_operators(data: st.DataObject, world: int, shape: Shape, name: str) -> None:
    mesh, dtype = data.draw(meshes(world)), data.draw(st.sampled_from(OPERATORS[name]))
    a, b = data.draw(operands(mesh, shape, dtype)), data.draw(operands(mesh, shape, dtype))
    number = data.draw(arrays((), dtype)).item()
    op = getattr(operator, name)

    def same(actual: Any, left: Any, right: Any) -> None:
        with np.errstate(all="ignore"):
            expected = op(left, right)
        check(actual, expected, tolerance(expected))

    same(op(sm.clone(a.array), b.array), a.array, b.array)

    def body(ctx: sm.Context) -> None:
        x, y = a.on(ctx), b.on(ctx)
        same(op(x, y), a.array, b.array)
        same(op(x, b.array), a.array, b.array)
        same(op(a.array, y), a.array, b.array)
        same(op(x, number), a.array, number)
        same(op(number, y), number, b.array)

    on_ranks(world, body)


@given(st.data(), worlds, shapes(1, 3), st.sampled_from(["iadd", "isub", "imul", "ixor"]))
def test_overlapping_updates(data: st.DataObject, world: int, shape: Shape, name: str) -> None:
    source = data.draw(sharded(data.draw(meshes(world)), data.draw(arrays(shape, "i4"))))
    ranges = st.sampled_from([slice(1, None), slice(None, -1), slice(None, 0, -1)])
    target, other = (tuple(data.draw(ranges) for _ in shape) for _ in range(2))
    op = getattr(operator, name)
    expected = source.array.copy()
    op(expected[target], expected[other].copy())

    def body(ctx: sm.Context) -> None:
        x = source.on(ctx)
        attr, view = x.dist_attr, x[target]
        assert op(view, x[other]) is view and x.dist_attr == attr
        check(x, expected)

    on_ranks(world, body)


@given(st.data(), worlds, shapes(), st.sampled_from(list(FUNCTIONS)), st.sampled_from(FLOATS))
def test_functions(data: st.DataObject, world: int, shape: Shape, name: str, dtype: str) -> None:
    mesh = data.draw(meshes(world))
    a = data.draw(sharded(mesh, data.draw(arrays(shape, dtype))))
    b, mask = data.draw(operands(mesh, shape, dtype)), data.draw(operands(mesh, shape, "?"))
    expected = np.asarray(FUNCTIONS[name](a.array.astype("f8")), dtype)

    def body(ctx: sm.Context) -> None:
        x, y = a.on(ctx), b.on(ctx)
        check(getattr(sm, name)(x), expected, tolerance(expected))
        check(sm.where(mask.on(ctx), x, y), np.where(mask.array, a.array, b.array))
        check(sm.maximum(x, y), np.maximum(a.array, b.array))
        check(x.clamp(-2, 3), np.clip(a.array, -2, 3))
        check(sm.logical_xor(x, y), np.logical_xor(a.array, b.array))
        check(x.to(sm.int32), a.array.astype("i4"))
        check(getattr(x, name + "_")(), expected, tolerance(expected))

    on_ranks(world, body)


REDUCTIONS = ["sum", "mean", "prod", "var", "norm", "any", "all"]
REDUCTIONS += ["amax", "amin", "argmax", "argmin"]


def reduced(name: str, a: Array, dims: Any, keepdim: bool) -> Array:
    wide = a.astype("f8" if a.dtype.kind == "f" else "i8")
    if name == "norm":
        result = np.sqrt(np.sum(wide * wide, dims, keepdims=keepdim))
    else:
        result = getattr(np, name)(
            wide, dims, keepdims=keepdim, **{"var": {"ddof": 1}}.get(name, {})
        )
    keeps_dtype = name in ("amax", "amin") or np.asarray(result).dtype.kind == "f"
    return np.asarray(result, a.dtype if keeps_dtype else None)


@given(
    st.data(),
    worlds,
    shapes(),
    st.sampled_from(REDUCTIONS),
    st.booleans(),
)
def test_reductions(data: st.DataObject, world: int, shape: Shape, name: str, keep: bool) -> None:
    dtypes = {"prod": INTEGERS} | dict.fromkeys(["mean", "var", "norm"], FLOATS)
    dtype = data.draw(st.sampled_from(dtypes.get(name, [*REALS, "?"])))
    a = data.draw(sharded(data.draw(meshes(world)), data.draw(arrays(shape, dtype, special=True))))
    order = data.draw(st.permutations(range(-len(shape), 0)))
    dims = tuple(order[: data.draw(st.integers(0, len(shape)))]) or None
    if name.startswith("arg") and dims:
        dims = dims[0]
    try:
        expected = reduced(name, a.array, dims, keep)
    except ValueError:  # There is no largest of no elements.
        expected = None

    def same(x: Any) -> None:
        if expected is None:
            with pytest.raises((ValueError, IndexError), match=name):
                getattr(x, name)(dim=dims, keepdim=keep)
        else:
            result = getattr(x, name)(dim=dims, keepdim=keep)
            check(result, expected, tolerance(expected))
            if name in ("sum", "amax"):  # What is left to reduce is reduced before the next op.
                check(result != 0, expected != 0)

    same(sm.clone(a.array))
    on_ranks(world, lambda ctx: same(a.on(ctx)))


@given(st.data(), worlds, shapes(3, 4), st.sampled_from(["f4", "f8", "i8", "c8"]))
def test_matmul(data: st.DataObject, world: int, sizes: Shape, dtype: str) -> None:
    *batch, rows, inner, columns = sizes
    mesh = data.draw(meshes(world))
    left = data.draw(st.sampled_from([(*batch, rows, inner), (1, rows, inner), (inner,)]))
    right = data.draw(st.sampled_from([(*batch, inner, columns), (inner, columns), (inner,)]))
    a, b = (data.draw(sharded(mesh, data.draw(arrays(shape, dtype)))) for shape in (left, right))
    expected = a.array @ b.array
    check(sm.matmul(a.array, b.array), expected)

    def body(ctx: sm.Context) -> None:
        x, y = a.on(ctx), b.on(ctx)
        for product in (x @ y, x @ b.array, a.array @ y):
            check(product, expected)
        check(x @ y + 1, expected + 1)

    on_ranks(world, body)


@given(st.data(), worlds, shapes(2, 3))
def test_layers(data: st.DataObject, world: int, shape: Shape) -> None:
    assume(0 not in shape)
    mesh = data.draw(meshes(world))
    a = data.draw(sharded(mesh, data.draw(arrays(shape, "f8"))))
    weight = data.draw(sharded(mesh, data.draw(arrays(shape[-1:], "f8"))))
    classes = data.draw(arrays((shape[0], *shape[2:]), "i8")) % shape[1]
    target = data.draw(sharded(mesh, classes))
    logs = a.array - np.log(np.exp(a.array).sum(1, keepdims=True))
    losses = -np.take_along_axis(logs, classes[:, None], 1)[:, 0]
    centred = a.array - a.array.mean(-1, keepdims=True)
    normalized = centred / np.sqrt(a.array.var(-1, keepdims=True) + 1e-5)

    def body(ctx: sm.Context) -> None:
        x = a.on(ctx)
        check(x.softmax(1), np.exp(logs), 1e-12)
        check(x.log_softmax(1), logs, 1e-12)
        check(sm.cross_entropy(x, target.on(ctx)), losses.mean(), 1e-12)
        check(sm.cross_entropy(x, classes, reduction="none"), losses, 1e-12)
        scaled = sm.layer_norm(x, shape[-1:], weight.on(ctx), weight.array)
        check(scaled, (normalized + 1) * weight.array, 1e-10)

    on_ranks(world, body)
