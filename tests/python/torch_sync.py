"""A rank of the job that tests stridemesh.torch on NCCL. The ranks may share one GPU.

PyTorch's own NCCL refuses that, so its group is on gloo and carries no CUDA tensor.
"""

import os

import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from torch_ranks import assert_holds, spread


def check_sync(device: str) -> None:
    ctx = smt.context()
    ranks = ctx.world_size
    mesh = init_device_mesh(device, (ranks,))
    unsharded = torch.arange(64.0 * 64, device=device).reshape(64, 64)
    source, target = spread(unsharded, mesh, [Shard(0)]), spread(0 * unsharded, mesh, [Shard(1)])
    ctx.reset_stats()
    smt.copy_state_dict_({"w": target}, {"w": source})
    assert ctx.stats().bytes_sent == unsharded.nbytes * (ranks - 1) // ranks**2 > 0
    assert_holds(target, unsharded)

    result = smt.apply(lambda x: (x * x).reshard("S1"), source.requires_grad_())
    result.backward(spread(torch.ones_like(unsharded), mesh, [Shard(1)]))
    assert_holds(result, unsharded * unsharded)
    assert_holds(source.grad, 2 * unsharded)


def check_allocator() -> None:
    before = torch.cuda.memory_allocated()
    x = sm.zeros((1 << 20,), device="cuda")
    assert torch.cuda.memory_allocated() >= before + x.nbytes


def check_stream() -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 20, device="cuda")
        x = sm.from_dlpack(tensor)
        torch.cuda._sleep(10**8)
        tensor += 1
        x += (x + 1) * 2
        assert bool((tensor == 5).all())


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.init()  # Or else a DeviceMesh chooses the GPU.
    dist.init_process_group("gloo")
    assert smt.context(comm="nccl", timeout=60).comm_name == "nccl"
    check_sync("cuda")
    check_allocator()
    check_stream()
    dist.destroy_process_group()
