"""Switches the recording of ops for autograd, on one thread."""

import contextlib
from collections.abc import Iterator

from ._core import _bridge, is_grad_enabled


@contextlib.contextmanager
def set_grad_enabled(enabled: bool) -> Iterator[None]:
    """Switches the recording of ops for autograd on or off, on the calling thread.

    Args:
        enabled: Whether ops are recorded.

    Returns:
        A context manager, which is also a decorator. Unlike in PyTorch, the call alone does
        nothing.

    Example:
        >>> x = sm.ones(2, requires_grad=True)
        >>> with sm.no_grad(), sm.set_grad_enabled(True):
        ...     print((2 * x).requires_grad)
        True
    """
    before = is_grad_enabled()
    _bridge.set_grad_enabled(bool(enabled))
    try:
        yield
    finally:
        _bridge.set_grad_enabled(before)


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
    return set_grad_enabled(False)
