"""pickle, copy.copy() and copy.deepcopy()."""

import copy
import pickle
from typing import Any

import numpy as np
import pytest
import stridemesh as sm

from jobs import on_mesh

A = np.arange(24.0).reshape(2, 3, 4)


def again(value: Any) -> Any:
    return pickle.loads(pickle.dumps(value))


def test_dense_tensors_keep_their_values_and_metadata() -> None:
    x = sm.from_dlpack(A)
    for dtype in sm.DType:
        back = again(x.to(dtype)[::-1, 0, 1::2].T)
        expected = x.to(dtype).to("complex128").numpy()[::-1, 0, 1::2].T
        assert back.dtype == dtype and np.array_equal(back.to("complex128").numpy(), expected)
    for view in (x[0, 0, 1], x[:0], x[:1].expand(5, 3, 4), x.as_read_only()):
        back = again(view)
        assert np.array_equal(back.numpy(), view.numpy()) and not back.is_read_only
    last = again(x[None].contiguous("nhwc"))
    assert last.memory_layout == "nhwc" and np.array_equal(last.numpy()[0], A)
    assert again(x.with_lod(sm.LoD([[0, 0, 2]]))).lod == sm.LoD([[0, 0, 2]])
    assert len(pickle.dumps(sm.zeros((1 << 16,))[:2])) < 300

    state = x.__getstate__()
    with pytest.raises(ValueError, match="needs 192 bytes, not 191"):
        sm.DenseTensor.__new__(sm.DenseTensor).__setstate__((state[0][1:], *state[1:]))


def test_the_other_values() -> None:
    sparse = again(sm.SelectedRows([2, 0], A[0, :2], 3))
    assert sparse.to_dense().tolist() == [[4, 5, 6, 7], [0] * 4, [0, 1, 2, 3]]
    needs = again(sm.ArgNeeds(True, "int8", "cpu", "nhwc", "out"))
    assert (needs.contiguous, needs.dtype, needs.layout, needs.access) == (
        True,
        sm.int8,
        "nhwc",
        "out",
    )
    flag = again(sm.TransformFlag(dtype=False))
    assert (flag.contiguous, flag.dtype, flag.device, flag.layout) == (True, False, True, True)
    assert again(sm.CommError("late")).args == ("late",)


@on_mesh(2)
def test_what_belongs_to_a_job_is_copied_but_not_pickled(mesh: sm.ProcessMesh) -> None:
    x = sm.distribute(A, mesh, "S1")
    model = {"ctx": mesh.context, "mesh": mesh, "attr": x.dist_attr, "w": x, "tied": x}
    twin = copy.deepcopy(model)
    twin["w"] += sm.ones(A.shape, twin["mesh"], "S1", "float64")
    assert np.array_equal(twin["tied"].numpy(), A + 1) and np.array_equal(x.numpy(), A)
    for name in ("ctx", "mesh", "attr"):
        assert twin[name] == copy.copy(model[name]) == model[name]
    for value in model.values():
        with pytest.raises(TypeError, match="belongs to a running job"):
            pickle.dumps(value)
    assert np.array_equal(again(x.gather()).numpy(), A)
