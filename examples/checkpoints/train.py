"""Trains a language model under FSDP2, from the newest checkpoint in a folder if there is one.

torchrun --nproc-per-node 4 examples/checkpoints/train.py path/to/model run/ --save-at 2
"""

import argparse
import functools
import json
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

# Sequences in a step, on all ranks together. Three ranks and four can share them equally.
BATCH = 12
TEXT = (
    "A long run outlives its machines. Every so often the trainer writes down its weights, the "
    "state of its optimizer and its place in the data. When a machine fails, the job starts again "
    "on those that are left, reads what was written last, and goes on as if nothing had happened."
)


class Tiny(nn.Module):
    """It predicts a byte from the one before, so that the example can run with no download."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 50)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(50, 50), nn.GELU()) for _ in range(2))
        self.head = nn.Linear(50, 256, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return (self.head(x).clone(),)  # FSDP warns of a view.


def model_and_tokens(folder: Path) -> tuple[nn.Module, Tensor]:
    """The model has no memory yet."""
    if not (folder / "config.json").exists():
        with torch.device("meta"):
            model = Tiny()
        return model, torch.tensor(list(TEXT.encode()))
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(folder, use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model, torch.tensor(AutoTokenizer.from_pretrained(folder).encode(TEXT))


def train(model: nn.Module, tokens: Tensor, options: argparse.Namespace) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*getattr(model, "model", model).layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    sampler = torch.Generator().manual_seed(0)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "sampler": sampler,
        "rng": sm.PerRank(torch.default_generator),  # For dropout, if the model has any.
        "step": 0,
    }
    if latest := smt.latest_checkpoint(options.folder):
        smt.load_into(latest, state, skip_per_rank=True)
    else:
        smt.load_into(options.model, model)

    while state["step"] < options.steps:
        starts = torch.randint(len(tokens) - options.length, (BATCH,), generator=sampler)
        batch = tokens[starts[rank::ranks, None] + torch.arange(options.length + 1)]
        logits = model(batch[:, :-1])[0]
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step = state["step"] = state["step"] + 1
        dist.all_reduce(loss := loss.detach() / ranks)
        if rank == 0:
            print(json.dumps({"step": step, "loss": loss.item()}), flush=True)

        if step in options.save_at:
            smt.save_async(options.folder / f"step-{step}", state, keep_last=2)
            if step == options.die_at and rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    if options.export is not None:
        smt.save(options.export, model, dtype=torch.bfloat16)
        if rank == 0 and not isinstance(model, Tiny):
            model.config.dtype = torch.bfloat16
            model.config.save_pretrained(options.export)


def run_rank(rank: int, ranks: int, rendezvous: str, work: Callable[[], None]) -> None:
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    work()
    smt.finish_saves()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a Hugging Face folder, or the weights of a Tiny")
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument(
        "--ranks", "-n", "-np", type=int, default=4, help="if torchrun has not started it"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--length", type=int, default=8, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save-at", type=int, nargs="*", default=[], metavar="STEP")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="kills a rank in that save")
    parser.add_argument("--export", type=Path, help="a folder for the trained model, in bfloat16")
    options = parser.parse_args()
    work = functools.partial(train, *model_and_tokens(options.model), options)
    if "RANK" in os.environ:
        run_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", work)
    else:
        import torch._dynamo  # Optimizers import it, which each forked rank would repeat.

        with tempfile.TemporaryDirectory() as scratch:
            each = (options.ranks, f"file://{scratch}/store", work)
            torch.multiprocessing.start_processes(
                run_rank, each, options.ranks, start_method="fork"
            )
