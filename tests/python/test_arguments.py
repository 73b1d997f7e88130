"""What the module takes as an argument, and how it refuses the rest."""

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import stridemesh as sm

from jobs import on_mesh, on_ranks
from layouts import check

A = np.arange(12.0).reshape(3, 4)
ROWS = [sm.Shard(0)]

REFUSALS: list[tuple[Callable[[Any], object], type[Exception], str]] = [
    (
        lambda x: sm.flip("x", 0),
        TypeError,
        "[flip] x must be a tensor, an array, a list or a number, not str",
    ),
    (lambda x: x.select(0, 1.5), TypeError, "[select] index must be an integer, not float"),
    (lambda x: x.select(0, 2**70), ValueError, "[select] index is out of range"),
    (lambda x: x.select(2, 0), IndexError, "[select]"),
    (lambda x: x.reshape(2, 6.0), TypeError, "[reshape] shape must be made of integers, not float"),
    (lambda x: x.reshape([1] * 13), ValueError, "[reshape]"),
    (lambda x: x.sum(0, 1), TypeError, "[sum] keepdim must be True or False, not int"),
    (lambda x: x.to("float128"), TypeError, "[to] there is no dtype 'float128'"),
    (lambda x: x.contiguous("hwc"), ValueError, "must be 'nchw' or 'nhwc', not 'hwc'"),
    (lambda x: x[3], IndexError, "index 3 is out of range"),
    (lambda x: x[2**70], IndexError, "int"),
    (lambda x: x[0, 0, 0], IndexError, "[index]"),
    (lambda x: x[::0], ValueError, "step"),
    (
        lambda x: x["a"],
        TypeError,
        "an index must be an integer, a slice, None, ..., or an array, not str",
    ),
    (lambda x: x[0.5:], TypeError, "a slice must be made of integers or None, not float"),
    (lambda x: x[[0.5]], (TypeError, IndexError), "float64"),
    (lambda x: x.__setitem__([1, 3], 9), IndexError, "index 3 is out of range"),
    (lambda x: x.__setitem__(0, [1, 2]), ValueError, "(2,)"),
    (lambda x: x.__setitem__(0, None), TypeError, "not NoneType"),
    (lambda x: x + "a", TypeError, "unsupported operand"),
    (lambda x: x.__iadd__({}), TypeError, "not dict"),
    (lambda x: x + np.array(["a"]), TypeError, "other has the unsupported dtype <U1"),
    (lambda x: x + np.ma.array(A), TypeError, "mask"),
    (lambda x: x + [[1], [1, 2]], ValueError, "inhomogeneous"),
    (lambda x: x + 10**30, ValueError, "out of range"),
    (lambda x: x.to(sm.int8).fill_(300), ValueError, "300"),
    (lambda x: x.to(sm.int8).add_(0.5), TypeError, "[add_]"),
    (lambda x: x.as_read_only().zero_(), ValueError, "read-only"),
    (lambda x: sm.copy_([0.0], x), TypeError, "must be a tensor or an array to write to, not list"),
    (lambda x: sm.add(1, 2), TypeError, "at least one operand must be a tensor"),
    (lambda x: sm.cat([x, None]), TypeError, "[cat] each item of tensors must be a tensor"),
    (lambda x: bool(x), ValueError, "one element, but its shape is (3, 4)"),
    (lambda x: len(x[0, 0]), TypeError, "no dims"),
    (lambda x: sm.zeros(3, placements=ROWS), TypeError, "placements need a mesh"),
    (lambda x: sm.load_npy(3), TypeError, "path must be a path, not int"),
    (lambda x: sm.load_npy("no-such-\udcff.npy"), OSError, "no-such-"),
]


@pytest.mark.parametrize(("misuse", "kind", "text"), REFUSALS)
def test_a_refusal_names_the_cause_and_changes_nothing(misuse: Any, kind: Any, text: str) -> None:
    def refuse(x: Any) -> None:
        with pytest.raises(kind, match=re.escape(text)):
            misuse(x)
        check(x, A)

    refuse(sm.clone(A))
    on_ranks(2, lambda ctx: refuse(sm.distribute(A, sm.ProcessMesh(ctx, 2), ROWS)))


@on_mesh(2)
def test_a_dist_tensor_is_not_gathered_unasked(mesh: sm.ProcessMesh) -> None:
    x, array = sm.distribute(A, mesh, ROWS), A.copy()
    for misuse in (np.asarray, np.exp, array.__iadd__, sm.from_dlpack(array).copy_, sm.from_dlpack):
        with pytest.raises(TypeError, match="DistTensor"):
            misuse(x)
    assert np.array_equal(array, A)
    with pytest.raises(TypeError, match="Shard, Replicate or Partial, not int"):
        x.reshard([0])
    with pytest.raises(ValueError, match="no_communication"), sm.no_communication(mesh.context):
        x.reshard("S1")
    check(x.reshard("S1"), A)


@on_mesh(3)
def test_one_ranks_bad_shard_raises_on_all(mesh: sm.ProcessMesh) -> None:
    rank = mesh.context.rank
    with pytest.raises(TypeError if rank == 1 else ValueError, match="not str|rank 1"):
        sm.from_local("a" if rank == 1 else A, mesh, ROWS)
    with pytest.raises(ValueError, match="float64.*float32"):
        sm.from_local(A.astype("f4" if rank == 1 else "f8"), mesh, ROWS)
    shard = np.array([[0], [1, 2, 3, 4], [5, 6]][rank])
    x = sm.from_local(shard, mesh, ROWS)
    x += 10
    check(x, np.arange(10, 17))
    assert shard[0] >= 10 and x.placements == [sm.Shard(0, (1, 4, 2))]
    check(sm.distribute(A if rank == 2 else None, mesh, ROWS, src=2), A)


def test_arrays_that_dlpack_cannot_carry_are_operands() -> None:
    record = np.zeros(12, [("tag", "u1"), ("value", "f8")])
    record["value"] = A.flat
    for array in (A.astype(">f8"), record["value"].reshape(3, 4)):
        check(sm.clone(array), A)
        with pytest.raises(ValueError, match="cannot be shared"):
            sm.zero_(array)
        assert sm.flip(array, 0).is_read_only
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
        array = A.astype(dtype)
        check(sm.to(array, np.float64), array.astype("f8"))
        assert np.shares_memory(sm.flip(array, 0).numpy(), array)


def test_numbers_keep_every_bit() -> None:
    for dtype, value in [
        ("u8", 2**64 - 1),
        ("i8", -(2**63)),
        ("f8", 0.1),
        ("c16", 1 - 2j),
        ("?", True),
    ]:
        for given in (value, np.dtype(dtype).type(value)):
            item = sm.full((), given, dtype=np.dtype(dtype)).item()
            assert (item, type(item)) == (value, type(value))


def test_unusual_indices() -> None:
    x = sm.from_dlpack(A)
    huge = 10**30
    for key in (
        True,
        False,
        [],
        (),
        range(2),
        np.int8(1),
        np.array(1),
        (0, (1, 2)),
        [True, False, True],
        slice(-huge, huge),
        slice(None, None, -huge),
        slice(np.int64(1), None),
    ):
        check(x[key], A[key])
    check(x[sm.from_dlpack(np.array([2, 0]))], A[[2, 0]])
    check(sm.index_get(x, [[0, 1], [2, 3]]), A[[0, 1], [2, 3]])
    assert np.shares_memory(x[np.int64(1)].numpy(), A)
    check(sm.index_get(x, [2, 0]), A[[2, 0]])


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("i4", np.ones(1, "f4"), sm.float32),
        ("i8", np.ones(1, "f2"), sm.float16),
        ("u1", np.ones(1, "i1"), sm.int16),
        ("f4", np.ones((), "f8"), sm.float32),
        ("f4", np.float64(2), sm.float32),
        ("i4", 1.5, sm.float32),
        ("?", 2, sm.int64),
        ("f8", 1j, sm.complex128),
        ("f4", [1.0], sm.float64),
    ],
)
def test_promotion_is_pytorchs(left: str, right: Any, result: sm.DType) -> None:
    x = sm.from_dlpack(np.ones(1, left))
    assert (x * right).dtype == (right * x).dtype == result


def test_pytorchs_unnamed_unbiased_is_refused() -> None:
    x = sm.arange(6.0).reshape(3, 2)
    for call in (lambda: x.var(0, False), lambda: x.var(0, True)):
        with pytest.raises(TypeError, match="correction= by name"):
            call()
    with pytest.raises(TypeError, match="dim must be an integer, not bool"):
        x.var(False)
    assert x.var(0, keepdim=True).tolist() == [[4, 4]]
    assert x.var(1, unbiased=False).tolist() == [0.25] * 3
