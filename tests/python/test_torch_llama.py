"""examples/llama on a tiny random model, against PyTorch. It takes a GPU if it sees one."""

import json

import numpy as np
import pytest
import stridemesh as sm

from jobs import call
from llama_reference import PROGRAM, TinyLlama, greedy_tokens, run_example, training_losses

TEXT = np.random.default_rng(0).integers(53, size=50).tolist()
DEVICE = "cuda" if sm.device_count("cuda") else "cpu"


@pytest.mark.parametrize(("ranks", "is_tied"), [(1, True), (2, False), (4, True)])
def test_greedy_tokens(tmp_path, ranks, is_tied):
    model = TinyLlama(is_tied)
    expected = greedy_tokens(model, TEXT[:7], 12)
    assert len(set(expected)) > 3
    model.config["eos_token_id"] = [99, expected[-1]]
    model.save(tmp_path)
    output, tokens = run_example(tmp_path, ranks, "generate", tmp_path, TEXT[:7], steps=12)
    assert tokens == expected[: expected.index(expected[-1]) + 1]
    assert f"mesh(dp=1, tp={ranks}) on {DEVICE}" in output
    assert "tokens/s" in output


@pytest.mark.parametrize("is_tied", [True, False])
def test_training_resumes_on_another_mesh(tmp_path, is_tied):
    model = TinyLlama(is_tied)
    model.save(tmp_path)
    options = {"batch": 3, "length": 6, "lr": 0.01}
    expected = training_losses(model, model.parameters(), TEXT, 10, **options)
    options["checkpoint"] = tmp_path / "tuned"
    losses = []
    for ranks, dp, steps in [(4, 2, 4), (3, 3, 10) if is_tied else (1, 1, 10)]:
        losses += run_example(
            tmp_path, ranks, "train", tmp_path, TEXT, dp=dp, steps=steps, **options
        )[1]
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    _, tokens = run_example(tmp_path, 1, "generate", tmp_path / "tuned", TEXT[:7], steps=5)
    assert tokens == greedy_tokens(model, TEXT[:7], 5)


@pytest.mark.parametrize(
    ("config", "tokens", "option", "text"),
    [
        ({}, [1], "speed=3", "there is no option speed=3"),
        ({}, [1], "steps=many", "steps must be a positive number"),
        ({}, [1], "dp=2", "dp must divide"),
        ({}, [], "steps=1", "holds no list of tokens"),
        ({}, [53], "steps=1", "53"),
        ({"rope_scaling": {"type": "yarn"}}, [1], "steps=1", "rope_type"),
        ({"num_hidden_layers": 3}, [1], "steps=1", "has no model.layers.2."),
    ],
)
def test_refusals(tmp_path, config, tokens, option, text):
    model = TinyLlama(True)
    model.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config | config))
    np.save(tmp_path / "tokens.npy", tokens)
    finished = call(PROGRAM, "generate", tmp_path, tmp_path / "tokens.npy", option)
    assert finished.returncode == 1
    assert text in finished.stderr
