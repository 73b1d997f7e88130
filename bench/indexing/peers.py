"""Scores NumPy, and PyTorch if it is installed, on the CPU cases of index_bench."""

import importlib.util
import statistics
import time
from collections.abc import Callable

import numpy as np

SAMPLES = 5
Array = np.ndarray
Cases = dict[str, Callable[[], object]]


def seconds(work: Callable[[], object]) -> float:
    work()
    times = []
    for _ in range(SAMPLES):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return statistics.median(times)


def numpy_cases(w: Array, g: Array, i: Array, x: Array, j: Array) -> Cases:
    """NumPy has no bfloat16 to add in, so it only moves."""
    return {
        "W[i]": lambda: w[i],
        "W[i] = G": lambda: w.__setitem__(i, g),
        "X[:, j]": lambda: x.take(j, axis=1),
    }


def torch_cases(*arrays: Array) -> Cases:
    import torch

    torch.set_num_threads(1)
    w, g, i, skewed, x, j = map(torch.from_numpy, arrays)
    w, g = w.to(torch.bfloat16), g.to(torch.bfloat16)
    return {
        "W[i]": lambda: w.index_select(0, i),
        "W[i] = G": lambda: w.index_put_((i,), g),
        "W[i] += G": lambda: w.index_add_(0, i, g),
        "W[i] += G, skewed": lambda: w.index_add_(0, skewed, g),
        "X[:, j]": lambda: x.index_select(1, j),
    }


def main() -> None:
    random = np.random.default_rng(1)
    w = random.integers(-7, 8, (16384, 4096), dtype=np.int16)
    g = random.integers(-7, 8, (8192, 4096), dtype=np.int16)
    x = random.random((5792, 5792), dtype=np.float32)
    i = random.integers(0, 16384, 8192)
    skewed = (16384 * random.random(8192) ** 6).astype(np.int64)
    j = random.integers(0, 5792, 2896)

    spare = np.empty_like(g)  # Every case selects this much, to within 0.1%.
    floor = seconds(lambda: np.copyto(spare, g))
    peers = {"NumPy": numpy_cases(w, g, i, x, j)}
    if importlib.util.find_spec("torch"):
        peers["PyTorch"] = torch_cases(w, g, i, skewed, x, j)
    for peer, cases in peers.items():
        for name, work in cases.items():
            taken = seconds(work)
            print(f"{peer:8} {name:20} {1e3 * taken:8.2f} ms {floor / taken:6.2f}")


if __name__ == "__main__":
    main()
