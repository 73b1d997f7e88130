"""Ranks that differ, tensors in flight and seeds, as far as the bindings have a part in them."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import stridemesh as sm


@pytest.mark.parametrize(
    "use",
    [
        lambda x, own: x + own,
        lambda x, own: x @ np.outer(own, own),
        lambda x, own: x[own.tolist()],
        lambda x, own: x.copy_(own),
    ],
)
def test_arrays_that_differ_by_rank_are_refused_on_every_rank(use: Callable[..., Any]) -> None:
    def rank(ctx: sm.Context) -> None:
        x = sm.ones((4, 2), sm.ProcessMesh(ctx, (2,)), "S0", dtype="int64")
        with pytest.raises(sm.CommError, match="comes from an array, but with other values"):
            use(x, np.array([0, ctx.rank])).numpy()

    sm.run_threads(2, rank)


def test_an_export_waits_for_a_move_and_lets_its_peers_run() -> None:
    started = threading.Event()

    def rank(ctx: sm.Context) -> Any:
        mesh = sm.ProcessMesh(ctx, (2,))
        source, target = sm.ones((4,), mesh, "S0"), sm.zeros((4,), mesh, "R")
        if ctx.rank == 1:
            started.wait()
        handle = sm.copy_many_async_([target], [source])
        started.set()
        np.from_dlpack(source.local())[:] = 7
        seen = np.from_dlpack(target.local()).tolist()
        handle.wait()
        return seen

    assert sm.run_threads(2, rank, timeout=30) == [[1] * 4] * 2


@pytest.mark.parametrize("draw", [sm.rand, sm.randn])
def test_tensors_without_a_seed_differ_from_each_other_and_agree_across_ranks(
    draw: Callable[..., Any],
) -> None:
    def rank(ctx: sm.Context) -> Any:
        mesh = sm.ProcessMesh(ctx, (ctx.world_size,))
        own = []
        if ctx.world_size > 1:
            own.append(draw((8,), sm.ProcessMesh(ctx, (1,), ranks=[ctx.rank])).tolist())
        shared = [draw((8,), mesh, placements).tolist() for placements in ("S0", "R")]
        shared += [sm.distribute(draw((8,)), mesh, "S0").tolist() for _ in range(2)]
        return shared, own

    ((alone, _),) = sm.run_threads(1, rank)
    drawn = [*alone, draw((8,)).tolist(), draw((8,)).tolist(), draw((8,), seed=0).tolist()]
    for shared, own in sm.run_threads(3, rank):
        assert shared == alone
        drawn += own
    assert len(set(map(tuple, drawn))) == len(drawn) == 10


@pytest.mark.parametrize("writers", [{0}, {0, 1}, {2}, {1, 2}, {0, 1, 2}])
def test_a_write_needs_the_rank_that_holds_its_element(writers):
    def body(ctx):
        x = sm.zeros((6,), sm.ProcessMesh(ctx, (3,)), "S0")
        x[0] = 2
        if ctx.rank in writers:
            x[5] = 1
        if 2 in writers:
            assert (x + 1).tolist() == [3, 1, 1, 1, 1, 2]
            return
        with pytest.raises(sm.CommError, match="lies on rank 2, which did not make that write"):
            (x + 1).tolist()

    sm.run_threads(3, body)
