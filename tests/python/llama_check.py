"""examples/llama against transformers, on a real model in float32: `tests/slow.sh llama`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from jobs import SOURCE_DIR
from llama_reference import run_example, training_losses


def main(scratch):
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    generated = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    expected = generated[0, len(prompt) :].tolist()
    for ranks in (1, 2, 3):
        _, tokens = run_example(scratch, ranks, "generate", folder, prompt, steps=32)
        assert tokens == expected, (ranks, tokens, expected)
    print(f"{len(expected)} tokens are equal on 1, 2 and 3 ranks: {tokenizer.decode(expected)!r}")

    text = tokenizer.encode((SOURCE_DIR / "docs/autograd.md").read_text())
    options = {"batch": 2, "length": 16, "lr": 1e-4}
    wanted = training_losses(lambda x: model(x).logits, model.parameters(), text, 10, **options)
    options["checkpoint"] = scratch / "tuned"
    losses = []
    for ranks, dp, steps in [(4, 2, 5), (3, 1, 10)]:
        losses += run_example(scratch, ranks, "train", folder, text, dp=dp, steps=steps, **options)[
            1
        ]
    np.testing.assert_allclose(losses, wanted, atol=1e-3)
    print(f"10 losses differ by at most {np.abs(np.subtract(losses, wanted)).max():.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
