"""A small training run, and other things that the tests of checkpoints share."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler
from torch.testing import assert_close

from torch_ranks import mesh_of


def assert_same(found: Any, expected: Any) -> None:
    """Also in its types."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, Tensor):
        assert_close(found, expected, atol=0, rtol=0)
    elif isinstance(expected, dict):
        assert sorted(map(repr, found)) == sorted(map(repr, expected))
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected or repr(found) == repr(expected) == "nan"


def stored(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / "model.safetensors")


class Net(nn.Module):
    """With tied weights, a buffer, a frozen parameter and one that gets no gradient."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 4)
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        self.spare = nn.Linear(4, 3, bias=False)
        self.down.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(4))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.down(self.up(self.embed(tokens)).tanh()) * self.scale)


def sharded(model: nn.Module, how: str) -> nn.Module:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if how == "2d":
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh_of("square")["tp"], plan)
    meshes = {"fsdp": mesh_of("line"), "hsdp": mesh_of("square"), "2d": mesh_of("square")["dp"]}
    return fully_shard(model, mesh=meshes[how])


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.05, foreach=False),
    "tensor lr": lambda groups: torch.optim.AdamW(groups, lr=torch.tensor(0.05), foreach=False),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.05),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=0.05),
}


def training(model: nn.Module, kind: str = "adamw") -> dict[str, Any]:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = OPTIMIZERS[kind](groups)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optim": optimizer, "scheduler": scheduler, "step": 0}


def train(state: dict[str, Any], until: int) -> list[float]:
    """All ranks take the same batches, so every layout has the same losses."""
    losses = []
    while state["step"] < until:
        tokens = (torch.arange(9) * (state["step"] + 2)) % 11
        loss = nn.functional.cross_entropy(state["model"](tokens[:-1]), tokens[1:])
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1
        losses.append(loss.item())
    return losses


def assert_goes_on(state: dict[str, Any], kind: str = "adamw") -> None:
    """From step 2."""
    assert_close(train(state, 6), train(training(Net(), kind), 6)[2:], atol=1e-5, rtol=1e-5)


def trained(model: nn.Module, kind: str = "adamw") -> dict[str, Any]:
    train(state := training(model, kind), 2)
    return state
