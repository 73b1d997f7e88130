"""Sharded, strided tensors: views, indexing, compute and reshard across the ranks of a job.

    import stridemesh as sm

    ctx = sm.init()
    mesh = sm.ProcessMesh(ctx, (ctx.world_size,))
    x = sm.distribute(array, mesh, [sm.Shard(0)])
    x[::-1].diagonal().fill_(0)         # a view: no copy, no message, and it lands in x
    y = x.reshard([sm.Shard(1)])

Names, arguments and type promotion follow PyTorch; indexing and negative steps follow NumPy.
"""

from . import _nccl  # noqa: F401

# isort: split
from . import _core
from ._core import *  # noqa: F403
from ._custom_op import CustomOp as CustomOp
from ._custom_op import custom_op as custom_op
from ._grad_mode import no_grad as no_grad
from ._grad_mode import set_grad_enabled as set_grad_enabled

__version__ = _core.__version__
bool = _core.DType.bool
