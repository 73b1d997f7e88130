"""Switches the recording of ops for autograd, on one thread."""

import contextlib
from collections.abc import Iterator

from ._core import _bridge, is_grad_enabled


@contextlib.contextmanager
def set_grad_enabled(enabled: bool) -> Iterator[None]:
    """A context manager or decorator, inside which ops are recorded or not."""
    before = is_grad_enabled()
    _bridge.set_grad_enabled(bool(enabled))
    try:
        yield
    finally:
        _bridge.set_grad_enabled(before)


def no_grad() -> "contextlib._GeneratorContextManager[None]":
    """A context manager or decorator, inside which no result requires a gradient."""
    return set_grad_enabled(False)
