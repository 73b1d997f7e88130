"""x[...] with integers, slices, arrays and masks, read and written, against NumPy."""

from typing import Any

import numpy as np
import stridemesh as sm
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jobs import on_ranks
from layouts import Array, Mesh, Shape, Sharded, arrays, check, meshes, shapes, sharded, worlds


@st.composite
def keys(draw: st.DrawFn, shape: Shape) -> tuple[Any, ...]:
    """Its arrays broadcast together. A mask comes without other arrays."""
    common = draw(hnp.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=4))
    common = common if draw(st.booleans()) else (5,)
    masks = draw(st.sampled_from([False, False, True]))
    mask_at = draw(st.integers(0, len(shape) - 1)) if masks else None
    entries: list[Any] = []
    dim = 0
    while dim < len(shape):
        size, kind = shape[dim], draw(st.sampled_from(["array", "slice", "array", "int", "all"]))
        if draw(st.integers(0, 7)) == 7:
            entries.append(None)
        if dim == mask_at:
            entries.append(draw(arrays(shape[dim : dim + draw(st.integers(1, 2))], "?")))
            dim += entries[-1].ndim - 1
        elif kind == "array" and size > 0 and not masks:
            own = draw(st.sampled_from([common, common[-1:], (*common[:-1], 1), ()]))
            dtype = draw(st.sampled_from(["i8", "i4", "i2"]))
            entries.append(draw(hnp.arrays(dtype, own, elements=st.integers(-size, size - 1))))
        elif kind == "int" and size > 0:
            entries.append(draw(st.integers(-size, size - 1)))
        else:
            entries.append(slice(None) if kind == "all" else draw(st.slices(size)))
        dim += 1
    whole = [
        i for i, entry in enumerate(entries) if isinstance(entry, slice) and entry == slice(None)
    ]
    if whole and draw(st.booleans()):
        entries[whole[0]] = ...
    return tuple(entries)


def in_some_form(data: st.DataObject, mesh: Mesh, entry: Any) -> Any:
    """An array stays one, or becomes a list or is sharded."""
    if not isinstance(entry, np.ndarray):
        return entry
    form = data.draw(st.sampled_from(["sharded", "array", "list"]))
    if form == "list" and entry.size > 0 and entry.ndim > 0:
        return entry.tolist()
    return data.draw(sharded(mesh, entry)) if form == "sharded" else entry


def made(ctx: sm.Context, entry: Any) -> Any:
    if isinstance(entry, tuple):
        return tuple(made(ctx, part) for part in entry)
    return entry.on(ctx) if isinstance(entry, Sharded) else entry


@given(st.data(), worlds, shapes(1), st.sampled_from(["i8", "f4", "?", "c16"]))
def test_reads(data: st.DataObject, world: int, shape: Shape, dtype: str) -> None:
    mesh = data.draw(meshes(world))
    source = data.draw(sharded(mesh, data.draw(arrays(shape, dtype))))
    key = data.draw(keys(shape))
    given_key = tuple(in_some_form(data, mesh, entry) for entry in key)
    check(sm.from_dlpack(source.array)[key], source.array[key])

    def body(ctx: sm.Context) -> None:
        x = source.on(ctx)
        check(x[made(ctx, given_key)], source.array[key])
        check(x.nonzero(), np.argwhere(source.array))

    on_ranks(world, body)


def write(x: Any, how: str, key: Any, values: Any) -> None:
    if how == "=":
        x[key] = values
    elif how == "+=":
        x[key] += values
    elif isinstance(x, np.ndarray):
        np.add.at(x, key, values)
    else:
        sm.index_put_(x, key, values, accumulate=True)


@given(st.data(), worlds, shapes(1), st.sampled_from(["=", "+=", "accumulate"]))
def test_writes(data: st.DataObject, world: int, shape: Shape, how: str) -> None:
    mesh = data.draw(meshes(world))
    key = data.draw(keys(shape))
    # A stepped slice of a block-cyclic dim is a snapshot, which refuses writes.
    has_step = any(isinstance(entry, slice) and abs(entry.step or 1) > 1 for entry in key)
    source = data.draw(sharded(mesh, data.draw(arrays(shape, "f8")), cyclic=not has_step))
    selected = source.array[key].shape
    values: Array = data.draw(arrays(selected[data.draw(st.integers(0, len(selected))) :], "f8"))
    given_key = tuple(in_some_form(data, mesh, entry) for entry in key)
    given_values = in_some_form(data, mesh, values)
    expected = source.array.copy()
    # Flat and C-ordered, so that NumPy too lets the last of repeated indices win.
    places = np.arange(expected.size).reshape(shape)[key].ravel()
    write(expected.reshape(-1), how, places, np.broadcast_to(values, selected).ravel())
    dense = sm.clone(source.array)
    write(dense, how, key, values)
    check(dense, expected)

    def body(ctx: sm.Context) -> None:
        x = source.on(ctx)
        write(x, how, made(ctx, given_key), made(ctx, given_values))
        check(x, expected)

    on_ranks(world, body)


def test_kernels_that_work_in_steps_between_interrupts() -> None:
    random = np.random.default_rng(0)
    table = random.integers(0, 9, (50, 4096)).astype(np.float32)
    ids = random.integers(0, 50, 5000)
    rows = sm.from_dlpack(table)[ids]
    assert np.array_equal(rows.numpy(), table[ids])
    sums = sm.index_put_(sm.zeros(table.shape), [ids], rows, accumulate=True)
    assert np.array_equal(sums.numpy(), table * np.bincount(ids, minlength=50)[:, None])
    keys = random.integers(0, 1000, 4_200_000).astype(np.int16)
    assert np.array_equal(sm.argsort(keys).numpy(), np.argsort(keys, kind="stable"))
