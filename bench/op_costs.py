"""What an op costs on tiny shards: in C++, and from Python beside DTensor."""

import operator
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import stridemesh as sm

from pair import Pair
from timing import OURS, Settings, Table, Timer, check

Op = Callable[[Any], Any]

# Each as stridemesh and DTensor spell it, and as NumPy does.
OPS: dict[str, tuple[Op, Op]] = {
    "`x.transpose(0, 1)`": (lambda x: x.transpose(0, 1), np.transpose),
    "`x[:, 1:]`": (lambda x: x[:, 1:], lambda a: a[:, 1:]),
    "`x.view(-1)`": (lambda x: x.view(-1), np.ravel),
    "`x + x`": (lambda x: x + x, lambda a: a + a),
}


def in_cpp(settings: Settings) -> Table:
    output = subprocess.check_output([settings.programs / "op_costs"], text=True)
    lines = [line.split("\t") for line in output.splitlines()]
    seconds = {name: float(taken) for name, taken, _ in lines}
    ops = [name.removesuffix("@4") for name in seconds if name.endswith("@4")]
    pairs = {op: seconds[f"{op}@4"] / seconds["pair"] for op in ops}

    table = Table(seconds={"C++": seconds})
    for op in sorted(ops, key=pairs.__getitem__):
        times = {f"{n:,} ranks, ns": 1e9 * seconds[f"{op}@{n}"] for n in (4, 16384)}
        table.rows.append({"Op": f"`{op}`", **times, "Pairs": pairs[op]})
    add = pairs.pop("add")
    slowest = max(pairs, key=pairs.__getitem__)
    table.at_most(15, "Median view, in pairs", statistics.median(pairs.values()))
    table.at_most(15, f"Slowest view (`{slowest}`), in pairs", pairs[slowest])
    made = sum(float(count) for name, _, count in lines if name.partition("@")[0] in pairs)
    table.at_most(0, "Heap allocations in views", made)
    table.at_most(60, "Add, in pairs", add)
    table.at_most(
        2, "A new shape over a repeated one", seconds["new shape"] / seconds["repeated shape"]
    )
    return table


def new_and_repeated(timer: Timer, tensors: list[Any]) -> tuple[float, float]:
    """The median times of a first and of a second add on each tensor."""
    times = [[timer.once(partial(operator.add, x, x)) for _ in range(2)] for x in tensors]
    first, second = zip(*times, strict=True)
    return statistics.median(first), statistics.median(second)


def in_python(settings: Settings, pair: Pair) -> Table:
    def tensors(*shape: int) -> dict[str, Any]:
        unsharded = np.random.default_rng(settings.seed).random(shape, np.float32)
        shard = np.split(unsharded, 2)[pair.rank]
        peer = {"DTensor": pair.as_dtensor(shard, 0)} if pair.dtensor else {}
        return {OURS: sm.from_local(shard, pair.mesh, [sm.Shard(0)]), **peer}

    table = Table()
    operands = tensors(8, 8)
    for name, (op, in_numpy) in OPS.items():
        check(np.array_equal(op(operands[OURS]).numpy(), in_numpy(operands[OURS].numpy())), name)
        timer = pair.timer(3 if settings.quick else 201, calls=10)
        table.seconds[name] = timer.medians({who: partial(op, x) for who, x in operands.items()})

    fresh = [
        tensors(2, rows, columns)
        for rows in range(1, 9)
        for columns in range(1, settings.shrunk(9))
    ]
    adds = {who: new_and_repeated(Timer(1), [x[who] for x in fresh]) for who in operands}
    table.seconds["`x + x` on a new shape"] = {who: new for who, (new, _) in adds.items()}

    for name, seconds in table.seconds.items():
        table.rows.append({"Op": name, **{f"{who}, µs": 1e6 * t for who, t in seconds.items()}})
        if pair.dtensor and name in OPS:
            table.at_most(0.1, f"{name}, over DTensor", seconds[OURS] / seconds["DTensor"])
    table.at_most(2, "A new shape over a repeated one", adds[OURS][0] / adds[OURS][1])
    return table


def fingerprints(settings: Settings, pair: Pair) -> Table:
    """A tiny reshard, with and without the check that all ranks run the same op."""
    unsharded = np.random.default_rng(settings.seed).random((8, 8), np.float32)
    moves = {}
    for name, checks in (("Unchecked", False), ("Checked", True)):
        mesh = sm.ProcessMesh(sm.init(device="cpu", fingerprints=checks), (2,))
        moves[name] = partial(sm.distribute(unsharded, mesh, [sm.Shard(0)]).reshard, [sm.Shard(1)])
        check(np.array_equal(moves[name]().numpy(), unsharded), "reshard")
    seconds = pair.timer(3 if settings.quick else 1001, calls=10).medians(moves)
    name = "S0 to S1, 8 x 8"
    table = Table([{"Move": name, **{f"{who}, µs": 1e6 * t for who, t in seconds.items()}}])
    table.seconds[name] = seconds
    table.at_most(5, "The cost of the check, µs", 1e6 * (seconds["Checked"] - seconds["Unchecked"]))
    return table
