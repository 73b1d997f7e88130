"""Sharded, strided tensors: views, indexing, compute and reshard across the ranks of a job.

A typical use::

    import stridemesh as sm

    ctx = sm.init()
    mesh = sm.ProcessMesh(ctx, (ctx.world_size,))
    x = sm.distribute(array, mesh, [sm.Shard(0)])
    x[::-1].diagonal().fill_(0)         # a view: no copy, no message, and it lands in x
    y = x.reshard([sm.Shard(1)])

Names, arguments and type promotion follow PyTorch; indexing and negative steps follow NumPy.

Where a function takes a tensor, it also takes any DLPack array, a list or a number. If one operand
is a `DistTensor`, so is the result, and the others count as replicated. Most ops are methods of
the tensors too, and the tensor is then their first argument.

In a docstring, "Aliases" says which memory a call shares or writes, and "Communicates" says what
moves between ranks. Unless it says otherwise, all ranks of the operands' meshes make the call. Any
call that communicates may raise `CommError`, and any call raises TypeError for an argument of the
wrong type. The examples assume `import numpy as np` and `import stridemesh as sm`. In those that
run on two ranks, `ctx` is the rank's context, from `init()` or `run_threads()`.
"""

from . import _core
from ._block import Block as Block
from ._core import *  # noqa: F403
from ._grad_mode import no_grad as no_grad
from ._grad_mode import set_grad_enabled as set_grad_enabled
from ._per_rank import PerRank as PerRank

__version__ = _core.__version__
bool = _core.DType.bool

# What custom ops import takes several times as long as all the rest, so it waits for their first
# use. Even `typing` would be felt here.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._custom_op import CustomOp as CustomOp
    from ._custom_op import custom_op as custom_op
else:
    _DEFERRED = ("CustomOp", "custom_op")
    # `from stridemesh import *` leaves Python's max, min and round alone.
    __all__ = sorted(
        {n for n in globals() if n[0] != "_"} - {"TYPE_CHECKING", "max", "min", "round"}
    )

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _custom_op

        return getattr(_custom_op, name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_DEFERRED])


del TYPE_CHECKING
