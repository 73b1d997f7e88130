"""A plain PyTorch Llama, and the checks that examples/llama does what a PyTorch model does."""

import json
import math
import re

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from jobs import BUILD_DIR, COMMAND, succeed

PROGRAM = BUILD_DIR / "bin/llama"


class TinyLlama(torch.nn.Module):
    """Random weights under Hugging Face's names. No size divides by 2 or 4 ranks."""

    def __init__(self, is_tied):
        super().__init__()
        self.config = {
            "model_type": "llama",
            "hidden_size": 21,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "head_dim": 8,
            "rms_norm_eps": 1e-3,
            "tie_word_embeddings": is_tied,
            "rope_theta": 50.0,
            "rope_scaling": None,
        }
        self.frequencies = 50.0 ** -(torch.arange(4) / 4)
        if not is_tied:
            self.stretch_waves(factor=8, low=1, high=4, context=32)
        shapes = {"model.embed_tokens": (53, 21), "model.norm": (21,)}
        shapes |= {} if is_tied else {"lm_head": (53, 21)}
        for layer in range(2):
            own = {"input_layernorm": (21,), "post_attention_layernorm": (21,)}
            own |= {"self_attn.q_proj": (48, 21), "self_attn.o_proj": (21, 48)}
            own |= {"self_attn.k_proj": (24, 21), "self_attn.v_proj": (24, 21)}
            own |= {"mlp.gate_proj": (31, 21), "mlp.up_proj": (31, 21), "mlp.down_proj": (21, 31)}
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
        torch.manual_seed(1)
        self.weights = {
            name: torch.nn.Parameter((0.3 * torch.randn(shape)).bfloat16().float())
            for name, shape in shapes.items()
        }
        self.registered = torch.nn.ParameterList(self.weights.values())

    def stretch_waves(self, factor, low, high, context):
        self.config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": context,
        }
        for i, frequency in enumerate(self.frequencies.tolist()):
            turns = context * frequency / (2 * math.pi)
            self.frequencies[i] *= np.interp(turns, [low, high], [1 / factor, 1])

    def save(self, folder):
        tensors = {f"{name}.weight": w.detach().bfloat16() for name, w in self.weights.items()}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))

    def forward(self, tokens):
        def norm(x, name):
            return functional.rms_norm(x, x.shape[-1:], self.weights[name], 1e-3)

        def linear(x, name):
            return x @ self.weights[name].T

        def rotated(x):
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat([turned.real, turned.imag], -1)

        angles = torch.arange(tokens.shape[1])[:, None] * self.frequencies
        x = self.weights["model.embed_tokens"][tokens]
        for own in ("model.layers.0.", "model.layers.1."):
            y = norm(x, own + "input_layernorm")
            q, k, v = (
                linear(y, f"{own}self_attn.{part}_proj").unflatten(2, (-1, 8)).transpose(1, 2)
                for part in "qkv"
            )
            y = functional.scaled_dot_product_attention(
                rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
            )
            x = x + linear(y.transpose(1, 2).flatten(2), own + "self_attn.o_proj")
            y = norm(x, own + "post_attention_layernorm")
            y = functional.silu(linear(y, own + "mlp.gate_proj")) * linear(y, own + "mlp.up_proj")
            x = x + linear(y, own + "mlp.down_proj")
        head = "lm_head" if "lm_head" in self.weights else "model.embed_tokens"
        return linear(norm(x, "model.norm"), head)


@torch.no_grad()
def greedy_tokens(model, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


def training_losses(logits_of, parameters, text, steps, batch, length, lr):
    optimizer = torch.optim.AdamW(parameters, lr=lr)
    losses = []
    for step in range(steps):
        starts = range(step * batch * length, (step + 1) * batch * length, length)
        rows = torch.tensor(
            [[text[(s + i) % len(text)] for i in range(length + 1)] for s in starts]
        )
        loss = functional.cross_entropy(
            logits_of(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run_example(scratch, ranks, action, folder, tokens, **options):
    """What it printed, and the tokens or the losses in that."""
    np.save(scratch / "tokens.npy", tokens)
    words = [f"{name}={value}" for name, value in options.items()]
    launch = [COMMAND, "launch", "-n", ranks, PROGRAM]
    output = succeed(*launch, action, folder, scratch / "tokens.npy", *words)
    return output, [float(number) for number in re.findall(r"(?:token|loss) (\S+)", output)]
