"""JAX as a peer of the strided copies: compiled, on one thread, and into a buffer that it has."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from timing import Settings, Work, check


def is_wanted(settings: Settings) -> bool:
    """CPU time would leave out JAX's own threads."""
    times_it = settings.peers and not (settings.quick or settings.thread_time)
    return times_it and importlib.util.find_spec("jax") is not None


@functools.cache
def _jax() -> ModuleType:
    jax = importlib.import_module("jax")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # It has no setting for its threads, but starts as many as it may use CPUs.
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    jax.devices()
    os.sched_setaffinity(0, cpus)
    return jax


def copy_of_view(base: np.ndarray, view: Callable[[Any], Any]) -> Work:
    jax = _jax()
    # Each result is donated to the next call, which spares it the page faults of a new one.
    copy = jax.jit(lambda _, x: view(x), donate_argnums=0, keep_unused=True)
    source = jax.device_put(base)
    result = jax.numpy.zeros(view(base).shape, base.dtype)

    def work() -> None:
        nonlocal result
        result = copy(result, source).block_until_ready()

    work()
    check(np.asarray(result).tobytes() == view(base).tobytes(), "JAX's copy")
    return work
