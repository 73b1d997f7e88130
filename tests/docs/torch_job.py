"""Runs a script as the ranks of a PyTorch job, with the variables that torchrun sets.

The ranks are forks of one process, so that PyTorch is imported once for the whole manual.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)


def _run_rank(script: Path, environment: dict[str, str]) -> None:
    import torch
    import torch.distributed as dist

    os.chdir(script.parent)
    os.environ.update(environment)
    with script.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    runpy.run_path(str(script), run_name="__main__")
    sys.stdout.flush()
    if dist.is_initialized():  # Rank 0 holds the store, so it must not leave early.
        dist.barrier()


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def run(script: Path, ranks: int, seconds: float) -> tuple[int, str]:
    """Returns the first status other than 0, and what all ranks printed."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    running = {}
    for rank in map(str, range(ranks)):
        own = job | {"RANK": rank, "LOCAL_RANK": rank}
        process = FORKS.Process(target=_run_rank, args=(script, own))
        process.start()
        running[process.sentinel] = process

    status = 0
    while running and status == 0:
        ended = multiprocessing.connection.wait(running, seconds)
        if not ended:
            status = 124
            break
        process = running.pop(ended[0])
        process.join()
        status = process.exitcode
    for process in running.values():
        process.kill()
    return status, script.with_suffix(".log").read_text()
