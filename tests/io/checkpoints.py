"""Runs file_tool, and reads checkpoints with the reference packages alone."""

import json
import os
import sys
from pathlib import Path

from harness import COMMAND, Finished, ProgramTest

try:
    import safetensors
    import safetensors.numpy
except ImportError:
    print("skipped: the safetensors package is missing; tests/run.sh installs it")
    sys.exit(1)

INDEX = "model.safetensors.index.json"

# Name -> dtype, shape and bytes. NumPy has no bfloat16 or float8, so values stay bytes.
Tensors = dict[str, tuple[str, list[int], bytes]]

load_file = safetensors.numpy.load_file
save_file = safetensors.numpy.save_file


class FileToolTest(ProgramTest):
    def tool(self, *arguments: object, mpi_ranks: int = 0) -> Finished:
        launcher = [COMMAND, "launch", "-n", mpi_ranks] if mpi_ranks else []
        return self.call(*launcher, os.environ["STRIDEMESH_FILE_TOOL"], *arguments)


def read_metadata(path: Path) -> dict[str, str] | None:
    return safetensors.safe_open(path, "np").metadata()


def read_tensors(path: Path) -> Tensors:
    """Reads a file or a folder. There model.safetensors counts, unless the index mentions it."""
    if path.is_file():
        entries = safetensors.deserialize(path.read_bytes())
        return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in entries}
    text = (path / INDEX).read_text(encoding="utf-8") if (path / INDEX).exists() else ""
    if (path / "model.safetensors").exists() and '"model.safetensors"' not in text:
        return read_tensors(path / "model.safetensors")
    index = json.loads(text)
    tensors = {name: read_tensors(path / file)[name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(len(data) for _, _, data in tensors.values())
    return tensors
