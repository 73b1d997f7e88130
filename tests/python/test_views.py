"""Chains of views, writes through them and reshards of them, against NumPy."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import stridemesh as sm
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.stride_tricks import sliding_window_view

from jobs import on_ranks
from layouts import Array, Shape, arrays, check, meshes, placements, shapes, sharded, worlds

Step = tuple[str, tuple[Any, ...]]


def along(dim: int, entry: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * dim, entry)


IN_NUMPY: dict[str, Callable[..., Array]] = {
    "__getitem__": lambda a, key: a[key if ... in key else (*key, ...)],
    "narrow": lambda a, dim, start, length: a[along(dim, slice(start, start + length))],
    "select": lambda a, dim, index: a[(*along(dim, index), ...)],
    "flip": np.flip,
    "permute": np.transpose,
    "transpose": np.swapaxes,
    "diagonal": np.diagonal,
    "unfold": lambda a, dim, size, step: sliding_window_view(a, size, dim, writeable=True)[
        along(dim, slice(None, None, step))
    ],
    "expand": np.broadcast_to,
    "squeeze": np.squeeze,
    "unsqueeze": np.expand_dims,
    "reshape": np.reshape,
}
DTYPES = ["?", "u1", "i2", "u4", "i8", "f2", "f4", "c8", "c16", ml_dtypes.bfloat16]


@st.composite
def regrouped(draw: st.DrawFn, shape: Shape) -> Shape:
    """Two neighbours merged or swapped, one dim split, or all merged."""
    if not shape:
        return (1,)
    dim = draw(st.integers(0, len(shape) - 1))
    size = shape[dim]
    factor = draw(st.sampled_from([f for f in range(size, 0, -1) if size % f == 0] or [1]))
    before, pair, after = shape[:dim], shape[dim : dim + 2], shape[dim + 2 :]
    choices = [(math.prod(pair),), (factor, size // factor, *pair[1:]), pair[::-1]]
    return draw(st.sampled_from([(*before, *c, *after) for c in choices] + [(math.prod(shape),)]))


@st.composite
def steps(draw: st.DrawFn, shape: Shape) -> Step:
    ndim = len(shape)
    name = draw(st.sampled_from([*IN_NUMPY, "__getitem__", "__getitem__", "reshape"]))
    if name == "reshape":
        return name, (draw(regrouped(shape)),)
    if name == "unsqueeze":
        return name, (draw(st.integers(-ndim - 1, ndim)),)
    if name == "expand":
        return name, ((2, *(3 if size == 1 else size for size in shape)),)
    if name == "squeeze":
        return name, ()
    if name != "__getitem__" and ndim > 0:
        order = draw(st.permutations(range(ndim)))
        dim, size = order[0], shape[order[0]]
        start = draw(st.integers(0, size))
        if name in ("flip", "permute"):
            return name, (order if name == "permute" else order[:2],)
        if name == "narrow":
            return name, (dim, start, draw(st.integers(0, size - start)))
        if name == "select" and start < size:
            return name, (dim, start - size)
        if name == "unfold" and start > 0:
            return name, (dim, start, draw(st.integers(1, 3)))
        if name == "transpose":
            return name, (dim, order[-1])
        if name == "diagonal" and ndim > 1:
            return name, (draw(st.integers(-2, 2)), dim, order[1])
    key = draw(hnp.basic_indices(shape, allow_newaxis=True, max_dims=ndim + 1))
    return "__getitem__", (key if isinstance(key, tuple) else (key,),)


def draw_chain(data: st.DataObject, array: Array) -> tuple[list[Step], Array]:
    chain = []
    for _ in range(data.draw(st.integers(1, 4))):
        name, args = data.draw(steps(array.shape))
        chain.append((name, args))
        array = IN_NUMPY[name](array, *args)
        assume(array.ndim < 8)
    return chain, array


def follow(x: Any, chain: list[Step]) -> Any:
    merged = False  # Only then can a dim be striped, so that a slice or diagonal copies.
    for name, args in chain:
        merged = merged or name == "reshape"
        if merged or name == "unfold" or isinstance(x, sm.DenseTensor):
            x = getattr(x, name)(*args)
        else:
            with sm.no_communication(x.context):
                x = getattr(x, name)(*args)
    return x


@given(st.data(), worlds, shapes(), st.sampled_from(DTYPES))
def test_views_and_their_reshards(
    data: st.DataObject, world: int, shape: Shape, dtype: Any
) -> None:
    source = data.draw(sharded(data.draw(meshes(world)), data.draw(arrays(shape, dtype))))
    chain, expected = draw_chain(data, source.array)
    mesh = data.draw(meshes(world))
    wanted = data.draw(placements(mesh, expected.shape, expected.dtype.kind != "c"))
    check(follow(sm.clone(source.array), chain), expected)

    def body(ctx: sm.Context) -> None:
        view = follow(source.on(ctx), chain)
        check(view, expected)
        check(view.rebalance(), expected)
        moved = view.reshard(wanted, mesh.on(ctx))
        check(moved, expected)
        assert moved.dist_attr == sm.DistAttr(mesh.on(ctx), expected.shape, wanted)

    on_ranks(world, body)


def test_snapshots_let_other_threads_run() -> None:
    array = np.arange(6.0).reshape(2, 3)

    def body(ctx: sm.Context) -> None:
        mesh = sm.ProcessMesh(ctx, (2,))
        flat = sm.distribute(array, mesh, "S1").flatten()
        check(flat[::2], array.ravel()[::2])
        check(flat.view(3, 2), array.reshape(3, 2))
        check(flat.expand(6, 6).diagonal(), array.ravel())
        check(
            sm.distribute(array.reshape(3, 2), mesh, "S1").as_complex(), array.ravel().view("c16")
        )
        product = sm.distribute(array * 1j, mesh, "Pprod")
        check(product.imag, array)
        check(product.real + product.as_real()[..., 1], array)

    sm.run_threads(2, body)


@given(st.data(), worlds, shapes(1), st.booleans())
def test_writes_reach_the_base(data: st.DataObject, world: int, shape: Shape, adds: bool) -> None:
    mesh = data.draw(meshes(world))
    source = data.draw(sharded(mesh, data.draw(arrays(shape, "i8"))))
    # The array has the tensor's strides, so that reshape copies in both or in neither.
    after = np.flip(np.flip(source.array, source.reversed_dims).copy(), source.reversed_dims)
    chain, place = draw_chain(data, after)
    assume(all(name not in ("expand", "unfold") for name, _ in chain))
    place.setflags(write=True)
    from_mesh = mesh if adds else data.draw(meshes(world))
    values = data.draw(sharded(from_mesh, data.draw(arrays(place.shape, "i8"))))
    place[...] = values.array + place * adds

    def body(ctx: sm.Context) -> None:
        x = source.on(ctx)
        view = follow(x, chain)
        try:
            view.add_(values.on(ctx)) if adds else view.copy_(values.on(ctx))
        except ValueError as error:
            assert view.is_read_only and "clone()" in str(error)
            assert any(name == "reshape" for name, _ in chain)
            return check(x, source.array)
        check(view, place)
        check(x, after)

    on_ranks(world, body)


@given(st.data(), worlds, shapes())
def test_a_reshard_moves_only_what_is_missing(
    data: st.DataObject, world: int, shape: Shape
) -> None:
    ids = np.arange(math.prod(shape), dtype="i4").reshape(shape)
    source = data.draw(sharded(data.draw(meshes(world)), ids, partial=False))
    mesh = data.draw(meshes(world))
    wanted = data.draw(placements(mesh, shape, partial=False))

    def held(x: sm.DistTensor) -> set[int]:
        return set() if x.local() is None else set(x.local().numpy().flat)

    def body(ctx: sm.Context) -> None:
        x = source.on(ctx)
        ctx.reset_stats()
        moved = x.reshard(wanted, mesh.on(ctx))
        assert ctx.stats().bytes_received == 4 * len(held(moved) - held(x))
        check(moved, ids)

    on_ranks(world, body)


@given(st.data(), worlds, shapes(1, 3))
def test_joins_and_splits(data: st.DataObject, world: int, shape: Shape) -> None:
    mesh = data.draw(meshes(world))
    a, b = (data.draw(sharded(mesh, data.draw(arrays(shape, "f4")))) for _ in range(2))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    joined = np.concatenate([a.array, b.array, a.array], dim)

    def body(ctx: sm.Context) -> None:
        whole = sm.cat([a.on(ctx), b.on(ctx), a.array], dim)
        check(whole, joined)
        check(whole.split([shape[dim]] * 3, dim)[1], b.array)
        pair = sm.stack((a.on(ctx), b.on(ctx)), dim)
        check(pair, np.stack([a.array, b.array], dim))
        check(pair.unbind(dim)[1], b.array)

    on_ranks(world, body)
