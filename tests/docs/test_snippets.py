"""Runs every snippet of the manual, and follows its links. pages.py explains how to write one.

For one page:  build-python/bin/pytest tests/docs -k layouts.md
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cpp_program
import torch_job
import without_running
from pages import PAGES, SOURCE_DIR, Snippet, anchors, prose, read_snippets

BUILD_DIR = Path(os.environ.get("STRIDEMESH_BUILD_DIR", SOURCE_DIR / "build")).resolve()
WORK_DIR = BUILD_DIR / "snippets"  # It stays, so that a second run compiles nothing.
COMMAND = BUILD_DIR / "bin/stridemesh"
CMAKE = os.environ.get("STRIDEMESH_CMAKE", "cmake")
SECONDS = 300

sys.path.insert(0, str(BUILD_DIR / "python"))
os.environ["PYTHONPATH"] = str(BUILD_DIR / "python")
os.environ["PATH"] = f"{COMMAND.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
os.environ |= {"OMP_NUM_THREADS": "1", "STRIDEMESH_TIMEOUT": "60", "PYTHONDONTWRITEBYTECODE": "1"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

SNIPPETS = [snippet for page in PAGES for snippet in read_snippets(page)]
NEEDS_TORCH = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

IMPORTS = "import numpy as np\nimport stridemesh as sm\n"
PRELUDE = IMPORTS + "ctx = sm.init()\n"
TORCH_PRELUDE = f"""{IMPORTS}
import samples
import stridemesh.torch as smt
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
ctx = smt.context()
"""


def each(language: str) -> pytest.MarkDecorator:
    cases = [
        pytest.param(s, id=s.name, marks=[NEEDS_TORCH] * bool(re.search(r"torch|smt\.", repr(s))))
        for s in SNIPPETS
        if s.language == language
    ]
    return pytest.mark.parametrize("snippet", cases)


def call(folder: Path, *words: object) -> tuple[int, str]:
    finished = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SECONDS,
    )
    return finished.returncode, finished.stdout


def succeed(folder: Path, *words: object) -> None:
    status, printed = call(folder, *words)
    if status != 0:
        pytest.fail(printed, pytrace=False)


def launcher(snippet: Snippet) -> list[object]:
    ranks = snippet.options.get("ranks")
    return [COMMAND, "launch", "-n", ranks, "--"] if ranks else []


def check(snippet: Snippet, status: int, printed: str) -> None:
    if (status != 0) != ("fails" in snippet.options):
        pytest.fail(f"{snippet.name} ended with status {status}:\n{printed}", pytrace=False)
    rest = " ".join(printed.split())
    for line in snippet.output:
        found = re.search(".*?".join(map(re.escape, " ".join(line.split()).split("..."))), rest)
        if not found:
            pytest.fail(f"{snippet.name} did not print {line!r}:\n{printed}", pytrace=False)
        rest = rest[found.end() :]


def write_if_changed(file: Path, text: str) -> None:
    if not file.exists() or file.read_text() != text:
        file.write_text(text)


@pytest.fixture(scope="session")
def configure() -> list[object]:
    """The command that configures a project against the installed package."""
    succeed(BUILD_DIR, CMAKE, "--install", ".", "--prefix", WORK_DIR / "prefix")
    cache = (BUILD_DIR / "CMakeCache.txt").read_text()
    names = "CMAKE_GENERATOR|CMAKE_MAKE_PROGRAM|CMAKE_CXX_COMPILER|CMAKE_CXX_FLAGS|Boost_DIR"
    same_tools = [f"-D{line}" for line in re.findall(rf"(?m)^(?:{names}):.*", cache)]
    return [CMAKE, "-S", ".", "-B", "out", f"-DCMAKE_PREFIX_PATH={WORK_DIR}/prefix", *same_tools]


def files_used_by(shell: Snippet) -> list[Snippet]:
    """Of those with one name, the page's own come last."""
    words = re.findall(r"[\w.]+", shell.text) if shell.language == "sh" else []
    found = [s for s in SNIPPETS if s.options.get("file") in words]
    return sorted(found, key=lambda s: s.page == shell.page)


@pytest.fixture(scope="session")
def compiled(request: pytest.FixtureRequest, configure: list[object]) -> Path:
    """The program that holds the C++ snippets of the tests that were selected."""
    tests = [item for item in request.session.items if hasattr(item, "callspec")]
    chosen = [test.callspec.params.get("snippet") for test in tests]
    chosen += [file for snippet in chosen if snippet for file in files_used_by(snippet)]
    snippets = [s for s in SNIPPETS if s.language == "cpp" and s in chosen]
    write_if_changed(WORK_DIR / "snippets.cpp", cpp_program.source(snippets))
    write_if_changed(WORK_DIR / "CMakeLists.txt", cpp_program.project(snippets))
    succeed(WORK_DIR, *configure)
    succeed(WORK_DIR, CMAKE, "--build", "out", "--parallel", 1)
    return WORK_DIR / "out/snippets"


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    np.save(tmp_path / "my.npy", np.arange(120, dtype=np.float32).reshape(10, 12))
    return tmp_path


def python_source(snippet: Snippet) -> str:
    if "import stridemesh as sm\n" in snippet.text:
        return snippet.text
    return (TORCH_PRELUDE if "torchrun" in snippet.options else PRELUDE) + snippet.text


@each("python")
def test_python(snippet: Snippet, folder: Path) -> None:
    if "skip" in snippet.options:
        return without_running.check_python(snippet.text)
    script = folder / "snippet.py"
    script.write_text(python_source(snippet))
    if "torchrun" in snippet.options:
        check(snippet, *torch_job.run(script, int(snippet.options["torchrun"]), SECONDS))
    else:
        check(snippet, *call(folder, *launcher(snippet), sys.executable, script))


@each("cpp")
def test_cpp(snippet: Snippet, folder: Path, compiled: Path) -> None:
    if "skip" not in snippet.options:
        arguments = shlex.split(snippet.options.get("args", ""))
        check(snippet, *call(folder, *launcher(snippet), compiled, snippet.name, *arguments))


@each("cmake")
def test_cmake(snippet: Snippet, folder: Path, configure: list[object]) -> None:
    head = "cmake_minimum_required(VERSION 3.22)\nproject(snippet LANGUAGES CXX)\n"
    (folder / "CMakeLists.txt").write_text(head * ("project(" not in snippet.text) + snippet.text)
    for source in re.findall(r"\w+\.cpp", snippet.text):
        (folder / source).touch()
    check(snippet, *call(folder, *configure))


@each("sh")
def test_shell(snippet: Snippet, folder: Path, request: pytest.FixtureRequest) -> None:
    if "skip" in snippet.options:
        return without_running.check_shell(snippet.text, COMMAND)
    for source in without_running.FOLDERS:
        (folder / source.name).symlink_to(source)
    (folder / "build").symlink_to(BUILD_DIR)
    for other in files_used_by(snippet):
        file = folder / other.options["file"]
        if other.language == "cpp":
            program = request.getfixturevalue("compiled")
            file.write_text(f'#!/bin/sh\nexec "{program}" {other.name} "$@"\n')
            file.chmod(0o755)
        else:
            file.write_text(python_source(other))
    os.environ["PET_MASTER_PORT"] = torch_job.free_port()  # For torchrun.
    check(snippet, *call(folder, "bash", "-e", "-o", "pipefail", "-c", snippet.text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page: Path) -> None:
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
