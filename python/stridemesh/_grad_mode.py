"""Switches the recording of ops for autograd, on one thread."""

import contextlib
from collections.abc import Callable, Iterator

from ._core import _bridge, is_grad_enabled

# Importing `typing` would be felt in the package's import time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import ParamSpec, TypeVar

    _P = ParamSpec("_P")
    _R = TypeVar("_R")


@contextlib.contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    before = is_grad_enabled()
    _bridge.set_grad_enabled(enabled)
    try:
        yield
    finally:
        _bridge.set_grad_enabled(before)


class set_grad_enabled:
    """Switches the recording of ops for autograd on or off, on the calling thread.

    As in PyTorch, the call itself does so. As a context manager or a decorator, it puts the
    earlier setting back at the end.

    Args:
        enabled: Whether ops are recorded.

    Example:
        >>> x = sm.ones(2, requires_grad=True)
        >>> with sm.no_grad(), sm.set_grad_enabled(True):
        ...     print((2 * x).requires_grad)
        True
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = bool(enabled)
        self._before = is_grad_enabled()
        _bridge.set_grad_enabled(self._enabled)

    def __enter__(self) -> None:
        _bridge.set_grad_enabled(self._enabled)

    def __exit__(self, *_: object) -> None:
        _bridge.set_grad_enabled(self._before)

    def __call__(self, function: "Callable[_P, _R]") -> "Callable[_P, _R]":
        _bridge.set_grad_enabled(self._before)
        return _grad_mode(self._enabled)(function)


def no_grad() -> "contextlib._GeneratorContextManager[None]":
    """Stops autograd from recording the calling thread's ops, so that leaves can be written.

    Returns:
        A context manager, which is also a decorator. Inside it no result requires a gradient.

    Example:
        >>> weight = sm.ones(2, requires_grad=True)
        >>> with sm.no_grad():
        ...     weight -= 0.5
        >>> weight.tolist()
        [0.5, 0.5]
    """
    return _grad_mode(False)
