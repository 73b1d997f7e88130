"""stridemesh inside a PyTorch job: under torchrun, on DTensors, and through autograd.

A typical use::

    import stridemesh.torch as smt

    x = smt.from_dtensor(dt)                        # a DistTensor on dt's memory
    y = smt.apply(lambda x: x[::-1, 1::2], dt)      # a DTensor, with a gradient
    smt.copy_state_dict_(server.state_dict(), trainer.state_dict())
    smt.save_async("run/step-100", {"model": model, "optimizer": optimizer, "step": 100})

The first call makes the context, so all ranks of the job must make it. See `context()`.

The examples run on four ranks under torchrun, and show what rank 0 prints. They assume::

    import stridemesh as sm
    import stridemesh.torch as smt
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (4,))
"""

from . import _version  # noqa: F401

# isort: split
from ._autograd import apply
from ._checkpoints import finish_saves, latest_checkpoint, load_into, save, save_async
from ._dtensor import from_dtensor, to_dtensor
from ._jobs import context
from ._state_dict import copy_state_dict_, from_state_dict
from ._transfer import Transfer
from ._weight_sync import Publisher, Subscriber

__all__ = [
    "Publisher",
    "Subscriber",
    "Transfer",
    "apply",
    "context",
    "copy_state_dict_",
    "finish_saves",
    "from_dtensor",
    "from_state_dict",
    "latest_checkpoint",
    "load_into",
    "save",
    "save_async",
    "to_dtensor",
]
