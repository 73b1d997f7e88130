"""Tokenises a text, and runs the program on it. run.sh builds and installs what this needs."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, TextStreamer

parser = argparse.ArgumentParser("examples/llama/run.sh")
parser.add_argument("programs", type=Path, help=argparse.SUPPRESS)
parser.add_argument("-n", "-np", "--ranks", dest="n", default="1", metavar="RANKS")
parser.add_argument("action", choices=["generate", "train"])
parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("text", help="the prompt, or the file to train on")
parser.add_argument("options", nargs="*", metavar="NAME=VALUE", help="see docs/llama.md")
given = parser.parse_args()

folder = given.model
if not Path(folder).is_dir():
    folder = snapshot_download(folder, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
tokenizer = AutoTokenizer.from_pretrained(folder)
if given.action == "train":
    ids = tokenizer.encode(Path(given.text).read_text())
elif tokenizer.chat_template:
    chat = [{"role": "user", "content": given.text}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
else:
    ids = tokenizer.encode(given.text)

streamer = TextStreamer(tokenizer, skip_special_tokens=True)
with tempfile.NamedTemporaryFile(suffix=".npy") as tokens:
    np.save(tokens.name, ids)
    launch = [given.programs / "stridemesh", "launch", "-n", given.n, given.programs / "llama"]
    command = [*launch, given.action, folder, tokens.name, *given.options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
        for line in program.stdout or []:
            if line.startswith("token "):
                streamer.put(np.array([int(line.split()[1])]))
                continue
            if line.startswith("prompt:"):
                streamer.end()
            print(line, end="", flush=True)
sys.exit(program.returncode)
