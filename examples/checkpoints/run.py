"""Kills a job of 4 ranks during a save, resumes it on 3, and compares it with an unbroken run.

    pip install transformers
    python examples/checkpoints/run.py [--tiny] [--steps 4] [--length 8]

The resumed job exports its model, and transformers must load that.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import stridemesh as sm
import stridemesh.torch as smt
import torch
from train import Tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def first_weights(is_tiny: bool, scratch: Path) -> Path:
    if is_tiny:
        torch.manual_seed(0)
        smt.save(scratch / "tiny", Tiny())
        return scratch / "tiny"
    from huggingface_hub import hf_hub_download

    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = Path(hf_hub_download(MODEL, file)).parent
    return folder


def run_job(*arguments: object, is_killed: bool = False) -> dict[int, float]:
    """Its loss at each step."""
    command = [sys.executable, Path(__file__).with_name("train.py"), *map(str, arguments)]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **os.environ}
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    if ("SIGKILL" not in job.stderr) if is_killed else job.returncode != 0:
        sys.exit(f"the job has ended with the status {job.returncode}:\n{job.stderr}")
    return {line["step"]: line["loss"] for line in map(json.loads, job.stdout.splitlines())}


def check_export(export: Path, checkpoint: Path) -> None:
    from safetensors import safe_open
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"transformers reports {report}")
    with safe_open(checkpoint / "model.safetensors", "pt") as trained:
        for name, weight in model.named_parameters():
            if not weight.equal(trained.get_tensor(f"model.{name}").bfloat16()):
                sys.exit(f"the exported {name} differs from the trained one")
    print("transformers loads the exported model.")


def main(is_tiny: bool, steps: int, length: int, scratch: Path) -> None:
    model, run, export = first_weights(is_tiny, scratch), scratch / "run", scratch / "export"
    common = ["--steps", steps, "--length", length, "--lr", 1e-2 if is_tiny else 1e-4]
    unbroken = run_job(model, scratch / "unused", *common)
    first, later = steps // 2, steps // 2 + 1
    killed = run_job(
        model, run, *common, "--save-at", first, later, "--die-at", later, is_killed=True
    )
    print(f"Killed while saving step {later}.", end=" ")
    print(f"The newest complete checkpoint is {Path(sm.latest_checkpoint(run)).name}.")
    resumed = run_job(model, run, *common, "--ranks", 3, "--save-at", steps, "--export", export)

    print("step    unbroken      killed     resumed")
    for step in unbroken:
        losses = (job.get(step) for job in (unbroken, killed, resumed))
        print(f"{step:4}" + "".join(" " * 12 if x is None else f"{x:12.6f}" for x in losses))
    if steps not in resumed or any(
        abs(x / unbroken[step] - 1) > 1e-4 for step, x in resumed.items()
    ):
        sys.exit("the losses differ")
    print("The resumed job has the losses of the unbroken one.")
    if not is_tiny:
        check_export(export, run / f"step-{steps}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a small model, with no download")
    parser.add_argument("--steps", type=int, default=4, help="3 or more")
    parser.add_argument("--length", type=int, default=8, help="tokens in a sequence")
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be 3 or more")
    with tempfile.TemporaryDirectory() as folder:
        main(options.tiny, options.steps, options.length, Path(folder))
