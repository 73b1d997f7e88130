"""DLPack between stridemesh and PyTorch."""

import sys

import numpy as np
import pytest
import stridemesh as sm
import torch

from jobs import succeed

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or not sm.device_count(), reason="no GPU"
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_every_dtype_shares_memory_both_ways(device: str) -> None:
    for dtype in sm.DType:
        tensor = torch.arange(12, device=device).to(getattr(torch, dtype.name)).reshape(3, 4)[1:].T
        x = sm.from_dlpack(tensor)
        assert (x.dtype, x.shape, x.strides) == (dtype, (4, 2), (1, 4))
        back = torch.from_dlpack(x)
        assert (back.dtype, back.device) == (tensor.dtype, tensor.device)
        assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), tensor.stride())


def test_pytorch_can_be_imported_second() -> None:
    succeed(sys.executable, "-c", "import stridemesh, torch")


def test_a_parameter_is_shared_without_its_gradient() -> None:
    weight = torch.nn.Parameter(torch.zeros(3))
    sm.from_dlpack(weight)[1] = 5
    assert weight.tolist() == [0, 5, 0]


def test_lazy_negation_and_conjugation_give_a_read_only_copy() -> None:
    z = torch.tensor([1 + 2j, 3 - 4j]).conj()
    for tensor, values in [(z, [1 - 2j, 3 + 4j]), (z.imag, [-2, 4])]:
        x = sm.from_dlpack(tensor)
        assert x.tolist() == values and x.is_read_only


def test_negative_strides_never_reach_pytorch() -> None:
    x = sm.from_dlpack(np.arange(6).reshape(2, 3)[::-1])
    for export in (torch.from_dlpack, torch.as_tensor, lambda x: x.__dlpack__(max_version=(1, 0))):
        with pytest.raises(BufferError, match="negative stride"):
            export(x)
    assert torch.from_dlpack(x, copy=True).tolist() == [[3, 4, 5], [0, 1, 2]]
    assert torch.from_dlpack(x[:1]).data_ptr() == x.data_ptr()
    assert np.from_dlpack(x).ctypes.data == x.data_ptr()


def test_pytorch_cannot_write_to_read_only_memory() -> None:
    x = sm.from_dlpack(np.frombuffer(bytes([1, 2]), np.uint8))
    assert torch.from_dlpack(x).add_(1).tolist() == [2, 3]
    assert x.tolist() == [1, 2]


def test_what_cannot_be_shared_is_named() -> None:
    for tensor, text in [
        (torch.eye(2).to_sparse(), "layout"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.ones(2, dtype=torch.float8_e4m3fnuz), "code 11"),
    ]:
        with pytest.raises(TypeError, match=text):
            sm.from_dlpack(tensor)


@needs_gpu
def test_each_side_waits_for_the_others_stream() -> None:
    theirs, own = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(theirs), sm.use_stream("cuda:0", own.cuda_stream):
        tensor = torch.zeros(1 << 24, device="cuda")
        torch.cuda._sleep(10**8)
        x = sm.from_dlpack(tensor.add_(1))
        with torch.cuda.stream(own):
            torch.cuda._sleep(10**8)
        assert bool((torch.from_dlpack(x + 1) == 2).all())
    assert np.from_dlpack(x, device="cpu")[0] == 1
    with pytest.raises(ValueError, match="0 names no stream"):
        x.__dlpack__(stream=0)
