"""Runs the ranks of a test: as threads, or as the processes of the mpirun job that pytest is in."""

import functools
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

import stridemesh as sm

SOURCE_DIR = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("STRIDEMESH_BUILD_DIR", SOURCE_DIR / "build"))
COMMAND = Path(os.environ.get("STRIDEMESH_COMMAND", BUILD_DIR / "bin/stridemesh"))
MPI_RANKS = int(os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("PMI_SIZE", 0)))

Finished = subprocess.CompletedProcess[str]


@functools.cache
def mpi_context() -> sm.Context:
    return sm.init(device="cpu", timeout=60)


def on_ranks(count: int, body: Callable[[sm.Context], object]) -> None:
    if MPI_RANKS:
        body(mpi_context())
    else:
        sm.run_threads(count, body, timeout=60)


def on_mesh(*shape: int) -> Callable[[Callable[[sm.ProcessMesh], None]], Callable[[], None]]:
    """Makes a test of a function that every rank of such a mesh runs."""

    def decorate(body: Callable[[sm.ProcessMesh], None]) -> Callable[[], None]:
        ranks = functools.reduce(int.__mul__, shape)
        return lambda: on_ranks(ranks, lambda ctx: body(sm.ProcessMesh(ctx, shape)))

    return decorate


def call(*words: object, cwd: Path | None = None, **environment: str) -> Finished:
    return subprocess.run(
        [str(word) for word in words],
        cwd=cwd,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def succeed(*words: object, cwd: Path | None = None, **environment: str) -> str:
    finished = call(*words, cwd=cwd, **environment)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def python(source: str, ranks: int = 0) -> list[object]:
    """The command that runs a program: alone, or on that many ranks under mpirun."""
    launcher = [COMMAND, "launch", "-n", ranks, "--"] if ranks else []
    return [*launcher, sys.executable, "-c", "import stridemesh as sm\n" + textwrap.dedent(source)]


def outputs_of(ranks: int, *words: object, **environment: str) -> list[str]:
    """What each rank of a job printed, sorted. Through mpirun their output would interleave."""
    with tempfile.TemporaryDirectory() as folder:
        to_file = ["sh", "-c", 'exec "$@" >"$0/$$"', folder]
        finished = call(COMMAND, "launch", "-n", ranks, *to_file, *words, **environment)
        outputs = sorted(file.read_text() for file in Path(folder).iterdir())
    assert finished.returncode == 0, "".join(outputs) + finished.stderr
    return outputs
