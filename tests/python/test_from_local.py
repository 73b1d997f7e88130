"""Shards that the program hands in: averaged, or twice."""

import itertools

import numpy as np
import pytest
import stridemesh as sm

from jobs import on_mesh

A = np.arange(12.0).reshape(4, 3)


@on_mesh(3, 2)
def test_partial_avg(mesh: sm.ProcessMesh) -> None:
    own = np.array([3.0, 6.0]) * mesh.context.rank
    assert repr(sm.Partial("avg")) == "Partial('avg')" and sm.Partial("avg") != sm.Partial()
    for placements, expected in [
        ([sm.Partial("avg")] * 2, [7.5, 15]),
        ("Pavg,P", [15, 30]),
        ("Pavg,S0", [6, 12, 9, 18]),
    ]:
        x = sm.from_local(own, mesh, placements)
        assert x.is_read_only and x.tolist() == expected
    with pytest.raises(TypeError, match="needs floats"):
        sm.from_local(own.astype(int), mesh, "Pavg,R")
    with pytest.raises(ValueError, match="only from_local"):
        x.reshard("Pavg,R")


@on_mesh(2)
def test_the_last_write_wins_between_two_tensors_on_one_memory(mesh: sm.ProcessMesh) -> None:
    copies = [sm.copy_many_, lambda *lists: sm.copy_many_async_(*lists).wait()]
    for copy, layouts in itertools.product(copies, itertools.product(["S0", "S1"], repeat=3)):
        shard = np.zeros((2, 3))
        one, other = (sm.from_local(shard, mesh, "S0") for _ in range(2))
        values = [A, -A[:, 1:], 2 * A[:, 2:]]
        sources = [sm.distribute(v, mesh, p) for v, p in zip(values, layouts, strict=True)]
        copy([one, other[:, 1:], one[:, 2:]], sources)
        assert np.array_equal(one.numpy(), A * [1, -1, 2])
