"""Trains a model under FSDP, and after each step copies its weights to tensor-parallel servers.

    torchrun --nproc-per-node 4 examples/torch_weight_sync.py [--device cuda]

The trainer is sharded by rows over all ranks. Each pair of ranks also holds one server, sharded by
columns or rows as tensor parallelism needs. No rank ever holds all of a sharded weight.
"""

import argparse
import copy
import os

import stridemesh.torch as smt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def main(device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ranks = dist.get_world_size()
    torch.manual_seed(0)
    trainer = nn.Sequential(Block(), Block()).to(device)
    server = copy.deepcopy(trainer)

    fully_shard(trainer, mesh=init_device_mesh(device, (ranks,)), reshard_after_forward=True)
    width = 2 if ranks % 2 == 0 else 1
    servers = init_device_mesh(device, (ranks // width, width), mesh_dim_names=("copy", "tp"))
    for block in server:
        parallelize_module(
            block, servers["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )

    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.5)
    ctx = smt.context()
    for step in range(3):
        batch = torch.randn(8, WIDTH).to(device)
        loss = trainer(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        ctx.reset_stats()
        smt.copy_state_dict_(server.state_dict(), trainer.state_dict())

        with torch.no_grad():
            torch.testing.assert_close(server(batch), trainer(batch), atol=1e-4, rtol=1e-4)
        if ctx.rank == 0:
            received = ctx.stats().bytes_received
            print(f"step {step}: loss {loss.item():.3f}; rank 0 received {received} bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], default="cpu")
    main(parser.parse_args().device)
