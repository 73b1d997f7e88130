"""Python's DLPack protocol against NumPy, and against producers that are older or at fault."""

import gc
import weakref
from typing import Any

import numpy as np
import pytest
import stridemesh as sm

DTYPES = "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16"


class Legacy:
    """A library from before DLPack 1.0, on either side."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, stream: Any = None) -> Any:
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()


def test_negative_strides_share_memory_both_ways() -> None:
    base = np.arange(10).reshape(2, 5)
    x = sm.from_dlpack(base[::-1, 4::-2])
    assert (x.tolist(), x.strides) == ([[9, 7, 5], [4, 2, 0]], (-5, -2))
    x[0, 1] = -1
    np.from_dlpack(x)[1, 1] = -2
    assert base.tolist() == [[0, 1, -2, 3, 4], [5, 6, -1, 8, 9]]


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_each_dtype_and_shape_makes_the_round_trip(dtype: str) -> None:
    base = np.arange(24).astype(dtype).reshape(2, 3, 4)
    for array in (base, base.T[1:, ::2], base[1, 1, 1, ...], base[:, :0], base[None, :1]):
        back = np.from_dlpack(sm.from_dlpack(array))
        assert back.dtype == array.dtype and np.array_equal(back, array)
        assert np.shares_memory(back, array) == (array.size > 0)


def test_memory_lives_as_long_as_its_last_holder() -> None:
    for holder_of in (
        lambda x: x[1:],
        np.from_dlpack,
        lambda x: x.__dlpack__(),
        lambda x: x.__dlpack__(max_version=(1, 0)),
        lambda x: sm.from_dlpack(x.__dlpack__(max_version=(1, 0))),
        lambda x: sm.from_dlpack(Legacy(x)),
    ):
        array = np.arange(4.0)
        alive = weakref.ref(array)
        holder = holder_of(sm.from_dlpack(array))
        del array
        gc.collect(0)
        assert alive() is not None
        del holder
        assert alive() is None


def test_capsules_are_named_by_version_and_used_once() -> None:
    x = sm.from_dlpack(np.arange(3))
    for version, name in [(None, "dltensor"), ((0, 8), "dltensor"), ((2, 0), "dltensor_versioned")]:
        capsule = x.__dlpack__(max_version=version)
        assert f'"{name}"' in repr(capsule)
        assert sm.from_dlpack(capsule).data_ptr() == x.data_ptr()
        with pytest.raises(TypeError, match=f"used_{name}"):
            sm.from_dlpack(capsule)


def test_read_only_memory_is_never_handed_out_for_writing() -> None:
    array = np.arange(3)
    array.flags.writeable = False
    x = sm.from_dlpack(array)
    with pytest.raises(ValueError, match="read-only"):
        x.fill_(0)
    back = np.from_dlpack(x)
    assert np.shares_memory(back, array) and not back.flags.writeable
    assert not np.shares_memory(np.from_dlpack(Legacy(x)), array)
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__(copy=False)
    copy = np.from_dlpack(x, copy=True)
    assert copy.flags.writeable and not np.shares_memory(copy, array)


def test_bad_requests_are_refused() -> None:
    x = sm.from_dlpack(np.arange(3))
    assert x.__dlpack_device__() == (1, 0)
    with pytest.raises(ValueError, match="7 names no stream of cpu"):
        x.__dlpack__(stream=7)
    with pytest.raises(BufferError, match="device type 10"):
        x.__dlpack__(dl_device=(10, 0))
    with pytest.raises(TypeError, match="pair of integers"):
        x.__dlpack__(dl_device="cpu")


@pytest.mark.parametrize(
    ("array", "error", "text"),
    [
        ([1, 2], TypeError, "list"),
        (None, TypeError, "NoneType"),
        (np.array(["a"]), TypeError, "U1"),
        (np.zeros(2, ">f4"), TypeError, ">f4"),
        (np.zeros(2, "i1,f4")["f1"], TypeError, "itemsize"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "mask"),
        (np.zeros(9, "u1")[1:].view("f4"), ValueError, "aligned"),
        (np.zeros((1,) * 13), ValueError, "13"),
    ],
)
def test_what_cannot_be_shared_is_named(array: Any, error: type[Exception], text: str) -> None:
    with pytest.raises(error, match=text):
        sm.from_dlpack(array)


def test_copy_and_device() -> None:
    array = np.arange(4.0)
    array.flags.writeable = False
    for options in ({}, {"copy": False}, {"device": "cpu"}):
        assert sm.from_dlpack(array, **options).data_ptr() == array.ctypes.data
    assert sm.from_dlpack(array, copy=True).add_(1).tolist() == [1, 2, 3, 4] != array.tolist()
    assert sm.from_dlpack(array.astype(">f4"), copy=True).add_(1).tolist() == [1, 2, 3, 4]

    class OnAnotherDevice:
        def __dlpack_device__(self) -> tuple[int, int]:
            return 8, 0  # Metal

        def __dlpack__(self, *, dl_device: object, copy: bool, **options: object) -> object:
            assert (dl_device, copy) == ((1, 0), True)
            return array.copy().__dlpack__(**options)

    assert sm.from_dlpack(OnAnotherDevice(), device="cpu").tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="device type 8"):
        sm.from_dlpack(OnAnotherDevice(), device="cpu", copy=False)
    with pytest.raises(ValueError, match="cannot reach cuda:0 with copy=False"):
        sm.from_dlpack(array, device="cuda:0", copy=False)
    with pytest.raises(TypeError, match="True or False"):
        sm.from_dlpack(array, copy="yes")
