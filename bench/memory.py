"""Memory that stridemesh, NumPy and PyTorch all see, so that they run on the same bytes."""

import ctypes
import functools
import importlib
import importlib.util
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import stridemesh as sm

from timing import MIB, Settings, Timer, Work

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

TorchTensor: TypeAlias = Any  # PyTorch may be missing.

CACHE_LINE = 64


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, but can move its bits."""
    return np.dtype("uint16" if name == "bfloat16" else name)


@dataclass(frozen=True)
class Layout:
    """Strides and the offset count elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(dtype: str, shape: Sequence[int], view: Callable[[Any], Any] = np.asarray) -> "Layout":
        """Where NumPy puts a view of a contiguous array. The array is never touched."""
        base = np.empty(shape, numpy_dtype(dtype))
        viewed = view(base)
        strides = tuple(stride // base.itemsize for stride in viewed.strides)
        offset = (viewed.ctypes.data - base.ctypes.data) // base.itemsize
        return Layout(dtype, viewed.shape, strides, offset)

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def flipped_dims(self) -> list[int]:
        return [dim for dim, stride in enumerate(self.strides) if stride < 0]

    def unflipped(self) -> "Layout":
        back = sum((self.shape[dim] - 1) * self.strides[dim] for dim in self.flipped_dims)
        return Layout(self.dtype, self.shape, tuple(map(abs, self.strides)), self.offset + back)

    def end_bytes(self) -> int:
        reach = sum((n - 1) * max(s, 0) for n, s in zip(self.shape, self.strides, strict=True))
        return (self.offset + reach + 1) * self.itemsize

    def line_bytes(self) -> int:
        """The size of the cache lines that hold its elements."""
        forwards = self.unflipped()
        run = self.itemsize
        starts = np.array([forwards.offset * self.itemsize])
        for stride, size in sorted(zip(forwards.strides, self.shape, strict=True)):
            step = stride * self.itemsize
            if step < run + CACHE_LINE:
                run += (size - 1) * step
            else:
                starts = (starts[:, None] + step * np.arange(size)).ravel()
        lines = (starts + run - 1) // CACHE_LINE - starts // CACHE_LINE + 1
        return int(lines.sum()) * CACHE_LINE


class Buffer:
    """Bytes on the device. On the host they lie on huge pages, which NumPy asks for."""

    def __init__(self, settings: Settings, nbytes: int, seed: int | None = None) -> None:
        words = -(-nbytes // CACHE_LINE) * (CACHE_LINE // 8)
        self.on_host = settings.device == "cpu"
        self.words: Any
        if self.on_host:
            block = np.zeros(words + 2 * MIB // 8, np.int64)
            self.words = block[-block.ctypes.data % (2 * MIB) // 8 :][:words]
            if seed is not None:
                self.words[:] = np.random.PCG64(seed).random_raw(words).view(np.int64)
        else:
            self.words = torch.zeros(words, dtype=torch.int64, device="cuda")
            if seed is not None:
                self.words.random_(
                    -(2**63), None, generator=torch.Generator("cuda").manual_seed(seed)
                )

    def ours(self, at: Layout) -> sm.DenseTensor:
        elements = sm.from_dlpack(self.words).view(getattr(sm, at.dtype))
        return sm.as_strided(elements, at.shape, at.strides, at.offset)

    def numpy(self, at: Layout) -> np.ndarray:
        strides = [stride * at.itemsize for stride in at.strides]
        offset = at.offset * at.itemsize
        return np.ndarray(at.shape, numpy_dtype(at.dtype), self.words, offset, strides)

    def torch(self, at: Layout) -> TorchTensor:
        elements = torch.as_tensor(self.words).view(getattr(torch, at.dtype))
        return elements.as_strided(at.shape, at.strides, at.offset).detach()


def fastest_copy(settings: Settings, target: Buffer, source: Buffer, nbytes: int) -> Work:
    """`memcpy`, or a copy that bypasses the cache: on some CPUs that is nearly twice as fast."""
    to, origin = target.words[: nbytes // 8], source.words[: nbytes // 8]
    if not target.on_host:  # PyTorch hands a contiguous copy to the driver.
        return functools.partial(to.copy_, origin)
    plain = functools.partial(np.copyto, to, origin)
    stream = ctypes.PyDLL(str(settings.programs.parent / "bench" / "liblimit.so")).limit_stream
    stream.restype = None
    # These pointers keep their arrays alive.
    arguments = [
        *(x.ctypes.data_as(ctypes.c_void_p) for x in (to, origin)),
        ctypes.c_size_t(to.nbytes),
    ]
    copies: dict[str, Work] = {"memcpy": plain, "stream": functools.partial(stream, *arguments)}
    seconds = device_timer(settings, nbytes).medians(copies)
    return copies[min(seconds, key=seconds.__getitem__)]


def compiled(function: Callable[..., object], *tensors: object) -> Work:
    torch.compiler.reset()
    return functools.partial(torch.compile(function, dynamic=False), *tensors)


def device_timer(settings: Settings, nbytes: int | None = None) -> Timer:
    """Work on few enough bytes is repeated within a sample, so that it finds them in the cache."""
    samples = 3 if settings.quick else 9
    if settings.device == "cpu":
        calls = 1 if nbytes is None or settings.quick else max(64 * MIB // nbytes, 1)
        clock = time.thread_time if settings.thread_time else time.perf_counter
        return Timer(samples, calls, clock=clock)
    return Timer(samples, calls=10, before=torch.cuda.synchronize, after=torch.cuda.synchronize)


@functools.cache
def _extension() -> ctypes.CDLL:
    return ctypes.CDLL(sys.modules["stridemesh._core"].__file__)


def set_threads(count: int) -> None:
    """Tells the OpenMP runtime that stridemesh was linked to, which may not be PyTorch's."""
    _extension().omp_set_num_threads(count)
