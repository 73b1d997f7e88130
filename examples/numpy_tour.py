"""A tour of stridemesh from NumPy.

python numpy_tour.py                                  four ranks as threads
stridemesh launch -n 4 python numpy_tour.py --mpi     four ranks as processes
"""

import sys

import numpy as np
import stridemesh as sm


def tour(ctx: sm.Context) -> None:
    def show(*parts: object) -> None:
        if ctx.rank == 0:
            print(*parts)

    mesh = sm.ProcessMesh(ctx, (2, 2), names=("dp", "tp"))
    a = np.arange(36.0).reshape(6, 6)
    x = sm.distribute(a, mesh, [sm.Shard(0), sm.Shard(1)])
    show("sharded:", x)
    show("rank 0 holds:", x.local())

    # Views move nothing, even on sharded dims, and a write through one reaches x.
    with sm.no_communication(ctx):
        show("a view:", x[::-1, 1::2].T)
        x[::-1].diagonal().fill_(0)
    np.fill_diagonal(a[::-1], 0)

    # NumPy's indexing, with arrays and lists as operands.
    x[[5, 0], 1:3] = [[-1, -2], [-3, -4]]
    a[[5, 0], 1:3] = [[-1, -2], [-3, -4]]
    x[x > 30] += 100
    a[a > 30] += 100
    assert np.array_equal(x.numpy(), a)

    # A sum over a sharded dim stays Partial until an op needs its value.
    totals = (x @ np.ones((6, 2))).sum(0)
    show("a sum:", totals)
    show("its value:", totals.numpy())

    # A reshard receives only what each rank lacks.
    ctx.reset_stats()
    y = x.reshard([sm.Shard(1), sm.Replicate()])
    show("resharded:", y, "for", ctx.stats().bytes_received, "bytes")
    assert np.array_equal(y.numpy(), a)


if __name__ == "__main__":
    if "--mpi" in sys.argv:
        tour(sm.init())
    else:
        sm.run_threads(4, tour)
