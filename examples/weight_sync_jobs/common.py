"""What the trainer and the servers share: their options, their start, and Llama's arithmetic."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

TEXT = "The capital of France is Paris. The capital of Italy is Rome."
TINY = SimpleNamespace(
    vocab_size=251,
    hidden_size=48,
    intermediate_size=80,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=3,
    rms_norm_eps=1e-5,
    rope_theta=1e4,
)


def parse(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the ticket and the servers' answers")
    parser.add_argument("--name", default="trainer")
    parser.add_argument("--model", type=Path, help="a Llama's folder; by default a tiny random one")
    parser.add_argument(
        "--ranks", "-n", "-np", type=int, default=2, help="if torchrun has not started it"
    )
    parser.add_argument("--steps", type=int, default=3)
    return parser.parse_args()


def config_and_tokens(model: Path | None) -> tuple[SimpleNamespace, Tensor]:
    if model is None:
        return TINY, torch.tensor(list(TEXT.encode()))
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT).ids
    return SimpleNamespace(**json.loads((model / "config.json").read_text())), torch.tensor(tokens)


def launch(main: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    """Runs one job, with a process group of its own."""

    def run_rank(rank: int, ranks: int, rendezvous: str) -> None:
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
        main(options)
        dist.destroy_process_group()

    if "RANK" in os.environ:
        run_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = (options.ranks, f"file://{folder}/store")
        torch.multiprocessing.start_processes(
            run_rank, arguments, options.ranks, start_method="fork"
        )


def attend(q: Tensor, k: Tensor, v: Tensor, config: SimpleNamespace) -> Tensor:
    """Causal attention with rotary positions, on [tokens, heads * width]."""
    width = config.hidden_size // config.num_attention_heads
    q, k, v = (x.unflatten(1, (-1, width)).transpose(0, 1) for x in (q, k, v))
    rates = config.rope_theta ** (-torch.arange(0, width, 2) / width)
    angles = torch.outer(torch.arange(q.shape[1]), rates).repeat(1, 2)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    y = functional.scaled_dot_product_attention(
        rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
    )
    return y.transpose(0, 1).flatten(1)


def show(name: str, step: int, logits: Tensor) -> None:
    if dist.get_rank() == 0:
        numbers = " ".join(f"{value:8.3f}" for value in logits[-1, :4].tolist())
        print(f"step {step}  {name:8}  {numbers}\n", end="", flush=True)
