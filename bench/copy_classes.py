"""Eleven classes of strided copy at three sizes. The seed chooses the shapes within each class."""

import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from copies import Case, add_peer_goal, measure_all, our_scores, permuted
from memory import Layout, numpy_dtype
from timing import MIB, Settings, Table

# Sizes that follow from the copy's size: a multiple of 64, a power of two, odd, or any.
ROUND, POWER, ODD, ANY = "round", "power", "odd", "any"

Class = tuple[str, str, list[int | str], Callable[[Any], Any]]


def classes(rng: random.Random) -> list[Class]:
    """Each one's name, dtype, base shape and view."""
    pick = rng.choice
    patch = pick([14, 16])
    return [
        ("transpose, float32", "float32", [ROUND, ROUND], np.transpose),
        ("transpose, bfloat16, 2^n rows", "bfloat16", [POWER, ROUND], np.transpose),
        ("transpose, uint8", "uint8", [ROUND, ROUND], np.transpose),
        ("transpose, float64, odd sizes", "float64", [ODD, ODD], np.transpose),
        ("NCHW to NHWC", "float32", [ANY, pick([48, 64, 96]), 14, 14], permuted(0, 2, 3, 1)),
        ("four dims reversed", "float32", [ANY] * 4, np.transpose),
        ("small matrices", "float32", [ANY, pick([2, 3, 4]), pick([3, 4, 5])], permuted(0, 2, 1)),
        ("image patches", "uint8", [ANY, patch, 224 // patch, 3 * patch], permuted(0, 2, 1, 3)),
        ("image planes", "uint8", [ANY, ANY, 3], permuted(2, 0, 1)),
        ("attention heads", "bfloat16", [ANY, pick([8, 12]), pick([64, 80])], permuted(1, 0, 2)),
        ("step 2", "float32", [ANY, ROUND], lambda x: x[:, ::2]),
    ]


def filled(rng: random.Random, pattern: list[int | str], elements: float) -> list[int]:
    left = elements / math.prod(size for size in pattern if isinstance(size, int))
    free = sum(isinstance(size, str) for size in pattern)
    shape = []
    for size in pattern:
        if isinstance(size, str):
            near = (left * (rng.uniform(0.5, 2) if free > 1 else 1)) ** (1 / free)
            sizes = {
                ROUND: max(round(near / 64), 1) * 64,
                POWER: 1 << max(round(math.log2(near)), 1),
                ODD: round(near) | 1,
                ANY: max(round(near), 1),
            }
            left, free = left / sizes[size], free - 1
            shape.append(sizes[size])
        else:
            shape.append(size)
    return shape


def run(settings: Settings, nbytes: int, goal: float) -> Table:
    rng = random.Random(settings.seed)
    cases = []
    for name, dtype, pattern, view in classes(rng):
        shape = filled(rng, pattern, settings.shrunk(nbytes) / numpy_dtype(dtype).itemsize)
        cases.append(Case(name, Layout.of(dtype, shape, view), recipe=(shape, view)))
    table = measure_all(settings, cases, in_full=True)
    table.at_least(goal, "Geometric mean", statistics.geometric_mean(our_scores(table)))
    add_peer_goal(table)
    return table


def large(settings: Settings) -> Table:
    return run(settings, 100 * MIB, 0.55)


def medium(settings: Settings) -> Table:
    return run(settings, 5 * MIB, 0.40)


def small(settings: Settings) -> Table:
    return run(settings, 400 << 10, 0.45)
