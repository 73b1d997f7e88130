"""The module's classes, and the functions that the property tests do not reach."""

import copy
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import safetensors.numpy
import stridemesh as sm

from jobs import on_mesh, on_ranks
from layouts import check

A = np.arange(12.0).reshape(3, 4)
ROWS, COLUMNS = [sm.Shard(0)], [sm.Shard(1)]


def test_placements_and_dtypes_are_values() -> None:
    values = [sm.Shard(1), sm.Shard(1, [2, 0]), sm.Replicate(), sm.Partial(), sm.Partial("max")]
    assert (
        repr(values) == "[Shard(1), Shard(1, (2, 0)), Replicate(), Partial('sum'), Partial('max')]"
    )
    values += [sm.bool, sm.bfloat16]
    assert pickle.loads(pickle.dumps(values)) == values and len({*values, *copy.copy(values)}) == 7
    assert (repr(sm.bool), str(sm.float16), sm.complex64.itemsize) == (
        "stridemesh.bool",
        "float16",
        8,
    )


def test_a_block_cyclic_shard_is_a_value() -> None:
    shard = sm.Shard(1, block=32)
    assert (repr(shard), shard.block, shard.sizes) == ("Shard(1, block=32)", 32, None)
    assert sm.Shard(1).block is None and pickle.loads(pickle.dumps(shard)) == shard
    assert len({shard, copy.copy(shard), sm.Shard(1, block=8), sm.Shard(1, [32]), sm.Shard(1)}) == 4
    with pytest.raises(ValueError, match="must be positive, not 0"):
        sm.Shard(1, block=0)
    with pytest.raises(ValueError, match="both the block size 2 and the sizes 1,3"):
        sm.Shard(1, [1, 3], block=2)
    with pytest.raises(TypeError, match="block"):
        sm.Shard(1, block=2.5)  # type: ignore[arg-type]


def test_a_rank_outside_the_mesh_holds_the_metadata() -> None:
    def body(ctx: sm.Context) -> Any:
        mesh = sm.ProcessMesh(ctx, (2,), names=["tp"], ranks=[2, 0])
        assert (
            {mesh}
            == {sm.ProcessMesh(ctx, 2, ranks=(2, 0))}
            != {sm.ProcessMesh(ctx, 2, ranks=[0, 2])}
        )
        x = sm.distribute(A, mesh, COLUMNS)
        with sm.no_communication(ctx):
            assert (
                repr(x)
                == "DistTensor(float64, (3, 4) on mesh(tp=2; ranks 2,0): dim 1 over tp as 0:2|2:4)"
            )
        assert (x.shape, x.size(-1), len(x), x.nbytes, x.device) == ((3, 4), 4, 3, 96, "cpu")
        return mesh.coordinate, x.local() is None, x.gather() is None, x[1, 3].item(), x[0].tolist()

    inside = (False, False, 7, [0, 1, 2, 3])
    assert sm.run_threads(3, body) == [
        ((1,), *inside),
        (None, True, True, None, None),
        ((0,), *inside),
    ]


@on_mesh(2)
def test_python_protocols(mesh: sm.ProcessMesh) -> None:
    for x in (sm.distribute(A, mesh, ROWS), sm.clone(A)):
        assert [float(row[1]) for row in x] == [1, 5, 9]
        assert int(x[2, 3]) == 11 and x[0, 1] and not x[0, 0] and "abc"[x[0].argmin()] == "a"
        assert x != "a" and x not in (None, "a") and x in {x}
        check(abs(-x) ** 2 + 2 ** x[0], A**2 + 2 ** A[0])
        check(~(x > 3), A <= 3)
        twin = copy.deepcopy(x)
        assert sm.add(x, 1, out=twin) is twin and twin.clamp_(max=4) is twin
        twin //= 2
        check(twin, np.minimum(A + 1, 4) // 2)
        check(x, A)
        check(x.view(sm.int64), A.view("i8"))
        check(x.view(3, 2, 2).as_complex().imag, A[:, 1::2])
        check(x[None, :, :1].squeeze((0, 2)), A[:, 0])
    check(sm.as_strided(A, (2, 2), (1, 4), 1), A[:2, 1:3].T)
    assert np.shares_memory(np.asarray(sm.from_dlpack(A)), A)
    assert repr(sm.arange(3)) == "DenseTensor(int64, shape (3,), strides (1,), cpu)\n[0 1 2]"


@on_mesh(2)
def test_an_update_through_brackets_stays_local(mesh: sm.ProcessMesh) -> None:
    x, total = sm.distribute(A, mesh, ROWS), sm.distribute(A, mesh, ROWS).sum(0)
    with sm.no_communication(mesh.context):
        x[1:, ::-2] += 100
        x[2] *= 2
        total[1:] *= 2
    check(x, [A[0], A[1] + [0, 100, 0, 100], 2 * A[2] + [0, 200, 0, 200]])
    check(total, A.sum(0) * [1, 2, 2, 2])


@on_mesh(3)
def test_creation(mesh: sm.ProcessMesh) -> None:
    check(sm.zeros((3, 4), mesh, COLUMNS), np.zeros((3, 4), "f4"))
    check(sm.ones(4, mesh, [sm.Partial()], sm.int8), np.ones(4, "i1"))
    check(sm.full_like(sm.empty((3, 4), mesh, dtype="float64"), 2.5), np.full((3, 4), 2.5))
    check(sm.arange(7, mesh, ROWS), np.arange(7))
    check(sm.arange(7, mesh, ROWS, sm.float64), np.arange(7.0))
    check(sm.arange(2, 7, mesh, placements=ROWS, dtype=np.int16), np.arange(2, 7, dtype="i2"))
    check(sm.arange(7, 0, -1.5, mesh, ROWS), np.arange(7, 0, -1.5, "f4"))
    for make in (sm.rand, sm.randn):
        check(make((5, 4), mesh, COLUMNS, seed=3), make((5, 4), seed=3).numpy())
        assert (make(9, seed=3) != make(9, seed=4)).all()


@on_mesh(4)
def test_copies_between_meshes(mesh: sm.ProcessMesh) -> None:
    other = sm.ProcessMesh(mesh.context, 2, ranks=[3, 1])
    x = sm.distribute(A, mesh, ROWS)
    fused = sm.zeros((4, 6), other, ROWS)
    sm.copy_many_([fused[:, :3], fused[:, 3:]], [x.T, -A.T])
    check(fused, np.hstack([A.T, -A.T]).astype("f4"))
    sm.copy_many_async_([fused[:, 3:]], [x.T]).wait()
    check(fused[:, 3:], A.T.astype("f4"))
    check(x.reshard_async(COLUMNS, other).wait(), A)
    x.reshard_async(COLUMNS)  # Dropped unread, it waits for the other ranks' threads.
    check(sm.reshard_into(sm.empty((3, 4), other, COLUMNS, sm.int32), x), A.astype("i4"))


LINEAR_OPS = {
    "slice": (np.s_[::-1, None, 1::2],),
    "index_get": (([2, 0, 2], [1, 1, 1]),),
    "narrow": (1, 1, 2),
    "select": (0, 2),
    "flip": ([0],),
    "permute": ([1, 0],),
    "transpose": (0, 1),
    "diagonal": (1,),
    "unfold": (0, 2, 1),
    "expand": ([2, 3, 4],),
    "squeeze": (),
    "unsqueeze": (1,),
    "view": ([3, 2, 2],),
    "reshape": ([2, 6],),
    "flatten": (),
    "real": (),
    "index_select": (1, [3, 3, 0]),
    "embedding": ([[0, 2], [2, 2]],),
    "neg": (),
    "sum": (0, True),
    "mean": (1,),
}


@pytest.mark.parametrize("name", LINEAR_OPS)
def test_the_gradient_of_a_linear_op_is_its_transpose(name: str) -> None:
    args = LINEAR_OPS[name]
    forward = sm.DenseTensor.__getitem__ if name == "slice" else getattr(sm, name)
    columns = np.array([forward(sm.clone(e), *args).numpy() for e in np.eye(12).reshape(12, 3, 4)])
    dout = np.arange(1.0, columns[0].size + 1).reshape(columns[0].shape)
    expected = (columns.reshape(12, -1) @ dout.ravel()).reshape(3, 4)

    def body(ctx: sm.Context) -> None:
        for x in (A, sm.distribute(A, sm.ProcessMesh(ctx, 2), ROWS)):
            check(getattr(sm, name + "_grad")(x, dout, *args), expected)

    on_ranks(2, body)


@on_mesh(2)
def test_gradients_of_several_tensors(mesh: sm.ProcessMesh) -> None:
    x = sm.distribute(A[0], mesh, ROWS)
    dx, dvalues = sm.index_put_grad(x, A[1], ([3, 0, 3],), np.ones(3), False)
    check(dx, [0.0, 5, 6, 0])
    check(dvalues, [0.0, 4, 7])
    check(sm.split_grad(x, [A[1, :3], A[2, :1]], 3), [4.0, 5, 6, 8])
    check(sm.stack_grad([x, x], A[1:])[1], A[2])
    check(sm.mul_grad(x, A[1], 2.0)[1], A[0] @ A[1])
    assert [grad is None for grad in sm.layer_norm_grad(x, A[1], 4, A[2])] == [False, False, True]


@on_mesh(2)
def test_a_sparse_gradient_takes_a_step_of_descent(mesh: sm.ProcessMesh) -> None:
    counts = np.array([[1.0], [0], [2]]) + 0 * A
    for w in (sm.distribute(A, mesh, ROWS), sm.distribute(A, mesh, COLUMNS), sm.clone(A)):
        sm.embedding(w.requires_grad_(), [2, 0, 2], sparse=True).sum().backward()
        with sm.no_grad():
            check(w - np.float64(2) * w.grad, A - 2 * counts)
            check(w + -w.grad, A - counts)
            before = w
            w -= 0.5 * w.grad
            w += w.grad / 4
            assert w is before and isinstance(w.grad * 2, sm.SelectedRows)
            check(w.detach(), A - counts / 4)
            with pytest.raises(TypeError, match=r"\[mul_\] other is a SelectedRows.*to_dense"):
                w *= w.grad


@on_mesh(2)
def test_autograd_errors_have_their_types_on_every_rank(mesh: sm.ProcessMesh) -> None:
    w, x = sm.distribute(A, mesh, ROWS).requires_grad_(), sm.distribute(A, mesh, ROWS)
    with pytest.raises(sm.NoGradientError):
        w.local()
    loss = (w * x).sum()
    if mesh.context.rank == 1:
        x.local().fill_(0)
    with pytest.raises(sm.OverwrittenError):
        loss.backward()
    assert issubclass(sm.OverwrittenError, ValueError) and issubclass(
        sm.NoGradientError, ValueError
    )


@on_mesh(2)
def test_sparse_rows_and_sequences(mesh: sm.ProcessMesh) -> None:
    for table in (sm.distribute(A, mesh, ROWS), sm.clone(A)):
        grad = sm.embedding_sparse_grad(table, A, [2, 0, 2])
        assert (grad.rows.tolist(), grad.height) == ([0, 2], 3)
        check(grad.to_dense(), [A[1], 0 * A[0], A[0] + A[2]])
        table.sparse_add_(grad, -1).index_add_(0, [1], A[:1], alpha=2)
        check(table, [A[0] - A[1], A[1] + 2 * A[0], -A[0]])
    check(sm.SelectedRows([1, 1], A[:2], 2).merge_duplicates().values, A[:1] + A[1:2])
    with pytest.raises(IndexError):
        sm.SelectedRows([2], A[:1], 2).validate()

    batch = sm.from_dlpack(A).with_lod(sm.LoD.from_lengths([[2, 1]]))
    assert batch.lod == sm.LoD([[0, 2, 3]])
    assert sm.distribute_sequences(batch, mesh).local().lod.lengths == [[2 - mesh.context.rank]]


@on_mesh(2)
def test_prepare_data(mesh: sm.ProcessMesh) -> None:
    x = sm.distribute(A, mesh, ROWS)
    needs = sm.ArgNeeds(contiguous=True, dtype=sm.float32)
    fitted, nothing, rows = sm.prepare_data([x.T, None, sm.SelectedRows([0], A[:1], 3)], needs)
    check(fitted, A.T.astype("f4"))
    assert fitted.local().is_contiguous() and nothing is None and rows.values.dtype == sm.float32
    same = sm.prepare_data(x, needs, sm.TransformFlag(dtype=False))
    assert same.local().data_ptr() == x.local().data_ptr()
    output = sm.prepare_data(x.T, sm.ArgNeeds(True, access="in_out"))
    sm.write_back(x.T, output.mul_(2))
    check(x, 2 * A)


@on_mesh(2)
def test_prepare_data_by_argument_and_write_back_of_lists(mesh: sm.ProcessMesh) -> None:
    for x in [sm.distribute(A, mesh, ROWS), sm.from_dlpack(A.copy())]:
        needs = [sm.ArgNeeds(dtype=sm.float32, access="in_out"), sm.ArgNeeds()]
        fitted = sm.prepare_data([x, x], needs)
        fitted[0].mul_(2)
        sm.write_back([x, x], fitted, needs)
        check(x, 2 * A)
        check(fitted[1], A)
        with pytest.raises(ValueError, match="2 tensors but 1 needs"):
            sm.prepare_data([x, x], needs[:1])

        given = [None, sm.SelectedRows(np.arange(len(A)), x, 9)]
        fitted = sm.prepare_data(given, needs[0])
        fitted[1].values.mul_(2)
        sm.write_back(given, fitted)
        check(x, 4 * A)
        with pytest.raises(ValueError, match="2 tensors but 1 prepared"):
            sm.write_back(given, fitted[:1])


def test_files(tmp_path: Path) -> None:
    np.save(tmp_path / "a.npy", A.T)
    safetensors.numpy.save_file({"w": A, "b": A[0]}, tmp_path / "in.safetensors")

    def body(ctx: sm.Context) -> None:
        mesh, heard = sm.ProcessMesh(ctx, 3), []
        x = sm.load_npy(tmp_path / "a.npy", mesh, ROWS, progress=lambda *pair: heard.append(pair))
        assert heard[-1] == (96, 96)
        sm.save_npy(tmp_path / "b.npy", x[::-1])
        for rule in ({"w": COLUMNS}, lambda name, shape: COLUMNS if shape == (3, 4) else None):
            tensors = sm.load(tmp_path / "in.safetensors", mesh, rule)
            assert (tensors["w"].placements, tensors["b"].placements) == (COLUMNS, [sm.Replicate()])
        sm.save(tmp_path / "out.safetensors", tensors | {"c": [1, 2]}, metadata={"step": "1"})
        sm.load_into(tmp_path / "out.safetensors", {"w": x.flip(0).T})
        check(x, A.T[::-1])
        with pytest.raises(ZeroDivisionError):
            sm.load(tmp_path / "in.safetensors", mesh, lambda name, shape: 1 / 0)
        with pytest.raises(OSError, match="missing.npy"):
            sm.load_npy(tmp_path / "missing.npy", mesh, ROWS)
        check(x, A.T[::-1])

    on_ranks(3, body)
    assert np.array_equal(np.load(tmp_path / "b.npy"), A.T[::-1])
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "out.safetensors")["w"], A)
    assert sm.load(tmp_path / "out.safetensors", names=["c"])["c"].tolist() == [1, 2]
    info = sm.inspect(tmp_path / "out.safetensors")
    assert (info["metadata"], info["tensors"]["w"]["shape"]) == ({"step": "1"}, (3, 4))


def test_set_grad_enabled_acts_at_once_and_as_a_guard():
    @sm.set_grad_enabled(False)
    def decorated():
        return sm.is_grad_enabled()

    assert sm.is_grad_enabled()
    assert [decorated(), decorated(), sm.is_grad_enabled()] == [False, False, True]
    sm.set_grad_enabled(False)
    try:
        assert not sm.is_grad_enabled()
        with sm.set_grad_enabled(True):
            assert sm.is_grad_enabled()
        assert not sm.is_grad_enabled()
    finally:
        sm.set_grad_enabled(True)
