"""What a language model spends its time on, beside PyTorch: kernels, one block, and decoding."""

import importlib
import importlib.util
import math
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import stridemesh as sm

from memory import TorchTensor, torch
from pair import Pair
from timing import OURS, Settings, Table, Timer, Work, check

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_DIM = 64

Tensor: TypeAlias = Any  # Of either library.


def is_close(ours: Tensor, theirs: TorchTensor) -> bool:
    expected = theirs.detach().float().numpy()
    tolerance = (1e-4 if theirs.dtype == torch.float32 else 3e-2) * np.abs(expected).max()
    return np.allclose(ours.detach().to("float32").numpy(), expected, rtol=0, atol=tolerance)


def with_compiled(settings: Settings, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    if settings.quick:
        return {name: function}
    torch.compiler.reset()
    return {name: function, f"{name}, compiled": torch.compile(function, dynamic=False)}


def add_row(table: Table, case: str, seconds: Mapping[str, float], goal: float) -> None:
    lead = min(taken for who, taken in seconds.items() if who != OURS) / seconds[OURS]
    times = {f"{who}, ms": 1e3 * taken for who, taken in seconds.items()}
    table.rows.append({"Case": case, **times, "Speed over the best": lead})
    table.seconds[case] = dict(seconds)
    table.at_least(goal, case, lead)


def backward_of(forward: Callable[..., Any], inputs: list[Tensor], dout: Tensor) -> Work:
    """Forward and backward. It returns the gradients."""
    grad = torch.autograd.grad if isinstance(dout, torch.Tensor) else sm.grad
    return lambda: grad([forward(*inputs)], inputs, [dout])


def kernels(settings: Settings) -> Table:
    table = Table()
    if not torch:
        return table
    clock = time.thread_time if settings.thread_time else time.perf_counter
    torch.manual_seed(settings.seed)
    size = settings.shrunk(2048)
    causal = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    for dtype in ("float32", "bfloat16"):
        random = partial(torch.randn, dtype=getattr(torch, dtype))
        theirs = [random(1, 2, size, HEAD_DIM) for _ in range(4)]
        ours = [sm.from_dlpack(x).clone() for x in theirs]
        forms = with_compiled(settings, "PyTorch", causal)
        forms[OURS] = partial(sm.scaled_dot_product_attention, is_causal=True)
        sides = {who: ours if who == OURS else theirs for who in forms}
        case = f"Causal attention, 2 heads of {size:,} tokens, {dtype}"
        rivals: dict[str, Work] = {who: partial(f, *sides[who][:3]) for who, f in forms.items()}
        check(is_close(rivals[OURS](), rivals["PyTorch"]()), case)
        add_row(table, case, Timer(9, clock=clock).medians(rivals), 0.9)

        for x in ours[:3] + theirs[:3]:
            x.requires_grad_()
        steps: dict[str, Any] = {
            who: backward_of(f, sides[who][:3], sides[who][3]) for who, f in forms.items()
        }
        check(all(map(is_close, steps[OURS](), steps["PyTorch"]())), case)
        add_row(table, f"{case}, with backward", Timer(5, clock=clock).medians(steps), 0.9)

        row, weight = random(1, size), random(size, size)
        for order, matrix in (("x @ w", weight), ("x @ w.T", weight.T)):
            case = f"One row, `{order}`, {size:,} x {size:,}, {dtype}"
            forms = with_compiled(settings, "PyTorch", torch.matmul)
            rivals = {who: partial(f, row, matrix) for who, f in forms.items()}
            rivals[OURS] = partial(sm.matmul, sm.from_dlpack(row), sm.from_dlpack(matrix))
            check(is_close(rivals[OURS](), rivals["PyTorch"]()), case)
            add_row(table, case, Timer(15, calls=3, clock=clock).medians(rivals), 1)
    return table


def our_block(x: Tensor, *weights: Tensor) -> Tensor:
    first_norm, wq, wk, wv, wo, second_norm, gate, up, down = weights
    y = sm.rms_norm(x, x.shape[-1:], first_norm, 1e-5)
    q, k, v = ((y @ w.T).view(1, x.shape[1], -1, HEAD_DIM).transpose(1, 2) for w in (wq, wk, wv))
    y = sm.scaled_dot_product_attention(sm.rope(q), sm.rope(k), v, is_causal=True, enable_gqa=True)
    x = x + y.transpose(1, 2).flatten(2) @ wo.T
    y = sm.rms_norm(x, x.shape[-1:], second_norm, 1e-5)
    return x + sm.swiglu(y @ gate.T, y @ up.T) @ down.T


def dtensor_block(dtensor: ModuleType, tokens: int) -> Callable[..., Any]:
    """As PyTorch's tensor-parallel styles run it: on local tensors between the projections."""
    functional = torch.nn.functional
    angles = torch.arange(tokens)[:, None] * 10000.0 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos, sin = angles.cos(), angles.sin()

    def rope(x: TorchTensor) -> TorchTensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def row_parallel(local: TorchTensor, weight: TorchTensor) -> TorchTensor:
        y = dtensor.DTensor.from_local(local, weight.device_mesh, [dtensor.Shard(2)])
        return functional.linear(y, weight).redistribute(placements=[dtensor.Replicate()])

    def norm(x: TorchTensor, weight: TorchTensor) -> TorchTensor:
        """The Partial gradients of its readers are added up, and reduced once."""
        y = functional.rms_norm(x.to_local(), x.shape[-1:], weight.to_local(), 1e-5)
        return dtensor.DTensor.from_local(y, x.device_mesh, [dtensor.Replicate()])

    def forward(x: TorchTensor, *weights: TorchTensor) -> TorchTensor:
        first_norm, wq, wk, wv, wo, second_norm, gate, up, down = weights
        y = norm(x, first_norm)
        q, k, v = (
            functional.linear(y, w).to_local().view(1, tokens, -1, HEAD_DIM).transpose(1, 2)
            for w in (wq, wk, wv)
        )
        y = functional.scaled_dot_product_attention(
            rope(q), rope(k), v, is_causal=True, enable_gqa=True
        )
        x = x + row_parallel(y.transpose(1, 2).flatten(2), wo)
        y = norm(x, second_norm)
        gated, plain = (functional.linear(y, w).to_local() for w in (gate, up))
        return x + row_parallel(functional.silu(gated) * plain, down)

    return forward


def block(settings: Settings, pair: Pair) -> Table:
    table = Table()
    if not torch:
        return table
    dtensor = pair.dtensor
    width, kv_width, hidden = (256, 128, 32) if settings.quick else (512, 256, 1408)
    # The shape and the sharded dim of each weight.
    of_attention = [
        ((width, width), 0),
        ((kv_width, width), 0),
        ((kv_width, width), 0),
        ((width, width), 1),
    ]
    of_mlp = [((hidden, width), 0), ((hidden, width), 0), ((width, hidden), 1)]
    of_norm = ((width,), None)
    torch.manual_seed(settings.seed)

    def both(shape: tuple[int, ...], dim: int | None) -> tuple[Any, TorchTensor]:
        values = torch.randn(shape) / (math.sqrt(shape[1]) if len(shape) == 2 else 1)
        placement = dtensor.Replicate() if dim is None else dtensor.Shard(dim)
        ours = sm.distribute(values.numpy(), pair.mesh, "R" if dim is None else f"S{dim}")
        return ours, dtensor.distribute_tensor(values, pair.torch_mesh, [placement])

    for tokens, goal in [(16, 3)] if settings.quick else [(16, 3), (512, 1.05), (2048, 1.05)]:
        case = f"{tokens:,} tokens"
        of_x = ((1, tokens, width), None)
        pairs = [both(*own) for own in (of_x, of_norm, *of_attention, of_norm, *of_mlp)]
        ours, theirs = ([x.requires_grad_() for x in side] for side in zip(*pairs, strict=True))
        our_dout, their_dout = both(*of_x)
        forms = with_compiled(settings, "DTensor", dtensor_block(dtensor, tokens))
        steps: dict[str, Any] = {
            who: backward_of(f, theirs, their_dout) for who, f in forms.items()
        }
        steps[OURS] = backward_of(our_block, ours, our_dout)
        expected = [grad.full_tensor() for grad in steps["DTensor"]()]
        check(all([*map(is_close, steps[OURS](), expected)]), case)
        samples = 2 if settings.quick else {16: 51, 512: 15, 2048: 7}[tokens]
        add_row(table, case, pair.timer(samples).medians(steps), goal)
    return table


def decoding(settings: Settings) -> Table:
    """examples/llama on as many ranks as transformers has threads. It downloads the model."""
    table = Table()
    if settings.quick or not torch or not importlib.util.find_spec("transformers"):
        return table
    hub, transformers = map(importlib.import_module, ("huggingface_hub", "transformers"))
    folder = hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(
        "Once upon a time, there was"
    )
    steps = 33

    def ours(ranks: int, dtype: str) -> tuple[float, list[int]]:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            np.save(file.name, prompt)
            command = [
                settings.programs / "stridemesh",
                "launch",
                "-n",
                str(ranks),
                settings.programs / "llama",
            ]
            command += ["generate", folder, file.name, f"steps={steps}", f"dtype={dtype}"]
            output = subprocess.check_output(
                command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
            )
        (rate,) = re.findall(r"decoding: (\S+)", output)
        return 1 / float(rate), [int(token) for token in re.findall(r"token (\d+)", output)]

    def theirs(generate: Callable[..., TorchTensor]) -> tuple[float, list[int]]:
        times = []

        def note_time(_: TorchTensor, scores: TorchTensor) -> TorchTensor:
            times.append(time.perf_counter())
            return scores

        with torch.inference_mode():
            tokens = generate(
                torch.tensor([prompt]), max_new_tokens=steps, logits_processor=[note_time]
            )
        return (times[-1] - times[0]) / (len(times) - 1), tokens[0, len(prompt) :].tolist()

    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        for cores in (1, 2):
            case = f"A token, {dtype}, {cores} core{'s' * (cores > 1)}"
            torch.set_num_threads(cores)
            runs = [
                {"transformers": theirs(model.generate), OURS: ours(cores, dtype)} for _ in range(3)
            ]
            # The rounding of bfloat16 soon decides between two tokens.
            count = steps if dtype == "float32" else 2
            check(runs[0][OURS][1][:count] == runs[0]["transformers"][1][:count], case)
            add_row(
                table,
                case,
                {who: statistics.median(run[who][0] for run in runs) for who in runs[0]},
                2,
            )
    torch.set_num_threads(1)
    return table
