"""On a GPU that PyTorch uses too, ops take its current stream and its caching allocator."""

import atexit
import os

import torch

from ._core import _bridge, device_count

_shared: set[int] = set()


def share_gpu(index: int) -> None:
    if index in _shared or index >= device_count():
        return
    # A second pool would run out of memory while PyTorch's cache holds plenty.
    cuda = torch.cuda
    _bridge.set_cuda_allocator(cuda.caching_allocator_alloc, cuda.caching_allocator_delete)
    _bridge.follow_cuda_stream(index, torch._C._cuda_getCurrentRawStream)
    _shared.add(index)


def _stop_sharing() -> None:
    _bridge.set_cuda_allocator(None, None)
    while _shared:
        _bridge.follow_cuda_stream(_shared.pop(), None)


atexit.register(_stop_sharing)
# PyTorch raises if a forked child asks for a stream, and the child may still compute on the CPU.
os.register_at_fork(after_in_child=_stop_sharing)
