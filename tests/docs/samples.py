"""Tiny models for the hidden set-up of the manual's PyTorch snippets."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def model(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def shard(module: nn.Module) -> nn.Module:
    fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return module


def dtensor(*shape: int, dim: int = 0) -> DTensor:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(torch.randn(shape), mesh, [Shard(dim)])


def tree(tensors: dict[str, torch.Tensor]) -> nn.Module:
    """A module with parameters of these dotted names."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        module.register_parameter(last, nn.Parameter(tensor))
    return root


class Engine:
    """Has the weights of model(), and loads them as an inference engine does."""

    def __init__(self) -> None:
        self.model = model(seed=1)

    def load_weights(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        for name, weight in weights:
            self.model.get_parameter(name).data.copy_(weight)


def assert_same_weights(first: nn.Module, second: nn.Module) -> None:
    def values(module: nn.Module) -> dict[str, torch.Tensor]:
        state = module.state_dict().items()
        return {name: w.full_tensor() if isinstance(w, DTensor) else w for name, w in state}

    torch.testing.assert_close(values(first), values(second), rtol=0, atol=0)
